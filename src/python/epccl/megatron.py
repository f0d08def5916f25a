"""A Megatron-Core MoE layer whose tokens travel through epccl, straight into the order of their experts."""

from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import torch
from megatron.core.transformer.moe import moe_layer
from megatron.core.transformer.moe.moe_utils import get_align_size_for_quantization
from megatron.core.transformer.moe.token_dispatcher import MoEFlexTokenDispatcher, MoETokenDispatcher
from torch import Tensor

from . import ArgumentError, Plan, combine, communicator, dispatch, from_routing_map

__all__ = ["MoELayer", "use_epccl"]

Megatrons = Any  # one of its objects

# Each has padded or fixed shapes of its own, or another dispatcher's buffers.
_UNSUPPORTED = (
    "moe_pad_expert_input_to_capacity",
    "moe_expert_rank_capacity_factor",
    "moe_virtual_expert_load_balance",
    "moe_megakernel_backend",
    "overlap_moe_expert_parallel_comm",
)


class _Manager:
    """What MoEFlexTokenDispatcher asks of a back end. Megatron's experts apply the weights that arrive."""

    def __init__(self, group: Megatrons, experts: int, topk: int, config: Megatrons) -> None:
        self._comm, self._experts, self._topk = communicator(group), experts, topk
        self._alignment = get_align_size_for_quantization(config) or 1
        self._sms = config.moe_flex_dispatcher_num_sms or 0
        self._plan: Plan | None = None
        self.token_indices: Any = None
        self.token_probs: Any = None
        self.dispatched_probs: Tensor | None = None

    def setup_metadata(self, routing_map: Tensor, probs: Tensor, **unused: object) -> None:
        routing_map, probs = routing_map.flatten(1), probs.flatten(1)
        if routing_map.dtype == torch.bool:
            self.token_indices, self.token_probs = from_routing_map(routing_map, probs, topk=self._topk)
        else:
            self.token_indices = routing_map.long()
            self.token_probs = probs.gather(1, self.token_indices.clamp(min=0))

    def dispatch(self, hidden_states: Tensor, *unused: bool) -> Tensor:
        got = dispatch(
            *(self._comm, hidden_states, self.token_indices, self.token_probs),
            experts=self._experts,
            alignment=self._alignment,
            outputs=("weights",),
            sms=self._sms,
        )
        assert got.host_counts is not None
        counts = torch.tensor(got.host_counts, device="cpu")
        self._counts = counts + -counts % self._alignment
        self._plan, self.dispatched_probs = got.plan, got.weights
        return got.rows

    def get_permuted_hidden_states_by_experts(self, hidden_states: Tensor) -> tuple[Tensor, Tensor | None]:
        return hidden_states, self.dispatched_probs

    def get_number_of_tokens_per_expert(self) -> Tensor:
        return self._counts

    def get_restored_hidden_states_by_experts(self, hidden_states: Tensor) -> Tensor:
        return hidden_states

    def combine(self, hidden_states: Tensor, *unused: bool) -> Tensor:
        plan, self._plan = self._plan, None
        self.token_indices = self.token_probs = self.dispatched_probs = None
        return combine(hidden_states, plan, weighted=False)  # type: ignore[arg-type]

    def wrap_layer_input(self, hidden_states: Tensor) -> Tensor:
        return hidden_states

    def finalize_layer_output(self, output: Tensor) -> Tensor:
        return output


class _Dispatcher(MoEFlexTokenDispatcher):  # type: ignore[misc]
    def __init__(self, layer: Megatrons, groups: Megatrons) -> None:
        MoETokenDispatcher.__init__(
            self, layer.config, groups
        )  # its parent's would build one of its back ends
        self.num_local_experts = layer.num_local_experts
        self.local_expert_indices = layer.local_expert_indices
        # Each rank of an expert's tensor-parallel group counts as an expert.
        experts, topk = (
            self.tp_size * layer.config.num_moe_experts,
            self.tp_size * layer.config.moe_router_topk,
        )
        self._comm_manager = _Manager(self.tp_ep_group, experts, topk, layer.config)
        self.cudagraph_attrs = ["_comm_manager.token_probs", "_comm_manager.token_indices"]


class MoELayer(moe_layer.MoELayer):  # type: ignore[misc]
    """Megatron's layer, with its arguments and checkpoints. Its dispatcher type must be "alltoall"."""

    def __init__(
        self,
        config: Megatrons,
        submodules: Megatrons = None,
        layer_number: int | None = None,
        pg_collection: Megatrons = None,
        *args: object,
        **keywords: object,
    ) -> None:
        if config.moe_token_dispatcher_type != "alltoall":
            raise ArgumentError(
                "config.moe_token_dispatcher_type must be 'alltoall', which epccl then replaces"
            )
        for name in _UNSUPPORTED:
            if getattr(config, name):
                raise ArgumentError(
                    f"config.{name} is set; for that, use Megatron's back ends on epccl.deep_ep"
                )
        groups = moe_layer.get_default_pg_collection() if pg_collection is None else pg_collection
        super().__init__(config, submodules, layer_number, groups, *args, **keywords)
        self.token_dispatcher = _Dispatcher(self, groups)
        if self.use_shared_expert and self.shared_expert_overlap:
            self.token_dispatcher.set_shared_experts(self.shared_experts)


def use_epccl(spec: Megatrons) -> Megatrons:
    """Gives the spec of a block, a layer or an MLP, with each MoE layer in it changed to epccl's in place."""
    changed, count = _change(spec)
    if count == 0:
        raise ArgumentError("spec has no MoE layer")
    return changed


def _change(spec: Megatrons) -> tuple[Megatrons, int]:
    kinds = moe_layer.MoELayer, MoELayer
    if isinstance(spec, partial) and spec.func in kinds:
        return partial(MoELayer, *spec.args, **spec.keywords), 1
    if getattr(spec, "module", None) in kinds:
        spec.module = MoELayer
        return spec, 1
    count = 0
    if isinstance(spec, list):
        for index, item in enumerate(spec):
            spec[index], found = _change(item)
            count += found
    elif is_dataclass(spec) and not isinstance(spec, type):
        for field in fields(spec):
            value, found = _change(getattr(spec, field.name))
            if found:
                setattr(spec, field.name, value)
            count += found
    return spec, count
