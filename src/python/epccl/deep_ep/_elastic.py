"""DeepEP V2's ElasticBuffer."""

import torch
from torch import Tensor

from .. import _calls, _groups, _native
from .._calls import Combine, Dispatch, Routing, round_up
from .._checks import (
    FLOAT32,
    INT32,
    check_alignment,
    check_count,
    check_experts,
    check_ids,
    check_output,
    check_tensor,
)
from .._communicator import Communicator
from .._groups import Group
from .._native import ArgumentError
from .._streams import Transfer
from ._base import (
    Bias,
    BufferBase,
    Rows,
    add_rows,
    check_handle,
    get_logical_domain_size,
    get_physical_domain_size,
    left_out,
    overlap_of,
)
from ._config import NOMINAL_BYTES
from ._elastic_handle import EPHandle
from ._events import Event, EventHandle, EventOverlap, cuda_event

_FEWEST_SMS = 4


class ElasticBuffer(BufferBase):
    """Creating one is collective. No size limits what it can carry, and it is always deterministic."""

    def __init__(
        self,
        group: Group,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: int = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        if num_cpu_bytes:
            raise NotImplementedError("epccl.deep_ep has no CPU memory (num_cpu_bytes), which Engram uses")
        group = _groups.resolve(group)
        comm = Communicator(group, timeout=max(num_cpu_timeout_secs, num_gpu_timeout_secs))
        super().__init__(group, comm, explicitly_destroy)
        self.rank_idx = comm.rank
        self.num_ranks = comm.size
        self.num_bytes = NOMINAL_BYTES if num_bytes is None else num_bytes
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.num_allocated_qps = num_allocated_qps or 1
        self.deterministic = deterministic
        self.allow_hybrid_mode = allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_rdma_ranks, self.num_nvlink_ranks = self.get_physical_domain_size()
        self.num_scaleout_ranks, self.num_scaleup_ranks = self.get_logical_domain_size()
        self.scaleout_rank_idx, self.scaleup_rank_idx = divmod(comm.rank, self.num_scaleup_ranks)

    @staticmethod
    def get_buffer_size_hint(
        group: Group,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        return NOMINAL_BYTES

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_physical_domain_size(self) -> tuple[int, int]:
        return get_physical_domain_size(self.group)

    def get_logical_domain_size(self) -> tuple[int, int]:
        return get_logical_domain_size(self.group, self.allow_hybrid_mode)

    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = 200,
        sm_write_gbs: float = 50,
    ) -> int:
        """The library's default budget."""
        return max(_FEWEST_SMS, self._comm().sms // 2 * 2)

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return self.num_allocated_qps

    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        synchronize = with_cpu_sync and self._device.type == "cuda"
        if synchronize:
            torch.cuda.synchronize(self._device)
        with self._transfer(None, False, False) if use_comm_stream else Transfer(self._device) as transfer:
            _calls.barrier(transfer, self._comm())
        if synchronize:
            torch.cuda.synchronize(self._device)
            self._comm().check()

    def dispatch(
        self,
        x: Rows,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event | None = None,
        previous_event_before_epilogue: Event | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        """Gives a row for each (token, rank), or with `do_expand` for each slot. Gaps are always zeroed."""
        comm = self._comm()
        data, scales = self._check_x(x, None if handle is None else _tokens_of(handle))
        tokens = data.shape[0]
        sms = check_count("num_sms", num_sms)
        if handle is None:
            ids = check_ids("topk_idx", topk_idx, self._device, tokens)
            most = (
                self.num_max_tokens_per_rank if num_max_tokens_per_rank is None else num_max_tokens_per_rank
            )
            most = check_count("num_max_tokens_per_rank", most, tokens)
            geometry = self._geometry(
                _native.EXPERT_MAJOR if do_expand else _native.RANK_MAJOR,
                check_experts("num_experts", num_experts),
                ids.shape[1],
                1 if expert_alignment is None else check_alignment("expert_alignment", expert_alignment),
                direct=int(not self.allow_hybrid_mode),
            )
        else:
            if topk_idx is not None or do_cpu_sync:
                raise ArgumentError("topk_idx and do_cpu_sync cannot be given with a handle")
            _check_same(
                handle,
                num_experts=num_experts,
                num_max_tokens_per_rank=num_max_tokens_per_rank,
                expert_alignment=expert_alignment,
                do_expand=bool(do_expand),
            )
            ids, geometry = handle.topk_idx, handle._routing.geometry
        if topk_weights is not None:
            check_tensor("topk_weights", topk_weights, self._device, (tokens, geometry.topk), FLOAT32)
        stats = cumulative_local_expert_recv_stats
        if stats is not None:
            name = "cumulative_local_expert_recv_stats"
            check_output(name, stats, self._device, (geometry.local_experts,), INT32)
        gate = cuda_event("previous_event_before_epilogue", previous_event_before_epilogue)

        with self._transfer(previous_event, async_with_compute_stream, allocate_on_comm_stream) as transfer:
            if handle is not None:
                call = Dispatch(transfer, handle._routing, sms, _native.REUSE_ROUTING)
            else:
                if do_cpu_sync is None or do_cpu_sync:
                    counts = _calls.count(transfer, comm, geometry, ids, None, sms)
                else:
                    pairs = comm.size * most
                    expanded = geometry.layout == _native.EXPERT_MAJOR
                    counts = _calls.Counts(_deep_ep_rows(geometry, pairs) if expanded else pairs, pairs, [])
                call = Dispatch(
                    transfer, Routing(transfer, comm, geometry, tokens, counts.pairs, counts.capacity), sms
                )
                call.route(ids)
            received = add_rows(call, data, scales, bool(use_tma_aligned_col_major_sf))
            received_ids = None if do_expand else call.ids(ids.dtype)
            weights = None if topk_weights is None else call.weights(topk_weights)
            transfer.wait(gate)
            if handle is not None:
                call.run()
            else:
                handle = self._run_fresh(call, counts.per_expert, ids, most, bool(do_handle_copy))
                handle.num_sms = sms or self.get_theoretical_num_sms(geometry.experts, geometry.topk)
            if stats is not None:
                transfer.follow()
                transfer.keep(stats).add_(transfer.keep(handle.num_unaligned_recv_tokens_per_expert))
        if transfer.event is not None:
            handle._unfinished_on = self._stream
        return received, received_ids, weights, handle, overlap_of(transfer, async_with_compute_stream)

    def _run_fresh(
        self, call: Dispatch, host_counts: list[int], ids: Tensor, most_tokens: int, copy_ids: bool
    ) -> EPHandle:
        """Runs a dispatch that routes, with the outputs that a handle needs."""
        transfer, routing = call.transfer, call.routing
        geometry = routing.geometry
        alignment = geometry.alignment
        expanded = geometry.layout == _native.EXPERT_MAJOR
        if copy_ids:
            ids = transfer.keep(ids.clone())
        counts, offsets, rank_offsets = call.counts(), call.offsets(), call.rank_offsets()
        source_ranks, source_tokens = call.sources()
        call.run()

        expert_sums, rank_sums = offsets[1:], rank_offsets[1:]
        if alignment > 1:
            transfer.follow()
            if expanded:
                expert_sums = transfer.keep(offsets[:-1] + counts)
            else:
                aligned = (counts + (alignment - 1)) // alignment * alignment
                expert_sums = transfer.keep(aligned.cumsum(0, dtype=torch.int32))
        if self.num_scaleout_ranks > 1:
            transfer.follow()
            per_rail = rank_offsets.diff().view(self.num_scaleout_ranks, -1).sum(0)
            rank_sums = transfer.keep(per_rail.cumsum(0, dtype=torch.int32))

        aligned_counts = [round_up(count, alignment) for count in host_counts]
        return EPHandle(
            do_expand=expanded,
            num_experts=geometry.experts,
            expert_alignment=alignment,
            num_max_tokens_per_rank=most_tokens,
            num_sms=0,
            topk_idx=ids,
            num_recv_tokens=routing.pairs,
            num_expanded_tokens=sum(aligned_counts)
            if host_counts
            else _deep_ep_rows(geometry, routing.pairs),
            num_recv_tokens_per_expert_list=aligned_counts,
            psum_num_recv_tokens_per_scaleup_rank=rank_sums,
            psum_num_recv_tokens_per_expert=expert_sums,
            num_unaligned_recv_tokens_per_expert=counts,
            _routing=routing,
            _source_ranks=source_ranks,
            _source_tokens=source_tokens,
            _unfinished_on=None,
        )

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event | None = None,
        previous_event_before_epilogue: Event | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Sums each token's rows, unweighted, and brings each slot's `topk_weights` home."""
        routing = check_handle(handle, EPHandle, "ElasticBuffer.dispatch")._routing
        sms = check_count("num_sms", num_sms) or handle.num_sms
        biases = self._check_biases(bias, routing, self._check_received("x", x, routing))
        if topk_weights is not None:
            width = () if handle.do_expand else (routing.geometry.topk,)
            self._check_received("topk_weights", topk_weights, routing, width, FLOAT32)
        gate = cuda_event("previous_event_before_epilogue", previous_event_before_epilogue)
        with self._transfer(previous_event, async_with_compute_stream, allocate_on_comm_stream) as transfer:
            transfer.wait(gate)
            call = Combine(transfer, routing, sms)
            out = call.rows(x)
            call.biases(*biases)
            weights = None if topk_weights is None else call.slot_values(topk_weights)
            call.run()
        return out, weights, overlap_of(transfer, async_with_compute_stream)

    get_engram_storage_size_hint = engram_write = engram_fetch = left_out("Engram")
    get_pp_buffer_size_hint = pp_set_config = pp_send = pp_recv = left_out("pipeline sends and receives")
    get_agrs_num_max_session_bytes = get_agrs_buffer_size_hint = agrs_set_config = left_out("all-gather")
    create_agrs_session = destroy_agrs_session = agrs_new_session = left_out("all-gather")
    agrs_get_inplace_tensor = all_gather = left_out("all-gather")


def _deep_ep_rows(geometry: _calls.Geometry, pairs: int) -> int:
    """The expanded rows that DeepEP allocates without counts: its callers' shape, never below our worst."""
    slots = pairs * min(geometry.topk, geometry.local_experts)
    return round_up(slots + geometry.local_experts * (geometry.alignment - 1), geometry.alignment)


def _tokens_of(handle: object) -> int:
    return check_handle(handle, EPHandle, "ElasticBuffer.dispatch")._routing.tokens


def _check_same(handle: EPHandle, **given: int | None) -> None:
    for name, value in given.items():
        if value is not None and value != getattr(handle, name):
            raise ArgumentError(f"{name} is {value}, but the handle has {getattr(handle, name)}")
