"""Ordinary PyTorch habits: unusual tensors, compiling, copying and counters."""

import contextlib
import copy
import importlib
import inspect
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

import epccl
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from batches import DEVICE, RANKS, Batch, assert_same, layout_of, make_buffer
from epccl.deep_ep import Buffer, ElasticBuffer, EPBuffer, HybridEPBuffer, indices_to_map
from torch import Tensor
from torch.testing._internal.two_tensor import TwoTensor


def test_branches_of_one_dispatch_have_backward_passes_of_their_own() -> None:
    batch = Batch()
    x = batch.x.float().requires_grad_()
    got = epccl.dispatch(epccl.communicator(), x, batch.ids, experts=12)
    for factor in 2, 3:
        epccl.combine(got.rows * factor, got.plan, weighted=False).sum().backward()
    assert_same(x.grad, 5.0 * (batch.ids >= 0).sum(1, True).expand_as(x))


def test_a_plan_from_inference_mode_serves_a_combine_with_gradients() -> None:
    batch = Batch()
    with torch.inference_mode():
        got = epccl.dispatch(epccl.communicator(), batch.x.float(), batch.ids, experts=12)
    for saving in contextlib.nullcontext(), torch.autograd.graph.save_on_cpu():
        rows = got.rows.clone().requires_grad_()
        with saving:
            epccl.combine(rows, got.plan, weighted=False).sum().backward()
        assert_same(rows.grad, torch.ones_like(rows))


def test_importing_all_names_hides_none_of_pytorchs_modules() -> None:
    assert not [name for name in epccl.__all__ if inspect.ismodule(getattr(epccl, name))]


class Subclass(Tensor):
    pass


def pending(tensor: Tensor) -> Tensor:
    return collectives.AsyncCollectiveTensor(tensor.clone())


class Pending(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, tensor: Tensor) -> Tensor:
        return pending(tensor)

    @staticmethod
    def backward(ctx: object, grads: Tensor) -> Tensor:
        return grads


def negated_view(tensor: Tensor) -> Tensor:
    return torch._neg_view(-tensor)


def freed(tensor: Tensor) -> Tensor:
    view = torch.stack((tensor, tensor))[1]
    view.untyped_storage().resize_(0)
    return view


RESOLVED = [pending, negated_view, lambda tensor: tensor.as_subclass(Subclass)]
REFUSED = [
    freed,
    Tensor.to_sparse,
    lambda tensor: TwoTensor(tensor, tensor),
    lambda tensor: tensor.to("meta"),
    lambda tensor: torch.quantize_per_tensor(tensor.float(), 0.1, 0, torch.qint8),
]


def calls_with_every_tensor() -> list[tuple[Callable[..., Tensor], dict[str, Any], Tensor]]:
    """Functions, their tensors and their results."""
    comm, batch = epccl.communicator(), Batch(tokens=(5,) * RANKS)
    x, ids, weights = batch.x, batch.ids, batch.weights
    buffer, elastic = make_buffer(), ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=5)

    def native(x: Tensor, ids: Tensor, weights: Tensor, scales: Tensor, placement: Tensor) -> Tensor:
        got = epccl.dispatch(comm, x, ids, weights, experts=12, scales=scales, placement=placement)
        return epccl.combine(got.rows + got.scales, got.plan, weighted=True)

    def normal(x: Tensor, ids: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        results = buffer.dispatch(x, topk_idx=ids, topk_weights=weights, num_tokens_per_expert=counts)
        return buffer.combine(results[0] * results[2].sum(1, True).bfloat16(), results[4])[0]

    def low_latency(x: Tensor, ids: Tensor) -> Tensor:
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 5, 12, use_fp8=False)
        return buffer.low_latency_combine(rows, batch.ids, weights, handle)[0]

    masked, _, quick, _, _ = buffer.low_latency_dispatch(x, ids, 5, 12, use_fp8=False)
    rows, _, slots, handle, _ = elastic.dispatch(x, ids, weights, num_experts=12, do_expand=True)

    def elastic_combine(rows: Tensor, slots: Tensor, first: Tensor, second: Tensor) -> Tensor:
        out, home, _ = elastic.combine(rows, handle, slots, (first, second))
        return out + home.sum(1, True).bfloat16()

    placement = torch.arange(12, dtype=torch.int32, device=DEVICE)
    counts, weighted = layout_of(buffer, batch)["num_tokens_per_expert"], batch.times_weights()
    return [
        (native, dict(x=x, ids=ids, weights=weights, scales=x, placement=placement), 2 * weighted),
        (normal, dict(x=x, ids=ids, weights=weights, counts=counts), weighted),
        (low_latency, dict(x=x, ids=ids), weighted),
        (
            lambda rows, weights: buffer.low_latency_combine(rows, ids, weights, quick)[0],
            dict(rows=masked, weights=weights),
            weighted,
        ),
        (
            elastic_combine,
            dict(rows=rows, slots=slots, first=x, second=x),
            batch.times_slots() + 2 * x + batch.routed_weights().sum(1, True).bfloat16(),
        ),
    ]


def rarer_calls_with_every_tensor() -> list[tuple[Callable[..., Tensor], dict[str, Any], Tensor]]:
    comm, batch = epccl.communicator(), Batch(tokens=(5,) * RANKS)
    x, ids, weights = batch.x, batch.ids, batch.weights
    later, hybrid = EPBuffer(dist.group.WORLD, None, 5), HybridEPBuffer(dist.group.WORLD, 40, 5, 3)
    got = epccl.dispatch(comm, x, ids, experts=12, max_tokens=5)
    rows, _, _, handle, _ = later.dispatch(x, ids, num_experts=12, do_expand=True)

    def again(x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
        rows = epccl.redispatch(x, got.plan).rows
        return epccl.combine(rows, got.plan, weighted=True, weights=weights, bias=bias)

    def deferred(rows: Tensor, bias: Tensor) -> Tensor:
        options = dict(async_with_compute_stream=True, defer_epilogue=True)
        return later.combine(rows, handle, bias=bias, **options).wait()[0]

    def permuted(**tensors: Tensor) -> Tensor:
        rows, weights, _, _, handle = hybrid.dispatch_with_permute(**tensors)
        return hybrid.combine_with_unpermute(hidden=(rows * weights[:, None]).bfloat16(), handle=handle)[0]

    def to_itself(x: Tensor, counts: Tensor) -> Tensor:
        return epccl.all_to_all(comm, x, counts, capacity=5)[0]

    routing_map, probs = indices_to_map(ids, weights, 5, 12)
    return [
        (again, dict(x=x, weights=weights, bias=x), batch.times_weights() + x),
        (deferred, dict(rows=rows, bias=x), batch.times_slots() + x),
        (permuted, dict(hidden=x, topk_idx=ids, topk_weights=weights), batch.times_weights()),
        (partial(permuted, hidden=x, routing_map=routing_map), dict(probs=probs), batch.times_weights()),
        (to_itself, dict(x=x, counts=5 * (torch.arange(RANKS, device=DEVICE) == comm.rank)), x),
        (lambda ids: epccl.count_ids(comm, ids, experts=12)[2], dict(ids=ids), batch.in_rank),
    ]


@torch.no_grad()
@pytest.mark.parametrize("calls", [calls_with_every_tensor, rarer_calls_with_every_tensor])
def test_a_tensor_that_is_not_plain_memory_is_resolved_or_refused(calls: Callable[[], Any]) -> None:
    torch.use_deterministic_algorithms(False)  # in which a storage cannot be resized to nothing everywhere
    for call, tensors, expected in calls():
        for name, tensor in tensors.items():
            for change in REFUSED:
                changed = change(tensor)
                with pytest.raises(epccl.ArgumentError):
                    call(**{**tensors, name: changed})
            for change in RESOLVED:
                assert_same(call(**{**tensors, name: change(tensor)}), expected)


class Late(collectives.AsyncCollectiveTensor):
    """Its values come a while after the first wait for it, on the stream that waits."""

    def trigger_wait(self) -> Tensor:
        if not self.completed:
            if DEVICE.type == "cuda":
                torch.cuda._sleep(20_000_000)
            self.elem.neg_()
            self.completed = True
        return self.elem


@torch.no_grad()
def test_a_pending_collective_is_awaited_by_both_streams_of_an_asynchronous_call() -> None:
    batch, buffer = Batch(), make_buffer()
    elastic = ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=33)
    routes = dict(topk_idx=batch.ids, **layout_of(buffer, batch))
    rows, _, _, _, handle, _ = buffer.dispatch(batch.x, **routes)
    later = elastic.dispatch(batch.x, batch.ids, num_experts=12)[3]
    first, second = dict(async_finish=True), dict(async_with_compute_stream=True)
    for call, given, expected in [
        (partial(buffer.dispatch, **routes, **first), batch.x, rows),
        (partial(buffer.dispatch, handle=handle, **first), batch.x, rows),
        (partial(buffer.combine, handle=handle, **first), rows, batch.times_ranks()),
        (partial(elastic.dispatch, handle=later, **second), batch.x, rows),
        (partial(elastic.combine, handle=later, **second), rows, batch.times_ranks()),
    ]:
        late = Late(-given)
        out, *_, event = call(late, previous_event=buffer.capture(), allocate_on_comm_stream=True)
        beside = late.trigger_wait().clone()
        event.current_stream_wait()
        assert_same(beside, given)
        assert_same(out, expected)


def test_gradients_pass_a_pending_collective_and_a_subclass() -> None:
    comm, batch = epccl.communicator(), Batch()
    for change in RESOLVED[1:] + [Pending.apply]:
        x = batch.x.float().requires_grad_()
        changed = change(x)
        got = epccl.dispatch(comm, changed, batch.ids, experts=12)
        out = epccl.combine(got.rows, got.plan, weighted=False, bias=changed)
        assert_same(out, (batch.times_slots() + batch.x).float())
        out.sum().backward()
        assert_same(x.grad, ((batch.ids >= 0).sum(1, True) + 1.0).expand_as(x))


def test_an_output_that_is_not_plain_memory_is_refused() -> None:
    batch = Batch(tokens=(5,) * RANKS)
    got = epccl.dispatch(epccl.communicator(), batch.x, batch.ids, experts=12)
    for change in *REFUSED, negated_view, Tensor.requires_grad_:
        out = change(torch.zeros_like(batch.x))
        with pytest.raises(epccl.ArgumentError, match="^out "):
            epccl.combine(got.rows, got.plan, weighted=False, out=out)


def test_the_narrowest_types_travel_and_are_zeroed() -> None:
    batch = Batch()
    data, wanted = batch.x.to(torch.int8), batch.expert_major(1)[0].to(torch.int8)
    x, scales = data.view(torch.float4_e2m1fn_x2), data[:, :2].view(torch.float8_e8m0fnu)
    torch.use_deterministic_algorithms(False)  # whose fill PyTorch lacks for these
    for most in None, 33:
        got = epccl.dispatch(epccl.communicator(), x, batch.ids, experts=12, scales=scales, max_tokens=most)
        for actual, expected in (got.rows, wanted), (got.scales, wanted[:, :2]):
            assert_same(actual.view(torch.int8)[: len(wanted)], expected)
            assert not actual.view(torch.int8)[len(wanted) :].any()


def test_a_compiled_model_may_call_the_drop_in() -> None:
    torch.compiler.reset()
    buffer, elastic = make_buffer(), ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=9)

    def model(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        counts = buffer.get_dispatch_layout(ids, 12)[2]
        rows, _, _, _, handle, _ = buffer.dispatch(x, topk_idx=ids, num_tokens_per_expert=counts)
        first = buffer.combine(rows * 2, handle)[0]
        rows, _, handle, _, hook = buffer.low_latency_dispatch(
            x, ids, 9, 12, use_fp8=False, return_recv_hook=True
        )
        hook()
        second = buffer.low_latency_combine(rows * 2, ids, weights, handle)[0]
        rows, _, _, handle, _ = elastic.dispatch(x, ids, num_experts=12, do_expand=True)
        return first + second + elastic.combine(rows * 2, handle)[0]

    compiled = torch.compile(model, backend="eager")
    for tokens in 5, 6:
        batch = Batch(tokens, (tokens,) * RANKS)
        wanted = 2 * (batch.times_ranks() + batch.times_weights() + batch.times_slots())
        assert_same(compiled(batch.x, batch.ids, batch.weights), wanted)


class Layer(torch.nn.Module):
    def __init__(self, comm: epccl.Communicator) -> None:
        super().__init__()
        self.comm = comm

    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        got = epccl.dispatch(self.comm, x, ids, experts=12, max_tokens=33)
        return epccl.combine(got.rows, got.plan, weighted=False)


def test_one_graph_serves_every_communicator() -> None:
    torch.compiler.reset()
    batch, graphs, layer = Batch(), [], Layer(epccl.communicator())
    compiled = torch.compile(layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(3):
        layer.comm = epccl.Communicator()
        assert_same(compiled(batch.x, batch.ids), batch.times_slots())
        layer.comm.destroy()
    assert len(graphs) == 1


def test_a_copy_of_a_model_shares_its_communicator_and_buffers() -> None:
    batch, layer = Batch(), Layer(epccl.communicator())
    layer.buffer = Buffer(dist.group.WORLD)
    twin = copy.deepcopy(layer)
    assert (twin.comm, twin.buffer) == (layer.comm, layer.buffer)
    assert_same(twin(batch.x, batch.ids), batch.times_slots())
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(layer.comm)


def test_rows_may_be_cut_to_those_in_use(elastic: ElasticBuffer) -> None:
    batch = Batch(tokens=(9,) * RANKS)
    for expand, sync in (True, True), (True, False), (False, False):
        options = dict(num_experts=12, expert_alignment=16, do_expand=expand, do_cpu_sync=sync)
        rows, _, weights, handle, _ = elastic.dispatch(batch.x, batch.ids, batch.weights, **options)
        sums = (
            handle.psum_num_recv_tokens_per_expert if expand else handle.psum_num_recv_tokens_per_scaleup_rank
        )
        used = int(sums[-1])
        with pytest.raises(epccl.ArgumentError, match=f"^x has {used - 1} rows"):
            elastic.combine(rows[: used - 1], handle)
        for cut in rows[:used], rows[:used].clone():
            out, home, _ = elastic.combine(cut, handle, weights[:used].clone())
            assert_same(out, batch.times_slots() if expand else batch.times_ranks())
            assert_same(home, batch.routed_weights())


def test_a_handle_keeps_the_ids_of_its_dispatch() -> None:
    elastic = ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=33)
    for experts in 3, 10, 12:
        batch = Batch(experts=experts)
        ids = batch.ids.int()
        handle = elastic.dispatch(batch.x, ids, num_experts=experts)[3]
        ids.zero_()
        assert_same(handle.topk_idx, batch.ids.int())


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_handle_gives_the_same_tensors_each_time(asynchronous: bool) -> None:
    batch, elastic = Batch(), ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=33)
    options = dict(num_experts=12, expert_alignment=4, async_with_compute_stream=asynchronous)
    handle = elastic.dispatch(batch.x, batch.ids, **options)[3]
    names = [name for name in dir(handle) if name[0] != "_" and isinstance(getattr(handle, name), Tensor)]
    assert {"topk_idx", "recv_src_metadata"} < set(names)
    assert all(getattr(handle, name) is getattr(handle, name) for name in names)
    assert_same(handle.topk_idx, batch.ids)


def test_counters_may_come_from_inference_mode() -> None:
    batch, buffer = Batch(), Buffer(dist.group.WORLD, allow_mnnvl=True, use_fabric=True)
    elastic = ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=33)
    with torch.inference_mode():
        stats = torch.zeros(3, dtype=torch.int32, device=DEVICE)
    buffer.low_latency_dispatch(batch.x, batch.ids, 33, 12, stats)
    buffer.low_latency_dispatch(batch.x, batch.ids, 33, 12, stats, return_recv_hook=True)[-1]()
    elastic.dispatch(batch.x, batch.ids, None, stats, 12)
    assert stats.tolist() == [3 * count for count in batch.counts]


def test_classes_lie_where_deep_ep_has_them() -> None:
    for module, name in [
        ("utils.event", "EventOverlap"),
        ("utils.event", "EventHandle"),
        ("buffers.legacy", "Buffer"),
        ("buffers.elastic", "ElasticBuffer"),
        ("buffers.elastic", "EPHandle"),
    ]:
        assert getattr(importlib.import_module(f"deep_ep.{module}"), name) is getattr(epccl.deep_ep, name)
    assert not hasattr(Buffer, "low_latency_dispatch_fp4")
