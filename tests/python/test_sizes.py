"""The sizes that Python gives its outputs are the C API's, also where they are symbolic."""

import itertools

import epccl
import pytest
import torch
from batches import DEVICE, RANKS, Batch
from epccl._requests import LAYOUTS, worst_capacity
from epccl.deep_ep import Buffer
from epccl.deep_ep._elastic_handle import expanded_rows


def capacity_in_c(layout: str, experts: int, topk: int, alignment: int, max_tokens: int) -> int:
    """By the function that epcclPlanGetSizes calls."""
    return worst_capacity(layout, RANKS * max_tokens, topk, -(-experts // RANKS), alignment)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_default_capacity_is_that_of_the_c_api(layout: str) -> None:
    for experts, topk, alignment, most in itertools.product((3, 128), (1, 2, 8), (1, 3, 128), (0, 1, 33)):
        x = torch.empty(0, 8, device=DEVICE)
        ids = torch.empty(0, topk, dtype=torch.int64, device=DEVICE)
        got = epccl.dispatch(
            epccl.communicator(), x, ids, experts=experts, layout=layout, alignment=alignment, max_tokens=most
        )
        assert got.rows.shape[-2] == capacity_in_c(layout, experts, topk, alignment, most)


def test_deep_eps_shape_holds_the_worst_case() -> None:
    for local, topk, alignment, pairs in itertools.product((1, 3, 32), (1, 2, 8), (1, 3, 128), (0, 1, 4, 99)):
        worst = worst_capacity("expert", pairs, topk, local, alignment)
        assert expanded_rows(pairs, topk, local, alignment) >= worst


def test_one_graph_serves_every_size() -> None:
    """The batches lie on both sides of the size from which every expert can have a row."""
    torch.compiler.reset()
    comm, graphs = epccl.communicator(), []
    options = dict(experts=256, alignment=128, quantize="fp8_per_128", scale_format="ue8m0")

    def backend(graph: torch.fx.GraphModule, inputs: list[object]) -> torch.fx.GraphModule:
        graphs.append(graph)
        return graph

    def sizes(x: torch.Tensor, ids: torch.Tensor) -> tuple[int, ...]:
        got = epccl.dispatch(comm, x, ids, max_tokens=x.shape[0], **options)
        return got.rows.shape[0], got.scales.shape[1]

    compiled = torch.compile(sizes, fullgraph=True, backend=backend, dynamic=True)
    for tokens, hidden in (2, 640), (30, 1600):
        batch = Batch(tokens=(tokens,) * RANKS, hidden=hidden)
        wanted = capacity_in_c("expert", 256, batch.ids.shape[1], 128, tokens), (hidden + 511) // 512
        assert compiled(batch.x, batch.ids) == sizes(batch.x, batch.ids) == wanted
    assert len(graphs) == 1


def test_the_low_latency_hint_holds_four_combines() -> None:
    for tokens, hidden, ranks in (128, 7168, 8), (256, 2880, 64), (64, 20000, 4):
        rows = 4 * ranks * tokens * 2 * hidden
        assert rows < Buffer.get_low_latency_rdma_size_hint(tokens, hidden, ranks, 256) < 1.1 * rows
