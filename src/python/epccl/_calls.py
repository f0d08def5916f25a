"""The library's calls on tensors that have been checked: allocates their outputs, and launches them."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import _native
from ._communicator import Communicator
from ._native import ArgumentError
from ._streams import Transfer

_TYPES = {
    torch.bfloat16: _native.BFLOAT16,
    torch.float16: _native.FLOAT16,
    torch.float32: _native.FLOAT32,
    torch.int32: _native.INT32,
    torch.int64: _native.INT64,
}
_OPAQUE_TYPES = {1: _native.UINT8, 2: _native.FLOAT16, 4: _native.FLOAT32}
_SCALE_PITCH = 4  # elements; what a TMA descriptor needs


def ceil_div(value: int, unit: int) -> int:
    return (value + unit - 1) // unit


def round_up(value: int, unit: int) -> int:
    return ceil_div(value, unit) * unit


class Geometry(NamedTuple):
    """The part of a plan's shape that does not depend on the batch."""

    layout: int
    experts: int
    local_experts: int
    topk: int
    alignment: int = 1
    direct: int = 0

    def row_shape(self, capacity: int) -> tuple[int, ...]:
        return (self.local_experts, capacity) if self.layout == _native.MASKED else (capacity,)

    def slot_shape(self, capacity: int) -> tuple[int, ...]:
        return (capacity, self.topk) if self.layout == _native.RANK_MAJOR else self.row_shape(capacity)

    def worst_capacity(self, pairs: int) -> int:
        """Holds any routing of so many (token, rank) pairs, while a token's ids are distinct."""
        return _native.worst_capacity(self.layout, pairs, self.topk, self.local_experts, self.alignment)


def quantized_scales(hidden: int, quantize: int, scale_format: int) -> tuple[int, torch.dtype]:
    """How many scales quantising gives a row, and their type."""
    dtype = torch.int32 if scale_format == _native.SCALE_PACKED_UE8M0 else torch.float32
    return _native.scale_count(quantize, scale_format, hidden), dtype


def column_major_shape(row_shape: tuple[int, ...], count: int) -> tuple[int, ...]:
    return (*row_shape[:-1], count, round_up(row_shape[-1], _SCALE_PITCH))


def column_major_view(scales: Tensor, capacity: int) -> Tensor:
    return (scales if scales.shape[-1] == capacity else scales[..., :capacity]).mT


class Routing:
    """A plan in PyTorch's memory, with the sizes that its calls must have."""

    __slots__ = ("capacity", "comm", "geometry", "home", "memory", "native", "pairs", "tokens")

    def __init__(
        self,
        transfer: Transfer,
        comm: Communicator,
        geometry: Geometry,
        tokens: int,
        pairs: int,
        capacity: int,
        max_tokens: int = 0,
    ) -> None:
        shape = _native.Shape()
        shape.layout, shape.experts, shape.local_experts, shape.topk, shape.alignment, shape.direct = geometry
        shape.max_tokens = max_tokens or tokens
        shape.max_recv_tokens = max(pairs, 1)  # 0 would select a default
        size, _ = comm._native.plan_sizes(shape)
        self.memory = transfer.empty((size,), torch.uint8)
        self.home = transfer.home
        self.native = _native.Plan(comm._native, shape, self.memory, size)
        self.comm = comm
        self.geometry = geometry
        self.tokens = tokens
        self.pairs = pairs
        self.capacity = capacity

    def complete(self, stream: int) -> None:
        self.native.complete(stream)
        self.comm._native.check()

    def slot_rows(self) -> Tensor:
        """[pairs, K], in the plan's memory: each received slot's row, or -1."""
        start = self.native.slot_rows() - self.memory.data_ptr()
        words = self.memory[start:].view(torch.int32)
        return words[: self.pairs * self.geometry.topk].view(self.pairs, self.geometry.topk)


class Dispatch:
    """One dispatch. Each method adds something to send or to receive, and returns where it will arrive.

    With `zero_unused`, what the library leaves unwritten is zero, or -1 for ids.
    """

    __slots__ = ("_fill", "_row_shape", "inputs", "outputs", "routing", "transfer")

    def __init__(
        self, transfer: Transfer, routing: Routing, sms: int, flags: int = 0, zero_unused: bool = False
    ) -> None:
        transfer.borrow(routing.memory, routing.home)
        self.transfer = transfer
        self.routing = routing
        self._fill = 0 if zero_unused else None
        self._row_shape = routing.geometry.row_shape(routing.capacity)
        self.inputs = _native.DispatchIn()
        self.inputs.flags = flags
        self.inputs.sms = sms
        self.inputs.tokens = routing.tokens
        self.outputs = _native.DispatchOut()
        self.outputs.capacity = routing.capacity

    def route(self, ids: Tensor, placement: Tensor | None = None) -> None:
        self.inputs.ids = self.transfer.dense(ids)
        self.inputs.id_type = _TYPES[ids.dtype]
        if placement is not None:
            self.inputs.placement = self.transfer.dense(placement)

    def _send_rows(self, x: Tensor) -> None:
        known = _TYPES.get(x.dtype)
        self.inputs.rows = self.transfer.dense(x.resolve_conj() if known is None else x)
        self.inputs.type = _native.UINT8 if known is None else known
        self.inputs.hidden = x.shape[1] * (x.dtype.itemsize if known is None else 1)

    def rows(self, x: Tensor) -> Tensor:
        self._send_rows(x)
        self.outputs.rows = rows = self.transfer.empty((*self._row_shape, x.shape[1]), x.dtype, self._fill)
        return rows

    def _receive_scales(self, count: int, dtype: torch.dtype, column_major: bool) -> Tensor:
        shape = column_major_shape(self._row_shape, count) if column_major else (*self._row_shape, count)
        self.outputs.scales = scales = self.transfer.empty(shape, dtype, self._fill)
        if not column_major:
            return scales
        self.outputs.scale_pitch = shape[-1]
        return column_major_view(scales, self.routing.capacity)

    def scales(self, scales: Tensor, column_major: bool) -> Tensor:
        # To the library, two strides of 0 mean dense.
        scales = self.transfer.keep(scales) if any(scales.stride()) else self.transfer.dense(scales)
        self.inputs.scales = scales
        self.inputs.scale_type = _OPAQUE_TYPES[scales.dtype.itemsize]
        self.inputs.scale_count = scales.shape[1]
        self.inputs.token_stride, self.inputs.scale_stride = scales.stride()
        return self._receive_scales(scales.shape[1], scales.dtype, column_major)

    def quantized(
        self, x: Tensor, quantize: int, scale_format: int, column_major: bool
    ) -> tuple[Tensor, Tensor]:
        self._send_rows(x)
        self.inputs.quantize = quantize
        self.inputs.scale_format = scale_format
        hidden = x.shape[1]
        rows = self.transfer.empty((*self._row_shape, hidden), torch.float8_e4m3fn, self._fill)
        self.outputs.rows = rows
        return rows, self._receive_scales(*quantized_scales(hidden, quantize, scale_format), column_major)

    def _slots(self, dtype: torch.dtype, fill: int | None) -> Tensor:
        return self.transfer.empty(self.routing.geometry.slot_shape(self.routing.capacity), dtype, fill)

    def ids(self, dtype: torch.dtype) -> Tensor:
        self.inputs.id_type = _TYPES[dtype]
        self.outputs.ids = ids = self._slots(dtype, None if self._fill is None else -1)
        return ids

    def weigh(self, weights: Tensor) -> None:
        self.inputs.flags |= _native.WEIGHTED
        self.inputs.weights = self.transfer.dense(weights)

    def weights(self, weights: Tensor) -> Tensor:
        self.weigh(weights)
        self.outputs.weights = received = self._slots(torch.float32, self._fill)
        return received

    def weight_grads(self, expert_rows: Tensor) -> Tensor:
        self.outputs.expert_rows = self.transfer.dense(expert_rows)
        self.outputs.weight_grads = grads = self._slots(torch.float32, self._fill)
        return grads

    def sources(self) -> tuple[Tensor, Tensor]:
        """Each row's rank, and its token there."""
        self.outputs.source_ranks = ranks = self.transfer.empty(self._row_shape, torch.int32)
        self.outputs.source_tokens = tokens = self.transfer.empty(self._row_shape, torch.int32)
        return ranks, tokens

    def counts(self) -> Tensor:
        counts = self.transfer.empty((self.routing.geometry.local_experts,), torch.int32)
        self.outputs.expert_counts = counts
        return counts

    def offsets(self) -> Tensor:
        offsets = self.transfer.empty((self.routing.geometry.local_experts + 1,), torch.int32)
        self.outputs.expert_offsets = offsets
        return offsets

    def rank_offsets(self) -> Tensor:
        self.outputs.rank_offsets = offsets = self.transfer.empty((self.routing.comm.size + 1,), torch.int32)
        return offsets

    def demand(self) -> Tensor:
        self.outputs.demand = demand = self.transfer.empty((), torch.int64)
        return demand

    def run(self, check: bool = True) -> None:
        """Without `check` no earlier call's error is raised, which must not cut short what peers wait for."""
        self.routing.native.dispatch(self.inputs, self.outputs, self.transfer.begin())
        if check:
            self.routing.comm._native.check()


class Combine:
    """One combine, built as a Dispatch is."""

    __slots__ = ("inputs", "outputs", "routing", "transfer")

    def __init__(self, transfer: Transfer, routing: Routing, sms: int, flags: int = 0) -> None:
        transfer.borrow(routing.memory, routing.home)
        self.transfer = transfer
        self.routing = routing
        self.inputs = _native.CombineIn()
        self.inputs.flags = flags
        self.inputs.sms = sms
        self.outputs = _native.CombineOut()
        self.outputs.tokens = routing.tokens

    def rows(self, rows: Tensor, out: Tensor | None = None) -> Tensor:
        self.inputs.rows = self.transfer.dense(rows)
        self.inputs.type = _TYPES[rows.dtype]
        self.inputs.hidden = hidden = rows.shape[-1]
        if out is None:
            out = self.transfer.empty((self.routing.tokens, hidden), rows.dtype)
        else:
            self.transfer.keep(out)
        self.outputs.rows = out
        return out

    def biases(self, first: Tensor | None, second: Tensor | None = None) -> None:
        if first is not None:
            self.outputs.first_bias = self.transfer.dense(first)
        if second is not None:
            self.outputs.second_bias = self.transfer.dense(second)

    def token_weights(self, weights: Tensor) -> None:
        self.inputs.flags |= _native.TOKEN_WEIGHTS
        self.inputs.token_weights = self.transfer.dense(weights)

    def slot_values(self, values: Tensor) -> Tensor:
        """Brings one float a slot home, as [T, K]."""
        self.inputs.flags |= _native.WEIGHT_GRADS
        self.inputs.weight_grads = self.transfer.dense(values)
        home = self.transfer.empty((self.routing.tokens, self.routing.geometry.topk), torch.float32)
        self.outputs.weight_grads = home
        return home

    def run(self, check: bool = True) -> None:
        self.routing.native.combine(self.inputs, self.outputs, self.transfer.begin())
        if check:
            self.routing.comm._native.check()


class Counts(NamedTuple):
    capacity: int
    pairs: int
    per_expert: list[int]


def count(
    transfer: Transfer,
    comm: Communicator,
    geometry: Geometry,
    ids: Tensor,
    placement: Tensor | None,
    sms: int,
) -> Counts:
    """Waits for what these ids, with the other ranks', bring to this rank.

    A plan's size depends on the answer, so this one is thrown away, and the dispatch routes again.
    """
    if comm.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise _native.Error("a dispatch that waits for its counts cannot be captured; fix its capacity")
    call = Dispatch(transfer, Routing(transfer, comm, geometry, ids.shape[0], 0, 0), sms, _native.HOST_COUNTS)
    call.route(ids, placement)
    plan = call.routing.native
    try:
        plan.route(call.inputs, call.outputs, transfer.begin())
    except ArgumentError as refusal:
        # The CPU engine reports a bad id here. Peers wait for the dispatch, which will report it again.
        try:
            return Counts(*plan.wait_counts())
        except _native.Error:
            raise refusal from None
    return Counts(*plan.wait_counts())


def barrier(transfer: Transfer, comm: Communicator) -> None:
    """Routing nothing waits for every rank's counts."""
    geometry = Geometry(_native.RANK_MAJOR, comm.size, 1, 1, direct=1)
    call = Dispatch(transfer, Routing(transfer, comm, geometry, 0, 0, 0), sms=1)
    call.routing.native.route(call.inputs, call.outputs, transfer.begin())
    comm._native.check()
