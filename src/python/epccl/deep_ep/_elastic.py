"""DeepEP V2's ElasticBuffer."""

import torch
from torch import Tensor

from .. import ArgumentError, Communicator, Group, combine, dispatch, redispatch
from ..checks import before_creation, check_count, check_output, check_tensor
from ._arguments import INT32, check_multiple, check_num_experts
from ._base import (
    Bias,
    BufferBase,
    LeftOut,
    Rows,
    add_counts,
    bias_pair,
    check_handle,
    checked_weights,
    collective,
    fit_rows,
    get_logical_domain_size,
    get_physical_domain_size,
    overlap_of,
    rows_of,
    split_rows,
)
from ._config import NOMINAL_BYTES
from ._elastic_handle import EPHandle, expanded_rows
from ._events import Event, EventHandle, EventOverlap, cuda_event
from ._transfers import ON_CURRENT_STREAM

_EXPANDED_OUTPUTS = "weights", "counts", "offsets", "rank_offsets", "sources"
_UNEXPANDED_OUTPUTS = "ids", *_EXPANDED_OUTPUTS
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
        with before_creation(group):
            if num_cpu_bytes:
                raise NotImplementedError("epccl.deep_ep has no CPU memory (num_cpu_bytes) for Engram")
            timeout = max(num_cpu_timeout_secs, num_gpu_timeout_secs)
        comm = Communicator(group, timeout=timeout)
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

    @collective()
    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        synchronize = with_cpu_sync and self._device.type == "cuda"
        if synchronize:
            torch.cuda.synchronize(self._device)
        with self._transfer(None, False, False) if use_comm_stream else ON_CURRENT_STREAM as transfer:
            transfer.follow()
            self._comm().barrier()
        if synchronize:
            torch.cuda.synchronize(self._device)
            self._comm().check()

    @collective(ids="topk_idx", weights="topk_weights", scales="x[1]", experts="num_experts", sms="num_sms")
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
        data, scales = split_rows(x)
        topk_weights = checked_weights(topk_weights)
        if handle is None:
            if getattr(topk_idx, "ndim", None) != 2:
                check_tensor("topk_idx", topk_idx, self._device, (None, None))
            assert topk_idx is not None
            tokens, topk = topk_idx.shape
            most = (
                self.num_max_tokens_per_rank if num_max_tokens_per_rank is None else num_max_tokens_per_rank
            )
            most = check_count("num_max_tokens_per_rank", most, tokens)
            experts = check_num_experts("num_experts", num_experts)
            alignment = (
                1 if expert_alignment is None else check_multiple("expert_alignment", expert_alignment)
            )
        else:
            check_handle(handle, EPHandle, "a dispatch")
            if topk_idx is not None or do_cpu_sync:
                raise ArgumentError("topk_idx and do_cpu_sync cannot be given with a handle")
            _check_same(
                handle,
                num_experts=num_experts,
                num_max_tokens_per_rank=num_max_tokens_per_rank,
                expert_alignment=expert_alignment,
                do_expand=bool(do_expand),
            )
            experts = handle.num_experts
        local, stats = -(-experts // comm.size), cumulative_local_expert_recv_stats
        if stats is not None:
            stats = check_output("cumulative_local_expert_recv_stats", stats, self._device, (local,), INT32)
        gate = _gate(previous_event_before_epilogue)

        inputs = data, scales, topk_idx, topk_weights
        with self._transfer(
            previous_event, async_with_compute_stream, allocate_on_comm_stream, *inputs
        ) as transfer:
            if gate is not None:
                transfer.wait(gate)
            if handle is not None:
                got = redispatch(
                    data,
                    handle._plan,
                    topk_weights,
                    scales=scales,
                    column_major_scales=use_tma_aligned_col_major_sf,
                    outputs=("weights",) if do_expand else ("ids", "weights"),
                    stream=transfer.stream,
                    sms=num_sms,
                )
            else:
                fixed = not (do_cpu_sync is None or do_cpu_sync)
                capacity = (
                    expanded_rows(comm.size * most, topk, local, alignment) if fixed and do_expand else None
                )
                got = dispatch(
                    comm,
                    data,
                    topk_idx,  # type: ignore[arg-type]
                    topk_weights,
                    experts=experts,
                    layout="expert" if do_expand else "rank",
                    alignment=alignment,
                    max_tokens=most if fixed else None,
                    capacity=capacity,
                    scales=scales,
                    column_major_scales=use_tma_aligned_col_major_sf,
                    direct=not self.allow_hybrid_mode,
                    outputs=_EXPANDED_OUTPUTS if do_expand else _UNEXPANDED_OUTPUTS,
                    stream=transfer.stream,
                    sms=num_sms,
                )
                sms = num_sms or self.get_theoretical_num_sms(experts, topk)
                ids = None if do_handle_copy else topk_idx
                handle = EPHandle(got, alignment, most, sms, self.num_scaleout_ranks, ids, topk_idx.dtype)  # type: ignore[union-attr]
                if handle._captured:
                    transfer.follow()
                    transfer.keep(*handle._make_in_graph(topk_idx if do_handle_copy else None))
            if stats is not None:
                transfer.follow()
                add_counts(stats, handle.num_unaligned_recv_tokens_per_expert)
            if transfer.stream is not None:
                transfer.keep(data, scales, topk_idx, topk_weights, stats, *vars(got).values())
                transfer.keep(handle.num_unaligned_recv_tokens_per_expert)
        if transfer.event is not None and topk_idx is not None:
            handle._end = transfer.event
        return rows_of(got), got.ids, got.weights, handle, overlap_of(transfer, async_with_compute_stream)

    @collective(rows="x", slot_values="topk_weights", sms="num_sms")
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
        plan = check_handle(handle, EPHandle, "a dispatch")._plan
        biases, gate = bias_pair(bias), _gate(previous_event_before_epilogue)
        inputs = x, topk_weights, *biases
        with self._transfer(
            previous_event, async_with_compute_stream, allocate_on_comm_stream, *inputs
        ) as transfer:
            if gate is not None:
                transfer.wait(gate)
            x, weights = fit_rows("x", x, plan, handle._used_rows, transfer), None
            if topk_weights is not None:
                topk_weights = fit_rows("topk_weights", topk_weights, plan, handle._used_rows, transfer)
                weights = torch.empty(plan.tokens, plan.topk, dtype=torch.float32, device=self._device)
            out = combine(
                x,
                plan,
                weighted=False,
                bias=biases,
                slot_values=topk_weights,
                slot_values_out=weights,
                stream=transfer.stream,
                sms=num_sms or handle.num_sms,
            )
            if transfer.stream is not None:
                transfer.keep(x, topk_weights, *biases, out, weights)
        return out, weights, overlap_of(transfer, async_with_compute_stream)

    get_engram_storage_size_hint = engram_write = engram_fetch = LeftOut("Engram")
    get_pp_buffer_size_hint = pp_set_config = pp_send = pp_recv = LeftOut("pipeline sends and receives")
    get_agrs_num_max_session_bytes = get_agrs_buffer_size_hint = agrs_set_config = LeftOut("all-gather")
    create_agrs_session = destroy_agrs_session = agrs_new_session = LeftOut("all-gather")
    agrs_get_inplace_tensor = all_gather = LeftOut("all-gather")


def _gate(event: Event | None) -> torch.cuda.Event | None:
    return None if event is None else cuda_event("previous_event_before_epilogue", event)


def _check_same(handle: EPHandle, **given: int | None) -> None:
    for name, value in given.items():
        if value is not None and value != getattr(handle, name):
            raise ArgumentError(f"{name} is {value}, but the handle has {getattr(handle, name)}")
