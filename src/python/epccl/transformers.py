"""Shards a Mixture-of-Experts model of Hugging Face transformers over a group."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from transformers import AutoModelForCausalLM
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from . import ArgumentError, Communicator, Dispatched, communicator
from ._checks import ceil_div
from ._communicator import tell_peers
from ._layer import GEMM_ALIGNMENT, grouped_matmul, run_layer

__all__ = ["from_pretrained"]

Experts = Any  # a module of transformers with `use_experts_implementation`
_PARAMETERS = {f"{name}_proj{suffix}" for name in ("gate_up", "up", "down") for suffix in ("", "_bias")}
_OWN_OPTIONS = "device_map", "quantization_config", "tp_plan", "distributed_config", "experts_implementation"


@dataclass
class _Sharding:
    comm: Communicator
    max_tokens: int | None
    average_gradients: bool


def _is_experts(module: object) -> bool:
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def _shard_placeholders(mesh: DeviceMesh, parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """transformers builds a model on the meta device, and then reads only this rank's part of a DTensor."""
    if module is None or not _is_experts(module):
        return
    for key, whole in list(module.named_parameters()):
        if key not in _PARAMETERS:
            raise ArgumentError(
                f"the experts have {key}, as quantised ones do; epccl shards only plain experts"
            )
        if not isinstance(whole, DTensor):
            each = ceil_div(len(whole), mesh.size())
            if each * (mesh.size() - 1) >= len(whole):  # which transformers cannot load
                raise ArgumentError(
                    f"group has {mesh.size()} ranks, and {each} experts each leave none for the last"
                )
            part = whole.detach()[mesh.get_local_rank() * each :][:each]
            sharded = DTensor.from_local(part, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())
            setattr(module, key, nn.Parameter(sharded, whole.requires_grad))


def from_pretrained(
    name: str,
    group: dist.ProcessGroup | DeviceMesh | None = None,
    *,
    model_class: Any = AutoModelForCausalLM,  # noqa: ANN401
    max_tokens: int | None = None,
    average_gradients: bool = True,
    **options: Any,  # noqa: ANN401
) -> Any:  # noqa: ANN401
    """Loads a model onto the communicator's device, reading only this rank's experts. Collective.

    Every other parameter is whole on each rank, and ranks may have different batches. All must run the model
    together, so give `generate` the argument `synced_gpus=True`.

    Args:
        name: a model on the hub, or a folder.
        max_tokens: the most tokens of any rank in one forward pass. With it the host never waits.
        average_gradients: as in `epccl.nn.ExpertParallel`.
        options: for `model_class.from_pretrained`.
    """
    comm = communicator(group)
    try:
        return _load(name, group, model_class, _Sharding(comm, max_tokens, average_gradients), options)
    except Exception as error:
        tell_peers(comm, error)
        raise


def _load(
    name: str,
    group: dist.ProcessGroup | DeviceMesh | None,
    model_class: Any,  # noqa: ANN401
    sharding: _Sharding,
    options: dict[str, Any],
) -> Any:  # noqa: ANN401
    for option in _OWN_OPTIONS:
        if options.get(option) is not None:
            raise ArgumentError(f"{option} cannot be given, since epccl places and runs the experts")
    comm = sharding.comm
    ranks = group.get_group() if isinstance(group, DeviceMesh) else group or dist.group.WORLD
    if not isinstance(ranks, dist.ProcessGroup):
        raise ArgumentError(f"group must be a process group or a mesh, not {type(group).__name__}")
    shard = partial(_shard_placeholders, DeviceMesh.from_group(ranks, "cpu"))
    with nn.modules.module.register_module_module_registration_hook(shard):
        model = model_class.from_pretrained(name, **options)

    layers = [module for module in model.modules() if _is_experts(module)]
    if not layers:
        raise ArgumentError(f"{name} has no experts that transformers lets a library run")
    for layer in layers:
        experts = len(layer.down_proj)
        for key, sharded in list(layer.named_parameters()):
            if not isinstance(sharded, DTensor):
                raise ArgumentError(f"{name} replaces its experts as it loads, as quantised models do")
            # A copy, or it would keep the whole checkpoint mapped.
            local = sharded.detach().to_local().to(comm.device, copy=True)
            setattr(layer, key, nn.Parameter(local, sharded.requires_grad))
        layer.epccl_sharding, layer.epccl_experts = sharding, experts
        # torch.chunk's split, which is not epccl's own where the experts do not divide.
        placement = torch.arange(experts, dtype=torch.int32) if experts % comm.size else None
        layer.register_buffer("epccl_placement", placement, persistent=False)
    model.set_experts_implementation("epccl")
    return model.to(comm.device)


def _project(layer: Experts, name: str, rows: Tensor, got: Dispatched) -> Tensor:
    matrices = getattr(layer, name)
    rows = grouped_matmul(
        rows.to(matrices.dtype), matrices if layer.is_transposed else matrices.mT, got.offsets
    )
    if not layer.has_bias:
        return rows
    # Rows without an expert, which may hold anything, add their gradients to a bias of their own.
    biases = nn.functional.pad(getattr(layer, f"{name}_bias"), (0, 0, 0, 1))
    return rows + biases[got.ids]


def _run_experts(layer: Experts, got: Dispatched) -> Tensor:
    if layer.has_gate:
        inner = layer._apply_gate(_project(layer, "gate_up_proj", got.rows, got))
    else:
        inner = layer.act_fn(_project(layer, "up_proj", got.rows, got))
    return _project(layer, "down_proj", inner, got).to(got.rows.dtype)


def _forward(layer: Experts, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    sharding = layer.epccl_sharding
    return run_layer(
        *(sharding.comm, hidden_states, top_k_index, top_k_weights),
        partial(_run_experts, layer),
        layer.training,
        sharding.average_gradients,
        experts=layer.epccl_experts,
        alignment=GEMM_ALIGNMENT,
        max_tokens=sharding.max_tokens,
        zero_unused=False,
        placement=layer.epccl_placement,
        outputs=("ids", "offsets") if layer.has_bias else ("offsets",),
    )


ALL_EXPERTS_FUNCTIONS.register("epccl", _forward)
