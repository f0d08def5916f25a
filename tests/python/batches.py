"""Every rank's input, from a seed, and what a naive reading of the docs says that this rank gets."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import epccl
import torch
import torch.distributed as dist
from epccl.deep_ep import Buffer
from torch import Tensor

DEVICE = torch.device("cuda:0" if os.environ["EPCCL_DEVICE"] == "cuda" else "cpu")
RANK, RANKS = dist.get_rank(), dist.get_world_size()
UNEVEN_TOKENS = (7, 0, 33, 1)


class Batch:
    """Values are small integers and weights are halves, so that sums are exact in any order."""

    def __init__(
        self,
        seed: int = 0,
        tokens: tuple[int, ...] = UNEVEN_TOKENS,
        hidden: int = 40,
        experts: int = 12,
        topk: int = 3,
        places: list[int] | None = None,
    ) -> None:
        random = torch.Generator().manual_seed(seed)
        total = sum(tokens)
        self.hidden, self.experts, self.topk, self.most = hidden, experts, topk, max(tokens)
        self.local = -(-experts // RANKS) if places is None else max(places) // RANKS + 1
        if places is None:
            sizes = [experts // RANKS + (rank < experts % RANKS) for rank in range(RANKS)]
            places = [rank * self.local + index for rank in range(RANKS) for index in range(sizes[rank])]

        ids = torch.rand(total, experts, generator=random).topk(topk).indices
        ids[torch.rand(total, topk, generator=random) < 0.2] = -1
        self.all_x = torch.randint(-3, 4, (total, hidden), generator=random).bfloat16()
        self.all_weights = torch.randint(1, 4, (total, topk), generator=random) / 2
        self.source_ranks = torch.arange(RANKS).repeat_interleave(torch.tensor(tokens))
        self.source_tokens = torch.cat([torch.arange(count) for count in tokens])
        place = torch.tensor([*places, -1])[ids]
        mine = self.source_ranks == RANK
        self.x, self.ids, self.weights = (t[mine].to(DEVICE) for t in (self.all_x, ids, self.all_weights))
        self.in_rank = ((place // self.local)[mine].unsqueeze(2) == torch.arange(RANKS)).any(1).to(DEVICE)

        # Of all ranks' tokens: the local ids, those that arrive, and each expert's (token, slot) pairs.
        self.local_ids = torch.where(place // self.local == RANK, place % self.local, -1)
        self.arriving = (self.local_ids >= 0).any(1)
        self.slots = [(self.local_ids == expert).nonzero(as_tuple=True) for expert in range(self.local)]
        self.counts = [len(token) for token, _ in self.slots]
        self.from_ranks = self.source_ranks[self.arriving].bincount(minlength=RANKS)

    def rank_major(self) -> tuple[Tensor, Tensor, Tensor]:
        """Rows, ids and weights."""
        weights = self.all_weights * (self.local_ids >= 0)
        return self.all_x[self.arriving], self.local_ids[self.arriving], weights[self.arriving]

    def expert_major(self, alignment: int) -> tuple[Tensor, Tensor, Tensor]:
        parts = []
        for expert, (token, slot) in enumerate(self.slots):
            gap = -len(token) % alignment
            parts.append((self.all_x[token], torch.full_like(token, expert), self.all_weights[token, slot]))
            parts.append((self.all_x.new_zeros(gap, self.hidden), torch.full((gap,), -1), torch.zeros(gap)))
        rows, ids, weights = (torch.cat(part) for part in zip(*parts, strict=True))
        return rows, ids, weights

    def times_ranks(self) -> Tensor:
        """The plain combine of rank-major rows that come back unchanged."""
        return self.x * self.in_rank.sum(1, keepdim=True)

    def times_slots(self) -> Tensor:
        return self.x * (self.ids >= 0).sum(1, keepdim=True)

    def times_weights(self) -> Tensor:
        return (self.x * self.routed_weights().sum(1, keepdim=True)).bfloat16()

    def routed_weights(self) -> Tensor:
        return self.weights * (self.ids >= 0)


def finish(comm: epccl.Communicator) -> None:
    """Raises what the calls so far have found. Copying a result would not wait if it were empty."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    comm.check()


def assert_same(actual: Tensor, expected: Tensor) -> None:
    assert actual.device == DEVICE
    torch.testing.assert_close(actual, expected.to(DEVICE), rtol=0, atol=0)


def fp8_reference(x: Tensor, power_of_two: bool) -> tuple[Tensor, Tensor]:
    """The values of FP8 codes, and a scale for each 128 channels, as include/epccl.h defines them."""
    hidden = x.shape[1]
    groups = torch.nn.functional.pad(x.float(), (0, -hidden % 128)).unflatten(1, (-1, 128))
    largest = groups.abs().amax(2, keepdim=True).clamp(min=1e-4)
    scales = largest / 448
    if power_of_two:
        scales = scales.log2().ceil().exp2()
    codes = groups / scales if power_of_two else groups * (448 / largest)
    return codes.flatten(1)[:, :hidden].to(torch.float8_e4m3fn).float(), scales.squeeze(2)


def make_buffer(**options: bool) -> Buffer:
    size = Buffer.get_low_latency_rdma_size_hint(33, 640, RANKS, 12)
    return Buffer(dist.group.WORLD, 1 << 20, size, low_latency_mode=True, explicitly_destroy=True, **options)


def layout_of(buffer: Buffer, batch: Batch) -> dict[str, Any]:
    per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(batch.ids, batch.experts)
    return dict(
        num_tokens_per_rank=per_rank,
        num_tokens_per_rdma_rank=per_node,
        num_tokens_per_expert=per_expert,
        is_token_in_rank=in_rank,
    )


def assert_masked_rows(batch: Batch, rows: Tensor, counts: Tensor) -> None:
    assert counts.tolist() == batch.counts
    for expert, (token, _) in enumerate(batch.slots):
        assert_same(rows[expert, : len(token)], batch.all_x[token])


@contextmanager
def late_rows(values: Tensor, counters: Tensor, target: int) -> Iterator[Tensor]:
    """Gives NaN, which another thread or stream soon turns into `values`. It then raises all counters."""
    rows = torch.empty_like(values)

    def write() -> None:
        rows.copy_(values)
        counters.fill_(target)

    rows.fill_(torch.nan)
    counters.fill_(target - 1)
    if DEVICE.type == "cpu":
        writer = threading.Timer(0.05, write)
        writer.start()
        yield rows
        writer.join()
        return
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        write()
    yield rows
    torch.cuda.current_stream().wait_stream(side)
