"""Activation checkpoints, and plans whose weights change: the gradients are right, or the error is loud."""

from collections.abc import Callable, Iterator
from functools import partial

import epccl
import pytest
import torch
import torch.distributed as dist
from batches import DEVICE, RANK, RANKS, Batch, assert_same
from torch import Tensor
from torch.utils.checkpoint import checkpoint

both_kinds = pytest.mark.parametrize("reentrant", [False, True], ids=["saving hooks", "reentrant"])


@pytest.fixture
def doomed(monkeypatch: pytest.MonkeyPatch) -> Iterator[epccl.Communicator]:
    """A communicator that the test may end."""
    monkeypatch.setenv("EPCCL_RETRY_TIMEOUT", "100ms")
    comm = epccl.Communicator()
    yield comm
    dist.barrier()
    comm.destroy()


def fails_everywhere(comm: epccl.Communicator, message: str, step: Callable[[], object]) -> None:
    """The ranks that notice raise at once, and the others in their next call."""
    with pytest.raises(epccl.Error, match=message):
        step()
        comm.barrier()
        torch.zeros(1, device=DEVICE).cpu()
        comm.check()


def rerouted(batch: Batch) -> list[Tensor]:
    """The ids of a forward pass and of its recomputation, in which a token of rank 0 goes elsewhere."""
    other = batch.ids.clone()
    if RANK == 0:
        other[0] = torch.where(other[0] < 0, -1, (other[0] + 3) % 12)
    return [batch.ids, other]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_checkpoint_that_reroutes_gives_right_gradients(reentrant: bool, weighted: bool) -> None:
    batch = Batch(tokens=(8,) * RANKS)
    routings = rerouted(batch)

    def block(x: Tensor) -> Tensor:
        got = epccl.dispatch(
            epccl.communicator(), x, routings.pop(0), batch.weights, experts=12, max_tokens=8
        )
        return epccl.combine(got.rows.square(), got.plan, weighted=weighted)

    x = batch.x.float().requires_grad_()
    checkpoint(block, x, use_reentrant=reentrant).sum().backward()
    factors = batch.routed_weights() if weighted else batch.ids >= 0
    assert_same(x.grad, 2 * x * factors.sum(1, True))


@both_kinds
@pytest.mark.parametrize("learnt", [False, True], ids=["only the experts learn", "x learns"])
@pytest.mark.parametrize("most", [None, 8])
def test_rerouting_is_loud_where_the_combine_is_outside_the_checkpoint(
    doomed: epccl.Communicator, reentrant: bool, learnt: bool, most: int | None
) -> None:
    batch = Batch(tokens=(8,) * RANKS)
    first, other = batch.ids, batch.ids.roll(int(RANK == 0), 0)  # whose counts, and so shapes, are the same

    def step(routings: list[Tensor]) -> None:
        def block(x: Tensor, gain: Tensor, ids: list[Tensor]) -> tuple[Tensor, epccl.Plan]:
            got = epccl.dispatch(doomed, x, ids.pop(0), experts=12, max_tokens=most, zero_unused=True)
            return got.rows.square() * gain, got.plan

        x, gain = batch.x.float().requires_grad_(learnt), torch.ones((), device=DEVICE, requires_grad=True)
        outs = [
            epccl.combine(*checkpoint(block, x, gain, ids, use_reentrant=reentrant), weighted=False)
            for ids in ([first.flip(1)] * 2, routings)
        ]
        sum(outs).sum().backward()
        if routings_agree:
            assert_same(gain.grad, 2 * batch.expert_major(1)[0].float().square().sum())
            if learnt:
                assert_same(x.grad, 4 * batch.times_slots().float())

    routings_agree = True
    step([first, first])
    routings_agree = False
    fails_everywhere(doomed, "recomputed a dispatch with other ids", partial(step, [first, other]))


@both_kinds
@pytest.mark.parametrize("learnt", [False, True], ids=["only the experts learn", "x learns"])
def test_rerouting_is_loud_where_a_plan_has_combines_inside_and_outside(
    doomed: epccl.Communicator, reentrant: bool, learnt: bool
) -> None:
    batch = Batch(tokens=(8,) * RANKS)

    def step(routings: list[Tensor]) -> Tensor:
        def block(x: Tensor, gain: Tensor) -> tuple[Tensor, Tensor, epccl.Plan]:
            got = epccl.dispatch(doomed, x, routings.pop(0), experts=12)
            rows = got.rows.square() * gain
            return epccl.combine(rows, got.plan, weighted=False) * gain, rows, got.plan

        x, gain = batch.x.float().requires_grad_(learnt), torch.ones((), device=DEVICE, requires_grad=True)
        inside, rows, plan = checkpoint(block, x, gain, use_reentrant=reentrant)
        (inside + epccl.combine(rows, plan, weighted=False)).sum().backward()
        return x.grad

    grad = step([batch.ids] * 2)
    if learnt:
        assert_same(grad, 4 * batch.times_slots().float())
    other = batch.ids.roll(int(RANK == 0), 0)
    fails_everywhere(doomed, "recomputed a dispatch with other ids", partial(step, [batch.ids, other]))


@both_kinds
def test_rerouting_is_loud_where_rows_leave_a_checkpoint_for_no_combine(
    doomed: epccl.Communicator, reentrant: bool
) -> None:
    batch = Batch(tokens=(8,) * RANKS)

    def step(routings: list[Tensor]) -> Tensor:
        def block(x: Tensor) -> Tensor:
            return epccl.dispatch(doomed, x, routings.pop(0), experts=12).rows.square()

        x = batch.x.float().requires_grad_()
        checkpoint(block, x, use_reentrant=reentrant).sum().backward()
        return x.grad

    assert_same(step([batch.ids] * 2), 2 * batch.times_slots().float())
    other = batch.ids.roll(int(RANK == 0), 0)
    fails_everywhere(doomed, "recomputed a dispatch with other ids", partial(step, [batch.ids, other]))


@both_kinds
def test_other_layers_do_not_make_a_recomputed_layer_look_rerouted(reentrant: bool) -> None:
    comm, batches = epccl.communicator(), [Batch(seed, (8,) * RANKS) for seed in range(3)]
    gain = torch.ones((), device=DEVICE, requires_grad=True)

    def layer(gain: Tensor, batch: Batch) -> Tensor:
        got = epccl.dispatch(comm, batch.x.float(), batch.ids, batch.weights, experts=12)
        return epccl.combine(got.rows * gain, got.plan, weighted=True)

    recomputed = partial(checkpoint, use_reentrant=reentrant)
    outs = [
        layer(gain, batches[0]),
        recomputed(layer, gain, batches[1]),
        recomputed(lambda gain: recomputed(layer, gain * gain, batches[2]) * gain, gain),
    ]
    sum(outs).sum().backward()
    sums = [(batch.expert_major(1)[0].float().sum(1) * batch.expert_major(1)[2]).sum() for batch in batches]
    total = torch.stack((gain.grad.cpu(), sums[0] + sums[1] + 3 * sums[2]))
    dist.all_reduce(total)
    assert total[0] == total[1]


@both_kinds
@pytest.mark.parametrize("reused", [False, True], ids=["dispatch", "redispatch"])
def test_weights_that_a_checkpoint_sends_get_their_gradient_or_it_is_loud(
    doomed: epccl.Communicator, reentrant: bool, reused: bool
) -> None:
    batch = Batch()
    x, weights = batch.x.float().requires_grad_(), batch.weights.clone().requires_grad_()
    plan = epccl.dispatch(doomed, batch.x, batch.ids, experts=12).plan

    def block(x: Tensor, weights: Tensor) -> tuple[Tensor, epccl.Plan]:
        if reused:
            return epccl.redispatch(x, plan, weights).rows.square(), plan
        got = epccl.dispatch(doomed, x, batch.ids, weights, experts=12)
        return got.rows.square(), got.plan

    loss = epccl.combine(*checkpoint(block, x, weights, use_reentrant=reentrant), weighted=True).sum()
    if reentrant:
        fails_everywhere(doomed, "the weights get no gradient", loss.backward)
    else:
        loss.backward()
        assert_same(weights.grad, x.square().sum(1, True) * (batch.ids >= 0))


@both_kinds
@pytest.mark.parametrize("when", ["before", "within", "after"])
def test_a_recomputed_combine_never_applies_other_weights(
    doomed: epccl.Communicator, reentrant: bool, when: str
) -> None:
    batch = Batch()
    x = batch.x.float().requires_grad_()
    plan = epccl.dispatch(doomed, batch.x, batch.ids, batch.weights, experts=12).plan

    def replace(now: str) -> None:
        if now == when:
            epccl.redispatch(batch.x, plan, 2 * batch.weights)

    def block(x: Tensor) -> Tensor:
        out = epccl.combine(epccl.redispatch(x, plan).rows, plan, weighted=True)
        replace("within")
        return out * x

    replace("before")
    loss = checkpoint(block, x, use_reentrant=reentrant).sum()
    replace("after")
    if when == "before":
        loss.backward()
        assert_same(x.grad, 4 * batch.times_weights().float())
    else:
        fails_everywhere(doomed, "has got other weights since", loss.backward)


@both_kinds
@pytest.mark.parametrize("late", [False, True], ids=["by redispatch", "by combine"])
def test_checkpoints_that_bring_their_own_weights_leave_a_plan_its_latest(
    reentrant: bool, late: bool
) -> None:
    batch = Batch()
    x, weights = batch.x.float().requires_grad_(), batch.weights.clone().requires_grad_()
    plan = epccl.dispatch(epccl.communicator(), batch.x, batch.ids, experts=12, max_tokens=33).plan

    def block(x: Tensor, weights: Tensor) -> Tensor:
        rows = epccl.redispatch(x, plan, None if late else weights).rows
        return epccl.combine(rows, plan, weighted=True, weights=weights if late else None) * x

    for _ in range(2):
        x.grad = weights.grad = None
        outs = [checkpoint(block, x, factor * weights, use_reentrant=reentrant) for factor in (1, 2)]
        with torch.no_grad():
            latest = 4 * batch.weights
            rows = epccl.redispatch(x, plan, latest).rows
            latest.zero_()
        sum(outs).sum().backward()
        assert_same(x.grad, 6 * batch.times_weights().float())
        assert_same(weights.grad, 3 * x.square().sum(1, True) * (batch.ids >= 0))
        assert_same(epccl.combine(rows, plan, weighted=True), 4 * batch.times_weights().float())


@pytest.mark.parametrize("layout", ["rank", "expert", "masked"])
@pytest.mark.parametrize("late", [False, True])
def test_a_backward_pass_leaves_a_plan_the_weights_that_it_got_since(layout: str, late: bool) -> None:
    batch = Batch()
    x, options = batch.x.float().requires_grad_(), dict(experts=12, layout=layout, max_tokens=33)
    got = epccl.dispatch(epccl.communicator(), x, batch.ids, None if late else batch.weights, **options)
    first = epccl.combine(got.rows, got.plan, weighted=True, weights=batch.weights if late else None)
    with torch.no_grad():
        weights = 4 * batch.weights
        rows = epccl.redispatch(x, got.plan, weights).rows
        weights.zero_()
    first.sum().backward()
    assert_same(x.grad, batch.routed_weights().sum(1, True).expand_as(x))
    assert_same(epccl.combine(rows, got.plan, weighted=True), 4 * batch.times_weights().float())


def test_a_backward_pass_sends_weights_again_only_if_they_were_replaced() -> None:
    comm, batch = epccl.Communicator(), Batch()
    plan = epccl.dispatch(comm, batch.x, batch.ids, batch.weights, experts=12).plan

    def rows_read_in_backward(before: bool, after: bool) -> int:
        rows = epccl.redispatch(batch.x, plan, batch.weights if before else None).rows.requires_grad_()
        loss = epccl.combine(rows, plan, weighted=True).sum()
        epccl.redispatch(batch.x, plan, batch.weights if after else None).rows.cpu()
        start = comm.stats().peer_rows
        loss.backward()
        rows.grad.cpu()
        return comm.stats().peer_rows - start

    plain = rows_read_in_backward(False, False)
    assert rows_read_in_backward(True, False) == plain
    assert rows_read_in_backward(True, True) == 2 * plain > 0
