"""epccl.dispatch and epccl.combine."""

import copy
import gc
import runpy
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import epccl
import pytest
import torch
import torch.distributed as dist
from batches import DEVICE, RANK, RANKS, UNEVEN_TOKENS, Batch, assert_same, fp8_reference
from epccl import Communicator
from torch import Tensor
from torch.autograd import forward_ad

LAYOUTS = ["rank", "expert", "masked"]


@pytest.mark.parametrize("experts", [12, 10, 3])
def test_every_layout_delivers_and_combines(comm: Communicator, experts: int) -> None:
    batch = Batch(experts=experts)
    x = batch.x.T.contiguous().T  # any strides will do
    for layout in LAYOUTS:
        for most in None, batch.most:
            got = epccl.dispatch(
                comm,
                x,
                batch.ids,
                batch.weights,
                experts=experts,
                layout=layout,
                alignment=4,
                max_tokens=most,
            )
            assert got.counts.tolist() == batch.counts
            assert got.host_counts == (None if most else batch.counts)
            assert got.scales is None
            received = got.rows, got.ids, got.weights
            if layout == "masked":
                received = [tensor[got.ids >= 0] for tensor in received]
                assert not got.rows[got.ids < 0].any()
            wanted = (
                batch.rank_major() if layout == "rank" else batch.expert_major(4 if layout == "expert" else 1)
            )
            for actual, expected, unused in zip(received, wanted, (0, -1, 0), strict=True):
                assert_same(actual[: len(expected)], expected)
                assert (actual[len(expected) :] == unused).all()
            if most is None:
                assert got.rows.shape[-2] == got.demand

            plain = batch.times_ranks() if layout == "rank" else batch.times_slots()
            assert_same(epccl.combine(got.rows, got.plan, weighted=False, bias=x), plain + x)
            assert_same(epccl.combine(got.rows, got.plan, weighted=True), batch.times_weights())


def test_placement_moves_experts(comm: Communicator) -> None:
    places = [15, 0, 9, 4, 5, 2]
    batch = Batch(experts=6, places=places)
    placement = torch.tensor(places, dtype=torch.int32, device=DEVICE)
    got = epccl.dispatch(comm, batch.x, batch.ids.int(), experts=6, placement=placement, local_experts=4)
    rows, ids, _ = batch.expert_major(1)
    assert_same(got.rows, rows)
    assert_same(got.ids, ids.int())


@pytest.mark.parametrize("column_major", [False, True])
def test_formats(comm: Communicator, column_major: bool) -> None:
    batch = Batch(hidden=300)
    rows = batch.expert_major(1)[0]
    options = dict(experts=batch.experts, column_major_scales=column_major)
    for scale_format in "float32", "power_of_two", "ue8m0":
        got = epccl.dispatch(
            comm, batch.x, batch.ids, quantize="fp8_per_128", scale_format=scale_format, **options
        )
        codes, scales = fp8_reference(rows, scale_format != "float32")
        assert got.rows.dtype == torch.float8_e4m3fn
        assert_same(got.rows.float(), codes)
        if scale_format == "ue8m0":
            exponents = (scales.log2() + 127).int()
            scales = exponents[:, :1] | exponents[:, 1:2] << 8 | exponents[:, 2:] << 16
        assert_same(got.scales, scales)
        assert (got.scales.stride(1) == -(-len(rows) // 4) * 4) == column_major

    narrow = batch.x.to(torch.float8_e5m2)
    got = epccl.dispatch(comm, narrow, batch.ids, scales=batch.x[:, 1:50:7], **options)
    assert_same(got.rows.bfloat16(), rows)
    assert_same(got.scales, rows[:, 1:50:7])
    lazy = (batch.x.float() * 1j).conj()
    assert_same(epccl.dispatch(comm, lazy, batch.ids, **options).rows.imag, -rows.float())
    same = torch.full((1, 1), 5.0, device=DEVICE).expand(len(narrow), 2)
    assert (epccl.dispatch(comm, narrow, batch.ids, scales=same, **options).scales == 5).all()


def test_the_example_matches_a_dense_layer(comm: Communicator) -> None:
    moe = runpy.run_path(str(Path(__file__).parents[2] / "tools/examples/train_moe.py"))["MoE"]
    torch.manual_seed(0)
    dense = moe(type("OneRank", (), {"size": 1}), hidden=16, experts=8, topk=3)
    xs, targets = torch.randn(2, sum(UNEVEN_TOKENS), 16)
    share = slice(2 * RANK, 2 * RANK + 2)
    mine = slice(sum(UNEVEN_TOKENS[:RANK]), sum(UNEVEN_TOKENS[: RANK + 1]))
    layer = moe(comm, hidden=16, experts=8, topk=3)
    layer.router, layer.experts = copy.deepcopy((dense.router, dense.experts[share]))
    layer.to(DEVICE)

    scores, ids = dense.router(xs.requires_grad_()).topk(3)
    gates = torch.zeros(len(xs), 8).scatter(1, ids, scores.softmax(1))
    expected = sum(gates[:, index, None] * expert(xs) for index, expert in enumerate(dense.experts))
    (expected * targets).sum().backward()

    x = xs.detach()[mine].to(DEVICE).requires_grad_()
    out = layer(x)
    (out * targets[mine].to(DEVICE)).sum().backward()
    router_grad = layer.router.weight.grad.cpu()
    dist.all_reduce(router_grad)
    torch.testing.assert_close(
        [out, x.grad, router_grad, *(weight.grad for weight in layer.experts.parameters())],
        [expected[mine], xs.grad[mine], dense.router.weight.grad]
        + [weight.grad for weight in dense.experts[share].parameters()],
        check_device=False,
        rtol=1e-4,
        atol=1e-4,
    )


def make_layer(comm: Communicator, layout: str, fused: bool, most: int | None) -> Callable[..., Tensor]:
    """Expert e multiplies by gains[e], except in the rank layout, where a rank's experts share one gain."""

    def layer(x: Tensor, weights: Tensor, gains: Tensor, ids: Tensor) -> Tensor:
        got = epccl.dispatch(comm, x, ids, weights, experts=12, layout=layout, alignment=2, max_tokens=most)
        rows = got.rows * (gains[0] if layout == "rank" else gains[got.ids].unsqueeze(-1))
        if not fused:
            rows = rows * (got.weights.sum(1, True) if layout == "rank" else got.weights.unsqueeze(-1))
        return epccl.combine(rows, got.plan, weighted=fused, bias=x)

    return layer


def check_gradients(
    layer: Callable[..., Tensor], layout: str, batch: Batch, frozen: int | None = None
) -> None:
    all_gains = torch.arange(1.0, 13, device=DEVICE)
    inputs = [batch.x.float(), batch.weights.clone(), all_gains[3 * RANK : 3 * RANK + 3].clone()]
    x, weights, gains = [tensor.clone().requires_grad_() for tensor in (*inputs[:2], all_gains)]
    for index, tensor in enumerate(inputs):
        tensor.requires_grad_(index != frozen)
    out = layer(*inputs, batch.ids)
    out.square().sum().backward()

    factors = gains[batch.ids // 3 * 3 if layout == "rank" else batch.ids] * weights * (batch.ids >= 0)
    expected = x * factors.sum(1, True) + x
    expected.square().sum().backward()
    gain_grads = gains.grad.cpu()
    dist.all_reduce(gain_grads)
    assert_same(out, expected)
    for tensor, grad in zip(inputs, (x.grad, weights.grad, gain_grads[3 * RANK : 3 * RANK + 3]), strict=True):
        if tensor.requires_grad:
            assert_same(tensor.grad, grad)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients(comm: Communicator, layout: str) -> None:
    batch = Batch()
    for fused in True, False:
        for most in None, batch.most:
            for frozen in None, 0, 1:
                check_gradients(make_layer(comm, layout, fused, most), layout, batch, frozen)


@pytest.mark.parametrize("learnt", [False, True])
def test_gradients_ignore_what_happens_to_the_weights_after_dispatch(learnt: bool) -> None:
    batch = Batch()
    x, weights = batch.x.float().requires_grad_(), batch.weights.clone().requires_grad_(learnt)
    sent, ids = weights * 1, batch.ids.clone()
    got = epccl.dispatch(epccl.communicator(), x, ids, sent, experts=12)
    for tensor in sent, ids, got.weights, got.ids:
        tensor *= 0
    out = epccl.combine(got.rows, got.plan, weighted=True)
    out.sum().backward()
    assert_same(out, batch.times_weights().float())
    assert_same(x.grad, batch.routed_weights().sum(1, True).expand_as(x))
    if learnt:
        assert_same(weights.grad, batch.x.float().sum(1, True) * (batch.ids >= 0))


def test_gradients_survive_checkpoints_and_offloading(comm: Communicator) -> None:
    layer = make_layer(comm, "expert", True, None)
    checkpoint = torch.utils.checkpoint.checkpoint
    check_gradients(lambda *inputs: checkpoint(layer, *inputs, use_reentrant=False), "expert", Batch())
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        check_gradients(layer, "expert", Batch())


BACKEND = "inductor" if DEVICE.type == "cuda" else "aot_eager"  # on the CPU, Inductor takes a minute


def test_compiles_as_one_graph() -> None:
    torch.compiler.reset()
    layer = make_layer(epccl.communicator(), "expert", True, 40)
    compiled = torch.compile(layer, fullgraph=True, backend=BACKEND, dynamic=True)
    for seed, tokens in enumerate([(7, 9, 33, 5), (20, 6, 11, 30)]):
        check_gradients(compiled, "expert", Batch(seed, tokens))


@torch.inference_mode()
def test_a_quantised_decode_step_compiles_as_one_graph() -> None:
    comm, batch = epccl.communicator(), Batch(tokens=(6,) * RANKS)
    options = dict(layout="masked", quantize="fp8_per_token", scale_format="power_of_two", direct=True)

    def step(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        got = epccl.dispatch(comm, x, ids, weights, experts=12, max_tokens=x.shape[0], **options)
        return epccl.combine((got.rows.float() * got.scales).bfloat16(), got.plan, weighted=True)

    compiled = torch.compile(step, fullgraph=True, backend="eager", dynamic=True)
    assert_same(compiled(batch.x, batch.ids, batch.weights), batch.times_weights())


def test_an_exact_size_breaks_the_graph_and_still_works() -> None:
    torch.compiler.reset()
    layer = make_layer(epccl.communicator(), "rank", True, None)
    check_gradients(torch.compile(layer, backend="eager"), "rank", Batch())


def test_fake_outputs_match_real_ones() -> None:
    comm, batch = epccl.communicator(), Batch(hidden=300)
    for options in (
        dict(layout="masked", quantize="fp8_per_128", scale_format="ue8m0", column_major_scales=True),
        dict(layout="rank", quantize="fp8_per_token"),
        dict(layout="expert", scales=batch.weights, column_major_scales=True, alignment=3),
    ):
        options.update(experts=12, max_tokens=33, capacity=135)
        real = epccl.dispatch(comm, batch.x, batch.ids, batch.weights, **options)
        with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
            fake = epccl.dispatch(comm, mode.from_tensor(batch.x), batch.ids, batch.weights, **options)
        for name in "rows", "scales", "ids", "weights", "counts", "offsets", "demand":
            facts = [
                (t.shape, t.stride(), t.dtype, t.device) for t in (getattr(real, name), getattr(fake, name))
            ]
            assert facts[0] == facts[1], name
    with mode, pytest.raises(epccl.ArgumentError, match="^max_tokens "):
        epccl.dispatch(comm, mode.from_tensor(batch.x), batch.ids, experts=12)


@pytest.mark.gpu
def test_forward_and_backward_replay_in_a_graph(comm: Communicator) -> None:
    static = Batch()
    layer = make_layer(comm, "expert", True, static.most)
    gains = torch.ones(3, device=DEVICE)

    def step() -> tuple[Tensor, ...]:
        x, weights = static.x.float().requires_grad_(), static.weights.clone().requires_grad_()
        out = layer(x, weights, gains, static.ids)
        return out.detach(), *torch.autograd.grad(out.sum(), (x, weights))

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(epccl.Error, match="cannot be captured"):
            epccl.dispatch(comm, static.x, static.ids, experts=12)
        out, x_grad, weight_grad = step()
    for seed in range(1, 4):
        batch = Batch(seed)
        for name in "x", "ids", "weights":
            getattr(static, name).copy_(getattr(batch, name))
        graph.replay()
        assert_same(out, (batch.times_weights() + batch.x).float())
        assert_same(x_grad, (batch.routed_weights().sum(1, True) + 1).expand_as(out))
        assert_same(weight_grad, batch.x.float().sum(1, True) * (batch.ids >= 0))


def test_bad_arguments_are_named_and_launch_nothing() -> None:
    comm, batch = epccl.communicator(), Batch(tokens=(5,) * RANKS)
    good: dict[str, Any] = dict(comm=comm, x=batch.x, ids=batch.ids, weights=batch.weights, experts=12)
    bad = dict(
        comm=[None],
        x=[None, batch.x[0], batch.x.to("meta"), batch.x.double().requires_grad_()],
        ids=[batch.ids[1:], batch.ids.float(), batch.ids[:, :0], batch.ids.repeat(1, 22)],
        weights=[batch.weights[:, 1:], batch.ids],
        experts=[0, 5000, "12", 12.0],
        layout=["experts", None, []],
        alignment=[0, 2**20],
        max_tokens=[4, -1, 2**40],
        capacity=[10],
        scales=[batch.ids, batch.weights[1:]],
        quantize=["fp8"],
        scale_format=["int8"],
        placement=[torch.arange(12, device=DEVICE), torch.arange(11, device=DEVICE).int()],
        local_experts=[2, 10**4],
        sms=[-1],
    )
    for name, values in bad.items():
        for value in values if RANK % 2 else ():
            with pytest.raises(epccl.ArgumentError, match=rf"^{name} "):
                epccl.dispatch(**{**good, name: value})

    got = epccl.dispatch(**{**good, "weights": None})
    good = dict(rows=got.rows, plan=got.plan, weighted=False)
    bad = dict(rows=[got.rows[1:], got.rows.double()], plan=[got], weighted=[True], bias=[batch.x.float()])
    for name, values in bad.items():
        for value in values if RANK % 2 else ():
            with pytest.raises(ValueError, match=rf"^{name} "):
                epccl.combine(**{**good, name: value})
    assert_same(epccl.combine(**good), batch.times_slots())


def test_a_forward_mode_tangent_is_refused(comm: Communicator) -> None:
    batch = Batch(tokens=(3,) * RANKS)
    x, ids, weights = batch.x.float(), batch.ids, batch.weights
    got = epccl.dispatch(comm, x, ids, weights, experts=batch.experts)
    with forward_ad.dual_level():

        def dual(tensor: Tensor) -> Tensor:
            return forward_ad.make_dual(tensor, torch.ones_like(tensor))

        for call in (
            lambda: epccl.dispatch(comm, dual(x), ids, weights, experts=batch.experts),
            lambda: epccl.dispatch(
                comm, x.clone().requires_grad_(), ids, dual(weights), experts=batch.experts
            ),
            lambda: epccl.combine(dual(got.rows), got.plan, weighted=True),
            lambda: epccl.combine(got.rows, got.plan, weighted=True, bias=dual(x)),
        ):
            with pytest.raises(epccl.ArgumentError, match="forward-mode"):
                call()


def raised_by(comm: Communicator, **options: Any) -> str:  # noqa: ANN401
    """The errors of a dispatch. The GPU finds them while it runs, and may find one twice."""
    found = ""
    for step in lambda: epccl.dispatch(comm, **options), comm.check:
        try:
            step()
        except epccl.ArgumentError as error:
            found += str(error)
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
    return found


def test_errors_in_the_data_are_raised_and_the_communicator_goes_on(comm: Communicator) -> None:
    batch = Batch(tokens=(9,) * RANKS)
    ids = batch.ids.clone()
    ids[0, 0] = 777 if RANK == 2 else 0
    for most in None, 9:
        assert ("777" in raised_by(comm, x=batch.x, ids=ids, experts=12, max_tokens=most)) == (RANK == 2)

    small = dict(x=batch.x, ids=batch.ids, experts=12, max_tokens=9, capacity=2)
    assert "capacity" in raised_by(comm, **small)
    got = epccl.dispatch(comm, **small, drop_overflow=True)
    assert got.demand == sum(batch.counts)
    assert_same(got.rows, batch.expert_major(1)[0][:2])
    comm.check()


def test_a_waiting_call_releases_the_gil_and_can_be_aborted(comm: Communicator) -> None:
    batch = Batch()
    if RANK == 0:  # the others never come
        aborter = threading.Timer(0.1, comm.abort)
        aborter.start()
        with pytest.raises(epccl.RemoteError, match="rank 0 aborted"):
            epccl.dispatch(comm, batch.x, batch.ids, experts=12)
        aborter.join()
    dist.barrier()


def test_a_plan_keeps_its_communicator_and_nothing_else_does() -> None:
    comm, batch = Communicator(), Batch()
    alive = weakref.ref(comm)
    gc.disable()
    try:
        got = epccl.dispatch(comm, batch.x.clone().requires_grad_(), batch.ids, experts=12)
        del comm
        out = epccl.combine(got.rows, got.plan, weighted=False)
        assert_same(out, batch.times_slots())
        del got
        out.sum().backward()
        del out
        assert alive() is None
    finally:
        gc.enable()
