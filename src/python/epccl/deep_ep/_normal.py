"""The normal mode of DeepEP V1's Buffer."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .. import _calls, _native
from .._calls import Combine, Dispatch, Routing
from .._checks import FLOAT32, INT32, check_alignment, check_count, check_experts, check_ids, check_tensor
from .._native import ArgumentError
from .._streams import Transfer
from ._base import Bias, BufferBase, Rows, add_rows, check_handle, overlap_of
from ._config import Config
from ._events import Event, EventOverlap


class Handle:
    """A routing. It can be indexed as DeepEP's tuple, of which only the received counts are filled in."""

    __slots__ = ("_rank_offsets", "routing")

    def __init__(self, routing: Routing, rank_offsets: Tensor) -> None:
        self.routing = routing
        self._rank_offsets = rank_offsets

    def __len__(self) -> int:
        return 6 if self.routing.comm.nodes == 1 else 10

    def __iter__(self) -> Iterator[Tensor | None]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Tensor | None:
        comm = self.routing.comm
        index = range(len(self))[index]
        if comm.nodes > 1:
            return self._rank_offsets[1:] if index == len(self) - 4 else None
        if index != 0:
            return None
        sums = self._rank_offsets.new_full((comm.size, comm.size), -1)
        sums[:, comm.rank] = self._rank_offsets[1:]
        return sums


def _ranks_of(ids: Tensor, experts: int, ranks: int) -> Tensor:
    """Where the library's default placement puts each id. An id out of range gives a rank out of range."""
    fewer, larger = divmod(experts, ranks)
    if larger == 0:
        return ids // fewer
    if fewer == 0:
        return ids.masked_fill(ids >= experts, -1)
    return torch.maximum(ids // (fewer + 1), (ids - larger) // fewer)


class NormalMode(BufferBase):
    num_sms: int = 20

    def _sms(self, config: Config | None) -> int:
        if config is not None and not isinstance(config, Config):
            raise ArgumentError(f"config must be a Config, not {type(config).__name__}")
        return check_count("config.num_sms", self.num_sms if config is None else config.num_sms)

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: Event | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """Counts this rank's tokens by rank, node and expert. Local; `dispatch` does its own routing."""
        comm = self._comm()
        ids = check_ids("topk_idx", topk_idx, self._device, None)
        experts = check_experts("num_experts", num_experts)
        with self._transfer(previous_event, async_finish, allocate_on_comm_stream) as transfer:
            transfer.follow()
            transfer.keep(ids)
            ranks = torch.arange(comm.size, dtype=ids.dtype, device=self._device)
            in_rank = transfer.keep((_ranks_of(ids, experts, comm.size).unsqueeze(2) == ranks).any(1))
            per_rank = transfer.keep(in_rank.sum(0, dtype=torch.int32))
            per_node = None
            if comm.nodes > 1:
                node_ranks = _calls.ceil_div(comm.size, comm.nodes)
                padded = torch.nn.functional.pad(in_rank, (0, comm.nodes * node_ranks - comm.size))
                in_node = padded.view(ids.shape[0], comm.nodes, node_ranks).any(2)
                per_node = transfer.keep(in_node.sum(0, dtype=torch.int32))
            # The first and last bins take ids out of range, on which an indexing kernel would trap.
            bins = ids.clamp(-1, experts).flatten().add_(1)
            totals = transfer.empty((experts + 2,), torch.int32, 0)
            totals.index_add_(0, bins, torch.ones_like(bins, dtype=torch.int32))
        return per_rank, per_node, totals[1:-1], in_rank, overlap_of(transfer, async_finish)

    def dispatch(
        self,
        x: Rows,
        handle: Handle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: Event | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, list[int] | None, Handle | None, EventOverlap]:
        """Gives a row for each (token, rank), local ids and weights, the experts' counts and a handle."""
        comm = self._comm()
        sms = self._sms(config)
        transfer = self._transfer(previous_event, async_finish, allocate_on_comm_stream)
        if handle is not None:
            routing = check_handle(handle, Handle, "dispatch").routing
            if topk_idx is not None or topk_weights is not None:
                raise ArgumentError("topk_idx and topk_weights cannot be given with a handle")
            data, scales = self._check_x(x, routing.tokens)
            with transfer:
                call = Dispatch(transfer, routing, sms, _native.REUSE_ROUTING)
                received = add_rows(call, data, scales)
                call.run()
            return received, None, None, None, None, overlap_of(transfer, async_finish)

        data, scales = self._check_x(x, None)
        tokens = data.shape[0]
        sent = check_tensor("num_tokens_per_expert", num_tokens_per_expert, self._device, (None,), INT32)
        experts = check_experts("the length of num_tokens_per_expert", sent.shape[0])
        alignment = check_alignment("expert_alignment", expert_alignment)
        capacity = pairs = check_count("num_worst_tokens", num_worst_tokens)
        if topk_idx is not None:
            ids = check_ids("topk_idx", topk_idx, self._device, tokens)
            if topk_weights is not None:
                check_tensor("topk_weights", topk_weights, self._device, ids.shape, FLOAT32)
        elif topk_weights is not None or capacity > 0:
            raise ArgumentError("topk_weights and num_worst_tokens need topk_idx")
        else:
            ids = check_tensor(
                "is_token_in_rank", is_token_in_rank, self._device, (tokens, comm.size), (torch.bool,)
            )

        with transfer:
            counts: list[int] = []
            if topk_idx is None:
                ids = _rank_ids(transfer.keep(ids))
                counts = self._exchange_counts(transfer, sent, sms)
            geometry = self._geometry(
                _native.RANK_MAJOR, comm.size if topk_idx is None else experts, ids.shape[1]
            )
            if capacity == 0:
                capacity, pairs, routed = _calls.count(transfer, comm, geometry, ids, None, sms)
                counts = [_calls.round_up(count, alignment) for count in counts or routed]
            call = Dispatch(transfer, Routing(transfer, comm, geometry, tokens, pairs, capacity), sms)
            call.route(ids)
            received = add_rows(call, data, scales)
            received_ids = None if topk_idx is None else call.ids(ids.dtype)
            weights = None if topk_weights is None else call.weights(topk_weights)
            handle = Handle(call.routing, call.rank_offsets())
            call.run()
        return received, received_ids, weights, counts, handle, overlap_of(transfer, async_finish)

    def _exchange_counts(self, transfer: Transfer, sent: Tensor, sms: int) -> list[int]:
        """Without ids only the caller knows the experts' counts, so each goes to its expert as a token."""
        comm = self._comm()
        experts = sent.shape[0]
        geometry = self._geometry(_native.MASKED, experts, 1)
        routing = Routing(transfer, comm, geometry, experts, comm.size * geometry.local_experts, comm.size)
        call = Dispatch(transfer, routing, sms, zero_unused=True)
        call.route(torch.arange(experts, device=self._device).unsqueeze(1))
        received = call.rows(sent.unsqueeze(1))
        call.run(check=False)
        transfer.follow()
        return received.sum((1, 2)).tolist()

    def combine(
        self,
        x: Tensor,
        handle: Handle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        config: Config | None = None,
        previous_event: Event | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Sums each token's rows, unweighted, and likewise its rows of `topk_weights`."""
        routing = check_handle(handle, Handle, "dispatch").routing
        sms = self._sms(config)
        biases = self._check_biases(bias, routing, self._check_received("x", x, routing))
        if topk_weights is not None:
            self._check_received("topk_weights", topk_weights, routing, dtypes=FLOAT32)
        with self._transfer(previous_event, async_finish, allocate_on_comm_stream) as transfer:
            call = Combine(transfer, routing, sms)
            out = call.rows(x)
            call.biases(*biases)
            weights = None
            if topk_weights is not None:
                # Every rank's value of a slot counts, not just its owner's, so these travel as rows.
                second = Combine(transfer, routing, sms)
                weights = second.rows(topk_weights)
                second.run(check=False)
            call.run()
        return out, weights, overlap_of(transfer, async_finish)


def _rank_ids(in_rank: Tensor) -> Tensor:
    """Ids that route as the mask says, when each rank is one expert."""
    ranks = in_rank.shape[1]
    ids = torch.where(in_rank, torch.arange(ranks, dtype=torch.int32, device=in_rank.device), -1)
    if ranks <= _native.MAX_TOPK:
        return ids
    if (in_rank.sum(1) > _native.MAX_TOPK).any():
        raise ArgumentError(f"is_token_in_rank sends a token to more than {_native.MAX_TOPK} ranks")
    return ids.topk(_native.MAX_TOPK).values
