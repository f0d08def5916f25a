"""Allocation against communication streams, and graphs against eager calls. Fresh memory holds NaN here."""

import itertools
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.distributed as dist
from batches import DEVICE, RANKS, Batch, assert_masked_rows, assert_same, layout_of
from epccl import _streams
from epccl.deep_ep import Buffer, ElasticBuffer, EPHandle
from torch import Tensor

pytestmark = pytest.mark.gpu

MILLISECOND = 2_000_000  # in cycles


def count_bad_rounds(buffer: Buffer, rounds: int) -> int:
    torch.manual_seed(dist.get_rank())
    x = torch.randint(-8, 9, (4096, 4096), device=DEVICE).bfloat16()
    ids = torch.rand(4096, 256, device=DEVICE).topk(8).indices
    _, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, 256)
    first, _, _, _, handle, _ = buffer.dispatch(x, topk_idx=ids, num_tokens_per_expert=per_expert)
    expected = x * in_rank.sum(1, True)
    bad = 0
    for _ in range(rounds):
        rows, *_, event = buffer.dispatch(x, handle, async_finish=True)
        event.current_stream_wait()
        out, _, event = buffer.combine(rows, handle, async_finish=True)
        event.current_stream_wait()
        bad += int((rows != first).any() | (out != expected).any())
    return bad


def test_the_fill_never_races_with_a_transfer(buffer: Buffer, nodes: int) -> None:
    assert torch.empty(1, device=DEVICE).isnan().all()
    assert count_bad_rounds(buffer, 200 if nodes == 1 else 10) == 0  # nodes talk over TCP


@pytest.fixture
def late_fills(monkeypatch: pytest.MonkeyPatch) -> None:
    """Queues a long kernel ahead of every allocation's fill."""
    allocate = _streams._allocate

    def late(*args: Any) -> Tensor:  # noqa: ANN401
        torch.cuda._sleep(MILLISECOND)
        return allocate(*args)

    monkeypatch.setattr(_streams, "_allocate", late)


def test_it_does_race_if_the_streams_are_ordered_first(
    late_fills: None, monkeypatch: pytest.MonkeyPatch
) -> None:
    buffer, batch = Buffer(dist.group.WORLD), Batch()
    handle = buffer.dispatch(batch.x, topk_idx=batch.ids, **layout_of(buffer, batch))[4]
    monkeypatch.setattr(_streams, "hand_over", lambda stream, _: stream.cuda_stream)
    spoilt = False
    for _ in range(20):
        buffer.get_comm_stream().wait_stream(torch.cuda.current_stream())
        rows, *_, event = buffer.dispatch(batch.x, handle, async_finish=True)
        event.current_stream_wait()
        spoilt |= bool(rows.isnan().any())
    verdicts = [None] * RANKS
    dist.all_gather_object(verdicts, spoilt)
    assert any(verdicts)


OPTIONS = list(itertools.product((False, True), repeat=3))


def caller(asynchronous_name: str, after_event: bool, asynchronous: bool, there: bool) -> Callable[..., Any]:
    def call(method: Callable[..., Any], *args: object, **keywords: object) -> list[Any]:
        keywords.update({asynchronous_name: asynchronous, "allocate_on_comm_stream": there})
        if after_event:
            keywords["previous_event"] = Buffer.capture()
            torch.cuda._sleep(MILLISECOND)
        *results, event = method(*args, **keywords)
        assert (event.event is not None) == asynchronous
        event.current_stream_wait()
        return results

    return call


def test_late_fills_in_normal_mode(buffer: Buffer, late_fills: None) -> None:
    for seed, options in enumerate(OPTIONS):
        call, batch = caller("async_finish", *options), Batch(seed)
        wanted = batch.rank_major()
        _, _, per_expert, in_rank = call(buffer.get_dispatch_layout, batch.ids, 12)
        assert_same(in_rank, batch.in_rank)
        layout = dict(num_tokens_per_expert=per_expert, is_token_in_rank=in_rank)
        rows, _, _, counts, _ = call(buffer.dispatch, batch.x.T.contiguous().T, **layout)
        assert_same(rows, wanted[0])
        assert counts == batch.counts
        for worst in 0, 60:
            routes = dict(topk_idx=batch.ids, topk_weights=batch.weights, num_worst_tokens=worst, **layout)
            (rows, scales), ids, weights, _, handle = call(buffer.dispatch, (batch.x, batch.x), **routes)
            again = call(buffer.dispatch, batch.x, handle)[0]
            out, sums = call(buffer.combine, rows, handle, weights, batch.x)
            for actual, expected in zip(
                (rows, ids, weights, scales, again), (*wanted, wanted[0], wanted[0]), strict=True
            ):
                assert_same(actual[: len(expected)], expected)
            assert_same(out, batch.times_ranks() + batch.x)
            assert_same(sums, batch.routed_weights())


def test_late_fills_in_low_latency_mode(buffer: Buffer, late_fills: None) -> None:
    for seed, mode in enumerate([{}, {"async_finish": True}, {"return_recv_hook": True}]):
        batch, stats = Batch(seed), torch.zeros(3, dtype=torch.int32, device=DEVICE)
        rows, counts, handle, event, hook = buffer.low_latency_dispatch(
            batch.x, batch.ids, 33, 12, stats, use_fp8=False, **mode
        )
        (hook or event.current_stream_wait)()
        out, event, hook = buffer.low_latency_combine(rows, batch.ids, batch.weights, handle, **mode)
        (hook or event.current_stream_wait)()
        assert_masked_rows(batch, rows, stats)
        assert_same(counts, stats)
        assert_same(out, batch.times_weights())


def test_late_fills_in_the_elastic_buffer(elastic: ElasticBuffer, late_fills: None) -> None:
    for seed, (options, expand, sync) in enumerate(itertools.product(OPTIONS, (False, True), (False, True))):
        call, batch = caller("async_with_compute_stream", *options), Batch(seed)
        settings = dict(num_experts=12, expert_alignment=4, do_expand=expand, do_cpu_sync=sync)
        gate = dict(previous_event_before_epilogue=elastic.capture() if seed % 3 == 0 else None)
        rows, _, weights, handle = call(
            elastic.dispatch, batch.x, batch.ids, batch.weights, **settings, **gate
        )
        again = call(elastic.dispatch, batch.x, handle=handle, do_expand=expand)[0]
        out, home = call(elastic.combine, again, handle, weights, **gate)
        wanted = (batch.expert_major(4) if expand else batch.rank_major())[0]
        assert_same(rows[: len(wanted)], wanted)
        assert_same(out, batch.times_slots() if expand else batch.times_ranks())
        assert_same(home, batch.routed_weights())
        assert_same(handle.topk_idx, batch.ids)
        assert handle.psum_num_recv_tokens_per_scaleup_rank[-1] == batch.arriving.sum()
        assert -(-int(handle.psum_num_recv_tokens_per_expert[-1]) // 4) * 4 == len(batch.expert_major(4)[0])


def test_compute_queued_after_the_previous_event_overlaps(buffer: Buffer) -> None:
    batch = Batch()
    routes = dict(topk_idx=batch.ids, **layout_of(buffer, batch))
    for duration in 1, 1000:  # the first pass loads kernels and fills the allocator, either of which may wait
        dist.barrier()
        options = dict(previous_event=buffer.capture(), async_finish=True)
        torch.cuda._sleep(duration * MILLISECOND)
        compute = torch.cuda.current_stream().record_event()
        rows, _, _, _, handle, _ = buffer.dispatch(batch.x, **routes, **options)
        out, _, event = buffer.combine(rows, handle, **options)
        buffer.get_comm_stream().synchronize()
        overlapped = not compute.query()
        event.current_stream_wait()
        assert_same(out, batch.times_ranks())
        del rows, handle, out
    assert overlapped


def test_tensors_outlive_their_transfer(buffer: Buffer) -> None:
    batch = Batch()
    rows, _, _, _, handle, _ = buffer.dispatch(batch.x, topk_idx=batch.ids, **layout_of(buffer, batch))
    for _ in range(2):
        given = rows.clone()
        with torch.cuda.stream(buffer.get_comm_stream()):
            torch.cuda._sleep(50 * MILLISECOND)
        out, _, event = buffer.combine(given, handle, async_finish=True)
        given.untyped_storage().resize_(0)  # as Megatron does
        litter = [torch.empty_like(rows) for _ in range(64)]
        event.current_stream_wait()
        assert_same(out, batch.times_ranks())
        assert all(tensor.isnan().all() for tensor in litter)


def test_replays_never_change_an_eager_result(buffer: Buffer) -> None:
    static = Batch(100, tokens=(33,) * RANKS)

    def step() -> Tensor:
        _, _, per_expert, _, event = buffer.get_dispatch_layout(static.ids, 12, async_finish=True)
        options = dict(async_finish=True, allocate_on_comm_stream=True)
        routes = dict(topk_idx=static.ids, num_tokens_per_expert=per_expert, num_worst_tokens=RANKS * 33)
        rows, _, _, _, handle, event = buffer.dispatch(static.x, previous_event=event, **routes, **options)
        event.current_stream_wait()
        return buffer.combine(rows, handle)[0]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for seed in range(30):
        batch = Batch(seed)
        routes = dict(topk_idx=batch.ids, **layout_of(buffer, batch))
        torch.cuda._sleep(MILLISECOND)  # so that the host is already waiting while the replays run
        for _ in range(seed % 4):
            graph.replay()
        rows, _, _, counts, handle, _ = buffer.dispatch(batch.x, **routes)
        graph.replay()
        assert counts == batch.counts
        assert_same(rows, batch.rank_major()[0])
        assert_same(buffer.combine(rows, handle)[0], batch.times_ranks())
        assert_same(replayed, static.times_ranks())


@pytest.mark.parametrize("asynchronous", [False, True])
def test_replays_renew_what_was_read_once_from_a_handle(elastic: ElasticBuffer, asynchronous: bool) -> None:
    static = Batch(100, tokens=(33,) * RANKS)

    def step() -> EPHandle:
        options = dict(num_experts=12, expert_alignment=4, do_cpu_sync=False)
        *_, handle, event = elastic.dispatch(
            static.x, static.ids, async_with_compute_stream=asynchronous, **options
        )
        event.current_stream_wait()
        return handle

    def read(handle: EPHandle) -> list[Tensor]:
        return [
            handle.topk_idx,
            handle.psum_num_recv_tokens_per_expert,
            handle.psum_num_recv_tokens_per_scaleup_rank,
        ]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    kept = read(captured)
    for seed in range(3):
        static.ids.copy_(Batch(seed, tokens=(33,) * RANKS).ids)
        graph.replay()
        for replayed, eager in zip(kept, read(step()), strict=True):
            assert_same(replayed, eager)
