"""An expert-parallel layer, as a module."""

import copy
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ._balanced import Room, Step, check_ranks_alike, keep_replicas
from ._checks import check_count, check_experts
from ._communicator import Communicator, communicator
from ._groups import Group
from ._layer import GEMM_ALIGNMENT, grouped_matmul, run_layer
from ._native import ArgumentError, Error
from ._ops import Context
from ._replicas import check_shape
from ._results import Dispatched

__all__ = ["ExpertParallel", "SwiGLU", "exclude_from_ddp"]

_MATRICES = "gate_up", "down"  # of a SwiGLU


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


def _state_of(expert: nn.Module) -> dict[str, Tensor]:
    return {**dict(expert.named_parameters()), **dict(expert.named_buffers())}


def _form_of(expert: nn.Module) -> tuple[object, ...]:
    tensors = ((name, tensor.shape, tensor.dtype) for name, tensor in _state_of(expert).items())
    return *(type(module).__qualname__ for module in expert.modules()), *tensors


def _with_state(expert: nn.Module, state: dict[str, Tensor]) -> Callable[[Tensor], Tensor]:
    """A module of its own, since a checkpoint within it runs it again after the call has returned."""
    if torch.compiler.is_compiling():  # which traces that at once
        return functools.partial(torch.func.functional_call, expert, state)
    return copy.deepcopy(expert, {id(tensor): state[name] for name, tensor in _state_of(expert).items()})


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
        replicas: spare places on each rank, in which every call puts copies of its busiest experts. Experts
            must then differ only in the values of their parameters and buffers, and be frozen alike on all
            ranks. Weights need no staging if the communicator already has a `MemoryPool` with room for them.
            With masking, the latest call's replicas stand in for the experts of a rank that is lost.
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
        replicas: int = 0,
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
        self.replicas = check_count("replicas", replicas)
        if self.replicas:
            self._shape = check_shape(self.comm, experts, replicas, None, sms, "replicas")
            if len({_form_of(expert) for expert in self.experts.values()}) > 1:
                raise ArgumentError("replicas need experts of one form, but make_expert gave several")
        self._room: Room | None = None
        self._checked_ddp = self._checked_ranks = False
        self._set_up()
        self.register_load_state_dict_pre_hook(_drop_other_ranks_experts)  # type: ignore[no-untyped-call]

    def _set_up(self) -> None:
        if self.replicas and not self._lies_in_room():
            self._use_room(None)
        self._lay_side_by_side()

    def _use_room(self, room: Room | None) -> None:
        self._room, self._kept = room, keep_replicas(self.comm, self._shape, room)

    def _matrices(self, name: str) -> list[Tensor]:
        return [getattr(expert, name) for expert in self.experts.values()]

    def _lay_side_by_side(self) -> None:
        """Experts have parameters of their own, for checkpoints, but in one block, for the GEMMs."""
        stacks = [self._matrices(name) for name in _MATRICES] if self._grouped else []
        plain = [matrices for matrices in stacks if all(map(_is_plain, matrices))]
        if self.replicas and not self._lies_in_room() and len(plain) == len(_MATRICES):
            self._use_room(Room.lay_out(self.comm, self._shape, plain))
        for matrices in plain:
            if not _are_adjacent(matrices):
                block = torch.stack([matrix.detach() for matrix in matrices])
                for matrix, place in zip(matrices, block, strict=True):
                    matrix.data = place

    def _lies_in_room(self) -> bool:
        """Otherwise it lets the room go, as when FSDP has taken the parameters."""
        for name, block in zip(_MATRICES, self._room.blocks if self._room else (), strict=False):
            matrices = self._matrices(name)
            laid = all(map(_is_plain, matrices)) and _are_adjacent(matrices)
            if not laid or matrices[0].data_ptr() != block.data_ptr():
                self._use_room(None)
                break
        return self._room is not None

    def _apply(self, *args: Any, **keywords: Any) -> "ExpertParallel":  # noqa: ANN401
        super()._apply(*args, **keywords)  # type: ignore[no-untyped-call]
        self._lay_side_by_side()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._set_up()

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Gives each token's weighted sum of its experts' outputs. `x` is [..., H], the others [..., K]."""
        if not torch.compiler.is_compiling() and not self._checked_ddp:
            self._check_ddp()
        fixed, experts, step = self.max_tokens is not None, self.num_experts, None
        if self.replicas:
            if not torch.compiler.is_compiling() and not self._checked_ranks:
                self._check_ranks()
            room = self._room if not torch.compiler.is_compiling() and self._lies_in_room() else None
            ids, step = Step.plan(self.comm, ids, self._shape, room, self._kept)
            experts = self.comm.size * (self._shape[1] + self.replicas)
        run = self._run_grouped if self._grouped else self._run_each
        return run_layer(
            *(self.comm, x, ids, weights),
            lambda got: run(got, step),
            self.training,
            self.average_gradients,
            experts=experts,
            layout="masked" if fixed and not self._grouped else "expert",
            alignment=GEMM_ALIGNMENT if self._grouped else 1,
            max_tokens=self.max_tokens,
            capacity=self.capacity,
            drop_overflow=self.drop_overflow,
            zero_unused=not self._grouped,
            outputs=("offsets",) if self._grouped else (),
            sms=self.sms,
        )

    def _run_grouped(self, got: Dispatched, step: Step | None) -> Tensor:
        rows, gate_up, down = got.rows, _stack(self._matrices("gate_up")), _stack(self._matrices("down"))
        if step is not None:
            rows, gate_up, down = step.replicate(rows, [gate_up, down])
        if torch.is_autocast_enabled(rows.device.type):  # which does not cover a grouped GEMM
            dtype = torch.get_autocast_dtype(rows.device.type)
            rows, gate_up, down = rows.to(dtype), gate_up.to(dtype), down.to(dtype)
        results = grouped_matmul(_gate(grouped_matmul(rows, gate_up.mT, got.offsets)), down.mT, got.offsets)
        return results if step is None else step.restore_before_backward(results)

    def _with_replicas(self, rows: Tensor, step: Step) -> tuple[Tensor, list[Callable[[Tensor], Tensor]]]:
        """The rows, and an expert for each place. The first of this rank's lends the others its code."""
        own = list(self.experts.values())
        states = [_state_of(expert) for expert in own]
        stacks = [torch.stack([state[name] for state in states]) for name in states[0]]
        rows, *blocks = step.replicate(rows, stacks) if stacks else (rows,)
        places = [block.unbind() for block in blocks]
        lent = [
            {name: each[place] for name, each in zip(states[0], places, strict=True)}
            for place in range(len(own), self._shape[1] + self.replicas)
        ]
        return rows, [*own, *(_with_state(own[0], state) for state in lent)]

    def _run_each(self, got: Dispatched, step: Step | None) -> Tensor:
        experts: Sequence[Callable[[Tensor], Tensor]]
        arrived, experts = got.rows, list(self.experts.values())
        if step is not None:
            arrived, experts = self._with_replicas(arrived, step)
        if got.host_counts is None:
            outputs = [expert(rows) for expert, rows in zip(experts, arrived.unbind(), strict=False)]
            spare = [torch.zeros_like(outputs[0]) for _ in range(arrived.shape[0] - len(experts))]
            return torch.stack(outputs + spare)
        *batches, nothing = arrived.split([*got.host_counts, 0])
        outputs = [expert(rows) for expert, rows in zip(experts, batches, strict=False)]
        # An expert may not connect its output to an empty input.
        link = nothing[:, :1].expand(0, outputs[0].shape[1]).to(outputs[0].dtype)
        return torch.cat([*outputs, link])

    def _check_ranks(self) -> None:
        """A rank computes the gradients of other ranks' experts as it does those of its own."""
        if self.comm.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return
        own = list(self.experts.values())
        learnt = {
            name for expert in own for name, tensor in _state_of(expert).items() if tensor.requires_grad
        }
        check_ranks_alike(self.comm, (_form_of(own[0]), sorted(learnt)))
        self._checked_ranks = True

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
