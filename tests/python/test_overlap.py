"""A combine that starts while its rows are still being written."""

import epccl
import pytest
import torch
from batches import DEVICE, RANKS, Batch, assert_same, finish, late_rows, make_buffer
from epccl.deep_ep import Buffer


@pytest.mark.parametrize(("layout", "block"), [("masked", 0), ("masked", 5), ("expert", 7), ("rank", 4)])
def test_rows_are_read_once_their_counter_is_raised(
    comm: epccl.Communicator, layout: str, block: int
) -> None:
    batch = Batch()
    got = epccl.dispatch(comm, batch.x, batch.ids, batch.weights, experts=12, layout=layout)
    shape = (*got.rows.shape[:-2], -(-got.plan.capacity // block)) if block else (batch.local,)
    counters = torch.empty(shape, dtype=torch.int32, device=DEVICE)
    with late_rows(got.rows, counters, 9) as rows:
        options = dict(row_counters=counters, counter_target=9, counter_rows=block)
        out = epccl.combine(rows, got.plan, weighted=True, sms=3, **options)
    assert_same(out, batch.times_weights())


@pytest.mark.parametrize("hook", [False, True])
@pytest.mark.parametrize("form", ["blocks", "experts"])
def test_deep_ep_takes_both_forms_of_signals(buffer: Buffer, form: str, hook: bool) -> None:
    batch = Batch(hidden=128)
    sent, counts, handle, _, _ = buffer.low_latency_dispatch(batch.x, batch.ids, 33, 12, use_fp8=False)
    signals = torch.empty(3 * RANKS * 33 if form == "blocks" else 3, dtype=torch.int32, device=DEVICE)
    options = {
        "blocks": dict(packed_recv_count=counts, comp_signal=signals, block_m=8, threshold=5, num_sms=3),
        "experts": dict(src_signals=signals.view(torch.uint32), src_signal_expect_value=5),
    }[form]
    with late_rows(sent, signals, 5) as rows:
        out, _, receive = buffer.low_latency_combine(
            rows, batch.ids, batch.weights, handle, return_recv_hook=hook, overlap=True, **options
        )
    if hook:
        receive()
    assert_same(out, batch.times_weights())


def test_a_counter_that_never_comes_names_its_expert() -> None:
    comm, batch = epccl.Communicator(), Batch()
    got = epccl.dispatch(comm, batch.x, batch.ids, experts=12, layout="masked")
    comm.set_timeout(0.2)
    with pytest.raises(epccl.Error) as caught:
        counters = torch.tensor([1, 0, 1], dtype=torch.int32, device=DEVICE)
        epccl.combine(got.rows, got.plan, weighted=False, row_counters=counters)
        finish(comm)
    messages = [None] * RANKS  # a rank may hear of a peer's failure first
    torch.distributed.all_gather_object(messages, str(caught.value))
    assert any("expert 1" in message for message in messages)


def test_bad_counters_are_named() -> None:
    buffer, batch = make_buffer(), Batch(tokens=(5,) * RANKS)
    rows, _, handle, _, _ = buffer.low_latency_dispatch(batch.x, batch.ids, 5, 12, use_fp8=False)
    by_rank = epccl.dispatch(buffer.runtime, batch.x, batch.ids, experts=12, layout="rank")
    ones, wide = torch.ones(3, dtype=torch.int32, device=DEVICE), torch.cat((rows, rows), 2)
    for name, given, plan, options in [
        ("row_counters", rows, handle.plan, dict(row_counters=ones[1:])),
        ("row_counters", rows, handle.plan, dict(row_counters=ones.long())),
        ("row_counters", rows, handle.plan, dict(row_counters=ones.repeat(2)[::2])),
        ("row_counters", rows, handle.plan, dict(row_counters=ones, counter_rows=8)),
        ("row_counters", by_rank.rows, by_rank.plan, dict(row_counters=ones)),
        ("row_counters", rows.clone().requires_grad_(), handle.plan, dict(row_counters=ones)),
        ("rows", wide[..., ::2], handle.plan, dict(row_counters=ones)),
        ("counter_target", rows, handle.plan, dict(row_counters=ones, counter_target=0)),
        ("counter_rows", rows, handle.plan, dict(row_counters=ones, counter_rows=-1)),
    ]:
        with pytest.raises(epccl.ArgumentError, match=f"^{name} "):
            epccl.combine(given, plan, weighted=False, **options)
    for name, options in [
        ("overlap", dict()),
        ("overlap", dict(comp_signal=ones, src_signals=ones)),
        ("threshold", dict(comp_signal=ones)),
        ("comp_signal", dict(comp_signal=ones, threshold=1, block_m=8)),
        ("src_signal_expect_value", dict(src_signals=ones)),
        ("src_signals", dict(src_signals=ones.float(), src_signal_expect_value=1)),
    ]:
        with pytest.raises(epccl.ArgumentError, match=f"^{name} "):
            buffer.low_latency_combine(rows, batch.ids, batch.weights, handle, overlap=True, **options)
    out, _, _ = buffer.low_latency_combine(rows, batch.ids, batch.weights, handle, comp_signal=ones * 0)
    assert_same(out, batch.times_weights())
