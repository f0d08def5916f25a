"""torchtitan's RoutedExperts, with epccl's dispatcher and with its own two on the drop-in."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

import epccl
import torch
import torch.distributed as dist
import torch_remat as remat
import torchtitan
from batches import DEVICE, RANK, RANKS
from epccl.torchtitan import TokenDispatcher
from torch import Tensor
from torch._library import opaque_object
from torch.distributed.device_mesh import DeviceMesh
from torchtitan.distributed.spmd_types import set_spmd_meshes
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts, token_dispatcher
from training import EXPERTS, TOKENS, TOPK, Reference, assert_close

# This release is written for PyTorch 2.15, which has this name, and more that the package of transforms
# imports.
opaque_object.CustomClassBase = opaque_object.OpaqueBase
sys.modules["torchtitan.config.transform"] = package = ModuleType("torchtitan.config.transform")
package.__path__ = [str(Path(torchtitan.__file__).parent / "config/transform")]
Transform = importlib.import_module("torchtitan.config.transform.token_dispatcher").TokenDispatcherTransform

deepep, hybridep = (
    importlib.import_module(f"torchtitan.distributed.deepep.{name}") for name in ("deepep", "hybridep")
)
if DEVICE.type == "cpu":  # its ops are registered for CUDA alone
    deepep._lib.impl("dispatch", deepep._dispatch_op_impl, "CPU")
    deepep._lib.impl("combine", deepep._combine_op_impl, "CPU")
    for op in (
        hybridep._dispatch_impl,
        hybridep._combine_impl,
        hybridep._dispatch_bwd_impl,
        hybridep._combine_bwd_impl,
    ):
        op.register_kernel("cpu", op._init_fn)


def dispatchers(tokens: int) -> dict[str, object]:
    bound, hybrid = dict(num_max_tokens_per_rank=tokens), token_dispatcher.HybridEPTokenDispatcher
    return {
        "epccl": Transform(dispatcher=TokenDispatcher),
        "epccl, fixed": Transform(
            dispatcher=TokenDispatcher, kwargs=dict(max_tokens=tokens, pad_multiple=16)
        ),
        "deepep": Transform(dispatcher=token_dispatcher.DeepEPTokenDispatcher, **bound),
        "hybridep": Transform(dispatcher=hybrid, **bound),
        "hybridep, fixed": Transform(
            dispatcher=hybrid, kwargs=dict(non_blocking_capacity_factor=1.5, pad_multiple=8), **bound
        ),
    }


def make_experts(transform: object, gate_up: Tensor, down: Tensor, topk: int) -> RoutedExperts:
    """From all experts' weights."""
    experts, hidden, inner = down.shape
    config = RoutedExperts.Config(
        w13=GroupedLinear.Config(group_size=experts, in_features=hidden, out_features=inner, num_linears=2),
        w2=GroupedLinear.Config(group_size=experts, in_features=inner, out_features=hidden),
        token_dispatcher=token_dispatcher.LocalTokenDispatcher.Config(num_experts=experts, top_k=topk),
    )
    layer = transform.transform(config).build()
    for linear, whole in (layer.w13, gate_up), (layer.w2, down):
        linear.weight = torch.nn.Parameter(whole.detach().chunk(RANKS)[RANK].to(DEVICE))
    layer.configure_remat_regions(save_patterns=["w13.*"])
    layer.token_dispatcher.init_buffer()
    return layer


def make_mesh() -> DeviceMesh:
    made = DeviceMesh.from_group(dist.new_group(), DEVICE.type, mesh_dim_names=("ep",))
    set_spmd_meshes(dense_mesh=made, sparse_mesh=made, dense_sp_enabled=False)
    return made


def test_both_passes(nodes: int) -> None:
    reference, mesh, transforms = Reference(), make_mesh(), dispatchers(TOKENS)
    for name, checkpointed in [*((name, False) for name in transforms), ("epccl", True)]:
        layer = make_experts(transforms[name], reference.gate_up, reference.down, TOPK)
        x, router = reference.own_x(), reference.router.detach().to(DEVICE).requires_grad_()

        def block(x: Tensor, layer: RoutedExperts = layer, router: Tensor = router) -> Tensor:
            scores, ids = (x @ router.T).topk(TOPK)
            return layer(x.bfloat16(), scores.softmax(1), ids, ids.flatten().bincount(minlength=EXPERTS))

        reference.check(
            x, remat.checkpoint()(block)(x) if checkpointed else block(x), 0.03
        )  # it works in BF16
        router_grad = router.grad.cpu()
        dist.all_reduce(router_grad)
        assert_close(router_grad, reference.router.grad, 0.03)
        assert_close(layer.w13.weight.grad, reference.gate_up.grad.chunk(RANKS)[RANK], 0.03)
        assert_close(layer.w2.weight.grad, reference.down.grad.chunk(RANKS)[RANK], 0.03)
    assert (
        epccl.communicator(mesh).nodes
        == deepep._buffer.runtime.nodes
        == hybridep._buffer.runtime.nodes
        == nodes
    )
