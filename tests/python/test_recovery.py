"""Ranks that stall, come back and join, and communicators that sleep."""

import epccl
import pytest
import torch
import torch.distributed as dist
from batches import DEVICE, RANK, RANKS, Batch, assert_same, finish
from epccl import Communicator
from epccl.deep_ep import Buffer


def ranks_that_serve(comm: Communicator) -> int:
    """One token goes to every rank, and its sum counts those that are there."""
    x, ids = torch.ones(1, 16, device=DEVICE), torch.arange(comm.size, device=DEVICE)[None]
    got = epccl.dispatch(comm, x, ids, experts=comm.size, max_tokens=1)
    return int(epccl.combine(got.rows, got.plan, weighted=False)[0, 0])


def test_clearing_the_masks_restores_a_stalled_rank(nodes: int) -> None:
    buffer, batch = (
        Buffer(dist.group.WORLD, low_latency_mode=True, enable_shrink=True),
        Batch(tokens=(5,) * RANKS),
    )

    def step() -> torch.Tensor:
        rows, _, handle, _, _ = buffer.low_latency_dispatch(batch.x, batch.ids, 5, 12, use_fp8=False)
        return buffer.low_latency_combine(rows, batch.ids, batch.weights, handle)[0]

    whole = step()
    finish(buffer.runtime)
    dist.barrier()
    buffer.runtime.set_timeout(1)
    if RANK != 0:
        step()
        assert buffer.runtime.agree() == ([0], True)
        assert buffer.runtime.agree() == ([0], False)
    buffer.runtime.set_timeout(60)
    dist.barrier()
    if RANK == 0:
        with pytest.raises(epccl.RemoteError, match="evicted"):
            step()
            finish(buffer.runtime)
    buffer.low_latency_clean_mask_buffer()
    assert_same(step(), whole)


def test_a_rank_joins_with_the_token(nodes: int) -> None:
    first = dist.new_group(list(range(RANKS - 1)), backend="gloo")
    tokens = [None]
    if RANK < RANKS - 1:
        comm = Communicator(first, masking=True, max_ranks=RANKS, grows_across_nodes=nodes > 1)
        tokens = [comm.token()]
    dist.broadcast_object_list(tokens, src=1)
    if RANK == RANKS - 1:
        with pytest.raises(epccl.ArgumentError, match="token"):
            Communicator.join(b"no token", RANK)
        comm = Communicator.join(tokens[0], RANK)
    assert comm.size == RANKS
    assert ranks_that_serve(comm) == (1 if RANK == RANKS - 1 else RANKS - 1)
    while comm.admit():
        pass
    assert (ranks_that_serve(comm), comm.nodes) == (RANKS, nodes)


def test_a_suspended_communicator_refuses_calls_until_it_is_resumed(buffer: Buffer) -> None:
    comm = buffer.runtime
    buffer.suspend()
    with pytest.raises(epccl.Error, match="suspended"):
        ranks_that_serve(comm)
    buffer.resume()
    assert ranks_that_serve(comm) == RANKS
