"""The low-latency mode of DeepEP V1's Buffer."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from typing import Literal

import torch
from torch import Tensor

from .. import ArgumentError, Communicator, Counters, Dispatched, Error, Plan, RemoteError, combine, dispatch
from ..checks import check_count, check_output, check_tensor
from ._arguments import INT32, ceil_div, check_num_experts
from ._base import (
    BufferBase,
    Rows,
    add_counts,
    check_handle,
    checked_weights,
    collective,
    overlap_of,
    rows_of,
)
from ._events import EventOverlap
from ._transfers import ON_CURRENT_STREAM, Transfer

Hook = Callable[[], None]

_DECODE_SMS = 32  # DeepEP takes the whole GPU here, so nothing is waiting for them
_OVERLAP_SMS = 3  # what SGLang's GEMM leaves free on Hopper
_SECONDS_TO_RETURN = 30  # for a stalled rank whose process still answers


class LowLatencyHandle:
    """A routing, which can be indexed as DeepEP's (src_info, layout_range, M, H, E)."""

    __slots__ = ("_counts", "_hidden", "_sources", "combine_buffer", "plan")

    def __init__(self, got: Dispatched, hidden: int) -> None:
        self.plan = got.plan
        self.combine_buffer: Tensor | None = None
        self._hidden = hidden
        self._counts = got.counts
        self._sources = got.sources

    def __len__(self) -> int:
        return 5

    def __iter__(self) -> Iterator[Tensor | int]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Tensor | int:
        plan = self.plan
        index = range(len(self))[index]
        if index < 2:
            return self._layout_range() if index else self._sources[1]
        return (plan.capacity // plan.comm.size, self._hidden, plan.experts)[index - 2]

    def _layout_range(self) -> Tensor:
        """[L, R]: each source's first row and count. Made when asked for, since frameworks never do."""
        size, device = self.plan.comm.size, self._counts.device
        used = torch.arange(self.plan.capacity, device=device) < self._counts.unsqueeze(1)
        bounds = torch.arange(size + 1, dtype=torch.int32, device=device).repeat(len(used), 1)
        starts = torch.searchsorted(torch.where(used, self._sources[0], size), bounds)
        return starts[:, :-1] << 32 | starts.diff()


class LowLatencyMode(BufferBase):
    enable_shrink: bool
    _decode_sms: int | None = None

    def _low_latency_sms(self) -> int:
        if self._decode_sms is None:
            self._decode_sms = 0 if os.environ.get("EPCCL_SMS", "").strip() else _DECODE_SMS
        return self._decode_sms

    def _low_latency_transfer(self, async_finish: bool, return_recv_hook: bool) -> Transfer:
        if not async_finish:
            return ON_CURRENT_STREAM
        if return_recv_hook:
            raise ArgumentError("async_finish and return_recv_hook exclude each other")
        return self._transfer(None, True, False)

    @collective(
        ids="topk_idx",
        experts="num_experts",
        max_tokens="num_max_dispatch_tokens_per_rank",
        global_scale="x_global_scale",
        **{"counters.wait_ns": "dispatch_wait_recv_cost_stats"},
    )
    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_nvfp4: bool = False,
        x_global_scale: Tensor | None = None,
        use_ue8m0_for_sf: bool = False,
    ) -> tuple[Rows, Tensor, LowLatencyHandle, EventOverlap, Hook | None]:
        """Gives [L, R * M, H] and each expert's count, without a wait on the host.

        With `use_nvfp4`, the rows and their swizzled scales are views in which the expert comes last.
        """
        comm = self._comm()
        if getattr(x, "ndim", None) != 2:
            check_tensor("x", x, self._device, (None, None))
        if num_max_dispatch_tokens_per_rank is None:
            raise ArgumentError("num_max_dispatch_tokens_per_rank must be an integer, not None")
        if use_fp8 and use_ue8m0 and not round_scale:
            raise ArgumentError("use_ue8m0 needs round_scale")
        quantize: Literal["fp8_per_128", "nvfp4"] | None = "fp8_per_128" if use_fp8 else None
        scale_format: Literal["float32", "power_of_two", "ue8m0"]
        scale_format = "float32" if not round_scale else "ue8m0" if use_ue8m0 else "power_of_two"
        global_scale = None
        if use_nvfp4:
            if use_fp8:
                raise ArgumentError("use_nvfp4 needs use_fp8=False")
            quantize, scale_format = "nvfp4", "power_of_two" if use_ue8m0_for_sf else "float32"
            global_scale = None if use_ue8m0_for_sf else _first_of(x_global_scale)
        stats, waits = cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats
        if stats is not None:
            shape = (ceil_div(check_num_experts("num_experts", num_experts), comm.size),)
            stats = check_output("cumulative_local_expert_recv_stats", stats, self._device, shape, INT32)

        with self._low_latency_transfer(async_finish, return_recv_hook) as transfer:
            got = dispatch(
                comm,
                x,
                topk_idx,
                experts=num_experts,
                layout="masked",
                max_tokens=num_max_dispatch_tokens_per_rank,
                quantize=quantize,
                scale_format=scale_format,
                global_scale=global_scale,
                column_major_scales=not use_nvfp4,
                swizzle_scales=bool(use_nvfp4),
                direct=True,
                outputs=("counts", "sources"),
                counters=None if waits is None else Counters(wait_ns=waits),
                split=return_recv_hook,
                stream=transfer.stream,
                sms=self._low_latency_sms(),
            )
            hook = None
            if return_recv_hook:
                hook = got.plan.complete if stats is None else _counting_hook(got.plan, stats, got.counts)
            elif stats is not None:
                transfer.follow()
                transfer.keep(stats, got.counts)
                add_counts(stats, got.counts)
        rows = _experts_last(got) if use_nvfp4 else rows_of(got)
        return rows, got.counts, LowLatencyHandle(got, x.shape[1]), overlap_of(transfer, async_finish), hook

    @collective(rows="x", weights="topk_weights", **{"counters.wait_ns": "combine_wait_recv_cost_stats"})
    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        *,
        overlap: bool = False,
        packed_recv_count: Tensor | None = None,
        comp_signal: Tensor | None = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int | None = None,
        src_signals: Tensor | None = None,
        src_signal_expect_value: int = 0,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """The weighted sum of each token's rows. `topk_idx` must be what the dispatch was given.

        With `overlap`, a GEMM on another stream is still writing `x`. It raises either `comp_signal`, for
        each block of `block_m` rows, or `src_signals`, for each expert. The handle knows `packed_recv_count`.
        """
        plan = check_handle(handle, LowLatencyHandle, "low_latency_dispatch").plan
        if zero_copy:
            if handle.combine_buffer is None:
                raise ArgumentError("zero_copy needs get_next_low_latency_combine_buffer(handle) first")
            x = handle.combine_buffer
        slots = plan.tokens, plan.topk
        if getattr(topk_idx, "shape", None) != slots:
            check_tensor("topk_idx", topk_idx, self._device, slots)
        if topk_weights is None:
            raise ArgumentError("topk_weights must be a tensor, not None")
        waits = combine_wait_recv_cost_stats
        signals, target, rows, sms = None, 1, 0, None
        if overlap:
            if (comp_signal is None) == (src_signals is None):
                raise ArgumentError("overlap needs either comp_signal or src_signals")
            if src_signals is None:
                rows, target = check_count("block_m", block_m, 1), check_count("threshold", threshold, 1)
                blocks = ceil_div(plan.capacity, rows)
                signals = _signals("comp_signal", comp_signal, plan, plan.local_experts, blocks)
                sms = _OVERLAP_SMS
            else:
                target = check_count("src_signal_expect_value", src_signal_expect_value, 1)
                signals = _signals("src_signals", src_signals, plan, plan.local_experts)
            if num_sms is not None:
                sms = check_count("num_sms", num_sms, 1)
        # Across nodes a first half would send nothing, since the weights must reach the experts first.
        split = return_recv_hook and not (overlap and plan.comm.nodes > 1)

        with self._low_latency_transfer(async_finish, return_recv_hook) as transfer:
            out = combine(
                x,
                plan,
                weighted=True,
                weights=checked_weights(topk_weights),
                counters=None if waits is None else Counters(wait_ns=waits),
                row_counters=signals,
                counter_target=target,
                counter_rows=rows,
                out=out,
                split=split,
                stream=transfer.stream,
                sms=sms,
            )
        hook = plan.complete if split else _do_nothing if return_recv_hook else None
        return out, overlap_of(transfer, async_finish), hook

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> Tensor:
        """What this handle's combines read with `zero_copy`. Any other tensor costs no copy either."""
        plan = check_handle(handle, LowLatencyHandle, "low_latency_dispatch").plan
        shape = plan.local_experts, plan.capacity, handle._hidden
        handle.combine_buffer = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        return handle.combine_buffer

    @collective()
    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """There is nothing to clean. With `enable_shrink` it is a barrier, which masks who stays away."""
        if self.enable_shrink:
            self._comm().barrier()

    def _masks(self) -> Communicator:
        if not self.enable_shrink:
            raise Error("masks need a buffer made with enable_shrink=True")
        return self._comm()

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        self._masks().set_mask(check_count("rank_to_mask", rank_to_mask, 0, self._comm().size - 1), mask)

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        shape = (self._comm().size,)
        self._masks().get_mask(check_output("mask_status", mask_status, self._device, shape, INT32))

    def low_latency_clean_mask_buffer(self) -> None:
        """If any rank is evicted, this is collective, and lets in those that make this call too."""
        comm = self._masks()
        with contextlib.suppress(RemoteError):  # this rank is one of them
            comm.set_mask(None, False)
            is_captured = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
            if is_captured or not comm.get_mask().any():
                return
        comm.admit(_SECONDS_TO_RETURN)


def _counting_hook(plan: Plan, stats: Tensor, counts: Tensor) -> Hook:
    stream = torch.cuda.current_stream(stats.device) if stats.is_cuda else None

    def hook() -> None:
        plan.complete()
        with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
            add_counts(stats, counts)

    return hook


def _do_nothing() -> None:
    pass


def _first_of(scales: Tensor | None) -> Tensor | None:
    """Servers pass one for each expert, all equal."""
    return scales[(0,) * scales.ndim] if isinstance(scales, Tensor) and scales.numel() > 0 else scales


def _experts_last(got: Dispatched) -> Rows:
    """The views that FlashInfer's grouped GEMM for NVFP4 takes."""
    assert got.scales is not None
    experts, rows, scales = got.scales.shape
    blocks = got.scales.view(torch.float8_e4m3fn).view(experts, rows // 128, scales // 4, 32, 4, 4)
    return got.rows.permute(1, 2, 0), blocks.permute(3, 4, 1, 5, 2, 0)


def _signals(name: str, given: object, plan: Plan, *shape: int) -> Tensor:
    """SGLang sizes these for the smallest blocks, so only the first may be in use."""
    any_shape = (None,) * getattr(given, "ndim", 1)
    signals = check_tensor(name, given, plan.comm.device, any_shape, (torch.int32, torch.uint32))
    count = math.prod(shape)
    if signals.numel() < count or not signals.is_contiguous():
        raise ArgumentError(f"{name} must be contiguous, with at least {count} elements")
    return signals.view(torch.int32).view(-1)[:count].view(shape)
