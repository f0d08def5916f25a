"""What the trainers' tests share: a layer of SwiGLU experts on all ranks' tokens, in plain PyTorch."""

import torch
from batches import DEVICE, RANK, RANKS
from torch import Tensor

EXPERTS, TOPK, HIDDEN, INNER, TOKENS = 8, 2, 32, 16, 6


class Reference:
    """Has run both passes, with the loss sum(out * targets). No token takes the last two experts."""

    def __init__(self) -> None:
        random = torch.Generator().manual_seed(0)

        def normal(*shape: int, scale: float = 1) -> Tensor:
            return (torch.randn(shape, generator=random) * scale).bfloat16().float()

        self.x, self.targets = normal(RANKS, TOKENS, HIDDEN), normal(RANKS, TOKENS, HIDDEN)
        self.router = normal(EXPERTS, HIDDEN, scale=0.2)
        self.x[..., 0], self.router[-2:, 0] = 1, -64
        self.gate_up = normal(EXPERTS, 2, INNER, HIDDEN, scale=0.2)
        self.down = normal(EXPERTS, HIDDEN, INNER, scale=0.2)
        for tensor in self.x, self.router, self.gate_up, self.down:
            tensor.requires_grad_()

        scores, ids = (self.x @ self.router.T).topk(TOPK)
        gates = torch.zeros(RANKS, TOKENS, EXPERTS).scatter(2, ids, scores.softmax(2))
        gate, up = torch.einsum("rth,egih->grtei", self.x, self.gate_up)
        self.out = torch.einsum("rtei,ehi,rte->rth", torch.nn.functional.silu(gate) * up, self.down, gates)
        (self.out * self.targets).sum().backward()

    def own_x(self) -> Tensor:
        return self.x[RANK].detach().to(DEVICE).requires_grad_()

    def check(self, x: Tensor, out: Tensor, tolerance: float, ranks: int | slice = RANK) -> None:
        """Runs the backward pass of the output for some ranks' tokens, and compares both."""
        (out.float() * self.targets[ranks].to(DEVICE)).sum().backward()
        assert_close(out, self.out[ranks], tolerance)
        assert_close(x.grad, self.x.grad[ranks], tolerance)


def assert_close(actual: Tensor | None, expected: Tensor, tolerance: float) -> None:
    """Within a share of the largest magnitude."""
    actual = torch.zeros_like(expected) if actual is None else actual.float().cpu()
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max().item())
