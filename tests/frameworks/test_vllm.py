"""vLLM's all-to-all managers, prepare/finalize classes and dual-batch threads, on the drop-in."""

import importlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from batches import DEVICE, RANKS, Batch
from serving import (
    EXPERTS,
    FIRST,
    HIDDEN,
    LOCAL,
    MOST,
    TOPK,
    assert_right,
    batch_of,
    check_decode,
    run_by_rank,
    run_masked,
    widen_nvfp4,
)
from stand_ins import DeviceIsCpu, import_only
from torch import Tensor

STAGES = "model_executor.layers.fused_moe.prepare_finalize.deepep_"


class Delegate:
    """The experts leave the weights to the combine."""


import_only(
    "vllm",
    {"envs", "utils.math_utils", "v1.worker.ubatching", *(STAGES + kind for kind in ("ht", "ll", "v2"))}
    | {f"distributed.device_communicators.{name}" for name in ("all2all", "base_device_communicator")},
    FusedMoEPrepareAndFinalizeModular=object,
    TopKWeightAndReduceDelegate=Delegate,
    ExpertTokensMetadata=mock.Mock(side_effect=SimpleNamespace),
    moe_kernel_quantize_input=lambda rows, *_, **__: (rows, None),
    current_platform=SimpleNamespace(is_rocm=lambda: False),
    current_stream=lambda: torch.cuda.current_stream(),
    in_the_same_node_as=lambda *_, **__: [True],
    get_current_vllm_config=lambda: SimpleNamespace(
        parallel_config=SimpleNamespace(enable_fault_tolerance=True)
    ),
    is_forward_context_available=lambda: True,
    get_forward_context=lambda: SimpleNamespace(
        dp_metadata=SimpleNamespace(num_tokens_across_dp_cpu=torch.tensor(MOST))
    ),
)
all2all = importlib.import_module("vllm.distributed.device_communicators.all2all")
ubatching = importlib.import_module("vllm.v1.worker.ubatching")
ht, ll, v2 = (importlib.import_module(f"vllm.{STAGES}{kind}") for kind in ("ht", "ll", "v2"))


def make_stage(kind: str) -> tuple[object, object]:
    group = dist.group.WORLD
    if kind == "high throughput":
        manager = all2all.DeepEPHTAll2AllManager(group)
        return manager, ht.DeepEPHTPrepareAndFinalize(manager.get_handle({}), RANKS, RANKS, FIRST)
    if kind == "v2":
        manager = all2all.DeepEPV2All2AllManager(group)
        sizes = dict(num_max_tokens_per_rank=MOST, hidden=HIDDEN, num_topk=TOPK, use_fp8_dispatch=False)
        stage = v2.DeepEPV2PrepareAndFinalize(manager.get_handle(sizes), RANKS, RANKS, FIRST, EXPERTS, TOPK)
        stage.defer_globalize = True  # which is a Triton kernel
        return manager, stage
    manager = all2all.DeepEPLLAll2AllManager(group)
    sizes = dict(max_num_tokens_per_dp_rank=MOST, token_hidden_size=HIDDEN, num_ep_ranks=RANKS)
    buffer = manager.get_handle(dict(sizes, num_global_experts=EXPERTS, num_local_experts=LOCAL))
    return manager, ll.DeepEPLLPrepareAndFinalize(buffer, MOST, RANKS, use_fp8_dispatch="FP8" in kind)


def finish(result: Callable | tuple[Callable, Callable]) -> object:
    """As vLLM's layer does: with two batches the hook goes to the other one's thread."""
    hook, receiver = result if isinstance(result, tuple) else (None, result)
    if hook is not None and ubatching.dbo_enabled():
        ubatching.dbo_register_recv_hook(hook)
        ubatching.dbo_yield()
    elif hook is not None:
        hook()
    return receiver()


@pytest.fixture(params=["high throughput", "low latency", "low latency, FP8", "v2"])
def layer(request: pytest.FixtureRequest, nodes: int, monkeypatch: pytest.MonkeyPatch) -> Iterator[Callable]:
    monkeypatch.setenv("EP_DISABLE_GIN", "1")
    manager, stage = make_stage(request.param)
    assert stage.buffer.runtime.nodes == nodes
    quantization = mock.Mock(
        is_block_quantized=False, quant_dtype=None, a1_scale=None, a2_scale=None, block_shape=None
    )
    quantization.act_scale_is_tensor_wide.return_value = False
    already_weighted = SimpleNamespace(apply=lambda fused_expert_output, **_: fused_expert_output)

    def run(batch: Batch) -> Tensor:
        ubatching.dbo_maybe_run_recv_hook()
        sent = stage.prepare_async(batch.x, batch.weights, batch.ids, EXPERTS, None, False, quantization)
        rows, scales, counts, ids, weights = finish(sent)
        if ids is None:
            rows, reduction = run_masked(rows, scales, counts.expert_num_tokens), Delegate()
        else:
            local_ids = ids if request.param == "v2" else ids - FIRST
            rows, reduction = run_by_rank(rows, scales, local_ids, weights), already_weighted
        out = torch.empty_like(batch.x)
        finish(stage.finalize_async(out, rows, batch.weights, batch.ids, False, reduction))
        return out

    run.waits_for_counts = request.param == "high throughput"
    yield run
    dist.barrier()
    manager.destroy()


def test_a_step(layer: Callable) -> None:
    if layer.waits_for_counts:
        batch = batch_of(0, (70, 0, 33, 1))
        assert_right(layer(batch), batch)
    else:
        check_decode(layer)


def test_decode_in_nvfp4(nodes: int, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("VLLM_DEEPEPLL_NVFP4_DISPATCH", "1")
    manager, stage = make_stage("low latency")
    quantization = mock.Mock(quant_dtype="nvfp4", a1_gscale=torch.full((LOCAL,), 48.0, device=DEVICE))

    def run(batch: Batch) -> Tensor:
        sent = stage.prepare_async(batch.x, batch.weights, batch.ids, EXPERTS, None, False, quantization)
        codes, scales, counts, _, _ = finish(sent)
        rows = run_masked(
            widen_nvfp4(codes, scales, quantization.a1_gscale[0]), None, counts.expert_num_tokens
        )
        out = torch.empty_like(batch.x)
        finish(stage.finalize_async(out, rows, batch.weights, batch.ids, False, Delegate()))
        return out

    check_decode(run)
    dist.barrier()
    manager.destroy()


def test_two_batches_overlap(layer: Callable) -> None:
    on_cpu, ready = DEVICE.type == "cpu", threading.Barrier(3)
    with mock.patch.object(torch, "Event", mock.MagicMock) if on_cpu else nullcontext():
        streams = torch.cuda.current_stream(), torch.cuda.Stream()
        contexts = ubatching.make_ubatch_contexts(2, *streams, [object(), object()], ready)

    def run(context: object, batch: Batch) -> list[Tensor]:
        with DeviceIsCpu() if on_cpu else nullcontext(), context:
            return [layer(batch) for _ in range(2)]

    batches = batch_of(1), batch_of(2)
    with ThreadPoolExecutor(2) as threads:
        results = threads.map(run, contexts, batches, timeout=60)
        ready.wait()
        contexts[0].cpu_wait_event.set()
        for outs, batch in zip(results, batches, strict=True):
            for out in outs:
                assert_right(out, batch)
