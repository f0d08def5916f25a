"""Tensors in registered memory."""

import gc

import epccl
import pytest
import torch
import torch.distributed as dist
from batches import DEVICE, RANK, RANKS, Batch, assert_same, layout_of
from epccl import Communicator, MemoryPool
from epccl.deep_ep import Buffer

MIB = 1 << 20


@pytest.mark.parametrize("layout", ["rank", "expert", "masked"])
def test_rows_come_from_the_pool_while_it_has_room(comm: Communicator, layout: str) -> None:
    """Rank 1 has no pool, and that of rank 2 is full."""
    pool, batch = MemoryPool(comm, 0 if RANK == 1 else 16 * MIB), Batch(hidden=64)
    filler = pool.empty((pool.nbytes if RANK == 2 else 0,), torch.uint8)
    x = batch.x.float().requires_grad_()
    got = epccl.dispatch(comm, x, batch.ids, batch.weights, experts=12, layout=layout)
    out = epccl.combine(got.rows, got.plan, weighted=True)
    (spread,) = torch.autograd.grad(out.sum(), got.rows)
    again = epccl.redispatch(batch.x, got.plan).rows
    assert [rows in pool for rows in (got.rows, spread, again)] == [RANK in (0, 3)] * 3
    assert (filler in pool) == (RANK == 2)
    assert_same(out, batch.times_weights().float())
    assert_same(
        epccl.combine(spread, got.plan, weighted=False), batch.routed_weights().sum(1, True).expand_as(x)
    )
    plain = epccl.combine(again, got.plan, weighted=False)
    assert_same(plain, batch.times_ranks() if layout == "rank" else batch.times_slots())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_compiled_layer_takes_its_rows_from_the_pool(mode: type) -> None:
    comm, batch = Communicator(), Batch()
    pool = MemoryPool(comm, MIB)

    def layer(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        got = epccl.dispatch(comm, x, batch.ids, batch.weights, experts=12, max_tokens=33)
        return got.rows, epccl.combine(got.rows * 2, got.plan, weighted=True)

    x = batch.x.float().requires_grad_()
    with mode():
        rows, out = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert rows in pool
    assert_same(out, 2 * batch.times_weights().float())
    if out.requires_grad:
        out.sum().backward()
        assert_same(x.grad, 2 * batch.routed_weights().sum(1, True).expand_as(x))


def test_the_drop_in_takes_its_buffers_pool(buffer: Buffer) -> None:
    pool, batch = MemoryPool(buffer.runtime, MIB), Batch(hidden=64)
    rows, _, _, _, handle, _ = buffer.dispatch(batch.x, topk_idx=batch.ids, **layout_of(buffer, batch))
    assert rows in pool
    assert_same(rows, batch.rank_major()[0])
    doubled = torch.mul(rows, 2, out=pool.empty(rows.shape, rows.dtype))
    assert doubled in pool
    assert all(part in pool for part in buffer.dispatch((batch.x, batch.weights), handle=handle)[0])
    assert_same(buffer.combine(doubled, handle)[0], 2 * batch.times_ranks())


def test_blocks_never_overlap_and_freed_ones_merge() -> None:
    pool, random, live = MemoryPool(Communicator(), 32 * MIB), torch.Generator().manual_seed(0), {}
    for step in range(60):
        place, size = (int(torch.randint(most, (), generator=random)) for most in (8, 6 * MIB))
        live.pop(place, None)
        live[place] = step, pool.empty((size // 4 + 1,), torch.int32).fill_(step)
        assert all(tensor[0] == tensor[-1] == value for value, tensor in live.values())
    assert any(tensor in pool for _, tensor in live.values())
    live.clear()
    assert pool.empty((4, 8 * MIB), torch.uint8) in pool
    assert pool.empty((32 * MIB + 1,), torch.uint8) not in pool


@pytest.mark.parametrize("cause", ["abort", "late peer"])
def test_a_failed_communicator_gives_out_none_of_its_pool(cause: str) -> None:
    comm, batch = Communicator(), Batch()
    pool = MemoryPool(comm, MIB)
    assert pool.empty((MIB,), torch.float32) in pool
    dist.barrier()
    if cause == "abort":
        comm.abort()
    else:
        comm.set_timeout(0.2)
        for late in False, True:
            if late == (RANK == 1):
                with pytest.raises(epccl.RemoteError):
                    for _ in range(2):  # the late rank may find all that its first call needs
                        epccl.dispatch(comm, batch.x, batch.ids, experts=12, max_tokens=33).rows.cpu()
                    comm.check()
            dist.barrier()
    with pool.use():
        tensors = torch.empty(MIB, device=DEVICE), pool.empty((MIB,), torch.float32)
    assert not any(tensor in pool for tensor in tensors)


def test_tensors_outlive_their_communicator() -> None:
    comm, batch = Communicator(), Batch()
    pool = MemoryPool(comm, MIB)
    rows = epccl.dispatch(comm, batch.x, batch.ids, experts=12).rows
    comm.destroy()
    assert rows in pool and pool.empty((8,), torch.int8) not in pool
    del comm, pool
    gc.collect()
    torch.cuda.empty_cache()
    assert_same(rows.add_(1), batch.expert_major(1)[0] + 1)


def test_a_bad_id_is_reported_although_the_pool_has_looked_for_errors() -> None:
    comm, batch = Communicator(), Batch(tokens=(5,) * RANKS)
    pool = MemoryPool(comm, MIB)
    with pytest.raises(epccl.DataError):
        epccl.dispatch(comm, batch.x, batch.ids + 100, experts=12, max_tokens=5).rows.cpu()
        assert pool.empty((8,), torch.int8) in pool
        comm.check()
    comm.check()
    dist.barrier()


def test_bad_arguments_of_a_pool_are_refused() -> None:
    comm = Communicator()
    for name, arguments in ("comm", (None, MIB)), ("nbytes", (comm, -1)), ("nbytes", (comm, 1e9)):
        with pytest.raises(epccl.ArgumentError, match=f"^{name} "):
            MemoryPool(*arguments)
    pool = MemoryPool(comm, 11 * MIB)
    assert pool.nbytes == 12 * MIB
    for name, arguments in ("shape", (3, torch.int8)), ("shape", ((-1,), torch.int8)), ("dtype", ((3,), int)):
        with pytest.raises(epccl.ArgumentError, match=f"^{name} "):
            pool.empty(*arguments)
    with pytest.raises(epccl.ArgumentError, match="^comm already"):
        MemoryPool(comm, MIB)
    comm.barrier()


@pytest.mark.gpu
def test_pytorchs_operations_allocate_in_the_pool_but_graphs_and_other_streams_do_not() -> None:
    comm, batch = Communicator(), Batch(tokens=(512,) * RANKS, hidden=1024)
    pool = MemoryPool(comm, 64 * MIB)

    def step() -> tuple[torch.Tensor, ...]:
        with pool.use():
            got = epccl.dispatch(comm, batch.x, batch.ids, experts=12, layout="rank", max_tokens=512)
            rows = 2 * got.rows
        return got.rows, rows, epccl.combine(rows, got.plan, weighted=False)

    eager, graph, side = step(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        beside = step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        captured = step()
    graph.replay()
    for (*rows, out), pooled in (eager, True), (beside, False), (captured, False):
        assert [tensor in pool for tensor in rows] == [pooled] * 2
        assert_same(out, 2 * batch.times_ranks())
    with pool.use():
        beyond = torch.ones(128 * MIB, dtype=torch.uint8, device=DEVICE)
    assert beyond not in pool and beyond.all()


@pytest.mark.gpu
def test_a_large_batch_takes_no_ring_unless_a_pool_is_full() -> None:
    comm, batch = Communicator(), Batch(tokens=(4096,) * RANKS, hidden=1024)
    pool, has_tma = MemoryPool(comm, 64 * MIB), torch.cuda.get_device_capability()[0] >= 9
    for full in False, RANK == 2:
        filler = pool.empty((pool.nbytes if full else 0,), torch.uint8)
        got = epccl.dispatch(comm, batch.x, batch.ids, experts=12, layout="rank")
        assert (comm.stats().kernel == "zero_copy_dispatch") == (has_tma and not full)
        assert_same(got.rows, batch.rank_major()[0])
        out = epccl.combine(got.rows, got.plan, weighted=False)
        assert comm.stats().kernel == ("pipelined_combine" if full else "one_shot_combine")
        assert_same(out, batch.times_ranks())
        del got, filler


@pytest.mark.gpu
def test_tensors_of_another_stream_take_none_of_a_pools_room() -> None:
    pool = MemoryPool(Communicator(), 16 * MIB)
    assert pool.empty((8 * MIB,), torch.uint8) in pool
    with torch.cuda.stream(torch.cuda.Stream()):
        outside = pool.empty((16 * MIB,), torch.uint8)
    assert outside not in pool and pool.empty((8 * MIB,), torch.uint8) in pool


@pytest.mark.gpu
def test_the_memory_of_a_pool_goes_with_its_last_tensor() -> None:
    def free_bytes() -> int:
        gc.collect()
        torch.cuda.empty_cache()
        dist.barrier()
        free = torch.cuda.mem_get_info()[0]
        dist.barrier()
        return free

    before, comm = free_bytes(), Communicator()
    tensor = MemoryPool(comm, 1024 * MIB).empty((MIB,), torch.float32)
    comm.destroy()
    assert free_bytes() <= before - RANKS * 1000 * MIB
    del tensor
    assert free_bytes() > before - 512 * MIB
