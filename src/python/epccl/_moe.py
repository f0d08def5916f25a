"""The public dispatch and combine. torch.compile traces these, down to their custom ops."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from . import _calls, _native, _ops
from ._checks import (
    INT32,
    QUANTIZABLE_TYPES,
    SUMMABLE_TYPES,
    check_alignment,
    check_choice,
    check_count,
    check_experts,
    check_ids,
    check_scales,
    check_tensor,
)
from ._communicator import Communicator
from ._native import ArgumentError
from ._streams import Transfer

_LAYOUTS = {"rank": _native.RANK_MAJOR, "expert": _native.EXPERT_MAJOR, "masked": _native.MASKED}
_QUANTIZERS = {"fp8_per_128": _native.FP8_PER_128, "fp8_per_token": _native.FP8_PER_TOKEN}
_SCALE_FORMATS = {
    "float32": _native.SCALE_FLOAT32,
    "power_of_two": _native.SCALE_POWER_OF_TWO,
    "ue8m0": _native.SCALE_PACKED_UE8M0,
}


@dataclass(eq=False, repr=False)
class Plan:
    """The routing of one dispatch, for `combine`. It holds no rows, and may be used any number of times."""

    _token: Tensor
    _device: torch.device
    _tokens: int
    _row_shape: tuple[int, ...]
    _token_weights: Tensor | None
    _slot_weights: Tensor | None
    _zero_unused: bool
    _sms: int


@dataclass(eq=False)
class Dispatched:
    """What a dispatch brought to this rank.

    Attributes:
        rows: [capacity, H], or [L, capacity, H] in the masked layout.
        scales: one row for each of `rows`, if scales were sent or made.
        ids: local expert ids, or -1: [capacity, K] in the rank layout, otherwise one for each row.
        weights: float32, shaped as `ids`, if weights were sent.
        counts: int32 [L], each expert's slots.
        offsets: int32 [L + 1], each expert's first row and then the end; in the rank layout, sums of counts.
        demand: int64 [], the capacity that would have held everything.
        host_counts: `counts` as a list, if the host waited for them.
    """

    rows: Tensor
    scales: Tensor | None
    ids: Tensor
    weights: Tensor | None
    counts: Tensor
    offsets: Tensor
    demand: Tensor
    host_counts: list[int] | None
    plan: Plan


def _needs_op(*tensors: Tensor | None) -> bool:
    """PyTorch's dispatcher costs more than the call itself, so plain inference goes round it."""
    if torch.compiler.is_compiling():
        return True
    grad = torch.is_grad_enabled()
    needed = False
    for tensor in tensors:
        if tensor is None:
            continue
        if unpack_dual(tensor).tangent is not None:  # either way it would be dropped unseen
            raise ArgumentError("epccl has no forward-mode derivatives")
        needed = needed or type(tensor) is not Tensor or (grad and tensor.requires_grad)
    return needed


def _count(
    comm: Communicator, geometry: _calls.Geometry, ids: Tensor, placement: Tensor | None, sms: int
) -> _calls.Counts:
    return _calls.count(Transfer(comm.device), comm, geometry, ids, placement, sms)


def dispatch(
    comm: Communicator,
    x: Tensor,
    ids: Tensor,
    weights: Tensor | None = None,
    *,
    experts: int,
    layout: Literal["rank", "expert", "masked"] = "expert",
    alignment: int = 1,
    max_tokens: int | None = None,
    capacity: int | None = None,
    drop_overflow: bool = False,
    zero_unused: bool | None = None,
    scales: Tensor | None = None,
    quantize: Literal["fp8_per_128", "fp8_per_token"] | None = None,
    scale_format: Literal["float32", "power_of_two", "ue8m0"] = "float32",
    column_major_scales: bool = False,
    placement: Tensor | None = None,
    local_experts: int | None = None,
    direct: bool = False,
    sms: int = 0,
) -> Dispatched:
    """Sends each token to its experts' ranks, on the current stream. Collective, and so is its backward.

    Args:
        x: [T, H] of any type. T may differ between ranks, and may be 0.
        ids: int32 or int64 [T, K]; -1 is unrouted.
        weights: [T, K], carried as float32.
        experts: E, over all ranks.
        layout: a row for each (token, rank); for each slot, by expert; or the same as [L, capacity, H].
        alignment: in the expert layout, each expert starts at a multiple of this many rows.
        max_tokens: the largest T of any rank. With it the output has a fixed size, and the call can be
            captured and compiled. Without it the host waits for the counts, and the output fits exactly.
        capacity: with `max_tokens`, the rows of the output, or of each expert when masked. The default
            holds any routing whose ids are distinct within a token.
        drop_overflow: rows beyond the capacity are dropped without an error.
        zero_unused: rows that nothing arrives in, and their gradients, are zero and not undefined. The
            default is to do so while gradients are enabled.
        scales: [T, S] of 1, 2 or 4 bytes each, at any strides, to go with rows that are already narrow.
        quantize: turns BF16 or FP16 rows into FP8 e4m3 on the way, with scales in `scale_format`.
        column_major_scales: delivers scales with a stride of 1 between rows.
        placement: int32 [E]: expert e is local expert p % L of rank p // L, where p = placement[e].
        local_experts: L; the default is E / R, rounded up.
        direct: across nodes, sends straight to each rank and not once to each node; right for decode.
        sms: the SM budget; 0 is the communicator's.
    """
    if not isinstance(comm, Communicator):
        raise ArgumentError(f"comm must be an epccl.Communicator, not {type(comm).__name__}")
    device = comm.device
    tokens = check_tensor(
        "x", x, device, (None, None), None if quantize is None else QUANTIZABLE_TYPES
    ).shape[0]
    topk = check_ids("ids", ids, device, tokens).shape[1]
    if weights is not None:
        weights = check_tensor("weights", weights, device, (tokens, topk), SUMMABLE_TYPES).float()
    if scales is not None:
        check_scales("scales", scales, device, tokens)
        if quantize is not None:
            raise ArgumentError("scales cannot be given with quantize, which makes them")
    grad = torch.is_grad_enabled()
    if grad and x.requires_grad and (quantize is not None or x.dtype not in SUMMABLE_TYPES):
        raise ArgumentError("x requires a gradient, which needs BF16, FP16 or FP32 rows without quantize")

    experts = check_experts("experts", experts)
    fewest, most = _calls.ceil_div(experts, comm.size), _native.MAX_EXPERT_PLACES // comm.size
    if placement is not None:
        check_tensor("placement", placement, device, (experts,), INT32)
    geometry = _calls.Geometry(
        check_choice("layout", layout, _LAYOUTS),
        experts,
        fewest if local_experts is None else check_count("local_experts", local_experts, fewest, most),
        topk,
        check_alignment("alignment", alignment),
        1 if direct else 0,
    )
    quantizer = 0 if quantize is None else check_choice("quantize", quantize, _QUANTIZERS)
    scale_code = check_choice("scale_format", scale_format, _SCALE_FORMATS)
    sms = check_count("sms", sms)

    host_counts = None
    fits_worst_case = max_tokens is not None and capacity is None
    if max_tokens is not None:
        pairs = comm.size * check_count("max_tokens", max_tokens, tokens)
        capacity = 0 if capacity is None else check_count("capacity", capacity)
    elif capacity is not None:
        raise ArgumentError("capacity needs max_tokens")
    else:
        counter = torch.compiler.disable(_count) if torch.compiler.is_compiling() else _count
        capacity, pairs, host_counts = counter(comm, geometry, ids, placement, sms)
    has_unused = max_tokens is not None or geometry.layout == _native.MASKED
    zero_unused = has_unused and (grad if zero_unused is None else zero_unused)

    settings = _ops.Settings(
        *geometry,
        comm._key,
        pairs,
        1 if fits_worst_case else 0,
        capacity,
        _native.DROP_OVERFLOW if drop_overflow else 0,
        quantizer,
        scale_code,
        1 if column_major_scales else 0,
        int(zero_unused),
        sms,
    )
    if _needs_op(x, weights):
        results = _ops.dispatch_op(x, weights, ids, scales, placement, list(settings))
    else:
        results = _ops.dispatch(x, weights, ids, scales, placement, settings)
    rows, slot_weights, row_scales, slot_ids, counts, offsets, demand, token = results

    # Combine applies the library's copy of the weights, so its gradients need copies that stay as they are.
    if weights is None:
        slot_weights = None
    elif grad or weights.requires_grad:
        weights = weights.detach().clone()
    if scales is None and quantize is None:
        row_scales = None
    plan = Plan(token, device, tokens, tuple(rows.shape[:-1]), weights, slot_weights, zero_unused, sms)
    if slot_weights is not None and slot_weights.requires_grad:
        slot_weights = slot_weights.clone()
    return Dispatched(rows, row_scales, slot_ids, slot_weights, counts, offsets, demand, host_counts, plan)


def combine(
    rows: Tensor, plan: Plan, *, weighted: bool, bias: Tensor | None = None, sms: int | None = None
) -> Tensor:
    """Sums each token's rows into [T, H], on the current stream. Collective, and so is its backward.

    Args:
        rows: BF16, FP16 or FP32, laid out as the dispatch's. The type and H need not be the same.
        weighted: multiplies each row by the weight that the dispatch carried; in the rank layout, by the
            sum of its slots' weights.
        bias: [T, H], added in float32 before the last rounding.
        sms: the SM budget; the default is the dispatch's.
    """
    if not isinstance(plan, Plan):
        raise ArgumentError(f"plan must be the plan of a dispatch, not {type(plan).__name__}")
    check_tensor("rows", rows, plan._device, (*plan._row_shape, None), SUMMABLE_TYPES)
    if bias is not None:
        check_tensor("bias", bias, plan._device, (plan._tokens, rows.shape[-1]), (rows.dtype,))
    if weighted and plan._slot_weights is None:
        raise ArgumentError("weighted is set, but the dispatch carried no weights")
    sms = plan._sms if sms is None else check_count("sms", sms)

    slot_weights, token_weights = (plan._slot_weights, plan._token_weights) if weighted else (None, None)
    if not _needs_op(rows, slot_weights, bias):
        return _ops.combine(rows, bias, plan._token, weighted, sms)
    out: Tensor = _ops.combine_op(
        rows, slot_weights, bias, token_weights, plan._token, plan._tokens, plan._zero_unused, sms
    )
    return out
