"""The plain variable all-to-all."""

import torch
from torch import Tensor

from ._checks import INT64, check_count, check_tensor, dense
from ._communicator import Communicator, check_communicator, tell_peers
from ._native import ArgumentError
from ._ops import Context


def exchange(
    comm: Communicator, x: Tensor, counts: Tensor, capacity: int, zero: bool
) -> tuple[Tensor, Tensor]:
    """Leaves the errors of earlier calls to the caller, who may have more calls that peers wait for."""
    x, row_bytes = dense(x), x.shape[1:].numel() * x.dtype.itemsize
    received = (x.new_zeros if zero else x.new_empty)((capacity, *x.shape[1:]))
    # One row more than there are is reported just as well as many, whose bytes could overflow.
    sent_bytes, arrived_bytes = dense(counts.clamp(-1, len(x) + 1) * row_bytes), counts.new_empty(comm.size)
    comm._native.all_to_all(
        *(x.data_ptr(), x.nbytes, sent_bytes.data_ptr()),
        *(received.data_ptr(), received.nbytes, arrived_bytes.data_ptr()),
    )
    return received, arrived_bytes // row_bytes


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, x: Tensor, comm: Communicator, counts: Tensor, capacity: int
    ) -> tuple[Tensor, Tensor]:
        received, arrived = exchange(comm, x, counts, capacity, zero=True)
        ctx.comm, ctx.rows = comm, len(x)
        ctx.save_for_backward(arrived)
        ctx.mark_non_differentiable(arrived)
        return received, arrived

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        return exchange(ctx.comm, grads[0], ctx.saved_tensors[0], ctx.rows, zero=True)[0], None, None, None


def all_to_all(comm: Communicator, x: Tensor, counts: Tensor, *, capacity: int) -> tuple[Tensor, Tensor]:
    """Sends the next counts[r] rows of `x` to each rank r, on the current stream; the host never waits.

    Collective, and so is its backward. It gives the rows that arrived, packed in rank order into
    [capacity, ...], and how many each rank sent. The rest is undefined, or zero if `x` requires a gradient.

    Args:
        x: [N, ...] of any type. A row has the same number of bytes on all ranks, and at least one.
        counts: int64 [R].
        capacity: what exceeds it is dropped, and raises DataError.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(all_to_all)(comm, x, counts, capacity=capacity)  # type: ignore[no-any-return]
    check_communicator(comm)
    try:
        x = check_tensor("x", x, comm.device, (None,) * max(getattr(x, "ndim", 1), 1))
        if x.shape[1:].numel() == 0:
            raise ArgumentError(f"x has shape {list(x.shape)}, whose rows are empty")
        counts = check_tensor("counts", counts, comm.device, (comm.size,), INT64)
        capacity = check_count("capacity", capacity, 0, 2**62)
        result: tuple[Tensor, Tensor]
        if x.requires_grad and torch.is_grad_enabled():
            result = _AllToAll.apply(x, comm, counts, capacity)  # type: ignore[no-untyped-call]
        else:
            result = exchange(comm, x, counts, capacity, zero=False)
        comm.check()
        return result
    except Exception as error:
        tell_peers(comm, error)
        raise
