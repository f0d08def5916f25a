"""The normal mode of DeepEP V1's Buffer."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from .. import MAX_TOPK, ArgumentError, DataError, Dispatched, combine, count_ids, dispatch, redispatch
from ..checks import check_count, check_tensor
from ._arguments import FLOAT32, INT32, ceil_div, check_multiple, check_num_experts, round_up
from ._base import (
    Bias,
    BufferBase,
    Rows,
    bias_pair,
    check_handle,
    checked_weights,
    collective,
    fit_rows,
    local_call,
    overlap_of,
    rows_of,
    split_rows,
)
from ._config import Config
from ._events import Event, EventOverlap


class Handle:
    """A routing. It can be indexed as DeepEP's tuple, of which only the received counts are filled in."""

    __slots__ = ("_rank_offsets", "plan")

    def __init__(self, got: Dispatched) -> None:
        self.plan = got.plan
        self._rank_offsets = got.rank_offsets

    def __len__(self) -> int:
        return 6 if self.plan.comm.nodes == 1 else 10

    def __iter__(self) -> Iterator[Tensor | None]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Tensor | None:
        comm = self.plan.comm
        index = range(len(self))[index]
        if comm.nodes > 1:
            return self._rank_offsets[1:] if index == len(self) - 4 else None
        if index != 0:
            return None
        sums = self._rank_offsets.new_full((comm.size, comm.size), -1)
        sums[:, comm.rank] = self._rank_offsets[1:]
        return sums

    def _used_rows(self) -> Tensor:
        return self._rank_offsets[-1]


class NormalMode(BufferBase):
    num_sms: int = 20

    def _sms(self, config: Config | None) -> int:
        if config is not None and not isinstance(config, Config):
            raise ArgumentError(f"config must be a Config, not {type(config).__name__}")
        return check_count("config.num_sms", self.num_sms if config is None else config.num_sms)

    @local_call(ids="topk_idx", experts="num_experts")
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
        with self._transfer(previous_event, async_finish, allocate_on_comm_stream, topk_idx) as transfer:
            transfer.follow()
            per_expert, per_rank, in_rank = count_ids(comm, topk_idx, experts=num_experts)
            per_node = None
            if comm.nodes > 1:
                node_ranks = ceil_div(comm.size, comm.nodes)
                padded = torch.nn.functional.pad(in_rank, (0, comm.nodes * node_ranks - comm.size))
                per_node = padded.view(len(in_rank), comm.nodes, node_ranks).any(2).sum(0, dtype=torch.int32)
            transfer.keep(topk_idx, in_rank, per_rank, per_node, per_expert)
        return per_rank, per_node, per_expert, in_rank, overlap_of(transfer, async_finish)

    @collective(ids="topk_idx", weights="topk_weights", scales="x[1]")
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
        data, scales = split_rows(x)
        inputs = data, scales, topk_idx, topk_weights, is_token_in_rank, num_tokens_per_expert
        transfer = self._transfer(previous_event, async_finish, allocate_on_comm_stream, *inputs)
        if handle is not None:
            plan = check_handle(handle, Handle, "dispatch").plan
            if topk_idx is not None or topk_weights is not None:
                raise ArgumentError("topk_idx and topk_weights cannot be given with a handle")
            with transfer:
                got = redispatch(data, plan, scales=scales, outputs=(), stream=transfer.stream, sms=sms)
                transfer.keep(data, scales, got.rows, got.scales)
            return rows_of(got), None, None, None, None, overlap_of(transfer, async_finish)

        # Before the first of what may be two calls.
        data = check_tensor("x", data, self._device, (None, None))
        tokens = data.shape[0]
        if scales is not None:
            scales = check_tensor("x[1]", scales, self._device, (tokens, None))
        sent = check_tensor("num_tokens_per_expert", num_tokens_per_expert, self._device, (None,), INT32)
        experts = check_num_experts("the length of num_tokens_per_expert", sent.shape[0])
        alignment = check_multiple("expert_alignment", expert_alignment)
        capacity = check_count("num_worst_tokens", num_worst_tokens)
        topk_weights = checked_weights(topk_weights)
        if topk_idx is not None:
            ids = topk_idx
        elif topk_weights is not None or capacity > 0:
            raise ArgumentError("topk_weights and num_worst_tokens need topk_idx")
        else:
            ids = check_tensor(
                "is_token_in_rank", is_token_in_rank, self._device, (tokens, comm.size), (torch.bool,)
            )

        with transfer, _Earlier() as earlier:
            transfer.keep(data, scales, ids, topk_weights, sent)
            counts: list[int] = []
            if topk_idx is None:
                transfer.follow()
                ids, experts = _rank_ids(ids), comm.size
                with earlier.put_off():
                    counts = self._exchange_counts(sent, sms)
            got = dispatch(
                comm,
                data,
                ids,
                topk_weights,
                experts=experts,
                layout="rank",
                max_tokens=max(tokens, ceil_div(capacity, comm.size)) if capacity else None,
                capacity=capacity or None,
                scales=scales,
                outputs=("rank_offsets",) if topk_idx is None else ("ids", "weights", "rank_offsets"),
                stream=transfer.stream,
                sms=sms,
            )
            transfer.keep(got.rows, got.scales, got.ids, got.weights, got.rank_offsets)
        counts = [round_up(count, alignment) for count in counts or got.host_counts or ()]
        return rows_of(got), got.ids, got.weights, counts, Handle(got), overlap_of(transfer, async_finish)

    def _exchange_counts(self, sent: Tensor, sms: int) -> list[int]:
        """Without ids only the caller knows the experts' counts, so each goes to its expert as a token."""
        comm, experts = self._comm(), sent.shape[0]
        got = dispatch(
            comm,
            sent.unsqueeze(1),
            torch.arange(experts, device=self._device).unsqueeze(1),
            experts=experts,
            layout="masked",
            max_tokens=experts,
            capacity=comm.size,
            zero_unused=True,
            outputs=(),
            sms=sms,
        )
        return got.rows.sum((1, 2)).tolist()

    @collective(rows="x")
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
        plan = check_handle(handle, Handle, "dispatch").plan
        sms, biases = self._sms(config), bias_pair(bias)
        inputs = x, topk_weights, *biases
        transfer = self._transfer(previous_event, async_finish, allocate_on_comm_stream, *inputs)
        if topk_weights is not None:
            topk_weights = check_tensor("topk_weights", topk_weights, self._device, (None, None), FLOAT32)
        weights = None
        with transfer, _Earlier() as earlier:
            x = fit_rows("x", x, plan, handle._used_rows, transfer)
            if topk_weights is not None:
                topk_weights = fit_rows("topk_weights", topk_weights, plan, handle._used_rows, transfer)
            with earlier.put_off():
                out = combine(x, plan, weighted=False, bias=biases, stream=transfer.stream, sms=sms)
                transfer.keep(x, *biases, out)
            if topk_weights is not None:
                # Every rank's value of a slot counts, not just its owner's, so these travel as rows.
                weights = combine(topk_weights, plan, weighted=False, stream=transfer.stream, sms=sms)
                transfer.keep(topk_weights, weights)
        return out, weights, overlap_of(transfer, async_finish)


class _Earlier:
    """What a call finds after it has run must not cut short the next, which peers wait for."""

    def __init__(self) -> None:
        self._error: DataError | None = None

    @contextlib.contextmanager
    def put_off(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            self._error = error

    def __enter__(self) -> "_Earlier":
        return self

    def __exit__(self, *error: object) -> None:
        if self._error is not None and error[0] is None:
            raise self._error


def _rank_ids(in_rank: Tensor) -> Tensor:
    """Ids that route as the mask says, when each rank is one expert."""
    ranks = in_rank.shape[1]
    ids = torch.where(in_rank, torch.arange(ranks, dtype=torch.int32, device=in_rank.device), -1)
    if ranks <= MAX_TOPK:
        return ids
    if (in_rank.sum(1) > MAX_TOPK).any():
        raise ArgumentError(f"is_token_in_rank sends a token to more than {MAX_TOPK} ranks")
    return ids.topk(MAX_TOPK).values
