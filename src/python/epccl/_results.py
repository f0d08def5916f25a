"""What a dispatch returns."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from . import _native
from ._communicator import Communicator
from ._streams import record_current
from ._tokens import native_of

# The tensors of a Dispatched, in the native module's order. All but the first two can be left out.
FIELDS = ("rows", "scales", "ids", "weights", "counts", "offsets", "demand", "rank_offsets", "sources")


class Counters(NamedTuple):
    """Tensors on the communicator's device that a call updates in place, in stream order.

    Attributes:
        expert_load: int64 [L]. A dispatch adds the slots routed to each local expert, dropped ones too.
        wait_ns: int64 [R]. A call adds how long this rank waited for each peer to join it.
        incomplete: int32 []. A call writes 1 if its output cannot be trusted, and otherwise 0.
    """

    expert_load: Tensor | None = None
    wait_ns: Tensor | None = None
    incomplete: Tensor | None = None


def _words(place: tuple[Tensor, int], *shape: int) -> Tensor:
    """An array in a plan's memory, for the current stream."""
    memory, start = place
    if memory.is_cuda:
        record_current(memory)
    return memory[start:].view(torch.int32)[: torch.Size(shape).numel()].view(shape)


def targets_of(routing: _native.Routing, tokens: int, topk: int) -> Tensor:
    return _words(routing.routes(), tokens, topk, _native.ROUTE_WORDS)[..., 0]


@dataclass(eq=False, repr=False)
class Plan:
    """The routing of one dispatch. It holds no rows, and may be used any number of times.

    Attributes:
        tokens: T, which this rank sent.
        max_received: the (token, rank) pairs that arrived, or with `max_tokens` that can arrive.
        capacity: the rows of the output, or of each expert when masked.
    """

    layout: str
    experts: int
    local_experts: int
    topk: int
    tokens: int
    max_received: int
    capacity: int
    _id_type: torch.dtype
    _fixed: bool
    comm: Communicator
    _token: Tensor
    _zero_unused: bool
    _sms: int
    _token_weights: Tensor | None
    _slot_weights: Tensor | None = None  # takes the weights' gradient, for the dispatch to carry home
    _batch_shape: tuple[int, ...] | None = None  # unless it is (T,)
    _counted_on_device: bool = False  # so it holds nothing for the tokens beyond that count

    def complete(self) -> None:
        """The second half of this plan's split call, on the stream of the first. Collective."""
        native_of(self._token).complete()

    def places(self) -> Tensor:
        """int32 [T, K]: where each of this rank's slots was sent, as rank * L + local expert, or -1."""
        if self._counted_on_device:
            raise _native.ArgumentError("places needs a dispatch without device_tokens")
        targets = targets_of(native_of(self._token), self.tokens, self.topk)
        ranks, local = targets // _native.TARGET_RANK_UNIT, targets % _native.TARGET_RANK_UNIT
        return torch.where(targets < 0, -1, ranks * self.local_experts + local)

    def kept(self) -> Tensor:
        """bool [..., K]: which of this rank's slots arrived, and were not unrouted or dropped. Collective."""
        from ._moe import combine  # which needs this class

        rows = (self.local_experts, self.capacity) if self.layout == "masked" else (self.capacity,)
        ones = torch.ones(
            (*rows, self.topk) if self.layout == "rank" else rows,
            dtype=torch.float32,
            device=self.comm.device,
        )
        home = ones.new_zeros((*(self._batch_shape or (self.tokens,)), self.topk))
        combine(ones.new_empty((*rows, 0)), self, weighted=False, slot_values=ones, slot_values_out=home)
        return home != 0

    def slot_rows(self) -> Tensor:
        """int32 [max_received, K], in the expert layouts: the row of each slot of each pair that arrived.

        It is -1 for dropped and other ranks' slots, and undefined beyond the pairs that arrived.
        """
        return _words(native_of(self._token).slot_rows(), self.max_received, self.topk).clone()


@dataclass(eq=False)
class Dispatched:
    """What a dispatch brought to this rank. A field that its `outputs` left out is None.

    Attributes:
        rows: [capacity, H], or [L, capacity, H] in the masked layout.
        scales: one row for each of `rows` unless they are swizzled, if scales were sent or made.
        ids: local expert ids, or -1: [capacity, K] in the rank layout, otherwise one for each row.
        weights: float32, shaped as `ids`, if weights were sent.
        counts: int32 [L], each expert's slots.
        offsets: int32 [L + 1], each expert's first row and then the end; in the rank layout, sums of counts.
        demand: int64 [], the capacity that would have held everything.
        host_counts: `counts` as a list, if the host waited for them.
        rank_offsets: int32 [R + 1], the (token, rank) pairs that came from lower ranks.
        sources: int32 [2, ...], each row's source rank and then its token there; -1 in alignment gaps.
        dequantized: with `straight_through`, `rows` times `scales` in the type of `x`.
    """

    rows: Tensor
    scales: Tensor | None
    ids: Tensor
    weights: Tensor | None
    counts: Tensor
    offsets: Tensor
    demand: Tensor
    host_counts: list[int] | None
    plan: Plan
    rank_offsets: Tensor = None  # type: ignore[assignment]
    sources: Tensor = None  # type: ignore[assignment]
    dequantized: Tensor = None  # type: ignore[assignment]
