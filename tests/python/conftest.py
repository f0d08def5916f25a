import os
from collections.abc import Iterator

import epccl
import pytest
import torch
import torch.distributed as dist
from batches import make_buffer
from epccl.deep_ep import Buffer, ElasticBuffer


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: needs streams, graphs or NCCL")
    config.addinivalue_line("markers", "cpu: the device plays no part, or gloo has a collective only there")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    other = "cpu" if os.environ["EPCCL_DEVICE"] == "cuda" else "gpu"
    items[:] = [item for item in items if item.get_closest_marker(other) is None]


@pytest.fixture(autouse=True)
def in_step() -> Iterator[None]:
    """Starts each test together, with uninitialised memory full of NaN."""
    dist.barrier()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=[1, 2], ids=["one node", "two nodes"])
def nodes(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> int:
    """Splits the ranks of communicators that the test creates into so many nodes."""
    if request.param > 1:
        monkeypatch.setenv("EPCCL_HOSTID", f"node{dist.get_rank() * request.param // dist.get_world_size()}")
    return request.param


@pytest.fixture
def comm(nodes: int) -> Iterator[epccl.Communicator]:
    made = epccl.Communicator()
    assert made.nodes == nodes
    yield made
    made.destroy()


@pytest.fixture
def buffer(nodes: int) -> Iterator[Buffer]:
    made = make_buffer()
    yield made
    made.destroy()


@pytest.fixture
def elastic(nodes: int) -> Iterator[ElasticBuffer]:
    made = ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=33, explicitly_destroy=True)
    yield made
    made.destroy()
