from collections.abc import Iterator

import pytest
import torch.distributed as dist
from batches import DEVICE, RANK, RANKS
from stand_ins import cpu_for_cuda


@pytest.fixture(autouse=True)
def in_step() -> Iterator[None]:
    dist.barrier()
    if DEVICE.type == "cuda":
        yield
    else:
        with cpu_for_cuda():
            yield


@pytest.fixture(params=[1, 2], ids=["one node", "two nodes"])
def nodes(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> int:
    """Splits the ranks of communicators that the test creates into so many nodes."""
    monkeypatch.setenv("EPCCL_HOSTID", f"node{RANK * request.param // RANKS}")
    return request.param
