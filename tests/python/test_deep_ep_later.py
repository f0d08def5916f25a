"""The classes of DeepEP 2.5 and of its hybrid-ep branch."""

import deep_ep
import epccl
import pytest
import torch
import torch.distributed as dist
from batches import DEVICE, RANK, RANKS, Batch, assert_same
from deep_ep.hybrid_ep_buffer import indices_to_map


def test_an_ep_buffer_materialises_its_plan_and_defers_its_results() -> None:
    allocator, batch = deep_ep.BufferAllocator(), Batch()
    spare = [allocator.allocate((3, 5), dtype) for dtype in (torch.bfloat16, torch.float32)]
    buffer = deep_ep.EPBuffer(dist.group.WORLD, None, 33, 40, 3, False, allocator)
    assert buffer.num_lb_bytes == 2 * deep_ep.get_num_allocation_alignment()
    spare[0].fill_(1)
    assert [(tensor.device, tensor.sum().item()) for tensor in spare] == [(DEVICE, 15), (DEVICE, 0)]
    with pytest.raises(epccl.Error, match="materialised"):
        allocator.allocate((1,), torch.uint8)
    deep_ep.comm.barrier(buffer)
    assert (
        deep_ep.comm.get_logical_domain_size(buffer) == deep_ep.get_physical_domain_size(buffer) == (1, RANKS)
    )

    rows, ids, _, handle, _ = buffer.dispatch(batch.x, batch.ids, num_experts=12)
    assert_same(ids, batch.rank_major()[1])
    assert handle.topk_idx is batch.ids
    assert_same(buffer.combine(rows, handle, bias=batch.x)[0], batch.times_ranks() + batch.x)

    deferred = dict(async_with_compute_stream=True, defer_epilogue=True)
    event = buffer.dispatch(batch.x, batch.ids, batch.weights, num_experts=12, do_expand=True, **deferred)
    rows, _, weights, handle = event.wait()
    assert event.wait() is None
    assert_same(rows, batch.expert_major(1)[0])
    for count in 1, 2:
        bias = torch.zeros_like(batch.x)
        event = buffer.combine(rows, handle, weights, (bias, bias) if count == 2 else bias, **deferred)
        bias.copy_(batch.x)
        out, home = event.current_stream_wait()
        assert_same(out, batch.times_slots() + count * batch.x)
        assert_same(home, batch.routed_weights())
    with pytest.raises(epccl.ArgumentError, match="^defer_epilogue "):
        buffer.combine(rows, handle, defer_epilogue=True)
    with pytest.raises(epccl.ArgumentError, match="^bias "):
        buffer.combine(rows, handle, bias=bias.float(), **deferred)


def test_a_hybrid_buffer(nodes: int) -> None:
    batch = Batch(tokens=(9,) * RANKS)
    buffer = deep_ep.HybridEPBuffer(dist.group.WORLD, 40, 4, 3)
    routing_map, probs = indices_to_map(batch.ids, batch.weights, 9, 12)
    assert_same(routing_map, (batch.ids.unsqueeze(2) == torch.arange(12, device=DEVICE)).any(1))
    wanted, _, wanted_weights = batch.expert_major(4)
    for routes in (
        dict(routing_map=routing_map, probs=probs),
        dict(topk_idx=batch.ids, topk_weights=batch.weights, num_of_experts=12),
        dict(topk_idx=batch.ids.short(), probs=probs),
    ):
        for sizing in {}, dict(num_permuted_tokens=80), dict(num_permuted_tokens=80, non_blocking=True):
            rows, weights, scales, counts, handle = buffer.dispatch_with_permute(
                hidden=batch.x, scaling_factor=batch.x[:, :2].float(), pad_multiple=4, **routes, **sizing
            )
            assert len(rows) == sizing.get("num_permuted_tokens", len(wanted))
            assert_same(rows[: len(wanted)], wanted)
            assert_same(weights[: len(wanted)], wanted_weights)
            assert_same(scales[: len(wanted)], wanted[:, :2].float())
            assert counts.tolist() == [count + -count % 4 for count in batch.counts]
            assert (counts.dtype, counts.device.type) == (
                torch.int64,
                DEVICE.type if len(sizing) == 2 else "cpu",
            )
            assert handle[-1].tolist() == [0]
            again = buffer.dispatch_with_permute(hidden=2 * batch.x, handle=handle)[0]
            out, dense = buffer.combine_with_unpermute(hidden=again, probs=weights, handle=handle)
            assert_same(out, 2 * batch.times_slots())
            assert_same(dense, probs)
    assert buffer.configurer.buffer_config.max_num_of_tokens_per_rank == 9

    small = dict(routing_map=routing_map, non_blocking=True)
    rows, _, _, counts, handle = buffer.dispatch_with_permute(hidden=batch.x, num_permuted_tokens=2, **small)
    assert (handle[-1].item(), counts.sum().item()) == (1, 2)
    assert_same(rows, batch.expert_major(1)[0][:2])
    with pytest.raises(epccl.ArgumentError, match="^non_blocking "):
        buffer.dispatch_with_permute(hidden=batch.x, **small)
    with pytest.raises(epccl.ArgumentError, match="^hidden "):
        buffer.combine_with_unpermute(hidden=rows[:1], handle=handle)


def test_a_hybrid_buffer_takes_uneven_batches_that_fit_its_rows() -> None:
    buffer = deep_ep.HybridEPBuffer(dist.group.WORLD, 8, 2, 1)
    x = torch.full((2 if RANK == 0 else 10, 8), RANK, dtype=torch.bfloat16, device=DEVICE)
    ids = torch.zeros(len(x), 1, dtype=torch.int64, device=DEVICE)
    rows, _, _, counts, handle = buffer.dispatch_with_permute(hidden=x, topk_idx=ids, num_permuted_tokens=32)
    assert counts.tolist() == [32 * (RANK == 0)]
    assert_same(buffer.combine_with_unpermute(hidden=rows, handle=handle)[0], x)
