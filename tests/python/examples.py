"""Runs the manual's Python examples as they stand, on all ranks of the tests' group."""

import re
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch.distributed as dist

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FRAMEWORKS = "transformers", "megatron", "torchtitan"


def examples_of(page: Path) -> Iterator[str]:
    """Blank lines go before each, so that a traceback has the page's line numbers."""
    text = page.read_text()
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.M | re.S):
        yield "\n" * text.count("\n", 0, block.start(1)) + block[1]


def framework_of(example: str) -> str | None:
    return next((name for name in FRAMEWORKS if f"epccl.{name}" in example), None)


def run(example: str, page: Path, names: dict[str, object]) -> None:
    with mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT):
        exec(compile(example, page, "exec"), names)


def run_for_framework(name: str, **names: object) -> dict[str, object]:
    """Runs its one example, and gives what that has defined."""
    ((page, example),) = [
        (page, each) for page in PAGES for each in examples_of(page) if framework_of(each) == name
    ]
    run(example, page, names)
    return names
