"""The manual's Python examples run. Those that need a framework run in tests/frameworks."""

from pathlib import Path

import epccl
import pytest
import torch
import torch.distributed as dist
from batches import DEVICE
from examples import PAGES, examples_of, framework_of, run


def taken_as_given() -> dict[str, object]:
    """What an example may use without defining it. It may also use what its page has defined before."""
    hidden, group = 64, dist.new_group()
    weights, ids = torch.rand(16, 256, device=DEVICE).topk(8)
    return dict(
        epccl=epccl,
        torch=torch,
        group=group,
        comm=epccl.communicator(group),
        hidden=hidden,
        intermediate=32,
        x=torch.randn(16, hidden, device=DEVICE),
        ids=ids,
        weights=weights,
        router=torch.nn.Linear(hidden, 64, device=DEVICE).requires_grad_(False),
        experts=lambda rows, offsets: 2 * rows,
        shared_expert=torch.relu,
        side=torch.cuda.Stream() if DEVICE.type == "cuda" else None,
    )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(examples_of(page))], ids=lambda page: page.name
)
def test_the_examples_of_a_page_run(page: Path) -> None:
    examples = [example for example in examples_of(page) if framework_of(example) is None]
    is_a_program = "init_process_group" in examples[0]
    names = {} if is_a_program else taken_as_given()
    for example in examples:
        if DEVICE.type == "cuda" or "stream=" not in example:  # the CPU has no streams
            run(example, page, names)
    torch.zeros(1, device=DEVICE).cpu()
    names["comm"].check()
