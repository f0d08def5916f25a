"""What a decode step costs besides the library's calls: no other work on the device, and no new plan."""

from collections.abc import Callable, Iterator
from functools import partial

import epccl
import pytest
import torch
import torch.distributed as dist
from batches import DEVICE, RANKS, Batch, assert_masked_rows, assert_same, make_buffer
from epccl import _checked
from epccl._tokens import native_of
from epccl.deep_ep import Buffer, ElasticBuffer
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Step = Callable[[Batch], Tensor]


@pytest.fixture(autouse=True)
def as_servers_run(in_step: None) -> None:
    torch.use_deterministic_algorithms(False)


def low_latency_step(buffer: Buffer, hooks: bool, batch: Batch) -> Tensor:
    options = dict(return_recv_hook=hooks)
    rows, _, handle, _, hook = buffer.low_latency_dispatch(
        batch.x, batch.ids, 33, 12, use_fp8=False, **options
    )
    if hooks:
        hook()
    buffer.low_latency_dispatch(batch.x, batch.ids, 33, 12, round_scale=True, use_ue8m0=True)
    out, _, hook = buffer.low_latency_combine(rows, batch.ids, batch.weights, handle, **options)
    if hooks:
        hook()
    return out


def elastic_step(buffer: ElasticBuffer, batch: Batch) -> Tensor:
    options = dict(num_experts=12, expert_alignment=8, do_expand=True, do_cpu_sync=False)
    (rows, _), _, weights, handle, _ = buffer.dispatch(
        (batch.x, batch.weights), batch.ids, batch.weights, use_tma_aligned_col_major_sf=True, **options
    )
    return buffer.combine(rows, handle)[0]


@torch.no_grad()
def native_step(comm: epccl.Communicator, batch: Batch) -> Tensor:
    got = epccl.dispatch(comm, batch.x, batch.ids, batch.weights, experts=12, layout="masked", max_tokens=33)
    return epccl.combine(got.rows, got.plan, weighted=True)


@pytest.fixture(params=["plain", "hooks", "masking", "elastic", "native"])
def form(request: pytest.FixtureRequest) -> Iterator[tuple[Step, Step]]:
    """A step, and what it must give."""
    if request.param == "elastic":
        elastic = ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=33)
        yield partial(elastic_step, elastic), Batch.times_slots
    elif request.param == "native":
        yield partial(native_step, epccl.communicator()), Batch.times_weights
    else:
        buffer = make_buffer(enable_shrink=request.param == "masking")
        yield partial(low_latency_step, buffer, request.param == "hooks"), Batch.times_weights
    dist.barrier()


class Operations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[str] = []

    def __torch_dispatch__(
        self, op: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        self.seen.append(str(op))
        return op(*args, **(kwargs or {}))


def test_a_step_runs_no_operation_of_pytorch(
    form: tuple[Step, Step], monkeypatch: pytest.MonkeyPatch
) -> None:
    step, expected = form
    for name in "dispatch", "combine":  # nor does it leave the fast way
        monkeypatch.delattr(_checked, name)
    for seed in range(3):
        batch = Batch(seed)
        with Operations() as operations:
            out = step(batch)
            out.neg()
        assert operations.seen == ["aten.neg.default"]
        assert_same(out, expected(batch))


@pytest.mark.gpu
def test_replays_and_eager_steps_share_no_plan(form: tuple[Step, Step]) -> None:
    step, expected = form
    static, graph = Batch(), torch.cuda.CUDAGraph()
    step(static)
    with torch.cuda.graph(graph):
        out = step(static)
    for seed in range(1, 4):
        batch, other = Batch(seed), Batch(seed + 10)
        for name in "x", "ids", "weights":
            getattr(static, name).copy_(getattr(batch, name))
        graph.replay()
        assert_same(step(other), expected(other))
        assert_same(out, expected(batch))


@pytest.mark.gpu
def test_a_captured_handle_follows_the_replays() -> None:
    elastic, static = ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=33), Batch()
    options = dict(num_experts=12, expert_alignment=8, do_expand=True, do_cpu_sync=False)
    elastic.dispatch(static.x, static.ids, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _, _, _, handle, event = elastic.dispatch(
            static.x, static.ids, async_with_compute_stream=True, **options
        )
        event.current_stream_wait()
        ends = handle.psum_num_recv_tokens_per_expert
    for seed in 1, 2:
        batch = Batch(seed)
        static.ids.copy_(batch.ids)
        graph.replay()
        assert ends[0] == batch.counts[0]
        assert_same(handle.psum_num_recv_tokens_per_expert, ends)
        assert_same(handle.topk_idx, batch.ids)


@torch.no_grad()
def test_a_plan_is_reused_only_once_it_is_dropped(comm: epccl.Communicator) -> None:
    def send(batch: Batch) -> epccl.Dispatched:
        return epccl.dispatch(comm, batch.x, batch.ids, batch.weights, experts=12, max_tokens=33)

    def allocations() -> int:
        with Operations() as operations:
            kept.append(send(batches[len(kept)]))
        return operations.seen.count("aten.empty_strided.default")

    torch.use_deterministic_algorithms(True)  # in which allocations are PyTorch's operations
    batches, kept = [Batch(seed, tokens=(seed, 33, 0, 5)) for seed in range(12)], []
    first = allocations()
    assert allocations() == first
    kept.pop()
    assert allocations() == first - 1
    while len(kept) < len(batches):
        send(batches[0])
        allocations()
    for got, batch in zip(kept, batches, strict=True):
        assert_same(epccl.combine(got.rows, got.plan, weighted=True), batch.times_weights())
    assert len({native_of(got.plan._token).routes()[0].data_ptr() for got in kept}) == len(kept)


@torch.no_grad()
def test_out_is_written_in_place(comm: epccl.Communicator) -> None:
    options = dict(experts=12, layout="masked", max_tokens=33, capacity=135, column_major_scales=True)
    first, batch = Batch(1), Batch(2)
    old = epccl.dispatch(comm, first.x, first.ids, first.weights, scales=first.weights, **options)
    for x in batch.x, batch.x.T.contiguous().T:  # the second takes the checked way
        version = old.rows._version
        got = epccl.dispatch(
            comm, x, batch.ids, batch.weights, scales=batch.x[:, :3].float(), out=old, **options
        )
        assert old.rows._version > version
        for name in "rows", "scales", "ids", "weights", "counts", "offsets", "demand":
            assert getattr(got, name) is getattr(old, name)
        assert_masked_rows(batch, got.rows, got.counts)
        assert_same(got.scales[0, : batch.counts[0]], got.rows[0, : batch.counts[0], :3].float())
        out = torch.empty_like(batch.x)
        assert epccl.combine(got.rows, got.plan, weighted=True, out=out) is out
        assert_same(out, batch.times_weights())

    rows = torch.empty(3, 135, 40, dtype=torch.bfloat16, device=DEVICE)
    got = epccl.dispatch(comm, batch.x, batch.ids, out=rows, **options)
    assert got.rows is rows
    assert_masked_rows(batch, rows, got.counts)
    for name, out in ("out", rows[1:]), ("out", rows.float()), ("out", 3), (r"out\.scales", old):
        with pytest.raises(epccl.ArgumentError, match=f"^{name} "):
            epccl.dispatch(comm, batch.x, batch.ids, scales=batch.x, out=out, **options)
    with pytest.raises(epccl.ArgumentError, match="^out needs max_tokens"):
        epccl.dispatch(comm, batch.x, batch.ids, experts=12, out=rows)
    with pytest.raises(epccl.ArgumentError, match="^out "):
        epccl.combine(rows, got.plan, weighted=False, out=torch.empty(RANKS + 33, 40, device=DEVICE))
