"""epccl.deep_ep, as frameworks use it."""

import itertools
import weakref
from typing import Any

import epccl
import pytest
import torch
import torch.distributed as dist
from batches import (
    DEVICE,
    RANK,
    RANKS,
    Batch,
    assert_masked_rows,
    assert_same,
    fp8_reference,
    layout_of,
    make_buffer,
)
from epccl import deep_ep
from epccl._tokens import native_of
from epccl.deep_ep import Buffer, ElasticBuffer


def aligned(counts: list[int], alignment: int) -> list[int]:
    return [-(-count // alignment) * alignment for count in counts]


@pytest.mark.parametrize(("experts", "topk"), [(12, 3), (10, 4), (3, 2), (64, 40)])
def test_normal_mode(buffer: Buffer, nodes: int, experts: int, topk: int) -> None:
    batch = Batch(experts=experts, topk=topk, hidden=21)
    layout = layout_of(buffer, batch)
    assert_same(layout["is_token_in_rank"], batch.in_rank)
    assert_same(layout["num_tokens_per_rank"], batch.in_rank.sum(0).int())
    assert_same(layout["num_tokens_per_expert"], batch.ids[batch.ids >= 0].bincount(minlength=experts).int())
    if nodes == 1:
        assert layout["num_tokens_per_rdma_rank"] is None
    else:
        assert_same(layout["num_tokens_per_rdma_rank"], batch.in_rank.view(-1, 2, 2).any(2).sum(0).int())

    routes = dict(topk_idx=batch.ids, topk_weights=batch.weights, **layout)
    *received, counts, handle, event = buffer.dispatch(batch.x, expert_alignment=4, **routes)
    for actual, expected in zip(received, batch.rank_major(), strict=True):
        assert_same(actual, expected)
    assert counts == aligned(batch.counts, 4)
    assert event.event is None
    assert len(tuple(handle)) == (6 if nodes == 1 else 10)
    assert_same(handle[0][:, RANK] if nodes == 1 else handle[-4], batch.from_ranks.cumsum(0).int())

    rows, ids, weights = received
    ids.fill_(-7)  # outputs are the caller's
    out, sums, _ = buffer.combine(rows, handle, weights + 1, bias=(batch.x, batch.x))
    assert_same(out, batch.times_ranks() + 2 * batch.x)
    assert_same(sums, batch.routed_weights() + batch.in_rank.sum(1, True))

    scales = batch.x[:, :5].float().T.contiguous().T
    (data, new_scales), *nothing, _ = buffer.dispatch((batch.x.to(torch.float8_e4m3fn), scales), handle)
    assert nothing == [None] * 4
    assert_same(data.bfloat16(), rows)
    assert_same(new_scales, rows[:, :5].float())
    assert new_scales.is_contiguous()

    worst, ids, _, counts, handle, _ = buffer.dispatch(batch.x, num_worst_tokens=50, **routes)
    assert (len(worst), counts) == (50, [])
    assert_same(worst[: len(rows)], rows)
    assert (ids[len(rows) :] == -1).all()
    assert_same(buffer.combine(worst, handle)[0], batch.times_ranks())

    by_mask, ids, weights, counts, handle, _ = buffer.dispatch(batch.x, **layout)
    assert (ids, weights, counts) == (None, None, batch.counts)
    assert_same(by_mask, rows)
    assert_same(buffer.combine(by_mask, handle)[0], batch.times_ranks())


def test_a_mask_routes_over_more_ranks_than_ids_can_name(
    buffer: Buffer, monkeypatch: pytest.MonkeyPatch
) -> None:
    batch = Batch(topk=2)
    layout = layout_of(buffer, batch)
    monkeypatch.setattr(deep_ep._normal, "MAX_TOPK", 2)
    assert_same(buffer.dispatch(batch.x, **layout)[0], batch.rank_major()[0])
    if len(batch.x):
        with pytest.raises(ValueError, match="^is_token_in_rank "):
            buffer.dispatch(batch.x, **{**layout, "is_token_in_rank": torch.ones_like(batch.in_rank)})


def test_a_handle_outlives_its_buffer(nodes: int) -> None:
    batch, first = Batch(), Buffer(dist.group.WORLD)
    rows, _, _, _, handle, _ = first.dispatch(batch.x, topk_idx=batch.ids, **layout_of(first, batch))
    del first
    assert_same(Buffer(dist.group.WORLD).combine(rows, handle)[0], batch.times_ranks())


@pytest.mark.parametrize("mode", [{}, {"async_finish": True}, {"return_recv_hook": True}], ids=str)
def test_low_latency_mode(buffer: Buffer, mode: dict[str, bool]) -> None:
    def finish(*results: Any) -> list[Any]:  # noqa: ANN401
        *values, event, hook = results
        assert (event.event is not None, hook is not None) == (
            "async_finish" in mode,
            "return_recv_hook" in mode,
        )
        event.current_stream_wait() if hook is None else hook()
        return values

    batch = Batch(hidden=640)
    received = torch.ones(3, dtype=torch.int32, device=DEVICE)
    waits = torch.zeros(RANKS, dtype=torch.int64, device=DEVICE)
    rows, counts, handle = finish(
        *buffer.low_latency_dispatch(batch.x, batch.ids, 33, 12, received, waits, use_fp8=False, **mode)
    )
    assert rows.shape == (3, RANKS * 33, 640)
    assert_masked_rows(batch, rows, counts)
    assert_same(received, counts + 1)
    source_tokens, ranges, *sizes = handle
    assert sizes == [33, 640, 12]
    for expert, (token, _) in enumerate(batch.slots):
        assert_same(source_tokens[expert, : len(token)], batch.source_tokens[token].int())
        each = batch.source_ranks[token].bincount(minlength=RANKS)
        assert_same(ranges[expert], each.cumsum(0) - each << 32 | each)

    [out] = finish(*buffer.low_latency_combine(rows, batch.ids, batch.weights, handle, **mode))
    assert_same(out, batch.times_weights())
    buffer.get_next_low_latency_combine_buffer(handle).copy_(2 * rows)
    finish(
        *buffer.low_latency_combine(rows, batch.ids, -batch.weights, handle, zero_copy=True, out=out, **mode)
    )
    assert_same(out, -2 * batch.times_weights())

    buffer.clean_low_latency_buffer(33, 640, 12)
    for rounded, packed in (False, False), (True, False), (True, True):
        (data, scales), _, _ = finish(
            *buffer.low_latency_dispatch(
                batch.x, batch.ids, 34, 12, round_scale=rounded, use_ue8m0=packed, **mode
            )
        )
        assert scales.stride() == ((2 if packed else 5) * 136, 1, 136)
        if packed:
            scales = (scales.contiguous().view(torch.uint8)[..., :5].int() << 23).view(torch.float32)
        for expert, (token, _) in enumerate(batch.slots):
            codes, factors = fp8_reference(batch.all_x[token], rounded)
            assert_same(data[expert, : len(token)].float(), codes)
            assert_same(scales[expert, : len(token)], factors)


def test_two_batches_overlap_through_hooks(buffer: Buffer) -> None:
    batches = Batch(1), Batch(2)
    sends = [
        buffer.low_latency_dispatch(batch.x.clone(), batch.ids, 33, 12, use_fp8=False, return_recv_hook=True)
        for batch in batches
    ]
    returns = []
    for batch, (rows, counts, handle, _, hook) in zip(batches, sends, strict=True):
        hook()
        assert_masked_rows(batch, rows, counts)
        returns.append(
            buffer.low_latency_combine(rows, batch.ids, batch.weights, handle, return_recv_hook=True)
        )
    for batch, (out, _, hook) in zip(batches, returns, strict=True):
        hook()
        assert_same(out, batch.times_weights())


@pytest.mark.skipif(DEVICE.type == "cuda", reason="only Python's references are at stake")
def test_a_split_call_keeps_its_tensors_until_its_hook_has_run() -> None:
    buffer, batch = make_buffer(), Batch()
    for run_hook in True, False:
        x = batch.x.clone()
        results = buffer.low_latency_dispatch(x, batch.ids, 33, 12, use_fp8=False, return_recv_hook=True)
        if run_hook:
            results[-1]()
        tensors = [
            weakref.ref(tensor) for tensor in (x, *results[:2], native_of(results[2].plan._token).routes()[0])
        ]
        del x, results
        assert [tensor() is None for tensor in tensors] == [run_hook] * 4
    dist.barrier()
    buffer.destroy()


def test_a_bad_id_leaves_no_split_call_open(buffer: Buffer) -> None:
    batch = Batch(tokens=(5,) * RANKS)
    for _ in range(3):
        with pytest.raises(epccl.ArgumentError, match="777"):
            buffer.low_latency_dispatch(batch.x, batch.ids * 0 + 777, 5, 12, return_recv_hook=True)[-1]()
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
                buffer.runtime.check()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
    assert_masked_rows(batch, *buffer.low_latency_dispatch(batch.x, batch.ids, 5, 12, use_fp8=False)[:2])


def test_the_first_half_waits_for_no_peer(buffer: Buffer) -> None:
    batch = Batch()
    for turn in range(RANKS):
        if turn == RANK:
            rows, counts, _, _, hook = buffer.low_latency_dispatch(
                batch.x, batch.ids, 33, 12, use_fp8=False, return_recv_hook=True
            )
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
        dist.barrier()
    hook()
    assert_masked_rows(batch, rows, counts)


def test_masked_and_departed_ranks_contribute_nothing(nodes: int) -> None:
    buffer, batch = make_buffer(enable_shrink=True), Batch(tokens=(9,) * RANKS)

    def masked() -> list[int]:
        status = torch.empty(RANKS, dtype=torch.int32, device=DEVICE)
        buffer.low_latency_query_mask_buffer(status)
        return status.nonzero().flatten().tolist()

    def check_step_without(lost: list[int]) -> None:
        rows, counts, handle, _, _ = buffer.low_latency_dispatch(batch.x, batch.ids, 9, 12, use_fp8=False)
        out = buffer.low_latency_combine(rows, batch.ids, batch.weights, handle)[0]
        senders = [batch.source_ranks[token].tolist() for token, _ in batch.slots]
        assert counts.tolist() == [sum(rank not in lost for rank in ranks) for ranks in senders]
        served = ~torch.isin(batch.ids // 3, torch.tensor([-1, *lost], device=DEVICE))
        assert_same(out, (batch.x * (batch.weights * served).sum(1, True)).bfloat16())
        assert masked() == lost

    buffer.low_latency_update_mask_buffer((RANK + 1) % RANKS, True)
    assert masked() == [(RANK + 1) % RANKS]
    buffer.low_latency_clean_mask_buffer()
    check_step_without([])
    dist.barrier()  # or rank 3 is evicted before it has finished that step
    if RANK != 3:
        buffer.low_latency_update_mask_buffer(3, True)
        check_step_without([3])
    dist.barrier()
    if RANK in (0, 2):
        buffer.clean_low_latency_buffer(9, 40, 12)
        assert masked() == [1, 3]
        check_step_without([1, 3])
    buffer.destroy()


@pytest.mark.parametrize("expand", [False, True])
def test_elastic_buffer(elastic: ElasticBuffer, nodes: int, expand: bool) -> None:
    assert elastic.get_logical_domain_size() == elastic.get_physical_domain_size() == (nodes, RANKS // nodes)
    elastic.barrier(with_cpu_sync=True)
    batch = Batch()
    pairs = int(batch.arriving.sum())
    for alignment, sync in itertools.product((1, 8), (True, False)):
        stats = torch.ones(3, dtype=torch.int32, device=DEVICE)
        rows, ids, weights, handle, _ = elastic.dispatch(
            batch.x, batch.ids, batch.weights, stats, 12, None, alignment, do_cpu_sync=sync, do_expand=expand
        )
        wanted = batch.expert_major(alignment) if expand else batch.rank_major()
        used = len(wanted[0])
        worst = aligned([RANKS * 33 * 3 + 3 * (alignment - 1)], alignment)[0] if expand else RANKS * 33
        assert len(rows) == (used if sync else worst)
        assert_same(rows[:used], wanted[0])
        assert ids is None if expand else ids[:used].tolist() == wanted[1].tolist()
        assert_same(weights[:used], wanted[2])

        counts, padded = torch.tensor(batch.counts), torch.tensor(aligned(batch.counts, alignment))
        assert_same(stats, counts.int() + 1)
        assert handle.num_recv_tokens_per_expert_list == (padded.tolist() if sync else [])
        assert handle.num_recv_tokens == (pairs if sync else RANKS * 33)
        ends = padded.cumsum(0) - (padded - counts) * expand
        assert_same(handle.psum_num_recv_tokens_per_expert, ends.int())
        by_rail = batch.from_ranks.view(nodes, -1).sum(0)
        assert_same(handle.psum_num_recv_tokens_per_scaleup_rank, by_rail.cumsum(0).int())
        assert handle.topk_idx is not batch.ids
        assert_same(handle.topk_idx, batch.ids)

        slot_rows = torch.full_like(batch.local_ids, -1)
        for start, slots in zip(padded.cumsum(0) - padded, batch.slots if expand else (), strict=False):
            slot_rows[slots] = start + torch.arange(len(slots[0]))
        metadata = handle.recv_src_metadata
        assert metadata.shape == (handle.num_recv_tokens, 5)
        assert_same(
            metadata[:pairs, 0], (batch.source_ranks * 33 + batch.source_tokens)[batch.arriving].int()
        )
        assert_same(metadata[:pairs, 2:], slot_rows[batch.arriving].int())

        out, home, _ = elastic.combine(rows, handle, weights, bias=batch.x)
        assert_same(out, batch.x + (batch.times_slots() if expand else batch.times_ranks()))
        assert_same(home, batch.routed_weights())

        narrow = batch.x.to(torch.float8_e4m3fn), batch.x[:, :3].int()
        (data, scales), new_ids, no_weights, same, _ = elastic.dispatch(
            narrow, handle=handle, do_expand=expand, use_tma_aligned_col_major_sf=True
        )
        assert (same, no_weights) == (handle, None)
        assert new_ids is None if expand else torch.equal(new_ids, ids)
        assert_same(data[:used].bfloat16(), wanted[0])
        assert_same(scales[:used], wanted[0][:, :3].int())
        assert scales.stride() == (1, aligned([len(rows)], 4)[0])


def test_idle_ranks_receive_nothing(buffer: Buffer, elastic: ElasticBuffer) -> None:
    batch = Batch(tokens=(0,) * RANKS)
    rows, _, weights, counts, handle, _ = buffer.dispatch(
        batch.x, topk_idx=batch.ids, topk_weights=batch.weights, **layout_of(buffer, batch)
    )
    assert (len(rows), counts) == (0, [0, 0, 0])
    assert [out.shape for out in buffer.combine(rows, handle, weights)[:2]] == [(0, 40), (0, 3)]
    (rows, _), _, weights, handle, _ = elastic.dispatch(
        (batch.x, batch.weights), batch.ids, batch.weights, num_experts=12, do_expand=True, expert_alignment=8
    )
    assert handle.recv_src_metadata.shape == (0, 5)
    assert [out.shape for out in elastic.combine(rows, handle, weights)[:2]] == [(0, 40), (0, 3)]


def test_events() -> None:
    calls = []
    event = Buffer.capture()
    event.register_hook_after_wait(lambda: calls.append("hook"))
    with event:
        calls.append("body")
    assert isinstance(event.event, deep_ep.EventHandle)
    with event(release_handle=True) as same:
        assert same is event
    assert (calls, event.event) == (["body", "hook"], None)


def test_sizes_echo_and_hints_ask_for_no_rebuild() -> None:
    config = Buffer.get_dispatch_config(5)
    buffer = Buffer(dist.group.WORLD, config.get_nvl_buffer_size_hint(64, 5), 64)
    assert (buffer.rank, buffer.group_size, buffer.num_rdma_bytes) == (RANK, RANKS, 64)
    assert buffer.num_nvl_bytes >= config.get_nvl_buffer_size_hint(1 << 20, 5)
    assert [Buffer.get_combine_config(5).get_rdma_buffer_size_hint(64, n) > 0 for n in (8, 9)] == [
        False,
        True,
    ]
    assert ElasticBuffer.get_buffer_size_hint(dist.group.WORLD, 4096, 7168) % (2 << 20) == 0
    buffer.get_local_buffer_tensor(torch.int32, torch.Size([2, 3]), 8, use_rdma_buffer=True).fill_(1)
    assert (
        buffer.get_local_buffer_tensor(torch.int32, use_rdma_buffer=True).tolist()
        == [0] * 2 + [1] * 6 + [0] * 8
    )


def test_refusals_name_their_cause() -> None:
    buffer, elastic = make_buffer(), ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=4)
    batch = Batch(tokens=(5,) * RANKS)
    x, ids, weights, layout = batch.x, batch.ids, batch.weights, layout_of(buffer, batch)
    rows, _, _, _, handle, _ = buffer.dispatch(x, topk_idx=ids, **layout)
    masked, _, quick, _, _ = buffer.low_latency_dispatch(x, ids, 5, 12, use_fp8=False)
    wide, _, _, newer, _ = elastic.dispatch(x, ids, num_experts=12, num_max_tokens_per_rank=5, do_expand=True)
    for name, call in [
        ("num_tokens_per_expert", lambda: buffer.dispatch(x, topk_idx=ids)),
        ("topk_weights", lambda: buffer.dispatch(x, topk_weights=weights, **layout)),
        ("topk_idx", lambda: buffer.dispatch(x, handle, topk_idx=ids)),
        ("x", lambda: buffer.dispatch(x[1:], handle)),
        (r"x\[1\]", lambda: buffer.dispatch((x, weights[1:]), handle)),
        ("previous_event", lambda: buffer.dispatch(x, handle, previous_event=1)),
        ("x", lambda: buffer.combine(rows[1:], handle)),
        ("handle", lambda: buffer.combine(rows, quick)),
        ("bias", lambda: buffer.combine(rows, handle, bias=x.float())),
        ("num_max_dispatch_tokens_per_rank", lambda: buffer.low_latency_dispatch(x, ids, 4, 12)),
        ("use_nvfp4", lambda: buffer.low_latency_dispatch(x, ids, 5, 12, use_nvfp4=True)),
        ("use_ue8m0", lambda: buffer.low_latency_dispatch(x, ids, 5, 12, use_ue8m0=True)),
        ("cumulative_local_expert_recv_stats", lambda: buffer.low_latency_dispatch(x, ids, 5, 12, ids[0])),
        ("x", lambda: buffer.low_latency_combine(masked[1:], ids, weights, quick)),
        ("zero_copy", lambda: buffer.low_latency_combine(masked, ids, weights, quick, zero_copy=True)),
        ("out", lambda: buffer.low_latency_combine(masked, ids, weights, quick, out=x.T.contiguous().T)),
        ("num_max_tokens_per_rank", lambda: elastic.dispatch(x, ids, num_experts=12)),
        ("num_experts", lambda: elastic.dispatch(x, ids, num_max_tokens_per_rank=5)),
        ("do_expand", lambda: elastic.dispatch(x, handle=newer)),
        ("topk_weights", lambda: elastic.combine(wide, newer, weights)),
        ("epcclPlanGetSlotRows: plan", handle.plan.slot_rows),
    ]:
        with pytest.raises(epccl.ArgumentError, match=f"^{name} "):
            call()
    for name, call in [
        ("Engram", lambda: elastic.engram_write(x)),
        ("num_cpu_bytes", lambda: ElasticBuffer(dist.group.WORLD, num_cpu_bytes=1)),
    ]:
        with pytest.raises(NotImplementedError, match=name):
            call()
    for message, call in [
        ("enable_shrink", buffer.low_latency_clean_mask_buffer),
        ("explicitly", elastic.destroy),
    ]:
        with pytest.raises(epccl.Error, match=message):
            call()
    assert_same(buffer.combine(rows, handle)[0], batch.times_ranks())
    buffer.destroy()
    with pytest.raises(epccl.Error, match="destroyed"):
        buffer.combine(rows, handle)
