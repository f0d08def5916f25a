"""Replicas of experts: the calls, the layer, and DeepEP's two methods."""

import copy
import gc

import deep_ep
import epccl
import pytest
import torch
import torch.distributed as dist
from batches import DEVICE, RANK, RANKS
from epccl import _balanced
from epccl.nn import ExpertParallel, exclude_from_ddp
from test_moe import BACKEND
from test_nn import EXPERTS, HIDDEN, MAKERS, check, seeded, sharded
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining._backward import stage_backward_input
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

MOST = 24


def skewed(seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """With every third seed, all slots take one expert."""
    shared, own = (torch.Generator().manual_seed(each) for each in (seed, 1000 * seed + RANK))
    tokens, odds = (MOST, 0, 17, 5)[(RANK + seed) % 4], torch.rand(EXPERTS, generator=shared) ** 4
    ids = odds.expand(MOST, -1).multinomial(2, generator=own)[:tokens]
    if seed % 3 == 0:
        ids = torch.tensor([seed % EXPERTS, -1]).repeat(tokens, 1)
    x, weights = (torch.randn(tokens, width, generator=own).to(DEVICE) for width in (HIDDEN, 2))
    return x.requires_grad_(), ids.to(DEVICE), weights.requires_grad_()


def both_passes(layer: nn.Module, seeds: range) -> list[Tensor]:
    """All forward passes come first, as in a pipeline, so later ones replace the replicas of earlier ones."""
    batches = [skewed(seed) for seed in seeds]
    outputs = [layer(*batch) for batch in batches]
    wanted = [*layer.parameters(), *(tensor for x, _, weights in batches for tensor in (x, weights))]
    loss = sum(out.square().sum() for out in outputs)
    return [*outputs, *torch.autograd.grad(loss, wanted, materialize_grads=True)]


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("most", [None, MOST])
def test_outputs_and_gradients_are_those_of_the_unbalanced_layer(
    comm: epccl.Communicator, kind: str, most: int | None
) -> None:
    plain, balanced = (
        ExpertParallel(comm, EXPERTS, seeded(kind), max_tokens=most, replicas=replicas).to(DEVICE)
        for replicas in (0, 2)
    )
    assert balanced.state_dict().keys() == plain.state_dict().keys()
    for first in 0, 3:
        seeds = range(first, first + 3)
        torch.testing.assert_close(
            both_passes(balanced, seeds), both_passes(plain, seeds), rtol=1e-4, atol=1e-4
        )
        with torch.no_grad():  # as an optimiser does
            for parameter in *plain.parameters(), *balanced.parameters():
                parameter.mul_(1.5)


@pytest.mark.parametrize("kind", MAKERS)
def test_spare_places_lie_in_the_pool_of_ranks_that_have_one(
    kind: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    comm, moves, transfer = epccl.Communicator(), set(), _balanced.transfer
    pool = epccl.MemoryPool(comm, 0 if RANK == 1 else 128 << 20)

    def spy(native: object, tables: object, adds: bool, owned: object, spare: list, held: object) -> None:
        moves.update((adds, tensor in pool) for tensor in spare)
        transfer(native, tables, adds, owned, spare, held)

    def both_layers(replicas: int) -> list[Tensor]:
        first = ExpertParallel(comm, EXPERTS, seeded(kind), replicas=replicas).to(DEVICE)
        layers = nn.ModuleList([first, copy.deepcopy(first)])
        layers.forward = lambda x, *slots: checkpoint(
            layers[1], first(x, *slots), *slots, use_reentrant=False
        )
        return both_passes(layers, range(2))

    monkeypatch.setattr(_balanced, "transfer", spy)
    torch.testing.assert_close(both_layers(2), both_layers(0), rtol=1e-4, atol=1e-4)
    assert moves == {(False, RANK != 1), (True, RANK != 1 and kind != "grouped")}


def all_take(layer: nn.Module, expert: int) -> Tensor:
    """The output, and the input's gradient if there are gradients."""
    x = torch.randn(8, HIDDEN, generator=torch.Generator().manual_seed(RANK)).to(DEVICE, torch.bfloat16)
    ones = torch.ones(8, 1, device=DEVICE)
    out = layer(x.requires_grad_(torch.is_grad_enabled()), expert * ones.long(), ones)
    return torch.cat([out.detach(), *torch.autograd.grad(out.sum(), x)]) if x.requires_grad else out


def fallible_layer(kind: str) -> tuple[ExpertParallel, list[Tensor]]:
    """Also what each expert should give. Rank 0 owns the first two."""
    comm = epccl.Communicator(masking=True)
    plain, balanced = (
        ExpertParallel(comm, EXPERTS, seeded(kind), max_tokens=8, replicas=replicas).to(
            DEVICE, torch.bfloat16
        )
        for replicas in (0, 2)
    )
    return balanced, [all_take(plain, expert) for expert in range(EXPERTS)]


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize(
    ("nodes", "mode"), [(1, "training"), (2, "eager"), (1, "compiled")], indirect=["nodes"]
)
@torch.no_grad()
def test_a_layers_replicas_stand_in_for_a_lost_rank(nodes: int, kind: str, mode: str) -> None:
    torch.compiler.reset()
    torch.set_grad_enabled(mode == "training")
    layer, expected = fallible_layer(kind)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if mode == "compiled" else layer
    torch.testing.assert_close(all_take(run, 0), expected[0])
    dist.barrier()
    if RANK != 0:
        layer.comm.set_mask(0)
        for expert in 0, 2, 5, 4, 0:  # the others' replicas come and go
            torch.testing.assert_close(all_take(run, expert), expected[expert])
        assert all_take(run, 1).eq(0).all()
        assert layer.comm.agree().masked == [0]
    dist.barrier()
    assert layer.comm.admit(30) == []
    for expert in 1, 0:
        torch.testing.assert_close(all_take(run, expert), expected[expert])
    layer.comm.destroy()


def test_eager_and_compiled_calls_of_a_layer_share_their_replicas() -> None:
    torch.compiler.reset()
    layer, expected = fallible_layer("grouped")
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")

    def interrupted(*batch: Tensor) -> Tensor:
        out = layer(*batch)
        with torch.no_grad():
            all_take(compiled, 2)  # replaces the replicas that the backward pass needs
        return out

    torch.testing.assert_close(all_take(interrupted, 0), expected[0])
    with torch.no_grad():
        for scale, earlier, latest in (2, layer, compiled), (4, compiled, layer):
            all_take(earlier, 0)
            for expert in layer.experts.values():
                expert.down.mul_(2)
            out = all_take(latest, 0)
            torch.testing.assert_close(out, scale * expected[0][: len(out)])
            dist.barrier()
            if RANK != 0:
                layer.comm.set_mask(0)
                torch.testing.assert_close(all_take(earlier, 0), out)
                assert layer.comm.agree().masked == [0]
            dist.barrier()
            assert layer.comm.admit(30) == []
    layer.comm.destroy()


@pytest.mark.parametrize("kind", MAKERS)
@torch.inference_mode()
def test_a_replica_that_was_planned_but_not_filled_stands_in_for_nobody(
    kind: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    layer, expected = fallible_layer(kind)
    comm, replicate = layer.comm, _balanced.Step.replicate

    def lose_rank(*arguments: object) -> object:
        arguments[1].cpu()
        dist.barrier()
        if RANK == 0:
            raise epccl.Error("rank 0 is gone")
        comm.set_mask(0)
        return replicate(*arguments)

    torch.testing.assert_close(all_take(layer, 1), expected[1])
    with monkeypatch.context() as patch, pytest.raises(epccl.Error, match="rank 0 is gone"):
        patch.setattr(_balanced.Step, "replicate", lose_rank)
        all_take(layer, 0).cpu()
        comm.check()
    if RANK != 0:
        comm.agree()
        assert all_take(layer, 0).eq(0).all()  # and not what expert 1 gives, whose weights are still there
        torch.testing.assert_close(all_take(layer, 2), expected[2])
    dist.barrier()
    comm.destroy()


@pytest.mark.parametrize("kind", MAKERS)
def test_a_layer_that_was_made_in_inference_mode_runs_outside_it(kind: str) -> None:
    with torch.inference_mode():
        layers = [ExpertParallel(None, EXPERTS, seeded(kind), replicas=n).to(DEVICE) for n in (0, 2)]
    with torch.no_grad():
        torch.testing.assert_close(*(layer(*skewed(1)) for layer in layers), rtol=1e-4, atol=1e-4)


def test_an_expert_may_checkpoint_itself() -> None:
    class Thrifty(nn.Module):
        def __init__(self, expert: int) -> None:
            super().__init__()
            self.inner = seeded("grouped")(expert)

        def forward(self, x: Tensor) -> Tensor:
            return checkpoint(self.inner, x, use_reentrant=False)

    layers = [ExpertParallel(None, EXPERTS, Thrifty, replicas=replicas).to(DEVICE) for replicas in (0, 2)]
    torch.testing.assert_close(*(both_passes(layer, range(2)) for layer in layers), rtol=1e-4, atol=1e-4)


def test_a_pipeline_may_put_off_the_weights_gradients() -> None:
    found = []
    for replicas in 0, 1:
        layer = ExpertParallel(None, EXPERTS, seeded("grouped"), replicas=replicas).to(DEVICE)
        torch.manual_seed(RANK)
        x, ones = torch.randn(8, HIDDEN, device=DEVICE, requires_grad=True), torch.ones(8, 1, device=DEVICE)
        out = layer(x, ones.long(), ones)  # in PyTorch 2.11 only this keeps the graph's Python nodes alive
        _, groups = stage_backward_input([out.square().sum()], None, [x], layer.parameters())
        # What stage_backward_weight does, which in PyTorch 2.11 takes only nodes with one output.
        grads = {}
        for group in groups:
            nodes = zip(group["intermediates"], group["grads"], strict=True)
            kept = [
                (GradientEdge(node, i), g) for node, gs in nodes for i, g in enumerate(gs) if g is not None
            ]
            weights = [accumulator.variable for accumulator in group["params"]]
            edges, incoming = zip(*kept, strict=True)
            grads.update(zip(weights, torch.autograd.grad(edges, weights, incoming), strict=True))
        found.append([grads[parameter] for parameter in layer.parameters()])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_ranks_must_have_experts_of_one_form_and_frozen_alike() -> None:
    def make(activation: nn.Module) -> ExpertParallel:
        expert = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), activation)
        return ExpertParallel(None, RANKS, lambda _: expert, replicas=1).to(DEVICE)

    x, ids, weights = skewed(0)
    for layer in make(nn.ReLU() if RANK else nn.GELU()), make(nn.ReLU()).requires_grad_(RANK != 1):
        with pytest.raises(epccl.ArgumentError, match="^replicas need all ranks"):
            layer(x, ids, weights)
    layer.requires_grad_(False)(x, ids, weights).sum().backward()
    assert x.grad is not None


@pytest.mark.parametrize("kind", MAKERS)
def test_a_balanced_layer_under_ddp(kind: str) -> None:
    model = sharded(kind, replicas=1)
    exclude_from_ddp(model)
    check(kind, model, DistributedDataParallel(model), averaged=True)


def test_the_layer_spreads_one_experts_rows_over_all_ranks_with_its_buffers() -> None:
    seen = []

    class Scale(nn.Module):
        def __init__(self, expert: int) -> None:
            super().__init__()
            self.register_buffer("factor", torch.tensor(expert))

        def forward(self, x: Tensor) -> Tensor:
            seen.append(len(x))
            return x * self.factor

    ones = torch.ones(10, 1, device=DEVICE)
    out = ExpertParallel(None, EXPERTS, Scale, replicas=1).to(DEVICE)(ones, 3 * ones.long(), ones)
    assert sum(seen) == 10
    assert out.eq(3).all()


@pytest.mark.parametrize("kind", MAKERS)
def test_a_balanced_layer_is_copied_and_checkpointed(kind: str) -> None:
    model = sharded(kind, replicas=1)
    for reentrant in False, True:
        twin = copy.deepcopy(model)
        check(kind, twin, lambda x: checkpoint(twin, x.requires_grad_(), use_reentrant=reentrant))  # noqa: B023
        assert (twin.layer._room is not None) == (kind == "grouped")  # so that no call copies its weights


@pytest.mark.cpu
def test_a_balanced_layer_under_fsdp() -> None:
    mesh = DeviceMesh("cpu", torch.arange(RANKS).view(2, 2), mesh_dim_names=("dp", "ep"))
    model = sharded("grouped", mesh["ep"], replicas=1)
    fully_shard(model.layer, mesh=mesh["dp"])
    check("grouped", fully_shard(model, mesh=DeviceMesh.from_group(dist.group.WORLD, "cpu")), averaged=True)


def step_of(model: nn.Module, x: Tensor) -> list[Tensor]:
    out = model(x)
    return [out.detach(), *torch.autograd.grad(out.sum(), list(model.parameters()))]


@pytest.mark.parametrize("kind", MAKERS)
def test_a_balanced_layer_compiles_as_one_graph(kind: str) -> None:
    torch.compiler.reset()
    model, x = (
        sharded(kind, max_tokens=9, replicas=1).bfloat16(),
        torch.randn(9, HIDDEN, device=DEVICE).bfloat16(),
    )
    compiled = torch.compile(model, fullgraph=True, backend=BACKEND)
    for found, expected in zip(step_of(compiled, x), step_of(model, x), strict=True):
        # Inductor rounds to BF16 less often.
        tolerance = dict(rtol=0, atol=expected.abs().max().item() / 32) if BACKEND == "inductor" else {}
        torch.testing.assert_close(found, expected, **tolerance)


@pytest.mark.gpu
def test_a_balanced_layer_replays_in_a_graph() -> None:
    gc.collect()  # or an earlier test's pool could be freed within the capture
    torch.use_deterministic_algorithms(False)  # in which the router's backward pass may wait on the host
    model, x = (
        sharded("grouped", max_tokens=9, replicas=1).bfloat16(),
        torch.randn(9, HIDDEN, device=DEVICE).bfloat16(),
    )
    step_of(model, x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step_of(model, x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(replayed, step_of(model, x))


def numbered(first: int, rows: int) -> Tensor:
    return torch.arange(first, first + rows, dtype=torch.float32, device=DEVICE)[:, None].repeat(1, 40)


def test_a_server_rebalances_by_its_load_and_moves_only_what_has_changed(comm: epccl.Communicator) -> None:
    replicas, load = (
        epccl.Replicas(comm, 2 * RANKS, 1),
        torch.zeros(2 * RANKS, dtype=torch.int64, device=DEVICE),
    )
    ids, spare = torch.full((2, 6, 1), 3, device=DEVICE), numbered(-1, 1)
    assert replicas.reroute(ids, load=load).eq(4).all()
    assert load.tolist() == [0, 0, 0, 12, 0, 0, 0, 0]
    replicas.rebalance(load)
    assert replicas.table.flatten().tolist() == [3, -1, 3, 3]
    replicas.copy_weights(numbered(2 * RANK, 2), spare)
    assert spare.eq(replicas.table[RANK]).all()
    replicas.copy_weights(numbered(100, 2), spare, held=replicas.table.clone())
    assert spare.eq(replicas.table[RANK]).all()
    places = torch.compile(replicas.reroute, backend="eager")(ids)
    got = epccl.dispatch(comm, ids.float(), places, experts=replicas.places)
    assert got.counts.sum() == 12
    assert comm.stats().net_rows == 0  # each node has half of the places


def test_bad_arguments_and_tables_are_named(comm: epccl.Communicator) -> None:
    replicas, owned = epccl.Replicas(comm, 2 * RANKS, 1), numbered(0, 2)
    ids = torch.zeros(3, 1, dtype=torch.int32, device=DEVICE)
    calls = {
        "spares is": lambda: epccl.Replicas(comm, 8, epccl.MAX_EXPERTS),
        "replicas is": lambda: ExpertParallel(comm, 8, seeded("own"), replicas=-1),
        "replicas need": lambda: ExpertParallel(comm, 8, lambda n: nn.Linear(n + 1, 2), replicas=1),
        "ids is": lambda: replicas.balance(ids.float()),
        "load has": lambda: replicas.rebalance(ids.long()),
        "owned has": lambda: replicas.copy_weights(owned[:1], owned[1:]),
        "spare is": lambda: replicas.copy_weights(owned, numbered(0, 1).half()),
        "spare must be contiguous": lambda: replicas.copy_weights(owned[:, :20], numbered(0, 1)[:, ::2]),
        "owned is": lambda: replicas.add_gradients(owned.int(), numbered(0, 1).int()),
    }
    for words, call in calls.items():
        with pytest.raises(epccl.ArgumentError, match=f"^{words}"):
            call()
    replicas.table[1] = 8
    with pytest.raises(epccl.DataError, match=r"table\[1\] is 8"):
        replicas.reroute(ids).cpu()
        comm.check()
    assert replicas.balance(ids).shape == ids.shape


def test_an_ep_buffer_prefetches_weights_and_reduces_gradients(nodes: int) -> None:
    allocator, domain = deep_ep.BufferAllocator(), RANKS // nodes
    spare = [allocator.allocate((2, 40), dtype) for dtype in (torch.bfloat16, torch.float32)]
    buffer = deep_ep.EPBuffer(dist.group.WORLD, lb_allocation_plan_or_num_bytes=allocator)
    first, member = RANK // domain * domain, RANK % domain
    rows = [[3 + first // 2, -1], [0, 2], [0, 4], [-1, 2]][:domain]  # three experts a rank; nodes differ
    mapping, owned = torch.tensor(rows, dtype=torch.int32, device=DEVICE), numbered(3 * RANK + 1, 3)

    sms = buffer.lb_get_theoretical_num_sms()
    assert sms == buffer.get_theoretical_num_sms(3 * RANKS, 2) > 0
    buffer.lb_prefetch_weights(spare, [owned.bfloat16(), owned], mapping, sms).current_stream_wait()
    expected = [0 if expert < 0 else 3 * first + expert + 1 for expert in rows[member]]
    assert [tensor.T.tolist() for tensor in spare] == [[expected] * 40] * 2

    copies = [sum(row.count(3 * member + local) for row in rows) for local in range(3)]
    sums = owned * (1 + torch.tensor(copies, device=DEVICE)[:, None])
    event = buffer.lb_reduce_grads(spare[1], owned, mapping, 2, deep_ep.EventHandle())
    event.current_stream_wait()
    assert owned.equal(sums)
    with pytest.raises(epccl.ArgumentError, match="^expert_grads is"):
        buffer.lb_reduce_grads(spare[1], owned.long(), mapping)
    buffer.barrier()
