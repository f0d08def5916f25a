"""DeepEP V2's EPHandle."""

from collections.abc import Callable
from functools import cached_property
from typing import Generic, TypeVar

import torch
from torch import Tensor

from .. import Dispatched
from ._arguments import round_up

_Handle = TypeVar("_Handle", bound="EPHandle")


def expanded_rows(pairs: int, topk: int, local_experts: int, alignment: int) -> int:
    """The rows that DeepEP allocates without counts: its callers' shape, and never below our worst case."""
    slots = pairs * (topk if topk < local_experts else local_experts)
    return (slots + (local_experts + 1) * (alignment - 1)) // alignment * alignment


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class _Derived(Generic[_Handle]):
    """A tensor that is made on the current stream when it is read, so that it costs nothing otherwise."""

    def __init__(self, make: Callable[[_Handle], Tensor]) -> None:
        self._make = make
        self.__doc__ = make.__doc__

    def __get__(self, handle: _Handle | None, owner: type | None = None) -> Tensor:
        if handle is None:
            return self  # type: ignore[return-value]
        # What is made beside the dispatch, in its graph or like it in none, stays as true as the dispatch's
        # outputs.
        if _is_capturing(handle._offsets) != handle._captured:
            return self._make(handle)
        if handle._end is None:
            tensor = self._make(handle)
            setattr(handle, self._make.__name__, tensor)
            return tensor
        # After an asynchronous dispatch, either stream may be the reader's.
        stream, made = torch.cuda.current_stream(handle._offsets.device), handle._made_after_end
        if self not in made:
            stream.wait_event(handle._end)
            made[self] = self._make(handle), stream.record_event()
        tensor, ready = made[self]
        stream.wait_event(ready)
        tensor.record_stream(stream)
        return tensor


class EPHandle:
    """The routing of an ElasticBuffer's dispatch. Without a host wait, its numbers of tokens are bounds."""

    token_metadata_at_forward = None
    channel_linked_list = None
    _offsets: Tensor
    _captured: bool
    _end: torch.cuda.Event | None = None  # of an asynchronous dispatch

    def __init__(
        self,
        got: Dispatched,
        alignment: int,
        most_tokens: int,
        sms: int,
        scaleout_ranks: int,
        ids: Tensor | None,
        id_type: torch.dtype,
    ) -> None:
        self.expert_alignment = alignment
        self.num_max_tokens_per_rank = most_tokens
        self.num_sms = sms
        self.num_unaligned_recv_tokens_per_expert = got.counts
        if ids is not None:
            self.topk_idx = ids
        self._plan, self._host_counts = got.plan, got.host_counts
        self._id_type, self._scaleout_ranks = id_type, scaleout_ranks
        self._offsets, self._rank_offsets, self._sources = got.offsets, got.rank_offsets, got.sources
        self._captured = _is_capturing(got.offsets)

    @cached_property
    def _made_after_end(self) -> dict[object, tuple[Tensor, torch.cuda.Event]]:
        return {}

    @cached_property
    def do_expand(self) -> bool:
        return self._plan.layout == "expert"

    @cached_property
    def num_experts(self) -> int:
        return self._plan.experts

    @cached_property
    def num_recv_tokens(self) -> int:
        return self._plan.max_received

    @cached_property
    def num_recv_tokens_per_expert_list(self) -> list[int]:
        return [round_up(count, self.expert_alignment) for count in self._host_counts or ()]

    @cached_property
    def num_expanded_tokens(self) -> int:
        plan = self._plan
        if self._host_counts is not None:
            return sum(self.num_recv_tokens_per_expert_list)
        return expanded_rows(plan.max_received, plan.topk, plan.local_experts, self.expert_alignment)

    def _make_in_graph(self, ids: Tensor | None) -> list[Tensor]:
        """A caller may read these once after a capture, and expect each replay to renew them."""
        made = [self.psum_num_recv_tokens_per_expert, self.psum_num_recv_tokens_per_scaleup_rank]
        if ids is not None:
            self.topk_idx = ids.clone()
            made.append(self.topk_idx)
        return made

    def _used_rows(self) -> Tensor:
        sums = self.psum_num_recv_tokens_per_expert if self.do_expand else self._rank_offsets
        return sums[-1]

    @_Derived
    def topk_idx(self) -> Tensor:
        """The ids that were dispatched, from the plan, whatever has since become of the caller's."""
        plan = self._plan
        places = plan.places().to(self._id_type)
        # The ranks that have an expert fewer leave a place unused.
        larger = plan.experts % plan.comm.size or plan.comm.size
        return places - (places // plan.local_experts - larger).clamp(min=0)

    @_Derived
    def psum_num_recv_tokens_per_scaleup_rank(self) -> Tensor:
        if self._scaleout_ranks == 1:
            return self._rank_offsets[1:]
        return self._rank_offsets.diff().view(self._scaleout_ranks, -1).sum(0).cumsum(0, dtype=torch.int32)

    @_Derived
    def psum_num_recv_tokens_per_expert(self) -> Tensor:
        alignment, counts = self.expert_alignment, self.num_unaligned_recv_tokens_per_expert
        if alignment == 1:
            return self._offsets[1:]
        if self.do_expand:
            return self._offsets[:-1] + counts
        return ((counts + (alignment - 1)) // alignment * alignment).cumsum(0, dtype=torch.int32)

    @_Derived
    def dst_buffer_slot_idx(self) -> Tensor:
        """Opaque in DeepEP, and empty here."""
        return self._offsets[:0]

    @_Derived
    def recv_src_metadata(self) -> Tensor:
        """int32 [N, K + 2]: source rank * M + token, the source rank, and each slot's expanded row or -1."""
        pairs = self.num_recv_tokens
        ranks, tokens = self._sources
        used = torch.arange(pairs, device=ranks.device) < self._rank_offsets[-1]
        if self.do_expand:
            slots = torch.where(used.unsqueeze(1), self._plan.slot_rows(), -1)
            rows = slots.amax(1).clamp(min=0)
            ranks, tokens = ranks[rows], tokens[rows]
        else:
            slots = ranks.new_full((pairs, self._plan.topk), -1)
        sources = torch.stack((ranks * self.num_max_tokens_per_rank + tokens, ranks), 1)
        return torch.cat((torch.where(used.unsqueeze(1), sources, -1), slots), 1)
