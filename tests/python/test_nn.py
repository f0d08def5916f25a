"""epccl.nn.ExpertParallel, against all experts in one process."""

import copy
import tempfile
from collections.abc import Callable

import epccl
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from batches import DEVICE, RANK, RANKS
from epccl.nn import ExpertParallel, SwiGLU, exclude_from_ddp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

HIDDEN, EXPERTS, TOKENS = 16, 6, (5, 0, 9, 1)


class Shy(nn.Linear):
    """Like a loop over experts that skips the empty ones."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).tanh() if len(x) else x.new_zeros(0, self.out_features)


MAKERS = {"grouped": lambda: SwiGLU(HIDDEN, 8), "own": lambda: Shy(HIDDEN, HIDDEN)}


def seeded(kind: str, seed: int = 0) -> Callable[[int], nn.Module]:
    def make(expert: int) -> nn.Module:
        torch.manual_seed(100 * seed + expert)
        return MAKERS[kind]()

    return make


class Dense(nn.Module):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.experts = nn.ModuleList(map(seeded(kind), range(EXPERTS)))

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        gates = x.new_zeros(len(x), EXPERTS).scatter(1, ids, weights)
        return sum(gates[:, index, None] * expert(x) for index, expert in enumerate(self.experts))


class Model(nn.Module):
    """No token takes the last expert, which is all that the last of four ranks has."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        torch.manual_seed(7)
        self.first, self.router, self.layer = nn.Linear(HIDDEN, HIDDEN), nn.Linear(HIDDEN, EXPERTS - 1), layer

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        scores, ids = self.router(x).topk(2)
        return self.layer(x, ids, scores.softmax(-1)).add_(x)


def sharded(kind: str, group: object = None, seed: int = 0, **options: object) -> Model:
    return Model(ExpertParallel(group, EXPERTS, seeded(kind, seed), **options)).to(DEVICE)


def inputs() -> tuple[Tensor, slice]:
    first = sum(TOKENS[:RANK])
    return torch.randn(sum(TOKENS), HIDDEN, generator=torch.Generator().manual_seed(1)), slice(
        first, first + TOKENS[RANK]
    )


def assert_close(actual: Tensor, expected: Tensor) -> None:
    actual = actual.full_tensor() if isinstance(actual, DTensor) else actual
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-4)


def check(
    kind: str, model: nn.Module, run: Callable[..., Tensor] | None = None, averaged: bool = False
) -> None:
    """Against the mean of the ranks' losses. Unless a wrapper has `averaged` the gradients, this does."""
    dense, (x, mine) = Model(Dense(kind)), inputs()
    expected = dense(x)
    (expected.square().sum() / RANKS).backward()
    out = (run or model)(x[mine].to(DEVICE))
    out.square().sum().backward()
    assert_close(out, expected[mine])
    for name, parameter in model.named_parameters():
        grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        if not averaged and "experts" not in name:
            grad = grad.cpu() / RANKS
            dist.all_reduce(grad)
        assert_close(grad, dense.get_parameter(name).grad)


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("most", [None, 9])
def test_the_layer_and_its_copy_match_a_dense_one(kind: str, most: int | None) -> None:
    model = sharded(kind, max_tokens=most)
    twin = copy.deepcopy(model)
    check(kind, model)
    check(kind, twin, lambda x: checkpoint(twin, x, use_reentrant=False))
    if kind == "grouped":
        for layer in model.layer, twin.layer:  # so that no GEMM needs a copy of them
            assert len({expert.down.untyped_storage().data_ptr() for expert in layer.experts.values()}) == 1


@pytest.mark.parametrize("grad", [False, True])
def test_an_expert_that_reads_all_its_rows_finds_the_unused_ones_zero(grad: bool) -> None:
    class Total(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return x.sum(0).expand_as(x)

    layer, ones = (
        ExpertParallel(None, EXPERTS, lambda _: Total(), max_tokens=9),
        torch.ones(1, 1, device=DEVICE),
    )
    with torch.set_grad_enabled(grad):
        assert layer(ones, ones.long(), ones).item() == RANKS


def test_a_rank_that_makes_up_an_empty_batch_stays_in_the_backward_pass() -> None:
    layer = ExpertParallel(None, EXPERTS, seeded("own"), average_gradients=False).to(DEVICE)
    (x, mine), dense = inputs(), Dense("own")
    ids, weights = torch.tensor([0, 2]).repeat(len(x), 1), torch.ones(len(x), 2)
    dense(x.requires_grad_(), ids, weights).sum().backward()
    own = x.detach()[mine].to(DEVICE).requires_grad_(TOKENS[RANK] > 0)
    layer(own, ids[mine].to(DEVICE), weights[mine].to(DEVICE)).sum().backward()
    if TOKENS[RANK]:
        assert_close(own.grad, x.grad[mine])
    if RANK == 1:
        assert_close(layer.experts["2"].weight.grad, dense.experts[2].weight.grad)


def test_it_compiles_as_one_graph() -> None:
    torch.compiler.reset()
    x = torch.randn(9, HIDDEN, device=DEVICE, dtype=torch.bfloat16)
    for kind in MAKERS:
        model = sharded(kind, max_tokens=9).bfloat16()
        results = []
        for run in model, torch.compile(model, fullgraph=True, backend="aot_eager"):
            out = run(x)
            results.append([out, *torch.autograd.grad(out.sum(), list(model.parameters()))])
        torch.testing.assert_close(*results)


@pytest.mark.gpu
def test_both_passes_replay_in_a_graph() -> None:
    torch.use_deterministic_algorithms(False)  # in which the router's backward pass may wait on the host
    model, x = sharded("grouped", max_tokens=9).bfloat16(), torch.randn(9, HIDDEN, device=DEVICE).bfloat16()

    def step() -> list[Tensor]:
        out = model(x)
        return [out.detach(), *torch.autograd.grad(out.sum(), list(model.parameters()))]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    x.normal_()
    graph.replay()
    torch.testing.assert_close(replayed, step())


@pytest.mark.parametrize("kind", MAKERS)
def test_under_ddp(kind: str) -> None:
    model = sharded(kind)
    exclude_from_ddp(model)
    check(kind, model, DistributedDataParallel(model), averaged=True)


def test_ddp_must_be_kept_from_the_experts() -> None:
    model = Model(ExpertParallel(None, 2 * RANKS, seeded("own"))).to(DEVICE)
    with pytest.raises(epccl.Error, match="exclude_from_ddp"):
        DistributedDataParallel(model)(torch.ones(1, HIDDEN, device=DEVICE))
    with pytest.raises(epccl.ArgumentError, match="^experts is 3"):
        ExpertParallel(None, 3, seeded("own"))


def under_fsdp(kind: str, seed: int = 0) -> Model:
    """Two copies of the experts, on two ranks each."""
    mesh = DeviceMesh("cpu", torch.arange(RANKS).view(2, 2), mesh_dim_names=("dp", "ep"))
    model = sharded(kind, mesh["ep"], seed)
    fully_shard(model.layer, mesh=mesh["dp"])
    return fully_shard(model, mesh=DeviceMesh.from_group(dist.group.WORLD, "cpu"))


@pytest.mark.cpu
def test_under_fsdp() -> None:
    model = sharded("own")
    world = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    check("own", fully_shard(model, mesh=world, ignored_params=set(model.layer.parameters())), averaged=True)
    check("grouped", under_fsdp("grouped"), averaged=True)


def test_a_merged_state_dict_loads_on_another_number_of_ranks() -> None:
    parts = [None] * RANKS
    dist.all_gather_object(
        parts, {key: value.cpu() for key, value in sharded("grouped").state_dict().items()}
    )
    merged = {key: value for part in parts for key, value in part.items()}
    assert merged.keys() == Model(Dense("grouped")).state_dict().keys()
    model, (x, mine) = sharded("grouped", dist.new_subgroups(2)[0], seed=1), inputs()
    model.load_state_dict(merged)
    assert_close(model(x[mine].to(DEVICE)), Model(Dense("grouped"))(x)[mine])
    with pytest.raises(RuntimeError, match="Unexpected key.*experts.6"):
        model.load_state_dict({**merged, "layer.experts.6.down": x})


@pytest.mark.cpu
def test_a_distributed_checkpoint_loads_on_another_number_of_ranks() -> None:
    with tempfile.TemporaryDirectory() as own:
        folder, model = [own], sharded("grouped")
        dist.broadcast_object_list(folder)
        state = get_state_dict(model, torch.optim.Adam(model.parameters()))
        for name, moments in state[1]["state"].items():
            moments["exp_avg"].copy_(model.get_parameter(name).detach())
        dcp.save(dict(model=state[0], moments=state[1]["state"]), checkpoint_id=folder[0])

        model = under_fsdp("grouped", seed=1)
        optimizer = torch.optim.Adam(model.parameters())
        state = get_state_dict(model, optimizer)
        dcp.load(dict(model=state[0], moments=state[1]["state"]), checkpoint_id=folder[0])
        set_state_dict(model, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
        dist.barrier()
    for parameter in model.parameters():
        assert_close(optimizer.state[parameter]["exp_avg"], parameter.full_tensor())
    check("grouped", model, averaged=True)
