"""MXFP8 and NVFP4 in dispatch, and FP8 in combine. The C tests hold the odd values and sizes."""

import epccl
import pytest
import torch
from batches import DEVICE, RANK, RANKS, Batch, assert_same, fp8_reference, make_buffer
from torch import Tensor

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], device=DEVICE)
HIDDEN = 83  # which ends in half a byte, a short group and a short word of scales


def narrow_batch(hidden: int = HIDDEN) -> Batch:
    """Each group of 16 is small integers with a 3 among them, times a power of two, so it is exact."""
    batch = Batch(hidden=hidden)
    batch.all_x[:, ::16] = 3
    tokens, channels = torch.arange(len(batch.all_x)).unsqueeze(1), torch.arange(hidden)
    batch.all_x *= 2.0 ** ((tokens + channels // 16) % 5 - 2)
    batch.x = batch.all_x[batch.source_ranks == RANK].to(DEVICE)
    return batch


def widen(codes: Tensor, scales: Tensor, hidden: int) -> Tensor:
    """Of row-major scales of one byte."""
    if codes.dtype == torch.uint8:
        values, group = FP4_VALUES[torch.stack((codes & 15, codes >> 4), -1).flatten(-2).long()], 16
    else:
        values, group = codes.float(), 32
    return (values[..., :hidden] * scales.float().repeat_interleave(group, -1)[..., :hidden]).bfloat16()


def unswizzle(scales: Tensor, rows: int) -> Tensor:
    row, scale = torch.arange(rows, device=DEVICE).unsqueeze(1), torch.arange(scales.shape[1], device=DEVICE)
    block = row // 128 * (scales.shape[1] // 4) + scale // 4
    places = block * 512 + row % 32 * 16 + row % 128 // 32 * 4 + scale % 4
    return scales.view(torch.uint8).flatten()[places].view(scales.dtype)


FORMATS = [
    ("mxfp8", "float32", torch.float8_e8m0fnu),
    ("mxfp8", "ue8m0", torch.int32),
    ("nvfp4", "float32", torch.float8_e4m3fn),
    ("nvfp4", "power_of_two", torch.float8_e8m0fnu),
    ("nvfp4", "ue8m0", torch.int32),
]


@pytest.mark.parametrize(("quantize", "scale_format", "dtype"), FORMATS)
@pytest.mark.parametrize("order", ["rows", "columns"])
def test_block_formats(
    comm: epccl.Communicator, quantize: str, scale_format: str, dtype: torch.dtype, order: str
) -> None:
    batch = narrow_batch()
    options = dict(quantize=quantize, scale_format=scale_format, column_major_scales=order == "columns")
    got = epccl.dispatch(comm, batch.x, batch.ids, experts=12, layout="rank", **options)
    assert got.scales.dtype == dtype
    scales = (
        got.scales.clone(memory_format=torch.contiguous_format).view(torch.float8_e8m0fnu)
        if dtype == torch.int32
        else got.scales
    )
    assert_same(widen(got.rows, scales, HIDDEN), batch.rank_major()[0])


@pytest.mark.parametrize("quantize", ["mxfp8", "nvfp4"])
def test_swizzled_scales(comm: epccl.Communicator, quantize: str) -> None:
    batch, options = narrow_batch(), dict(quantize=quantize, swizzle_scales=True)
    got = epccl.dispatch(comm, batch.x, batch.ids, experts=12, layout="masked", max_tokens=40, **options)
    assert got.scales.shape == (3, 256, 4 if quantize == "mxfp8" else 8)
    again = epccl.redispatch(batch.x, got.plan, out=got, **options)
    assert again.scales is got.scales
    for expert, (token, _) in enumerate(batch.slots):
        scales = unswizzle(got.scales[expert], len(token))
        assert_same(widen(got.rows[expert, : len(token)], scales, HIDDEN), batch.all_x[token])


def test_scales_that_are_sent_can_be_swizzled(comm: epccl.Communicator) -> None:
    batch = Batch(hidden=6)
    scales = batch.x.to(torch.int8)
    got = epccl.dispatch(
        comm, batch.x, batch.ids, experts=12, layout="rank", scales=scales, swizzle_scales=True
    )
    assert_same(
        unswizzle(got.scales, len(got.rows)), torch.nn.functional.pad(got.rows, (0, 2)).to(torch.int8)
    )


@pytest.mark.parametrize("shape", [(), (1,)])
def test_each_sender_has_its_own_global_scale(comm: epccl.Communicator, shape: tuple[int, ...]) -> None:
    batch, scale = narrow_batch(), torch.full(shape, 2.0**RANK, device=DEVICE)
    got = epccl.dispatch(
        comm, batch.x, batch.ids, experts=12, layout="rank", quantize="nvfp4", global_scale=scale
    )
    factors = 2 ** batch.source_ranks[batch.arriving].unsqueeze(1)
    assert_same(widen(got.rows, got.scales, HIDDEN), batch.rank_major()[0] * factors)


@pytest.mark.parametrize(("quantize", "scale_format", "dtype"), FORMATS)
def test_gradients_pass_straight_through(
    comm: epccl.Communicator, quantize: str, scale_format: str, dtype: torch.dtype
) -> None:
    batch = narrow_batch()
    options = dict(quantize=quantize, scale_format=scale_format, swizzle_scales=dtype != torch.int32)
    x = batch.x.clone().requires_grad_()
    got = epccl.dispatch(comm, x, batch.ids, experts=12, straight_through=True, **options)
    assert_same(got.dequantized.detach(), batch.expert_major(1)[0])
    got.dequantized.sum().backward()
    assert_same(x.grad, (batch.ids >= 0).sum(1, True).expand_as(x).bfloat16())


@pytest.mark.parametrize("quantize", ["mxfp8", "nvfp4"])
def test_the_compiler_sees_the_same_outputs(comm: epccl.Communicator, quantize: str) -> None:
    batch = narrow_batch()
    scale = torch.tensor(4.0, device=DEVICE) if quantize == "nvfp4" else None
    options = dict(
        experts=12, max_tokens=batch.most, quantize=quantize, global_scale=scale, swizzle_scales=True
    )

    def step(x: Tensor) -> tuple:
        got = epccl.dispatch(comm, x, batch.ids, **options)
        forms = [(tensor.shape, tensor.dtype) for tensor in (got.rows, got.scales)]
        return forms, got.rows.view(torch.uint8), got.scales.view(torch.uint8)

    compiled, eager = torch.compile(step, backend="aot_eager", fullgraph=True)(batch.x), step(batch.x)
    assert compiled[0] == eager[0]
    assert_same(compiled[1], eager[1])
    assert_same(compiled[2], eager[2])


@pytest.mark.parametrize("hook", [False, True])
@pytest.mark.parametrize("exponents", [False, True])
def test_deep_ep_gives_nvfp4_with_the_expert_last(hook: bool, exponents: bool) -> None:
    buffer, batch = make_buffer(), narrow_batch(192)
    scale = torch.tensor([4.0, 5.0, 6.0], device=DEVICE)
    options = dict(use_fp8=False, use_nvfp4=True, x_global_scale=scale, use_ue8m0_for_sf=exponents)
    (codes, scales), counts, handle, _, finish = buffer.low_latency_dispatch(
        batch.x, batch.ids, 33, 12, return_recv_hook=hook, **options
    )
    if hook:
        finish()
    assert (codes.dtype, codes.shape) == (torch.uint8, (RANKS * 33, 96, 3))
    assert (scales.dtype, scales.shape) == (torch.float8_e4m3fn, (32, 4, 2, 4, 3, 3))
    assert counts.tolist() == batch.counts and handle[3] == 192
    by_row = scales.view(torch.uint8).permute(5, 2, 1, 0, 4, 3).reshape(3, 256, 12)
    by_row = by_row.view(torch.float8_e8m0fnu if exponents else torch.float8_e4m3fn)
    for expert, (token, _) in enumerate(batch.slots):
        rows = widen(codes[: len(token), :, expert], by_row[expert, : len(token)], 192)
        assert_same(rows, batch.all_x[token] * (1 if exponents else 4))
    buffer.destroy()


@pytest.mark.parametrize("how", ["plain", "with gradients", "compiled"])
def test_sums_come_back_in_fp8(comm: epccl.Communicator, how: str) -> None:
    batch = Batch(hidden=200, topk=1)
    got = epccl.dispatch(comm, batch.x, batch.ids, experts=12, layout="rank", max_tokens=batch.most)
    rows = got.rows.requires_grad_(how != "plain")

    def back(rows: Tensor) -> Tensor:
        return epccl.combine(rows, got.plan, weighted=False, quantize="fp8_per_128")

    out = (torch.compile(back, backend="aot_eager", fullgraph=True) if how == "compiled" else back)(rows)
    codes, scales = fp8_reference(batch.times_ranks().cpu(), power_of_two=False)
    assert_same(out.detach(), (codes * scales.repeat_interleave(128, 1)[:, :200]).bfloat16())
    assert len(out) < 2 or not out.equal(batch.times_ranks())
    if how != "plain":
        out.backward(batch.x)
        assert_same(rows.grad, got.rows.detach())


def test_bad_options_are_named(comm: epccl.Communicator) -> None:
    batch, scale = Batch(), torch.ones((), device=DEVICE)
    got = epccl.dispatch(comm, batch.x, batch.ids, experts=12)
    for name, options in [
        ("global_scale", dict(global_scale=scale)),
        ("global_scale", dict(quantize="mxfp8", global_scale=scale)),
        ("global_scale", dict(quantize="nvfp4", scale_format="ue8m0", global_scale=scale)),
        ("global_scale", dict(quantize="nvfp4", global_scale=scale.expand(2))),
        ("global_scale", dict(quantize="nvfp4", global_scale=scale.double())),
        ("global_scale", dict(quantize="nvfp4", global_scale=1.0)),
        ("straight_through", dict(quantize="nvfp4", global_scale=scale, straight_through=True)),
        ("swizzle_scales", dict(swizzle_scales=True)),
        ("swizzle_scales", dict(swizzle_scales=True, quantize="fp8_per_128")),
        ("swizzle_scales", dict(swizzle_scales=True, quantize="mxfp8", scale_format="ue8m0")),
        ("swizzle_scales", dict(swizzle_scales=True, quantize="mxfp8", column_major_scales=True)),
        ("swizzle_scales", dict(swizzle_scales=True, scales=batch.weights)),
    ]:
        with pytest.raises(epccl.ArgumentError, match=f"^{name} "):
            epccl.dispatch(comm, batch.x, batch.ids, experts=12, **options)
    for name, rows, quantize in [("quantize", got.rows, "mxfp8"), ("rows", got.rows.float(), "fp8_per_128")]:
        with pytest.raises(epccl.ArgumentError, match=f"^{name} "):
            epccl.combine(rows, got.plan, weighted=False, quantize=quantize)
    assert_same(epccl.combine(got.rows, got.plan, weighted=False), batch.times_slots())
