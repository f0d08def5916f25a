"""The low-latency mode of DeepEP V1's Buffer."""

import contextlib
import os
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .. import _calls, _native
from .._calls import Combine, Dispatch, Routing
from .._checks import (
    FLOAT32,
    INT32,
    INT64,
    QUANTIZABLE_TYPES,
    SUMMABLE_TYPES,
    check_count,
    check_experts,
    check_ids,
    check_output,
    check_tensor,
)
from .._communicator import Communicator
from .._groups import Group, rank_and_size
from .._native import ArgumentError, Error
from .._streams import Transfer
from ._base import BufferBase, Rows, check_handle, overlap_of
from ._events import EventOverlap

Hook = Callable[[], None]

_DECODE_SMS = 32  # DeepEP takes the whole GPU here, so nothing is waiting for them


def size_hint(tokens: int, hidden: int, ranks: int) -> int:
    """In each bank of a split combine, any rank may hold a BF16 row for each token."""
    row_bytes = _native.staged_row_bytes(check_count("hidden", hidden) * torch.bfloat16.itemsize)
    return _calls.round_up(_native.BANKS * ranks * tokens * row_bytes, 2 << 20)


class SplitCommunicator(Communicator):
    """One with room for the first halves of split calls, as `size_hint` reckons it, and perhaps masks."""

    def __init__(self, group: Group, split_bytes: int, masking: bool) -> None:
        tiles = _calls.ceil_div(split_bytes, _native.BANKS * rank_and_size(group)[1] * _native.MAX_TILE_BYTES)
        self._split_tiles = min(tiles, _native.MAX_MAILBOX_DEPTH)
        self._masking = masking
        super().__init__(group)

    def _config(self) -> _native.Config:
        config = _native.Config()
        config.split_tokens = self._split_tiles
        config.split_row_bytes = _native.MAX_TILE_BYTES
        config.masking = int(bool(self._masking))
        return config


class LowLatencyHandle:
    """A routing, which can be indexed as DeepEP's (src_info, layout_range, M, H, E)."""

    __slots__ = ("_counts", "_hidden", "_ranks", "_tokens", "combine_buffer", "routing")

    def __init__(self, routing: Routing, hidden: int, counts: Tensor, ranks: Tensor, tokens: Tensor) -> None:
        self.routing = routing
        self.combine_buffer: Tensor | None = None
        self._hidden = hidden
        self._counts = counts
        self._ranks = ranks
        self._tokens = tokens

    def __len__(self) -> int:
        return 5

    def __iter__(self) -> Iterator[Tensor | int]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Tensor | int:
        routing = self.routing
        index = range(len(self))[index]
        if index < 2:
            return self._layout_range() if index else self._tokens
        return (routing.capacity // routing.comm.size, self._hidden, routing.geometry.experts)[index - 2]

    def _layout_range(self) -> Tensor:
        """[L, R]: each source's first row and count. Made when asked for, since frameworks never do."""
        size, device = self.routing.comm.size, self._ranks.device
        used = torch.arange(self.routing.capacity, device=device) < self._counts.unsqueeze(1)
        bounds = torch.arange(size + 1, dtype=torch.int32, device=device).repeat(len(used), 1)
        starts = torch.searchsorted(torch.where(used, self._ranks, size), bounds)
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
            return Transfer(self._device)
        if return_recv_hook:
            raise ArgumentError("async_finish and return_recv_hook exclude each other")
        return self._transfer(None, True, False)

    def _add_wait_stats(self, call: Dispatch | Combine, name: str, stats: Tensor | None) -> None:
        if stats is not None:
            check_output(name, stats, self._device, (call.routing.comm.size,), INT64)
            call.outputs.wait_nanoseconds = call.transfer.keep(stats)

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
        **fork_options: object,
    ) -> tuple[Rows, Tensor, LowLatencyHandle, EventOverlap, Hook | None]:
        """Gives [L, R * M, H] and each expert's count, without a wait on the host."""
        if fork_options:
            _refuse_fork_options(fork_options, ("use_nvfp4", "x_global_scale"))
        comm = self._comm()
        check_tensor("x", x, self._device, (None, None), QUANTIZABLE_TYPES if use_fp8 else None)
        tokens, hidden = x.shape
        topk = check_ids("topk_idx", topk_idx, self._device, tokens).shape[1]
        most = check_count("num_max_dispatch_tokens_per_rank", num_max_dispatch_tokens_per_rank, tokens)
        geometry = self._geometry(_native.MASKED, check_experts("num_experts", num_experts), topk, direct=1)
        if use_fp8 and use_ue8m0 and not round_scale:
            raise ArgumentError("use_ue8m0 needs round_scale")
        stats = cumulative_local_expert_recv_stats
        if stats is not None:
            name = "cumulative_local_expert_recv_stats"
            check_output(name, stats, self._device, (geometry.local_experts,), INT32)

        with self._low_latency_transfer(async_finish, return_recv_hook) as transfer:
            routing = Routing(transfer, comm, geometry, tokens, comm.size * most, comm.size * most, most)
            call = Dispatch(transfer, routing, self._low_latency_sms())
            call.route(topk_idx)
            received: Rows
            if use_fp8:
                rounded = _native.SCALE_PACKED_UE8M0 if use_ue8m0 else _native.SCALE_POWER_OF_TWO
                scale_format = rounded if round_scale else _native.SCALE_FLOAT32
                received = call.quantized(x, _native.FP8_PER_128, scale_format, column_major=True)
            else:
                received = call.rows(x)
            counts = call.counts()
            handle = LowLatencyHandle(routing, hidden, counts, *call.sources())
            self._add_wait_stats(call, "dispatch_wait_recv_cost_stats", dispatch_wait_recv_cost_stats)
            accumulate = None if stats is None else lambda: transfer.keep(stats).add_(counts)
            hook = _launch(call, return_recv_hook, accumulate)
        return received, counts, handle, overlap_of(transfer, async_finish), hook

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
        **fork_options: object,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """The weighted sum of each token's rows. `topk_idx` must be what the dispatch was given."""
        if fork_options:
            _refuse_fork_options(fork_options, _COMBINE_FORK_OPTIONS)
        routing = check_handle(handle, LowLatencyHandle, "low_latency_dispatch").routing
        if zero_copy:
            if handle.combine_buffer is None:
                raise ArgumentError("zero_copy needs get_next_low_latency_combine_buffer(handle) first")
            x = handle.combine_buffer
        geometry = routing.geometry
        check_tensor("x", x, self._device, (geometry.local_experts, routing.capacity, None), SUMMABLE_TYPES)
        slots = routing.tokens, geometry.topk
        check_tensor("topk_idx", topk_idx, self._device, slots)
        check_tensor("topk_weights", topk_weights, self._device, slots, FLOAT32)
        if out is not None:
            check_output("out", out, self._device, (routing.tokens, x.shape[2]), (x.dtype,))

        with self._low_latency_transfer(async_finish, return_recv_hook) as transfer:
            call = Combine(transfer, routing, self._low_latency_sms())
            out = call.rows(x, out)
            call.token_weights(topk_weights)
            self._add_wait_stats(call, "combine_wait_recv_cost_stats", combine_wait_recv_cost_stats)
            hook = _launch(call, return_recv_hook, None)
        return out, overlap_of(transfer, async_finish), hook

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> Tensor:
        """What this handle's combines read with `zero_copy`. Any other tensor costs no copy either."""
        routing = check_handle(handle, LowLatencyHandle, "low_latency_dispatch").routing
        shape = routing.geometry.local_experts, routing.capacity, handle._hidden
        handle.combine_buffer = Transfer(self._device).empty(shape, torch.bfloat16)
        return handle.combine_buffer

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """There is nothing to clean. With `enable_shrink` it is a barrier, which masks who stays away."""
        if self.enable_shrink:
            _calls.barrier(Transfer(self._device), self._comm())

    def _masks(self) -> _native.Comm:
        if not self.enable_shrink:
            raise Error("masks need a buffer made with enable_shrink=True")
        return self._comm()._native

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        rank = check_count("rank_to_mask", rank_to_mask, 0, self._comm().size - 1)
        self._masks().set_mask(rank, int(bool(mask)), Transfer(self._device).begin())

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        check_output("mask_status", mask_status, self._device, (self._comm().size,), INT32)
        self._masks().get_mask(mask_status, Transfer(self._device).begin())

    def low_latency_clean_mask_buffer(self) -> None:
        self._masks().set_mask(-1, 0, Transfer(self._device).begin())


def _launch(call: Dispatch | Combine, split: bool, afterwards: Callable[[], object] | None) -> Hook | None:
    """Runs the call, or its first half and returns the second. `afterwards` follows it on its stream."""
    transfer = call.transfer
    if not split:
        call.run()
        if afterwards is not None:
            transfer.follow()
            afterwards()
        return None

    call.inputs.flags |= _native.SPLIT
    on_gpu = transfer.device.type == "cuda"
    stream = torch.cuda.current_stream(transfer.device) if on_gpu and afterwards is not None else None
    try:
        call.run(check=False)
    except ArgumentError:
        if not on_gpu:  # the CPU engine reports a bad id with the call half done, and no hook will end it
            with contextlib.suppress(Error):
                call.routing.complete(transfer.begin())
        raise

    open_transfers = call.routing.comm._open_transfers
    open_transfers.add(transfer)

    def hook() -> None:
        open_transfers.discard(transfer)
        call.routing.complete(transfer.begin())
        if afterwards is not None:
            with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
                afterwards()
        transfer.tensors.clear()

    return hook


_COMBINE_FORK_OPTIONS = (
    "overlap",
    "src_signals",
    "src_signal_expect_value",
    "packed_recv_count",
    "comp_signal",
    "block_m",
    "threshold",
    "num_sms",
)
# The others only tune what these switch on.
_FORK_SWITCHES = ("use_nvfp4", "overlap")


def _refuse_fork_options(given: dict[str, object], known: tuple[str, ...]) -> None:
    for name, value in given.items():
        if name not in known:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if name in _FORK_SWITCHES and value:
            raise NotImplementedError(f"epccl.deep_ep has no {name}, which belongs to a fork of DeepEP")
