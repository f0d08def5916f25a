"""Times both passes of a trainer's MoE layer, with epccl's back end and with its own on the drop-in.

make test-frameworks DEVICE=cuda PYTEST_FLAGS='-s -o python_files=bench_layers.py'
"""

import time
from collections.abc import Callable

import test_megatron
import test_torchtitan
import torch
import torch.distributed as dist
from batches import DEVICE, RANK, RANKS
from megatron.core import parallel_state
from torch import Tensor

EXPERTS, TOPK, ROUNDS = 32, 8, 10
TOKENS, HIDDEN, INNER = (4096, 4096, 512) if DEVICE.type == "cuda" else (32, 32, 16)


def report(name: str, layer: Callable[[Tensor], Tensor]) -> None:
    x = torch.randn(TOKENS, HIDDEN, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    for rounds in 3, ROUNDS:  # the first compile kernels and fill the allocator
        dist.barrier()
        start = time.perf_counter()
        for _ in range(rounds):
            out = layer(x)
            out.backward(out.detach())
        assert x.grad.isfinite().all()
    slowest = torch.tensor((time.perf_counter() - start) / ROUNDS)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    print(f"\n{name}, {RANKS} ranks x {TOKENS} tokens, hidden {HIDDEN}: {slowest * 1e6:.0f} us", end="")


def test_megatrons_layer() -> None:
    parallel_state.initialize_model_parallel(expert_model_parallel_size=RANKS)
    sizes = dict(hidden_size=HIDDEN, moe_ffn_hidden_size=INNER, num_moe_experts=EXPERTS, moe_router_topk=TOPK)
    for back_end in test_megatron.BACK_ENDS:
        layer = test_megatron.make_layer(back_end, 1, bf16=True, params_dtype=torch.bfloat16, **sizes)
        report(f"Megatron, {back_end}", lambda x, layer=layer: layer(x.unsqueeze(1))[0])
    parallel_state.destroy_model_parallel()


def test_torchtitans_layer() -> None:
    test_torchtitan.make_mesh()
    torch.manual_seed(RANK)
    gate_up, down = (
        torch.randn(EXPERTS, *shape).bfloat16() / 64 for shape in ((2, INNER, HIDDEN), (HIDDEN, INNER))
    )
    scores, ids = torch.rand(TOKENS, EXPERTS, device=DEVICE).topk(TOPK)
    counts = ids.flatten().bincount(minlength=EXPERTS)
    for name, transform in test_torchtitan.dispatchers(TOKENS).items():
        layer = test_torchtitan.make_experts(transform, gate_up, down, TOPK)
        report(f"torchtitan, {name}", lambda x, layer=layer: layer(x, scores.requires_grad_(), ids, counts))
