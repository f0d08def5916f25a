"""The HybridEPBuffer of DeepEP's hybrid-ep branch."""

from types import SimpleNamespace

import torch
from torch import Tensor

from .. import (
    MAX_TOPK,
    ArgumentError,
    Communicator,
    Dispatched,
    Group,
    all_to_all,
    combine,
    dispatch,
    from_routing_map,
    redispatch,
)
from ..checks import check_count, check_tensor
from ._arguments import FLOAT32, ID_TYPES, ceil_div, check_multiple, check_num_experts
from ._base import BufferBase, LeftOut, check_handle, collective, fit_rows
from ._transfers import ON_CURRENT_STREAM

_MAP_TOPK = 32  # where the host may not look at a routing map; more would take slower kernels


def _scatter(ids: Tensor, values: Tensor, experts: int) -> Tensor:
    """[T, E], from [T, K]."""
    dense = values.new_zeros(len(ids), experts + 1)  # the last column takes unrouted slots
    return dense.scatter_add_(1, torch.where((ids < 0) | (ids > experts), experts, ids), values)[
        :, :-1
    ].contiguous()


def indices_to_map(
    topk_idx: Tensor, topk_weights: Tensor | None, num_of_tokens: int, num_of_experts: int
) -> tuple[Tensor, Tensor | None]:
    """The dense routing map, and the dense weights."""
    ids = topk_idx.long().view(num_of_tokens, topk_idx.shape[-1])
    routing_map = _scatter(ids, torch.ones_like(ids, dtype=torch.int32), num_of_experts) > 0
    return routing_map, None if topk_weights is None else _scatter(
        ids, topk_weights.view_as(ids), num_of_experts
    )


class HybridHandle:
    """A routing. Of HybridEP's tuple it has the last item: int32 [1], which is not 0 if rows were dropped."""

    def __init__(self, got: Dispatched, ids: Tensor, counts: Tensor, idle_rank: bool) -> None:
        # torchtitan gives no `probs` on a rank without rows, so then every combine carries some.
        self._always_carries = idle_rank and got.weights is not None
        self._plan, self._ids, self._counts = got.plan, ids, counts
        self._offsets, self._demand = got.offsets, got.demand

    def __getitem__(self, index: int) -> Tensor:
        if index != -1:
            raise IndexError("a handle has only its last item")
        return (self._demand > self._plan.capacity).int().view(1)

    def _used_rows(self) -> Tensor:
        return self._offsets[-1]


class HybridEPBuffer(BufferBase):
    """Creating one is collective. No size limits what it can carry. Calls run on the current stream."""

    def __init__(
        self,
        group: Group,
        hidden_dim: int,
        max_num_of_tokens_per_rank: int,
        num_local_experts: int,
        use_fp8: bool = False,
        num_sms_dispatch_api: int | None = None,
        num_sms_combine_api: int | None = None,
        num_sms_preprocessing_api: int | None = None,
        num_blocks_permute: int | None = None,
        num_blocks_unpermute: int | None = None,
        load_cached_kernels: bool = False,
        use_shared_buffer: bool = True,
        enable_custom_allgather: bool = False,
    ) -> None:
        comm = Communicator(group)
        super().__init__(group, comm, explicitly_destroy=True)
        self.rank, self.group_size, self.use_fp8 = comm.rank, comm.size, use_fp8
        self._dispatch_sms, self._combine_sms = num_sms_dispatch_api or 0, num_sms_combine_api or 0
        self._config = SimpleNamespace(
            hidden_dim=hidden_dim,
            max_num_of_tokens_per_rank=max_num_of_tokens_per_rank,
            num_of_experts_per_rank=num_local_experts,
        )
        self.configurer = SimpleNamespace(buffer_config=self._config)

    @collective(x="hidden", ids="topk_idx", weights="topk_weights", scales="scaling_factor")
    def dispatch_with_permute(
        self,
        *,
        hidden: Tensor,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        num_of_experts_per_rank: int | None = None,
        num_of_experts: int | None = None,
        use_fp8: bool | None = None,
        routing_map: Tensor | None = None,
        probs: Tensor | None = None,
        scaling_factor: Tensor | None = None,
        num_permuted_tokens: int | None = None,
        pad_multiple: int | None = None,
        handle: HybridHandle | None = None,
        non_blocking: bool = False,
        fuse_permute_dispatch: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor, HybridHandle]:
        """Gives rows in the order of their experts, their weights and scales, padded counts and a handle."""
        comm = self._comm()
        hidden = check_tensor("hidden", hidden, self._device, (None, None))
        if handle is not None:
            plan = check_handle(handle, HybridHandle, "dispatch_with_permute")._plan
            weights = self._weights(handle._ids, topk_weights, probs, plan.experts)
            got = redispatch(
                hidden, plan, weights, scales=scaling_factor, drop_overflow=True, outputs=("weights",)
            )
            return got.rows, got.weights, got.scales, handle._counts, handle

        local = (
            self._config.num_of_experts_per_rank
            if num_of_experts_per_rank is None
            else num_of_experts_per_rank
        )
        experts = check_num_experts(
            "num_of_experts", comm.size * local if num_of_experts is None else num_of_experts
        )
        alignment = check_multiple("pad_multiple", pad_multiple or 1)
        if non_blocking and num_permuted_tokens is None:
            raise ArgumentError("non_blocking needs num_permuted_tokens")
        capacity = (
            None if num_permuted_tokens is None else check_count("num_permuted_tokens", num_permuted_tokens)
        )
        idle_rank = False
        if topk_idx is not None:
            types = *ID_TYPES, torch.int16
            ids = check_tensor("topk_idx", topk_idx, self._device, (len(hidden), None), types).to(
                torch.int64, copy=True
            )
        else:
            shape = len(hidden), experts
            routing_map = check_tensor("routing_map", routing_map, self._device, shape, (torch.bool,))
            if probs is not None:  # before the exchange below
                probs = check_tensor("probs", probs, self._device, shape, FLOAT32)
            topk, idle_rank = (min(experts, _MAP_TOPK), False) if non_blocking else self._survey(routing_map)
            ids, topk_weights = from_routing_map(routing_map, topk=topk)[0], None

        most = self._config.max_num_of_tokens_per_rank = max(
            self._config.max_num_of_tokens_per_rank, len(hidden)
        )
        got = dispatch(
            *(comm, hidden, ids, self._weights(ids, topk_weights, probs, experts)),
            experts=experts,
            alignment=alignment,
            max_tokens=None if capacity is None else max(most, ceil_div(capacity, comm.size)),
            capacity=capacity,
            drop_overflow=True,
            scales=scaling_factor,
            outputs=("weights", "offsets", "demand"),
            sms=self._dispatch_sms,
        )
        if got.host_counts is not None:
            padded = [count + -count % alignment for count in got.host_counts]
            counts = torch.tensor(padded, device="cpu", pin_memory=hidden.is_cuda)
        else:
            counts = got.offsets.diff().to(self._device if non_blocking else "cpu", torch.int64)
        return got.rows, got.weights, got.scales, counts, HybridHandle(got, ids, counts, idle_rank)

    def _survey(self, routing_map: Tensor) -> tuple[int, bool]:
        """The most experts of any rank's token, and whether there is a rank that no token goes to."""
        comm = self._comm()
        own_most = torch.nn.functional.pad(routing_map.sum(1), (0, 1), value=1).amax(0, keepdim=True)
        own = torch.cat((own_most, routing_map.any(0))).repeat(comm.size, 1)
        everyone = all_to_all(comm, own, own.new_ones(comm.size), capacity=comm.size)[0]
        most, *used = everyone.amax(0).tolist()
        if most > MAX_TOPK:
            raise ArgumentError(f"routing_map sends a token to {most} experts; the most is {MAX_TOPK}")
        held = (comm.local_experts(len(used), rank) for rank in range(comm.size))
        return most, not all(any(used[experts.start : experts.stop]) for experts in held)

    def _weights(
        self, ids: Tensor, given: Tensor | None, probs: Tensor | None, experts: int
    ) -> Tensor | None:
        if probs is None:
            return given
        probs = check_tensor("probs", probs, self._device, (len(ids), experts), FLOAT32)
        return probs.gather(1, ids.clamp(0, experts - 1))

    @collective(rows="hidden", slot_values="probs")
    def combine_with_unpermute(
        self,
        *,
        hidden: Tensor,
        probs: Tensor | None = None,
        handle: HybridHandle | None = None,
        pad_multiple: int | None = None,
        fuse_unpermute_combine: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Sums each token's rows, unweighted, and brings `probs` home to their places in [T, E]."""
        handle = check_handle(handle, HybridHandle, "dispatch_with_permute")
        plan, home = handle._plan, None
        hidden = fit_rows("hidden", hidden, plan, handle._used_rows, ON_CURRENT_STREAM)
        wanted = probs is not None or plan.capacity == 0
        if probs is None and handle._always_carries:
            probs = torch.zeros(plan.capacity, dtype=torch.float32, device=self._device)
        if probs is not None:
            probs = fit_rows("probs", probs, plan, handle._used_rows, ON_CURRENT_STREAM)
            home = torch.empty(plan.tokens, plan.topk, dtype=torch.float32, device=self._device)
        out = combine(
            hidden, plan, weighted=False, slot_values=probs, slot_values_out=home, sms=self._combine_sms
        )
        return out, None if home is None or not wanted else _scatter(handle._ids, home, plan.experts)

    dispatch = combine = LeftOut("HybridEP calls without a permutation; ElasticBuffer has that layout")
