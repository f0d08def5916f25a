"""The rest of the native API: what goes beyond a plain dispatch and combine."""

import ast
import itertools
import re
from pathlib import Path

import epccl
import pytest
import torch
import torch.distributed as dist
from batches import DEVICE, RANK, RANKS, Batch, assert_same
from epccl import Communicator, Counters
from torch.distributed.device_mesh import DeviceMesh

LAYOUTS = ["rank", "expert", "masked"]


def test_the_drop_in_uses_only_public_names() -> None:
    comm, batch = epccl.communicator(), Batch()
    got = epccl.dispatch(comm, batch.x, batch.ids, experts=12)
    private = {name for thing in (comm, got, got.plan) for name in dir(thing) if re.match("_[a-z]", name)}
    public = {"": {*epccl.__all__}, "checks": {*epccl.checks.__all__}}
    for source in Path(epccl.deep_ep.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == 2:
                assert {name.name for name in node.names} <= public.get(node.module or "", set()), source
            elif isinstance(node, ast.Import | ast.ImportFrom):
                assert "epccl" not in ast.unparse(node), source
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                assert node.attr not in private, source


def test_a_mesh_gives_its_group_and_its_device() -> None:
    mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE.type)
    assert epccl.communicator(mesh) is epccl.communicator()
    square = DeviceMesh("cpu", torch.arange(RANKS).view(2, 2), mesh_dim_names=("dp", "ep"))
    with pytest.raises(epccl.ArgumentError, match="^group .* 2 dimensions"):
        epccl.Communicator(square)
    comm = epccl.Communicator(square["dp"])
    assert (comm.rank, comm.size, comm.device.type) == (RANK // 2, 2, "cpu")


def test_local_experts_are_where_tokens_arrive() -> None:
    comm = epccl.communicator()
    for experts in 1, 3, 6, 12:
        ids = torch.arange(experts, device=DEVICE).unsqueeze(1)[: experts * (RANK == 0)]
        assert epccl.dispatch(comm, ids, ids, experts=experts).rows.flatten().tolist() == [
            *comm.local_experts(experts)
        ]
        assert [*itertools.chain(*(comm.local_experts(experts, rank) for rank in range(RANKS)))] == [
            *range(experts)
        ]


def test_batches_keep_their_dimensions() -> None:
    comm, batch = epccl.communicator(), Batch(tokens=(6, 0, 12, 6))
    x, ids, weights = (
        tensor.unflatten(0, (len(tensor) // 6, 2, 3)) for tensor in (batch.x, batch.ids, batch.weights)
    )
    x = x.float().requires_grad_()
    got = epccl.dispatch(comm, x, ids, weights, experts=12)
    assert_same(got.rows, batch.expert_major(1)[0].float())
    assert_same(epccl.redispatch(x, got.plan).rows, got.rows)
    out = epccl.combine(got.rows, got.plan, weighted=True, bias=x)
    assert_same(out, (batch.times_weights() + batch.x).float().view_as(x))
    out.sum().backward()
    assert_same(x.grad.flatten(0, -2), (batch.routed_weights().sum(1, True) + 1).expand_as(batch.x))
    assert_same(got.plan.kept(), ids >= 0)
    with pytest.raises(epccl.ArgumentError, match="^ids "):
        epccl.dispatch(comm, x, ids.transpose(1, 2), experts=12)


def test_optional_outputs_and_counters(comm: Communicator) -> None:
    batch = Batch()
    counters = Counters(
        torch.ones(3, dtype=torch.int64, device=DEVICE),
        torch.zeros(RANKS, dtype=torch.int64, device=DEVICE),
        torch.ones((), dtype=torch.int32, device=DEVICE),
    )
    for calls, learnt in enumerate((False, True), 1):
        x = batch.x.clone().requires_grad_(learnt)
        wanted = {"sources", "rank_offsets"}
        got = epccl.dispatch(comm, x, batch.ids, experts=12, layout="rank", outputs=wanted, counters=counters)
        assert [got.ids, got.counts, got.offsets, got.demand] == [None] * 4
        assert_same(
            got.sources, torch.stack((batch.source_ranks, batch.source_tokens))[:, batch.arriving].int()
        )
        assert_same(got.rank_offsets.diff(), batch.from_ranks.int())
        assert_same(counters.expert_load, calls * torch.tensor(batch.counts) + 1)
        assert counters.incomplete == 0
        counters.incomplete.fill_(1)
        epccl.combine(got.rows, got.plan, weighted=False, counters=counters)
        assert counters.incomplete == 0
    assert_same(got.plan.places(), batch.ids.int())
    stats = comm.stats()
    assert stats.peer_rows > 0 and (stats.wire_bytes > 0) == (comm.nodes > 1)
    assert comm.node == RANK * comm.nodes // RANKS
    for name, options in [
        ("outputs", dict(outputs=("rows",))),
        ("outputs", dict(outputs="ids")),
        ("counters", dict(counters=tuple(counters))),
        (r"counters\.wait_ns", dict(counters=Counters(wait_ns=counters.expert_load))),
        ("split", dict(split=True)),
        ("stream", dict(stream=1)),
        ("device_tokens", dict(device_tokens=3)),
        ("drop_overflow", dict(drop_overflow="first")),
        (r"counters\.expert_load", dict(drop_overflow="fair", counters=counters)),
        ("straight_through", dict(straight_through=True)),
    ]:
        with pytest.raises(epccl.ArgumentError, match=f"^{name} "):
            epccl.dispatch(comm, batch.x, batch.ids, experts=12, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_reused_routing_and_late_weights_have_gradients(layout: str) -> None:
    comm, batch = epccl.communicator(), Batch()
    plan = epccl.dispatch(comm, batch.x, batch.ids, experts=12, layout=layout, max_tokens=33).plan
    for late in False, True:
        x, weights = batch.x.float().requires_grad_(), batch.weights.clone().requires_grad_()
        rows = epccl.redispatch(x, plan, None if late else weights).rows
        out = epccl.combine(rows, plan, weighted=True, weights=weights if late else None, bias=(x, x))
        out.sum().backward()
        assert_same(out, batch.times_weights().float() + 2 * x)
        assert_same(x.grad, (batch.routed_weights().sum(1, True) + 2).expand_as(x))
        assert_same(weights.grad, x.sum(1, True) * (batch.ids >= 0))
    with pytest.raises(epccl.ArgumentError, match="^weighted "):
        epccl.combine(rows, plan, weighted=True)
    for option in dict(split=True), dict(out=torch.empty_like(x)):
        with pytest.raises(epccl.ArgumentError, match="requires a gradient"):
            epccl.combine(rows, plan, weighted=False, **option)


def test_a_plan_tells_nothing_stale_of_tokens_beyond_a_count_on_the_device() -> None:
    batch = Batch(tokens=(5,) * RANKS)
    count = torch.tensor(2, dtype=torch.int32, device=DEVICE)
    got = epccl.dispatch(
        epccl.communicator(), batch.x, batch.ids, experts=12, max_tokens=5, device_tokens=count
    )
    assert_same(got.plan.kept(), (batch.ids >= 0) & (torch.arange(5, device=DEVICE).unsqueeze(1) < 2))
    for call in (
        got.plan.places,
        lambda: epccl.redispatch(batch.x.requires_grad_(), got.plan),
        lambda: epccl.combine(got.rows, got.plan, weighted=True, weights=batch.weights.requires_grad_()),
    ):
        with pytest.raises(epccl.ArgumentError, match="device_tokens"):
            call()

    def step(x: torch.Tensor) -> torch.Tensor:
        return epccl.combine(epccl.redispatch(x, got.plan).rows, got.plan, weighted=False)

    with torch.no_grad():
        out = torch.compile(step, fullgraph=True, backend="aot_eager")(batch.x)
        assert_same(out[:2], batch.times_slots()[:2])


@torch.no_grad()
def test_split_calls_overlap_and_a_count_on_the_device_limits_them() -> None:
    comm = Communicator(split_bytes=Communicator.split_bytes_for(33, 80, RANKS))
    batches, options = (Batch(1), Batch(2)), dict(experts=12, max_tokens=40, split=True)
    sent = []
    for batch in batches:
        padded = (torch.cat((tensor, tensor.new_ones(2, tensor.shape[1]))) for tensor in (batch.x, batch.ids))
        count = torch.tensor(len(batch.x), dtype=torch.int32, device=DEVICE)
        sent.append(epccl.dispatch(comm, *padded, device_tokens=count, **options))
    outs = []
    for got in sent:
        got.plan.complete()
        outs.append(epccl.combine(got.rows, got.plan, weighted=False, split=True))
    for batch, got, out in zip(batches, sent, outs, strict=True):
        got.plan.complete()
        assert got.counts.tolist() == batch.counts
        assert_same(out[:-2], batch.times_slots())
    with pytest.raises(epccl.Error, match="no split call"):
        got.plan.complete()


@pytest.mark.gpu
@torch.no_grad()
def test_a_call_on_another_stream_leaves_the_current_one_free() -> None:
    comm, batch, side = epccl.communicator(), Batch(), torch.cuda.Stream()
    for cycles in 1, 200_000_000:  # the first pass loads kernels and fills the allocator
        with torch.cuda.stream(side):
            torch.cuda._sleep(cycles)
        got = epccl.dispatch(comm, batch.x * 1, batch.ids, experts=12, max_tokens=33, stream=side)
        out = epccl.combine(got.rows, got.plan, weighted=False, stream=side)
        del got
        torch.cuda.current_stream().synchronize()
        overlapped = not side.query()
        torch.cuda.current_stream().wait_stream(side)
        assert_same(out, batch.times_slots())
    assert overlapped


def test_masks() -> None:
    comm, batch = Communicator(masking=True), Batch()
    comm.barrier()
    assert comm.get_mask().tolist() == [0] * RANKS
    dist.barrier()
    if RANK != 3:
        comm.set_mask(3)
        got = epccl.dispatch(comm, batch.x, batch.ids, experts=12)
        assert comm.get_mask().tolist() == [0, 0, 0, 1]
        assert_same(got.plan.kept(), (batch.ids >= 0) & (batch.ids < 9))
    dist.barrier()
    with pytest.raises(epccl.Error, match="masking=True"):
        epccl.communicator().set_mask(3)


def test_all_to_all(comm: Communicator) -> None:
    counts = torch.randint(4, (RANKS, RANKS), generator=torch.Generator().manual_seed(1))
    rows = [
        torch.arange(6.0 * (int(sent.sum()) + 1)).view(-1, 2, 3) + 100 * rank
        for rank, sent in enumerate(counts)
    ]
    wanted = torch.cat([x[:-1].split(sent.tolist())[RANK] for x, sent in zip(rows, counts, strict=True)])
    x, sent = rows[RANK].to(DEVICE).requires_grad_(), counts[RANK].to(DEVICE)
    received, arrived = epccl.all_to_all(comm, x, sent, capacity=13)
    assert_same(arrived, counts[:, RANK])
    assert_same(received, torch.cat((wanted, wanted.new_zeros(13 - len(wanted), 2, 3))))
    received.square().sum().backward()
    assert_same(x.grad, torch.cat((2 * x[:-1], 0 * x[-1:])))

    for name, arguments in ("x", (x[:, :0], sent)), ("x", (x.sum(), sent)), ("counts", (x, sent.int())):
        with pytest.raises(epccl.ArgumentError, match=f"^{name} "):
            epccl.all_to_all(comm, *arguments, capacity=13)
    with pytest.raises(epccl.DataError):
        epccl.all_to_all(comm, x.detach(), sent + 2**62, capacity=13)[1].cpu()
        comm.check()


def test_ids_are_counted_whatever_their_strides() -> None:
    comm, batch = epccl.communicator(), Batch(tokens=(300, 0, 5, 1), experts=10)
    for ids in batch.ids, batch.ids.int().T.contiguous().T:
        per_expert, per_rank, in_rank = epccl.count_ids(comm, ids, experts=10)
        assert_same(per_expert, (batch.ids + 1).flatten().bincount(minlength=11)[1:].int())
        assert_same(per_rank, batch.in_rank.sum(0).int())
        assert_same(in_rank, batch.in_rank)
    for name, ids, experts in ("ids", None, 10), ("experts", batch.ids, 0):
        with pytest.raises(epccl.ArgumentError, match=f"^{name} "):
            epccl.count_ids(comm, ids, experts=experts)


def test_a_routing_map_becomes_ids_and_weights() -> None:
    routing_map = torch.tensor([[0, 1, 0, 1], [0, 0, 0, 0], [1, 0, 0, 0], [1, 1, 0, 1]], device=DEVICE).bool()
    probs = torch.arange(1.0, 17, device=DEVICE).view(4, 4).requires_grad_()
    ids, weights = epccl.from_routing_map(routing_map, probs, topk=2)
    assert ids.tolist() == [[1, 3], [-1, -1], [0, -1], [0, 4]]  # the last has one too many
    assert weights[:3].tolist() == [[2, 4], [0, 0], [9, 0]]
    weights[:3].sum().backward()
    assert_same(probs.grad[:3], routing_map[:3].float())
    assert epccl.from_routing_map(routing_map.view(2, 2, 4), topk=5)[0][1, 1].tolist() == [0, 1, 3, -1, -1]
    assert epccl.from_routing_map(routing_map[:0], probs[:0], topk=2)[1].shape == (0, 2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_overflow_is_dropped_fairly_and_senders_learn_of_it(layout: str) -> None:
    comm, tokens = epccl.communicator(), (8, 8, 1, 8)[RANK]
    x, ids = torch.ones(tokens, 4, device=DEVICE), torch.full((tokens, 1), 4, device=DEVICE)
    options = dict(experts=6, layout=layout, max_tokens=8, capacity=12)
    for rule, shares in (True, [8, 4, 0, 0]), ("fair", [4, 4, 1, 3]):
        got = epccl.dispatch(comm, x, ids, drop_overflow=rule, **options)
        kept = got.plan.kept()
        assert kept.flatten().tolist() == [token < shares[RANK] for token in range(tokens)]
        assert got.demand == 25 * (RANK == 2)
        assert_same(epccl.combine(got.rows, got.plan, weighted=False), x * kept)


@pytest.mark.parametrize("masked", [0, 3])
def test_fair_drops_go_on_without_a_masked_rank(masked: int) -> None:
    comm, tokens = Communicator(masking=True), (8, 8, 1, 8)[RANK]
    comm.barrier()
    assert comm.get_mask().tolist() == [0] * RANKS
    dist.barrier()
    if masked != RANK:
        comm.set_mask(masked)
        x, ids = torch.ones(tokens, 4, device=DEVICE), torch.full((tokens, 1), 4, device=DEVICE)
        for layout, (capacity, share) in itertools.product(LAYOUTS, ((17, 8), (9, 4))):
            options = dict(experts=6, layout=layout, max_tokens=8, capacity=capacity)
            got = epccl.dispatch(comm, x, ids, drop_overflow="fair", **options)
            assert got.plan.kept().flatten().tolist() == [token < share for token in range(tokens)]
            assert got.demand == 17 * (RANK == 2)
    dist.barrier()


def test_fair_drops_fit_any_capacity_and_drop_nothing_that_fits() -> None:
    comm = epccl.communicator()
    for seed, (layout, capacity) in enumerate(itertools.product(LAYOUTS, (0, 9, 21, 60))):
        places = [15, 0, 9, 4, 5, 2] if seed % 2 else None
        batch = Batch(seed, experts=6, places=places)
        options = dict(experts=6, layout=layout, alignment=4, max_tokens=33, local_experts=batch.local)
        if places:
            options["placement"] = torch.tensor(places, dtype=torch.int32, device=DEVICE)
        whole = epccl.dispatch(comm, batch.x, batch.ids, **options)
        got = epccl.dispatch(
            comm, batch.x, batch.ids, capacity=capacity + RANK, drop_overflow="fair", **options
        )
        assert got.demand == whole.demand
        assert_same(got.plan.kept(), got.plan.places() >= 0)  # the receivers dropped no more
        if whole.demand <= capacity + RANK:
            assert_same(got.counts, whole.counts)
        elif layout != "expert":
            assert (
                got.counts.max() if layout == "masked" else (got.ids >= 0).any(1).sum()
            ) == capacity + RANK


@pytest.mark.parametrize("quantize", ["fp8_per_128", "fp8_per_token"])
def test_gradients_pass_straight_through_quantising(quantize: str) -> None:
    comm, batch = epccl.communicator(), Batch(hidden=300)
    for scale_format, most in ("power_of_two", None), ("ue8m0", 33):
        x = batch.x.clone().requires_grad_()
        options = dict(
            quantize=quantize, scale_format=scale_format, column_major_scales=True, max_tokens=most
        )
        got = epccl.dispatch(comm, x, batch.ids, batch.weights, experts=12, straight_through=True, **options)
        out = epccl.combine(got.dequantized, got.plan, weighted=True)
        out.sum().backward()
        assert got.rows.dtype == torch.float8_e4m3fn
        assert_same(out, batch.times_weights())  # such small integers lose nothing
        assert_same(x.grad, batch.routed_weights().sum(1, True).expand_as(x).bfloat16())
