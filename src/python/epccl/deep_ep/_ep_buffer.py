"""DeepEP 2.5's EPBuffer and BufferAllocator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import ArgumentError, Error, Group, MemoryPool, Replicas
from ..checks import before_creation, check_count, check_tensor
from ._arguments import round_up
from ._base import Bias, Rows, bias_pair, check_handle, collective, overlap_of
from ._elastic import ElasticBuffer
from ._elastic_handle import EPHandle
from ._events import Event, EventOverlap
from ._replicas import replicas_of


def get_num_allocation_alignment() -> int:
    return 2 << 20


def get_num_rdma_alignment() -> int:
    return 64


def get_num_tma_alignment() -> int:
    return 32


class BufferAllocator:
    """Hands out meta tensors, which the EPBuffer that is built from it turns into real ones."""

    def __init__(self) -> None:
        self.alignment = get_num_allocation_alignment()
        self.allocations: list[tuple[Tensor, int]] = []  # with their offsets
        self.num_bytes = 0
        self.materialized = False

    def _check_open(self) -> None:
        if self.materialized:
            raise Error("this allocator's tensors have been materialised already")

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self._check_open()
        placeholder = torch.empty(shape, dtype=dtype, device="meta")
        self.allocations.append((placeholder, self.num_bytes))
        self.num_bytes += round_up(placeholder.nbytes, self.alignment)
        return placeholder

    def materialize(self, storage: Tensor) -> None:
        self._check_open()
        check_tensor("storage", storage, storage.device, (self.num_bytes,), (torch.uint8,))
        for placeholder, start in self.allocations:
            memory = storage[start : start + placeholder.nbytes]
            torch.utils.swap_tensors(placeholder, memory.view(placeholder.dtype).view(placeholder.shape))
        self.materialized = True


class EPBuffer(ElasticBuffer):
    """ElasticBuffer under the name and arguments of DeepEP 2.5."""

    def __init__(
        self,
        group: Group,
        num_bytes: int | None = None,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        lb_allocation_plan_or_num_bytes: BufferAllocator | int = 0,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int | None = None,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: int = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        plan = lb_allocation_plan_or_num_bytes
        with before_creation(group):
            if isinstance(plan, BufferAllocator):
                plan._check_open()
                self.num_lb_bytes = plan.num_bytes
            else:
                self.num_lb_bytes = check_count("lb_allocation_plan_or_num_bytes", plan, 0, 2**63)
        super().__init__(
            *(
                group,
                num_bytes,
                0,
                num_max_tokens_per_rank,
                hidden,
                num_topk,
                use_fp8_dispatch,
                deterministic,
            ),
            *(allow_hybrid_mode, allow_multiple_reduction, prefer_overlap_with_compute, 0, num_allocated_qps),
            *(num_cpu_timeout_secs, num_gpu_timeout_secs, explicitly_destroy),
        )
        if isinstance(plan, BufferAllocator):
            pool = MemoryPool(self._comm(), plan.num_bytes)
            plan.materialize(pool.empty((plan.num_bytes,), torch.uint8).zero_())

    def print_memory_usage(self) -> None:
        print(f"rank {self.rank_idx}: {self._comm().workspace_bytes} bytes of workspace")

    def barrier(
        self,
        wait_comm_stream: bool = True,
        with_cpu_sync: bool = False,
        sequential: bool = True,
        context_idx: int | None = None,
    ) -> None:
        super().barrier(wait_comm_stream, with_cpu_sync)

    def dispatch(  # type: ignore[override]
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
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = False,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:  # noqa: ANN401
        """With `defer_epilogue` it gives only an event, whose first wait gives the other results."""
        if defer_epilogue:
            self._check_deferral(async_with_compute_stream)
        # fmt: off
        results = super().dispatch(
            x, topk_idx, topk_weights, cumulative_local_expert_recv_stats, num_experts,
            num_max_tokens_per_rank, expert_alignment, num_sms, num_qps, previous_event, None,
            async_with_compute_stream, allocate_on_comm_stream, handle, do_handle_copy, do_cpu_sync,
            do_expand, do_zero_padding, use_tma_aligned_col_major_sf,
        )
        # fmt: on
        if not defer_epilogue:
            return results
        values, event = results[:-1], results[-1]
        event.register_hook_after_wait(lambda: values)
        return event

    def combine(  # type: ignore[override]
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:  # noqa: ANN401
        """With `defer_epilogue` it gives an event, whose first wait adds `bias` and gives the results."""
        late = self._check_deferral(async_with_compute_stream, x, handle, bias) if defer_epilogue else []
        out, weights, event = super().combine(
            *(
                x,
                handle,
                topk_weights,
                None if defer_epilogue else bias,
                num_sms,
                num_qps,
                previous_event,
                None,
            ),
            *(async_with_compute_stream, allocate_on_comm_stream),
        )
        return _defer_biases(event, out, weights, late) if defer_epilogue else (out, weights, event)

    @collective()
    def _check_deferral(
        self, asynchronous: bool, x: Tensor | None = None, handle: EPHandle | None = None, bias: Bias = None
    ) -> list[Tensor]:
        """Gives the biases."""
        if not asynchronous:
            raise ArgumentError("defer_epilogue needs async_with_compute_stream")
        biases = []
        for one in bias_pair(bias):
            if one is not None:
                rows = check_tensor("x", x, self._device, (None, None))
                shape = check_handle(handle, EPHandle, "a dispatch")._plan.tokens, rows.shape[1]
                # The check would wait for a pending collective, which the epilogue is there to put off.
                pending = hasattr(one, "trigger_wait")
                fits = pending and (one.shape, one.dtype, one.device) == (shape, rows.dtype, rows.device)
                biases.append(one if fits else check_tensor("bias", one, self._device, shape, (rows.dtype,)))
        return biases

    @collective(owned="expert_weights", spare="redundant_expert_weights")
    def lb_prefetch_weights(
        self,
        redundant_expert_weights: Tensor | Sequence[Tensor],
        expert_weights: Tensor | Sequence[Tensor],
        redundancy_mapping: Tensor,
        num_sms: int = 0,
        previous_event: Event | None = None,
    ) -> EventOverlap:
        """Copies experts into the spare places of their node's ranks, as the mapping says."""
        tensors = expert_weights, redundant_expert_weights
        return self._move(Replicas.copy_weights, *tensors, redundancy_mapping, num_sms, previous_event)

    @collective(owned="expert_grads", spare="redundant_expert_grads")
    def lb_reduce_grads(
        self,
        redundant_expert_grads: Tensor,
        expert_grads: Tensor,
        redundancy_mapping: Tensor,
        num_sms: int = 0,
        previous_event: Event | None = None,
    ) -> EventOverlap:
        """Adds the replicas' gradients to their owners', in a fixed order."""
        tensors = expert_grads, redundant_expert_grads
        return self._move(Replicas.add_gradients, *tensors, redundancy_mapping, num_sms, previous_event)

    def _move(
        self,
        call: Callable[..., None],
        owned: Tensor | Sequence[Tensor],
        spare: Tensor | Sequence[Tensor],
        mapping: Tensor,
        sms: int,
        previous_event: Event | None,
    ) -> EventOverlap:
        tensors = [
            each for given in (owned, spare) for each in (given if isinstance(given, Sequence) else [given])
        ]
        with self._transfer(previous_event, True, True, mapping, *tensors) as transfer:
            transfer.keep(mapping, *tensors)
            call(replicas_of(self._comm(), owned, mapping, check_count("num_sms", sms)), owned, spare)
        return overlap_of(transfer, True)

    def lb_get_theoretical_num_sms(self) -> int:
        """The library's default budget, as for dispatch and combine."""
        return self.get_theoretical_num_sms(0, 0)


def _defer_biases(
    event: EventOverlap, out: Tensor, weights: Tensor | None, biases: list[Tensor]
) -> EventOverlap:
    @torch.no_grad()
    def finish() -> tuple[Tensor, Tensor | None]:
        if biases:
            out.add_(biases[0] if len(biases) == 1 else biases[0].float() + biases[1])
        return out, weights

    event.register_hook_after_wait(finish)
    return event
