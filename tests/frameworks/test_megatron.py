"""Megatron-Core's MoELayer, with epccl's back end and with its own three on the drop-in."""

from collections.abc import Iterator

import epccl
import pytest
import torch
import torch.distributed as dist
from batches import DEVICE
from epccl.megatron import MoELayer, use_epccl
from examples import run_for_framework
from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import fused_a2a
from training import EXPERTS, HIDDEN, INNER, TOPK, Reference, assert_close

BACK_ENDS = ["epccl", "deepep", "deepepv2", "hybridep"]


@pytest.fixture(params=[1, 2], ids=["EP 4", "EP 2, TP 2"])
def tensor_parallel(request: pytest.FixtureRequest, nodes: int) -> Iterator[int]:
    parallel_state.initialize_model_parallel(request.param, expert_model_parallel_size=4 // request.param)
    yield request.param
    fused_a2a.reset_fused_a2a_buffers()
    parallel_state.destroy_model_parallel()


def make_layer(back_end: str, tensor_parallel: int, **changes: object) -> torch.nn.Module:
    settings = dict(
        num_layers=1,
        hidden_size=HIDDEN,
        num_attention_heads=2,
        num_moe_experts=EXPERTS,
        moe_ffn_hidden_size=INNER,
        moe_router_topk=TOPK,
        moe_router_dtype="fp32",
        moe_router_load_balancing_type="none",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        use_cpu_initialization=True,
        tensor_model_parallel_size=tensor_parallel,
        sequence_parallel=tensor_parallel > 1,
        expert_model_parallel_size=4 // tensor_parallel,
        moe_token_dispatcher_type="alltoall" if back_end == "epccl" else "flex",
        **({} if back_end == "epccl" else dict(moe_flex_dispatcher_backend=back_end)),
    )
    config = TransformerConfig(**{**settings, **changes})
    spec = get_gpt_layer_local_spec(num_experts=config.num_moe_experts)
    spec = use_epccl(spec) if back_end == "epccl" else spec
    return spec.submodules.mlp(config=config, layer_number=1).to(DEVICE)


def test_both_passes(tensor_parallel: int, nodes: int) -> None:
    reference, width = Reference(), INNER // tensor_parallel
    part = slice(first := parallel_state.get_expert_tensor_parallel_rank() * width, first + width)
    for back_end in BACK_ENDS:
        layer, x = make_layer(back_end, tensor_parallel), reference.own_x()
        assert isinstance(layer, MoELayer) == (back_end == "epccl")
        experts = list(zip(layer.local_expert_indices, layer.experts.local_experts, strict=True))
        with torch.no_grad():
            layer.router.weight.copy_(reference.router)
            for index, expert in experts:
                expert.linear_fc1.weight.copy_(reference.gate_up[index, :, part].flatten(0, 1))
                expert.linear_fc2.weight.copy_(reference.down[index, :, part])

        reference.check(x, layer(x.unsqueeze(1))[0].squeeze(1), 1e-4)
        router_grad = layer.router.weight.grad.cpu()
        dist.all_reduce(router_grad)
        assert_close(router_grad, reference.router.grad, 1e-4)
        for index, expert in experts:
            assert_close(
                expert.linear_fc1.weight.grad, reference.gate_up.grad[index, :, part].flatten(0, 1), 1e-4
            )
            assert_close(expert.linear_fc2.weight.grad, reference.down.grad[index, :, part], 1e-4)
    assert epccl.communicator(parallel_state.get_expert_tensor_and_model_parallel_group()).nodes == nodes

    with pytest.raises(epccl.ArgumentError, match="moe_pad_expert_input_to_capacity"):
        make_layer(
            "epccl", tensor_parallel, moe_pad_expert_input_to_capacity=True, moe_expert_capacity_factor=1.0
        )
    with pytest.raises(epccl.ArgumentError, match="no MoE layer"):
        use_epccl(get_gpt_layer_local_spec())


def test_the_manuals_example() -> None:
    parallel_state.initialize_model_parallel(expert_model_parallel_size=4)
    config = make_layer("epccl", 1).config
    names = run_for_framework(
        "megatron", config=config, get_gpt_decoder_block_spec=get_gpt_decoder_block_spec
    )
    assert isinstance(names["spec"].layer_specs[0].submodules.mlp(config=config, layer_number=1), MoELayer)
    parallel_state.destroy_model_parallel()
