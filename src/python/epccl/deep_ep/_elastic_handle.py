"""DeepEP V2's EPHandle."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._calls import Routing


@dataclass(eq=False, repr=False)
class EPHandle:
    """The routing of an ElasticBuffer's dispatch. Without a host wait, its numbers of tokens are bounds."""

    do_expand: bool
    num_experts: int
    expert_alignment: int
    num_max_tokens_per_rank: int
    num_sms: int
    topk_idx: Tensor
    num_recv_tokens: int
    num_expanded_tokens: int
    num_recv_tokens_per_expert_list: list[int]
    psum_num_recv_tokens_per_scaleup_rank: Tensor
    psum_num_recv_tokens_per_expert: Tensor
    num_unaligned_recv_tokens_per_expert: Tensor
    _routing: Routing
    _source_ranks: Tensor
    _source_tokens: Tensor
    _unfinished_on: torch.cuda.Stream | None  # the stream of an asynchronous dispatch
    _metadata: Tensor | None = None
    token_metadata_at_forward: None = None
    channel_linked_list: None = None

    @property
    def dst_buffer_slot_idx(self) -> Tensor:
        """Opaque in DeepEP, and empty here."""
        return self._source_ranks[:0]

    @property
    def recv_src_metadata(self) -> Tensor:
        """int32 [N, K + 2]: source rank * M + token, the source rank, and each slot's expanded row or -1.

        It is made on the current stream each time, so that it costs nothing unless it is asked for.
        """
        if self._metadata is not None:
            return self._metadata
        if self._unfinished_on is not None:
            torch.cuda.current_stream(self._unfinished_on.device).wait_stream(self._unfinished_on)
        pairs = self.num_recv_tokens
        ranks, tokens = self._source_ranks, self._source_tokens
        used = torch.arange(pairs, device=ranks.device) < self.psum_num_recv_tokens_per_scaleup_rank[-1]
        if self.do_expand:
            slots = torch.where(used.unsqueeze(1), self._routing.slot_rows(), -1)
            rows = slots.amax(1).clamp(min=0)
            ranks, tokens = ranks[rows], tokens[rows]
        else:
            slots = ranks.new_full((pairs, self._routing.geometry.topk), -1)
        sources = torch.stack((ranks * self.num_max_tokens_per_rank + tokens, ranks), 1)
        return torch.cat((torch.where(used.unsqueeze(1), sources, -1), slots), 1)

    @recv_src_metadata.setter
    def recv_src_metadata(self, value: Tensor) -> None:
        self._metadata = value
