"""A user's program for release 0.1.0, which every later release must run. Never edit it.

It uses that release's own API with its documented arguments, and each mode of the drop-in, on the CPU.
"""

import multiprocessing
import sys
import tempfile

import deep_ep
import epccl
import torch
import torch.distributed as dist
from torch import Tensor

RANKS, TOKENS, HIDDEN, EXPERTS, TOPK = 2, 6, 512, 4, 2


def batch(rank: int) -> tuple[Tensor, Tensor, Tensor]:
    random = torch.Generator().manual_seed(rank)
    x = torch.randint(-3, 4, (TOKENS, HIDDEN), generator=random).bfloat16()
    ids = torch.rand(TOKENS, EXPERTS, generator=random).topk(TOPK).indices
    ids[0, 1] = -1
    return x, ids, torch.randint(1, 3, (TOKENS, TOPK), generator=random) / 2


def same(actual: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=0)


def native(rank: int, x: Tensor, ids: Tensor, weights: Tensor) -> None:
    comm = epccl.Communicator(dist.group.WORLD, device="cpu", sms=4, timeout=60)
    assert (comm.rank, comm.size, comm.device.type, comm.nodes) == (rank, RANKS, "cpu", 1)
    assert comm.sms >= 0 and comm.workspace_bytes > 0 and not comm.reuses_nccl
    assert epccl.communicator(None, device="cpu") is epccl.communicator(device="cpu")
    all_x, all_ids, _ = (torch.cat(parts) for parts in zip(*map(batch, range(RANKS)), strict=True))
    by_expert = [all_x[(all_ids == 2 * rank + local).any(1)] for local in range(2)]
    factor = (weights * (ids >= 0)).sum(1, True)

    leaf, learnt = x.float().requires_grad_(), weights.clone().requires_grad_()
    got = epccl.dispatch(comm, leaf, ids, learnt, experts=EXPERTS)
    assert isinstance(got, epccl.Dispatched) and isinstance(got.plan, epccl.Plan) and got.scales is None
    same(got.rows, torch.cat(by_expert))
    assert got.host_counts == got.counts.tolist() == got.offsets.diff().tolist() == [*map(len, by_expert)]
    assert got.demand == len(got.ids) == len(got.weights) == len(got.rows)
    out = epccl.combine(got.rows, got.plan, weighted=True, bias=leaf, sms=2)
    out.sum().backward()
    same(out, x * (factor + 1))
    same(leaf.grad, (factor + 1).expand_as(x))
    same(learnt.grad, x.float().sum(1, True) * (ids >= 0))

    fixed = dict(experts=EXPERTS, max_tokens=TOKENS, zero_unused=True, direct=True, sms=2)
    for layout in "rank", "expert", "masked":
        got = epccl.dispatch(comm, x, ids, weights, layout=layout, alignment=8, **fixed)
        same(epccl.combine(got.rows, got.plan, weighted=True), x * factor)
    placement = torch.arange(EXPERTS, dtype=torch.int32)
    got = epccl.dispatch(comm, x, ids, scales=x[:, :2], placement=placement, local_experts=2, **fixed)
    same(got.scales, got.rows[:, :2])
    got = epccl.dispatch(comm, x, ids, capacity=1, drop_overflow=True, **fixed)
    same(got.rows, by_expert[0][:1])
    narrow = dict(quantize="fp8_per_128", scale_format="power_of_two", column_major_scales=True)
    got = epccl.dispatch(comm, x, ids, experts=EXPERTS, **narrow)
    same(got.rows.float() * got.scales.repeat_interleave(128, 1), torch.cat(by_expert))

    # Each rank's sum is rounded, and then the total.
    got = epccl.dispatch(comm, x, torch.tensor([[0, 1, 2]] * TOKENS), experts=EXPERTS)
    values = torch.tensor([256.0, 1] if rank == 0 else [1, 0])[got.ids].bfloat16()
    same(epccl.combine(values.unsqueeze(1), got.plan, weighted=False), torch.full((TOKENS, 1), 256))

    try:
        epccl.dispatch(comm, x, ids + EXPERTS, experts=EXPERTS)
        raise AssertionError("an id out of range was accepted")
    except epccl.ArgumentError as error:
        assert isinstance(error, ValueError) and isinstance(error, epccl.Error)
    assert issubclass(epccl.RemoteError, epccl.Error) and issubclass(epccl.Error, RuntimeError)
    comm.set_timeout(30)
    comm.check()
    dist.barrier()
    comm.abort()
    comm.destroy()


def drop_in(x: Tensor, ids: Tensor, weights: Tensor) -> None:
    group, routed = dist.group.WORLD, weights * (ids >= 0)
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(TOKENS, HIDDEN, RANKS, EXPERTS)
    buffer = deep_ep.Buffer(group, 1 << 20, size, low_latency_mode=True, explicitly_destroy=True)
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, EXPERTS)
    layout = dict(num_tokens_per_rank=per_rank, is_token_in_rank=in_rank, num_tokens_per_expert=per_expert)
    rows, _, slots, _, handle, event = buffer.dispatch(
        x, topk_idx=ids, topk_weights=weights, config=deep_ep.Config(4), **layout
    )
    assert isinstance(event, deep_ep.EventOverlap) and deep_ep.utils.EventHandle is deep_ep.EventHandle
    same(buffer.dispatch(x, handle=handle)[0], rows)
    out, home, _ = buffer.combine(rows, handle, slots)
    same(out, x * in_rank.sum(1, True))
    same(home, routed)

    rows, _, handle, _, hook = buffer.low_latency_dispatch(
        x, ids, TOKENS, EXPERTS, use_fp8=False, return_recv_hook=True
    )
    hook()
    same(buffer.low_latency_combine(rows, ids, weights, handle)[0], x * routed.sum(1, True))

    elastic = deep_ep.ElasticBuffer(group, num_max_tokens_per_rank=TOKENS, hidden=HIDDEN)
    rows, _, _, handle, _ = elastic.dispatch(x, ids, weights, num_experts=EXPERTS, do_expand=True)
    assert isinstance(handle, deep_ep.EPHandle) and handle.psum_num_recv_tokens_per_expert[-1] == len(rows)
    same(elastic.combine(rows, handle)[0], x * (ids >= 0).sum(1, True))
    assert deep_ep.get_physical_domain_size(group) == deep_ep.get_logical_domain_size(group) == (1, RANKS)
    dist.barrier()
    buffer.destroy()


def run_rank(rank: int, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=RANKS, rank=rank)
    native(rank, *batch(rank))
    drop_in(*batch(rank))
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run_rank, args=(rank, scratch)) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    sys.exit(any(process.exitcode for process in ranks))
