"""What whole layers share: the exchange around the experts, and their GEMMs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._communicator import Communicator
from ._moe import combine, dispatch
from ._ops import Context
from ._results import Dispatched

GEMM_ALIGNMENT = 8  # rows and channels: 16 bytes of BF16, which PyTorch's grouped GEMM needs in every pass


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, tensor: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0] * ctx.factor, None


def _scale_gradient(tensor: Tensor, factor: float) -> Tensor:
    if factor == 1 or not (isinstance(tensor, Tensor) and tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    return _ScaleGradient.apply(tensor, factor)  # type: ignore[no-any-return, no-untyped-call]


def _learnt(tensor: Tensor) -> Tensor:
    wanting = isinstance(tensor, Tensor) and tensor.is_floating_point() and not tensor.requires_grad
    return tensor.detach().requires_grad_() if wanting else tensor


def run_layer(
    comm: Communicator,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    run_experts: Callable[[Dispatched], Tensor],
    training: bool,
    average_gradients: bool,
    **options: Any,  # noqa: ANN401
) -> Tensor:
    """`run_experts` must connect its result to the rows, even if there are none."""
    if training and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        # So that a rank which makes up an empty batch joins the same backward calls as the others.
        x, weights = _learnt(x), _learnt(weights)
    # Between these scalings the experts' gradients are means over the ranks, and all others stay as they are.
    ranks = comm.size if average_gradients else 1
    got = dispatch(comm, _scale_gradient(x, ranks), ids, _scale_gradient(weights, ranks), **options)
    out = combine(run_experts(got), got.plan, weighted=True)
    scaled = _scale_gradient(out, 1 / ranks)
    return out if scaled is out else scaled.clone()  # autograd forbids writing to such a view


def grouped_matmul(rows: Tensor, matrices: Tensor, offsets: Tensor) -> Tensor:
    """Multiplies each expert's rows by its matrix of [n, in, out]. Rows beyond the last are undefined."""
    if rows.shape[0] == 0:  # which a grouped GEMM refuses
        return rows @ matrices.sum(0)
    return torch._grouped_mm(rows, matrices, offsets[1 : len(matrices) + 1])
