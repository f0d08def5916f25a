"""Trains one expert-parallel MoE layer, on GPUs or on the CPU.

torchrun --standalone --nproc-per-node 4 tools/examples/train_moe.py
"""

import os

import epccl
import torch
import torch.distributed as dist
from torch import Tensor, nn


class MoE(nn.Module):
    """Every rank has the whole router, and its share of the experts."""

    def __init__(self, comm: epccl.Communicator, hidden: int, experts: int, topk: int) -> None:
        super().__init__()
        self.comm, self.num_experts, self.topk = comm, experts, topk
        self.router = nn.Linear(hidden, experts, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(hidden, 2 * hidden), nn.GELU(), nn.Linear(2 * hidden, hidden))
            for _ in range(experts // comm.size)
        )

    def forward(self, x: Tensor) -> Tensor:
        scores, ids = self.router(x).topk(self.topk)
        got = epccl.dispatch(self.comm, x, ids, scores.softmax(1), experts=self.num_experts)
        # An expert without rows runs too: every rank must reach the collective calls of the backward pass.
        batches = got.rows.split(got.host_counts)
        rows = torch.cat([expert(batch) for expert, batch in zip(self.experts, batches, strict=True)])
        return epccl.combine(rows, got.plan, weighted=True)


def main() -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")  # or "nccl", with a GPU for each rank
    comm = epccl.communicator()

    torch.manual_seed(comm.rank)
    layer = MoE(comm, hidden=32, experts=2 * comm.size, topk=2).to(comm.device)
    router = layer.router.weight
    dist.broadcast(router.detach(), src=0)
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.01)

    for step in range(61):
        x = torch.randn(256, 32, device=comm.device)
        loss = nn.functional.mse_loss(layer(x), x.roll(1, dims=1))
        optimizer.zero_grad()
        loss.backward()
        dist.all_reduce(router.grad)  # the experts' gradients already cover every rank's tokens
        optimizer.step()
        if comm.rank == 0 and step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
