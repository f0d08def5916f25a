"""torchtitan's RoutedExperts and MoE, with epccl's dispatcher and with its own two on the drop-in."""

from for_torchtitan import Transform, deepep, hybridep

# isort: split
import epccl
import pytest
import torch
import torch.distributed as dist
import torch_remat as remat
from batches import DEVICE, RANK, RANKS
from epccl.torchtitan import TokenDispatcher
from examples import run_for_framework
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torchtitan.distributed.spmd_types import set_current_spmd_mesh, set_spmd_meshes
from torchtitan.models.common.activation import Softmax
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.linear.hi_mid_lo_linear import HiMidLoLinear
from torchtitan.models.common.moe import MoE, RoutedExperts, TokenChoiceTopKRouter, token_dispatcher
from training import EXPERTS, HIDDEN, INNER, TOKENS, TOPK, Reference, assert_close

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


def configure_experts(experts: int, hidden: int, inner: int, topk: int) -> RoutedExperts.Config:
    return RoutedExperts.Config(
        w13=GroupedLinear.Config(group_size=experts, in_features=hidden, out_features=inner, num_linears=2),
        w2=GroupedLinear.Config(group_size=experts, in_features=inner, out_features=hidden),
        token_dispatcher=token_dispatcher.LocalTokenDispatcher.Config(num_experts=experts, top_k=topk),
    )


def make_experts(transform: object, gate_up: Tensor, down: Tensor, topk: int) -> RoutedExperts:
    """From all experts' weights."""
    return load_experts(transform.transform(configure_experts(*down.shape, topk)).build(), gate_up, down)


def load_experts(layer: RoutedExperts, gate_up: Tensor, down: Tensor) -> RoutedExperts:
    for linear, whole in (layer.w13, gate_up), (layer.w2, down):
        linear.weight = torch.nn.Parameter(whole.detach().chunk(RANKS)[RANK].to(DEVICE))
    layer.configure_remat_regions(save_patterns=["w13.*"])
    layer.token_dispatcher.init_buffer()
    return layer


def make_mesh() -> DeviceMesh:
    made = DeviceMesh.from_group(dist.new_group(), DEVICE.type, mesh_dim_names=("ep",))
    set_spmd_meshes(dense_mesh=made, sparse_mesh=made, dense_sp_enabled=False)
    return made


def check_parameters(reference: Reference, router: Tensor, experts: RoutedExperts) -> None:
    router_grad = router.grad.float().cpu()
    dist.all_reduce(router_grad)
    assert_close(router_grad, reference.router.grad, 0.03)
    assert_close(experts.w13.weight.grad, reference.gate_up.grad.chunk(RANKS)[RANK], 0.03)
    assert_close(experts.w2.weight.grad, reference.down.grad.chunk(RANKS)[RANK], 0.03)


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
        check_parameters(reference, router, layer)
    assert (
        epccl.communicator(mesh).nodes
        == deepep._buffer.runtime.nodes
        == hybridep._buffer.runtime.nodes
        == nodes
    )


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_whole_layer_with_tensor_parallelism(nodes: int, sequence_parallel: bool) -> None:
    """Two pairs of ranks share their tokens, and the experts lie on all four."""
    reference, experts = Reference(), make_mesh()
    backends = {"tp": "nccl" if DEVICE.type == "cuda" else "gloo"}  # gloo crashes in this all-gather on a GPU
    dense = init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=("dp", "tp"), backend_override=backends)
    set_spmd_meshes(dense_mesh=dense, sparse_mesh=experts, dense_sp_enabled=sequence_parallel)
    own = slice(RANK, RANK + 1) if sequence_parallel else slice(RANK // 2 * 2, RANK // 2 * 2 + 2)
    router = TokenChoiceTopKRouter.Config(
        num_experts=EXPERTS,
        gate=HiMidLoLinear.Config(in_features=HIDDEN, out_features=EXPERTS),
        score_func=Softmax.Config(),
        top_k=TOPK,
        route_norm=True,
    )
    for transform in dispatchers(TOKENS).values():
        routed = configure_experts(EXPERTS, HIDDEN, INNER, TOPK)
        config = MoE.Config(num_experts=EXPERTS, routed_experts=routed, router=router)
        layer = transform.transform(config).build().to(DEVICE)
        load_experts(layer.routed_experts, reference.gate_up, reference.down)
        layer.router.gate.weight = torch.nn.Parameter(reference.router.detach().to(DEVICE, torch.bfloat16))
        x = reference.x[own].detach().to(DEVICE).requires_grad_()
        with set_current_spmd_mesh(dense):
            reference.check(x, layer(x.flatten(0, 1).bfloat16()).view_as(x), 0.03, own)
        check_parameters(reference, layer.router.gate.weight, layer.routed_experts)
    assert epccl.communicator(experts).nodes == deepep._buffer.runtime.nodes == nodes


def test_the_manuals_example() -> None:
    transform = run_for_framework("torchtitan", TokenDispatcherTransform=Transform)["transform"]
    layer = transform.transform(configure_experts(EXPERTS, HIDDEN, INNER, TOPK)).build()
    assert isinstance(layer.token_dispatcher, TokenDispatcher)
