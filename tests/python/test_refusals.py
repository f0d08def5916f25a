"""A rank that refuses a call, cannot start or is interrupted: its peers hear why, and soon."""

import os
import signal
import threading
import time
from collections.abc import Iterator

import epccl
import pytest
import torch
import torch.distributed as dist
from batches import DEVICE, RANK, RANKS, Batch, assert_same, finish, make_buffer
from epccl.deep_ep import Buffer, ElasticBuffer, EPBuffer
from test_groups import LikeMpi, assert_works


@pytest.fixture(autouse=True)
def impatient(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    monkeypatch.setenv("EPCCL_RETRY_TIMEOUT", "100ms")
    yield
    dist.barrier()


@pytest.mark.parametrize("call", ["dispatch", "combine", "all_to_all", "low_latency", "fork"])
def test_a_refusal_in_python_reaches_the_peers(call: str) -> None:
    buffer, batch, bad = make_buffer(), Batch(tokens=(5,) * RANKS), RANK == 1
    comm, x, ids = buffer.runtime, batch.x, batch.ids
    got = epccl.dispatch(comm, x, ids, experts=12)
    counts = torch.ones(RANKS - bad, dtype=torch.int64, device=DEVICE)
    run, reason = {
        "dispatch": (lambda: epccl.dispatch(comm, x, ids[bad:], experts=12), "ids has shape"),
        "combine": (
            lambda: epccl.combine(got.rows, got if bad else got.plan, weighted=False),
            "plan must be",
        ),
        "all_to_all": (lambda: epccl.all_to_all(comm, x, counts, capacity=RANKS), "counts has shape"),
        "low_latency": (lambda: buffer.low_latency_dispatch(x, ids, 5 - bad, 12), "num_max_dispatch_tokens"),
        "fork": (lambda: buffer.low_latency_dispatch(x, ids, 5, 12, use_nvfp4=bad), "use_nvfp4 needs"),
    }[call]
    with pytest.raises(epccl.ArgumentError if bad else epccl.RemoteError, match=reason):
        run()
        finish(comm)
    dist.barrier()


def test_an_error_in_the_data_is_no_refusal() -> None:
    comm, batch = epccl.Communicator(), Batch(tokens=(5,) * RANKS)
    with pytest.raises(epccl.DataError):
        epccl.dispatch(comm, batch.x, batch.ids * 0 + 777, experts=12, max_tokens=5)
        finish(comm)
    if RANK == 1:
        time.sleep(0.5)
    assert_works(comm)


def test_an_error_in_a_local_call_is_no_refusal() -> None:
    buffer = make_buffer()
    if RANK == 1:
        with pytest.raises(epccl.ArgumentError):
            buffer.get_dispatch_layout(Batch().ids.float(), 12)
        time.sleep(0.5)
    assert_works(buffer.runtime)


class Forwarding(dist.ProcessGroup):
    """As RL trainers make, to drop and rebuild the group behind it."""

    def __init__(self, inner: dist.ProcessGroup) -> None:
        super().__init__(inner.rank(), inner.size())
        self.inner = inner


@pytest.fixture(params=["store", "mpi", "subclass"])
def group(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> object:
    if request.param == "subclass":
        gather = dist.all_gather_object
        monkeypatch.setattr(dist, "all_gather_object", lambda out, own, group: gather(out, own, group.inner))
        return Forwarding(dist.group.WORLD)
    return LikeMpi() if request.param == "mpi" else dist.new_group()


@pytest.mark.cpu
def test_all_ranks_hear_why_one_cannot_start_and_can_try_again(
    group: object, monkeypatch: pytest.MonkeyPatch
) -> None:
    for failing, options, settings, reason in [
        (0, {}, {"EPCCL_SOCKET_IFNAME": "nosuch0"}, "nosuch0"),
        (2, {"sms": -7}, {}, "sms is -7"),
        (3, {}, {"EPCCL_RING_BYTES": "lots"}, "EPCCL_RING_BYTES"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(epccl.Error, match=reason):
            for name, value in settings.items() if failing == RANK else ():
                patch.setenv(name, value)
            epccl.Communicator(group, **(options if failing == RANK else {}))
        dist.barrier()
    batch, buffer = Batch(), Buffer(group)
    rows, _, handle, _, _ = buffer.low_latency_dispatch(batch.x, batch.ids, 33, 12, use_fp8=False)
    assert_same(buffer.low_latency_combine(rows, batch.ids, batch.weights, handle)[0], batch.times_weights())


@pytest.mark.cpu
def test_all_ranks_hear_why_one_cannot_make_its_buffer(group: object) -> None:
    for failing, kind, name, value in [
        (0, Buffer, "num_nvl_bytes", -1),
        (1, Buffer, "num_rdma_bytes", 1e9),
        (2, ElasticBuffer, "num_cpu_bytes", 1),
        (3, EPBuffer, "lb_allocation_plan_or_num_bytes", -1),
    ]:
        with pytest.raises(RuntimeError, match=name):
            kind(group, **({name: value} if failing == RANK else {}))
        dist.barrier()
    assert_works(EPBuffer(group).runtime)


@pytest.mark.cpu
def test_creation_obeys_its_time_out_and_can_be_tried_again(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delenv("EPCCL_RETRY_TIMEOUT")
    group = dist.new_group()
    for absent in 0, 2:
        if absent != RANK:
            with pytest.raises(epccl.RemoteError, match="within 0.2 s"):
                epccl.Communicator(group, timeout=0.2)
        dist.barrier()
    if RANK == 1:  # and mends its call in time
        with pytest.raises(epccl.ArgumentError):
            epccl.Communicator(group, sms=-1)
    assert_works(epccl.Communicator(group))


def test_a_fake_group_is_refused_at_once() -> None:
    from torch.testing._internal.distributed import fake_pg  # noqa: F401 (it registers the backend)

    with pytest.raises(epccl.ArgumentError, match="fake backend"):
        epccl.Communicator(dist.new_group(backend="fake"))


def test_ctrl_c_ends_a_waiting_call() -> None:
    comm, batch = epccl.Communicator(), Batch()
    if RANK == 0:  # the others never come
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            epccl.dispatch(comm, batch.x, batch.ids, experts=12)
        signal.signal(signal.SIGINT, before)
        with pytest.raises(epccl.RemoteError, match="aborted"):  # and did not time out
            comm.check()
    dist.barrier()
