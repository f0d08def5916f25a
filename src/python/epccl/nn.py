"""An expert-parallel layer, as a module."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ._checks import check_count, check_experts
from ._communicator import Communicator, communicator
from ._groups import Group
from ._layer import GEMM_ALIGNMENT, grouped_matmul, run_layer
from ._native import ArgumentError, Error
from ._ops import Context
from ._results import Dispatched

__all__ = ["ExpertParallel", "SwiGLU", "exclude_from_ddp"]


class SwiGLU(nn.Module):
    """An expert without biases. An ExpertParallel runs all that it has of these in two grouped GEMMs.

    Attributes:
        gate_up: [2 * intermediate, hidden], the gate's rows first.
        down: [hidden, intermediate].
    """

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in ("hidden", hidden), ("intermediate", intermediate):
            if check_count(name, size, 1) % GEMM_ALIGNMENT:
                raise ArgumentError(f"{name} is {size}; it must be a multiple of {GEMM_ALIGNMENT}")
        self.gate_up = nn.Parameter(torch.empty(2 * intermediate, hidden, device=device, dtype=dtype))
        self.down = nn.Parameter(torch.empty(hidden, intermediate, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for matrix in self.gate_up, self.down:
            bound = matrix.shape[1] ** -0.5  # as in nn.Linear
            nn.init.uniform_(matrix, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        return _gate(x @ self.gate_up.T) @ self.down.T


def _gate(projected: Tensor) -> Tensor:
    gate, up = projected.chunk(2, -1)
    return nn.functional.silu(gate) * up


def _are_adjacent(matrices: Sequence[Tensor]) -> bool:
    first = matrices[0]
    room = first.untyped_storage().nbytes() - first.storage_offset() * first.itemsize
    return room >= len(matrices) * first.nbytes and all(
        matrix.is_contiguous() and matrix.data_ptr() == first.data_ptr() + index * first.nbytes
        for index, matrix in enumerate(matrices)
    )


class _ViewAsStack(torch.autograd.Function):
    """torch.stack without the copy, for adjacent matrices."""

    @staticmethod
    def forward(ctx: Context, *matrices: Tensor) -> Tensor:
        first = matrices[0]
        ctx.save_for_backward(*matrices)  # so that autograd notices if one is written
        return first.detach().as_strided((len(matrices), *first.shape), (first.numel(), *first.stride()))

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor, ...]:
        return grads[0].unbind()[: len(ctx.saved_tensors)]


def _stack(matrices: list[Tensor]) -> Tensor:
    if torch.compiler.is_compiling() or not _is_plain(matrices[0]) or not _are_adjacent(matrices):
        return torch.stack(matrices)
    return _ViewAsStack.apply(*matrices)  # type: ignore[no-any-return, no-untyped-call]


def _is_plain(parameter: Tensor) -> bool:
    return type(parameter) is nn.Parameter and not parameter.is_meta


class ExpertParallel(nn.Module):
    """Dispatch, this rank's experts and a weighted combine. All ranks call it together, in both passes.

    The experts are kept under their numbers among all ranks', so the state dicts of any number of ranks merge
    into one, which loads on any other number.

    Args:
        group: a communicator, or what `epccl.communicator` takes.
        experts: E, which is at least the number of ranks.
        make_expert: is given the number of each expert that this rank holds. An expert maps [n, H] to [n,
            H'].
        max_tokens: the largest batch of any rank. With it the host never waits, and the layer can be captured
            and compiled as one graph. Experts other than SwiGLU then each get all `capacity` rows.
        capacity: with `max_tokens`, the rows of all SwiGLU experts of a rank, or of each other expert.
        drop_overflow: as in `epccl.dispatch`.
        average_gradients: an expert's gradient is the mean over the ranks' losses, as DDP and FSDP make that
            of every other parameter, and not their sum.
        sms: the SM budget; 0 is the communicator's.
    """

    def __init__(
        self,
        group: Communicator | Group | None,
        experts: int,
        make_expert: Callable[[int], nn.Module],
        *,
        max_tokens: int | None = None,
        capacity: int | None = None,
        drop_overflow: bool | Literal["fair"] = False,
        average_gradients: bool = True,
        sms: int = 0,
    ) -> None:
        super().__init__()
        self.comm = group if isinstance(group, Communicator) else communicator(group)
        self.num_experts = check_experts("experts", experts)
        if experts < self.comm.size:
            raise ArgumentError(f"experts is {experts}; each of {self.comm.size} ranks needs at least one")
        self.max_tokens, self.capacity, self.drop_overflow = max_tokens, capacity, drop_overflow
        self.average_gradients, self.sms = average_gradients, sms
        local = self.comm.local_experts(experts)
        self.experts = nn.ModuleDict({str(expert): make_expert(expert) for expert in local})
        self._grouped = all(type(expert) is SwiGLU for expert in self.experts.values())
        if (
            self._grouped
            and len({tuple(expert.get_parameter("down").shape) for expert in self.experts.values()}) > 1
        ):
            raise ArgumentError("make_expert gave SwiGLU experts of different sizes")
        self._checked_ddp = False
        self._lay_side_by_side()
        self.register_load_state_dict_pre_hook(_drop_other_ranks_experts)  # type: ignore[no-untyped-call]

    def _matrices(self, name: str) -> list[Tensor]:
        return [getattr(expert, name) for expert in self.experts.values()]

    def _lay_side_by_side(self) -> None:
        """Experts have parameters of their own, for checkpoints, but in one block, for the GEMMs."""
        for name in ("gate_up", "down") if self._grouped else ():
            matrices = self._matrices(name)
            if all(map(_is_plain, matrices)) and not _are_adjacent(matrices):
                block = torch.stack([matrix.detach() for matrix in matrices])
                for matrix, place in zip(matrices, block, strict=True):
                    matrix.data = place

    def _apply(self, *args: Any, **keywords: Any) -> "ExpertParallel":  # noqa: ANN401
        super()._apply(*args, **keywords)  # type: ignore[no-untyped-call]
        self._lay_side_by_side()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._lay_side_by_side()

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Gives each token's weighted sum of its experts' outputs. `x` is [..., H], the others [..., K]."""
        if not torch.compiler.is_compiling() and not self._checked_ddp:
            self._check_ddp()
        fixed = self.max_tokens is not None
        return run_layer(
            *(self.comm, x, ids, weights),
            self._run_grouped if self._grouped else self._run_each,
            self.training,
            self.average_gradients,
            experts=self.num_experts,
            layout="masked" if fixed and not self._grouped else "expert",
            alignment=GEMM_ALIGNMENT if self._grouped else 1,
            max_tokens=self.max_tokens,
            capacity=self.capacity,
            drop_overflow=self.drop_overflow,
            zero_unused=not self._grouped,
            outputs=("offsets",) if self._grouped else (),
            sms=self.sms,
        )

    def _run_grouped(self, got: Dispatched) -> Tensor:
        rows, gate_up, down = got.rows, _stack(self._matrices("gate_up")), _stack(self._matrices("down"))
        if torch.is_autocast_enabled(rows.device.type):  # which does not cover a grouped GEMM
            dtype = torch.get_autocast_dtype(rows.device.type)
            rows, gate_up, down = rows.to(dtype), gate_up.to(dtype), down.to(dtype)
        return grouped_matmul(_gate(grouped_matmul(rows, gate_up.mT, got.offsets)), down.mT, got.offsets)

    def _run_each(self, got: Dispatched) -> Tensor:
        experts = list(self.experts.values())
        if got.host_counts is None:
            outputs = [expert(rows) for expert, rows in zip(experts, got.rows.unbind(), strict=False)]
            spare = [torch.zeros_like(outputs[0]) for _ in range(got.rows.shape[0] - len(experts))]
            return torch.stack(outputs + spare)
        *batches, nothing = got.rows.split([*got.host_counts, 0])
        outputs = [expert(rows) for expert, rows in zip(experts, batches, strict=False)]
        # An expert may not connect its output to an empty input.
        link = nothing[:, :1].expand(0, outputs[0].shape[1]).to(outputs[0].dtype)
        return torch.cat([*outputs, link])

    def _check_ddp(self) -> None:
        ddp = DistributedDataParallel._get_active_ddp_module()
        if ddp is None:
            return
        synchronized = {id(parameter) for parameter in ddp._module_parameters}
        spans_peers = ddp.process_group.size() * self.comm.size > dist.get_world_size()
        if spans_peers and any(id(parameter) in synchronized for parameter in self.parameters()):
            raise Error(
                "DDP has made all ranks' experts alike; call epccl.nn.exclude_from_ddp(model) before it"
            )
        self._checked_ddp = True

    def extra_repr(self) -> str:
        return (
            f"{len(self.experts)} of {self.num_experts} experts, on rank {self.comm.rank} of {self.comm.size}"
        )


def _drop_other_ranks_experts(layer: ExpertParallel, state: dict[str, Any], prefix: str, *_: object) -> None:
    pattern = re.compile(re.escape(prefix) + r"experts\.(\d+)\.")
    for key in list(state):
        found = pattern.match(key)
        if found and int(found[1]) < layer.num_experts and found[1] not in layer.experts:
            del state[key]


def exclude_from_ddp(model: nn.Module) -> None:
    """Keeps DistributedDataParallel, which is yet to wrap `model`, away from the experts in it."""
    names = list(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    for prefix, layer in model.named_modules():
        if isinstance(layer, ExpertParallel):
            if layer.comm.size != dist.get_world_size():
                raise ArgumentError(
                    "model has copies of its experts, whose gradients DDP cannot average; use FSDP2"
                )
            names += [name for name, _ in (*layer.named_parameters(prefix), *layer.named_buffers(prefix))]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
