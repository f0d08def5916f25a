"""Making communicators: from which groups, with which NCCL communicator, and for how long."""

import gc
import importlib
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import epccl
import pytest
import torch
import torch.distributed as dist
from batches import DEVICE, RANK, RANKS, Batch, assert_same
from epccl import _groups, _native, deep_ep


@pytest.fixture
def votes(monkeypatch: pytest.MonkeyPatch) -> list[int]:
    """The NCCL pointer of each communicator that the library is asked to create."""
    pointers = []
    create = _native.Comm

    def spy(size: int, unique_id: bytes, rank: int, nccl: int, config: dict) -> _native.Comm:
        pointers.append(nccl)
        return create(size, unique_id, rank, nccl if DEVICE.type == "cuda" else 0, config)

    monkeypatch.setattr(_native, "Comm", spy)
    return pointers


def assert_works(comm: epccl.Communicator) -> None:
    batch = Batch()
    got = epccl.dispatch(comm, batch.x, batch.ids, experts=batch.experts)
    assert_same(epccl.combine(got.rows, got.plan, weighted=False), batch.times_slots())


class LikeMpi:
    __hash__ = None

    def Get_rank(self) -> int:
        return RANK

    def Get_size(self) -> int:
        return RANKS

    def bcast(self, obj: object, root: int = 0) -> object:
        box = [obj]
        dist.broadcast_object_list(box, root)
        return box[0]


@pytest.mark.parametrize("make_group", [dist.new_group, LikeMpi])
def test_a_group_has_one_communicator_for_as_long_as_it_lives(make_group: type, votes: list[int]) -> None:
    group = make_group()
    comm = epccl.communicator(group)
    if RANK == 1:  # alone, so nothing here can be collective
        assert epccl.communicator(group, device=DEVICE) is comm
        assert deep_ep.get_physical_domain_size(group) == (1, RANKS)
    assert_works(comm)
    assert votes == [0]

    comm.destroy()
    with pytest.raises(epccl.Error, match="destroyed"):
        assert_works(comm)
    assert_works(epccl.communicator(group))

    alive = weakref.ref(epccl.communicator(group))
    assert alive() is not None
    if isinstance(group, dist.ProcessGroup):
        dist.destroy_process_group(group)
    del group
    assert alive() is None


def test_a_subgroup_has_its_own_ranks() -> None:
    group = dist.new_group([1, 3])
    if RANK % 2 == 0:
        with pytest.raises(epccl.ArgumentError, match="^group "):
            epccl.Communicator(group)
        return
    comm = epccl.Communicator(group)
    x = torch.full((1, 8), float(RANK), device=DEVICE)
    got = epccl.dispatch(comm, x, torch.tensor([[1 - comm.rank]], device=DEVICE), experts=2)
    assert (comm.rank, comm.size) == (RANK // 2, 2)
    assert_same(got.rows, 4 - x)


def test_bad_settings_are_named() -> None:
    for name, value in ("device", "meta"), ("device", "gpu"), ("device", 99), ("sms", -1), ("timeout", 0):
        with pytest.raises(epccl.ArgumentError, match=f"^{name} "):
            epccl.Communicator(**{name: value})


def test_no_destructor_is_collective() -> None:
    kept = [epccl.Communicator(), deep_ep.Buffer(dist.group.WORLD), deep_ep.ElasticBuffer(dist.group.WORLD)]
    runtimes = [weakref.ref(getattr(thing, "runtime", thing)) for thing in kept]
    for leaver in range(RANKS):
        if leaver == RANK:
            kept.clear()
            assert all(runtime() is None for runtime in runtimes)
        dist.barrier()


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the pointers are not real")
def test_the_nccl_pointer_goes_to_the_vote_as_it_is(
    votes: list[int], monkeypatch: pytest.MonkeyPatch
) -> None:
    for pointer in 0x1000, 0, 0x1000 * (RANK % 2):
        backend = SimpleNamespace(_comm_ptr=lambda pointer=pointer: pointer)
        with monkeypatch.context() as patch:
            patch.setattr(dist.ProcessGroup, "_get_backend", lambda *_, backend=backend: backend)
            deep_ep.ElasticBuffer(dist.group.WORLD).barrier()
        assert votes.pop() == pointer
        assert not votes


@pytest.mark.gpu
def test_nccl_is_reused_only_if_every_rank_has_it(votes: list[int], monkeypatch: pytest.MonkeyPatch) -> None:
    group = dist.new_group(backend="nccl")

    def check(reused: bool, pointer: int) -> None:
        buffer = deep_ep.ElasticBuffer(group)
        if RANK == 2:
            assert deep_ep.get_logical_domain_size(group) == (1, RANKS)
        assert buffer.runtime.reuses_nccl == reused
        assert_works(buffer.runtime)
        assert votes == [pointer]
        votes.clear()

    check(False, 0)  # PyTorch creates its communicator at the first collective
    total = torch.ones(1, device=DEVICE)
    dist.all_reduce(total, group=group)
    pointer = group._get_backend(DEVICE)._comm_ptr()
    assert pointer != 0
    check(True, pointer)
    with monkeypatch.context() as patch:
        if RANK == 1:
            patch.setattr(_groups, "nccl_pointer", lambda _: 0)
        check(False, 0 if RANK == 1 else pointer)
    monkeypatch.setenv("EP_REUSE_NCCL_COMM", "0")
    check(False, pointer)

    gc.collect()
    dist.all_reduce(total, group=group)  # PyTorch's communicator has outlived its borrowers
    assert total.item() == RANKS**2
    dist.destroy_process_group(group)


def test_the_drop_in_exports_what_frameworks_import() -> None:
    module, utils = importlib.import_module("deep_ep"), importlib.import_module("deep_ep.utils")
    for name in "Buffer", "Config", "ElasticBuffer", "EPHandle", "topk_idx_t", "get_logical_domain_size":
        assert getattr(module, name) is getattr(deep_ep, name)
    assert (utils.EventHandle, utils.EventOverlap) == (module.EventHandle, module.EventOverlap)
    assert module.__version__ == "2.1.0"


@pytest.mark.skipif(DEVICE.type == "cuda", reason="starting takes long; the dense test runs its layer")
def test_the_example_learns_under_torchrun() -> None:
    if RANK == 0:
        example = Path(__file__).parents[2] / "tools/examples/train_moe.py"
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--rdzv-backend=c10d",
            "--nproc-per-node=2",
        ]
        command = [*torchrun, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", example]
        output = subprocess.run(command, stdout=subprocess.PIPE, timeout=110, check=True).stdout
        losses = [float(line.split()[-1]) for line in output.splitlines() if line.startswith(b"step")]
        assert losses[-1] < losses[0] / 4
    dist.barrier()
