"""What the servers' tests share. Expert e multiplies by e + 1, so that the right result needs no exchange."""

from collections.abc import Callable

import torch
from batches import DEVICE, RANK, RANKS, Batch
from torch import Tensor

EXPERTS, TOPK, HIDDEN, MOST = 12, 3, 2048, 16
LOCAL = EXPERTS // RANKS
FIRST = RANK * LOCAL


def batch_of(seed: int, tokens: tuple[int, ...] = (7, 0, 16, 1)) -> Batch:
    batch = Batch(seed, tokens, HIDDEN, EXPERTS, TOPK)
    batch.x = batch.x.sign()  # which loses nothing in FP8, whatever the scale
    return batch


def assert_right(out: Tensor, batch: Batch) -> None:
    expected = batch.x * (batch.weights * (batch.ids + 1)).sum(1, True)
    torch.testing.assert_close(out.float(), expected, rtol=2**-6, atol=0)


def widen(rows: Tensor, scales: Tensor | None) -> Tensor:
    return rows.float() if scales is None else rows.float() * scales.repeat_interleave(128, -1)


def widen_nvfp4(codes: Tensor, scales: Tensor, global_scale: Tensor) -> Tensor:
    """Of [L, rows, H / 2] whose values are 0, 6 or -6, and of scales as FlashInfer's GEMM takes them."""
    nibbles = torch.stack((codes & 15, codes >> 4), -1).flatten(-2)
    values = 6 * ((nibbles == 7).float() - (nibbles == 15).float())
    by_row = scales.float().permute(5, 2, 1, 0, 4, 3).flatten(1, 3).flatten(2)[:, : codes.shape[1]]
    return values * by_row.repeat_interleave(16, -1) / global_scale


def run_masked(rows: Tensor, scales: Tensor | None, counts: Tensor) -> Tensor:
    """Rows beyond an expert's count give NaN."""
    gains = torch.arange(FIRST + 1, FIRST + 1 + LOCAL, device=DEVICE).view(-1, 1, 1)
    used = torch.arange(rows.shape[1], device=DEVICE) < counts.unsqueeze(1)
    return torch.where(used.unsqueeze(2), widen(rows, scales) * gains, torch.nan).bfloat16()


def run_by_rank(rows: Tensor, scales: Tensor | None, local_ids: Tensor, weights: Tensor) -> Tensor:
    own = (local_ids >= 0) & (local_ids < LOCAL)
    return (
        widen(rows, scales) * torch.where(own, weights * (local_ids + FIRST + 1), 0).sum(1, True)
    ).bfloat16()


def check_decode(step: Callable[[Batch], Tensor]) -> None:
    """Eagerly, and on the GPU also in a graph."""
    static = batch_of(0)
    assert_right(step(static), static)
    if DEVICE.type == "cuda":
        graph, batch = torch.cuda.CUDAGraph(), batch_of(1)
        with torch.cuda.graph(graph):
            out = step(static)
        for name in "x", "ids", "weights":
            getattr(static, name).copy_(getattr(batch, name))
        graph.replay()
        assert_right(out, batch)
