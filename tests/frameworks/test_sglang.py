"""SGLang's two DeepEP dispatchers, on the drop-in."""

import importlib
import logging
from collections.abc import Iterator
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from batches import DEVICE, Batch, fp8_reference, late_rows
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
    widen,
    widen_nvfp4,
)
from stand_ins import import_only
from torch import Tensor

DISPATCHERS = "srt.layers.moe.token_dispatcher"
server = SimpleNamespace(buffers={}, prefilling=False)


def quantize(x: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
    codes, scales = fp8_reference(x, power_of_two=True)
    return codes.to(torch.float8_e4m3fn), scales


def no() -> bool:
    return False


import_only(
    "sglang",
    {
        "srt.environ",
        "srt.layers.moe.utils",
        *(f"{DISPATCHERS}.{name}" for name in ("base", "deepep", "deepep_v2")),
    },
    **dict.fromkeys(
        ("is_npu", "is_hip", "is_sail", "is_flashinfer_available", "use_aiter", "get_server_args"), no
    ),
    get_resources=lambda: server,
    get_is_extend_in_batch=lambda: server.prefilling,
    get_flags=lambda: SimpleNamespace(moe=SimpleNamespace(deepep_config="", tbo_enabled=True)),
    get_exec=lambda: SimpleNamespace(moe=SimpleNamespace(deepep_v2_mode="hybrid")),
    sglang_per_token_group_quant_fp8=quantize,
    ENABLE_JIT_DEEPGEMM=True,
    DEEPGEMM_NEED_TMA_ALIGNED_SCALES=True,
    DEEPGEMM_SCALE_UE8M0=False,
    DEEPGEMM_BLACKWELL=False,
)
logging.Logger.info_once = logging.Logger.info  # which SGLang adds elsewhere
v1, v2 = (importlib.import_module(f"sglang.{DISPATCHERS}.{name}") for name in ("deepep", "deepep_v2"))
SIZES = dict(router_topk=TOPK, num_experts=EXPERTS, num_local_experts=LOCAL, hidden_size=HIDDEN)


@pytest.fixture(autouse=True)
def fresh_server(nodes: int, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    for name in "DEEPEP", "DEEPEP_V2":
        monkeypatch.setenv(f"SGLANG_{name}_NUM_MAX_DISPATCH_TOKENS_PER_RANK", str(MOST))
    yield
    assert [state.buffer.runtime.nodes for state in server.buffers.values()] == [nodes]
    server.buffers.clear()


def routing_of(batch: Batch) -> SimpleNamespace:
    return SimpleNamespace(topk_ids=batch.ids, topk_weights=batch.weights)


def make_v1(hooks: bool) -> object:
    options = dict(params_dtype=torch.bfloat16, async_finish=True, return_recv_hook=hooks)
    return v1.DeepEPDispatcher(dist.group.WORLD, **SIZES, **options)


def run_experts(got: tuple) -> tuple[Tensor, Tensor, Tensor]:
    rows, scales = got.hidden_states, got.hidden_states_scale
    assert rows.dtype == torch.float8_e4m3fn
    if server.prefilling:
        return run_by_rank(rows, scales, got.topk_ids, got.topk_weights), got.topk_ids, got.topk_weights
    return run_masked(rows, scales, got.masked_m), got.topk_ids, got.topk_weights


@pytest.mark.parametrize("hooks", [False, True])
def test_prefill_and_decode_take_turns_on_one_buffer(hooks: bool) -> None:
    dispatcher = make_v1(hooks)

    def step(batch: Batch) -> Tensor:
        return dispatcher.combine(run_experts(dispatcher.dispatch(batch.x, routing_of(batch))))

    for seed in range(2):
        server.prefilling, batch = True, batch_of(seed, (70, 0, 33, 1))
        assert_right(step(batch), batch)
        server.prefilling = False
        check_decode(step)


@pytest.mark.parametrize("prefilling", [False, True])
def test_two_batches_overlap(prefilling: bool) -> None:
    server.prefilling, batches = prefilling, (batch_of(1), batch_of(2))
    first, second = make_v1(True), make_v1(True)
    first.dispatch_a(batches[0].x, routing_of(batches[0]))
    second.dispatch_a(batches[1].x, routing_of(batches[1]))
    first.combine_a(run_experts(first.dispatch_b()))
    second.combine_a(run_experts(second.dispatch_b()))
    assert_right(first.combine_b(), batches[0])
    assert_right(second.combine_b(), batches[1])


def test_decode_in_nvfp4() -> None:
    server.prefilling, dispatcher, scale = False, make_v1(True), torch.full((LOCAL,), 48.0, device=DEVICE)
    dispatcher.set_quant_config(dict(input_global_scale=scale))

    def step(batch: Batch) -> Tensor:
        got = dispatcher.dispatch(batch.x, routing_of(batch))
        rows = widen_nvfp4(got.hidden_states.permute(2, 0, 1), got.hidden_states_scale, scale[0])
        return dispatcher.combine((run_masked(rows, None, got.masked_m), got.topk_ids, got.topk_weights))

    check_decode(step)


@pytest.mark.parametrize("blackwell", [False, True])
def test_combine_overlaps_the_last_gemm(blackwell: bool, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(v1, "is_blackwell", lambda: blackwell)
    server.prefilling, dispatcher, batch = False, make_v1(True), batch_of(4)
    rows, ids, weights = run_experts(dispatcher.dispatch(batch.x, routing_of(batch)))
    signal = torch.empty(LOCAL, dtype=torch.int32, device=DEVICE)  # an expert has room for one block
    with late_rows(rows, signal, 4) as late:
        stream, started = torch.cuda.Stream(), torch.cuda.current_stream().record_event()
        arguments = SimpleNamespace(
            overlap=True,
            stream=stream,
            wait_event=started,
            num_sms=3,
            threshold=4,
            signal=signal.view(torch.uint32) if blackwell else signal,
        )
        dispatcher.set_overlap_args(arguments, dict(block_m=64, threshold=4))
        out = dispatcher.combine((late, ids, weights))
    assert_right(out, batch)


@pytest.mark.parametrize("expanded_prefill", [False, True])
def test_the_second_dispatcher(expanded_prefill: bool, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("SGLANG_DEEPEP_V2_ENABLE_PREFILL_EXPAND", str(expanded_prefill))
    options = dict(params_dtype=torch.bfloat16, use_fp8_dispatch=True)
    dispatcher = v2.DeepEPv2Dispatcher(dist.group.WORLD, **SIZES, **options)

    def step(batch: Batch) -> Tensor:
        got = dispatcher.dispatch(batch.x, routing_of(batch))
        rows, scales = got.hidden_states, got.hidden_states_scale
        if got.is_expanded:  # a row's expert is the first that ends behind it
            places = torch.arange(len(rows), device=DEVICE).unsqueeze(1)
            gains = FIRST + 1 + (places >= got.psum_num_recv_tokens_per_expert).sum(1, True)
            rows = (widen(rows, scales) * gains * got.topk_weights.unsqueeze(1)).bfloat16()
        else:
            rows = run_by_rank(rows, scales, got.topk_ids, got.topk_weights)
        return dispatcher.combine(v2.DeepEPv2CombineInput(rows, None))

    server.prefilling, batch = True, batch_of(3)
    assert_right(step(batch), batch)
    server.prefilling = False
    check_decode(step)
