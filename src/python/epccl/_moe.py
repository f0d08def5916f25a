"""The public dispatch and combine.

An eager call hands its arguments to the native module unchecked, which costs least. If that cannot take one
as it is, or a gradient is wanted, the call goes through _checked.py, as it always does under torch.compile.
"""

from collections.abc import Collection
from typing import Any, Literal

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from . import _checked, _weights
from ._checked import dispatched
from ._communicator import Communicator, check_communicator, tell_peers
from ._native import ArgumentError
from ._ops import note_recomputed_combine
from ._requests import Combination, Payload, Routes
from ._rerouting import backward_task, in_function, note_in_function, note_recomputed
from ._results import FIELDS, Counters, Dispatched, Plan
from ._tokens import native_of, new_token
from ._weights import stable

Quantize = Literal["fp8_per_128", "fp8_per_token", "mxfp8", "nvfp4"]
ScaleFormat = Literal["float32", "power_of_two", "ue8m0"]
Arguments = tuple[Any, ...]  # as one of the classes of _requests.py, which take longer to make

_USUAL_OUTPUTS = ("ids", "weights", "counts", "offsets", "demand")


def _tensors_of(out: Dispatched | Tensor) -> tuple[Tensor | None, ...]:
    if isinstance(out, Dispatched):
        return tuple(map(vars(out).get, FIELDS))
    return out, *[None] * (len(FIELDS) - 1)


def _note_writes(tensors: tuple[Tensor | None, ...]) -> None:
    """Tells autograd, which may have saved what they held."""
    increment_version([tensor for tensor in tensors if tensor is not None])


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
    drop_overflow: bool | Literal["fair"] = False,
    zero_unused: bool | None = None,
    scales: Tensor | None = None,
    quantize: Quantize | None = None,
    scale_format: ScaleFormat = "float32",
    global_scale: Tensor | None = None,
    column_major_scales: bool = False,
    swizzle_scales: bool = False,
    straight_through: bool = False,
    placement: Tensor | None = None,
    local_experts: int | None = None,
    direct: bool = False,
    device_tokens: Tensor | None = None,
    outputs: Collection[str] = _USUAL_OUTPUTS,
    counters: Counters | None = None,
    out: Dispatched | Tensor | None = None,
    split: bool = False,
    stream: torch.cuda.Stream | None = None,
    sms: int = 0,
) -> Dispatched:
    """Sends each token to its experts' ranks, on the current stream. Collective, and so is its backward.

    Args:
        x: [..., H] of any type. Its T tokens may differ in number between ranks, and may be none.
        ids: int32 or int64 [..., K]; -1 is unrouted.
        weights: [..., K], carried as float32.
        experts: E, over all ranks.
        layout: a row for each (token, rank); for each slot, by expert; or the same as [L, capacity, H].
        alignment: in the expert layout, each expert starts at a multiple of this many rows.
        max_tokens: the largest T of any rank. With it the output has a fixed size, and the call can be
            captured and compiled. Without it the host waits for the counts, and the output fits exactly.
        capacity: with `max_tokens`, the rows of the output, or of each expert when masked. The default
            holds any routing whose ids are distinct within a token.
        drop_overflow: rows beyond the capacity are dropped without an error: those of the highest ranks, or
            with "fair" an equal share is kept of each rank's. `plan.kept()` tells the senders.
        zero_unused: rows that nothing arrives in, and their gradients, are zero and not undefined. The
            default is to do so while gradients are enabled.
        scales: [..., S] of 1, 2 or 4 bytes each, at any strides, to go with rows that are already narrow.
        quantize: turns BF16 or FP16 rows into FP8 e4m3 on the way, or with "nvfp4" into uint8 [..., H / 2]
            of two codes each.
        scale_format: of the scales that `quantize` makes. "ue8m0" packs four exponents into an int32.
            Otherwise those of "mxfp8" and "nvfp4" take a byte: e4m3 for "nvfp4" by default, else e8m0.
        global_scale: one float32, by which NVFP4's e4m3 scales of this rank's tokens are multiplied.
        column_major_scales: delivers scales with a stride of 1 between rows.
        swizzle_scales: delivers one-byte scales as Blackwell's GEMMs read them. Their shape is then rounded
            up to whole blocks of 128 rows by 4 scales.
        straight_through: with `quantize`, the result also has `dequantized`, whose gradient reaches `x`
            unchanged.
        placement: int32 [E]: expert e is local expert p % L of rank p // L, where p = placement[e].
        local_experts: L; the default is E / R, rounded up.
        direct: across nodes, sends straight to each rank and not once to each node; right for decode.
        device_tokens: int32 []: only so many of the first tokens are sent. It is read when the call runs.
            A combine leaves the other tokens' rows undefined, and the plan has no gradients or `places`.
        outputs: the fields of the result to make, besides its rows and scales.
        counters: tensors that the call updates.
        out: with `max_tokens`, a tensor for the rows, or an earlier result whose tensors are written again.
        split: with `max_tokens`, does only what needs no wait for a peer. `plan.complete()` does the rest.
        stream: runs there, after what the current stream holds. Wait for it before you use the result.
        sms: the SM budget; 0 is the communicator's.
    """
    grad = is_grad_enabled()
    zero = (max_tokens is not None or layout == "masked") and (grad if zero_unused is None else zero_unused)
    # fmt: off
    routes = (
        ids, experts, layout, alignment, max_tokens, capacity, placement, local_experts, direct,
        device_tokens,
    )
    payload = (
        x, weights, scales, quantize, scale_format, column_major_scales, drop_overflow, zero, outputs,
        counters, None if out is None else _tensors_of(out), split, stream, sms, global_scale, swizzle_scales,
    )
    # fmt: on
    check_communicator(comm)
    if not is_compiling():
        return _dispatch_now(comm, routes, payload, grad, straight_through)
    in_place = split or not _all_none(device_tokens, counters, out, stream)
    if max_tokens is None or in_place or drop_overflow == "fair":
        return torch.compiler.disable(_dispatch_now)(comm, routes, payload, grad, straight_through)  # type: ignore[no-any-return]
    return _checked.dispatch(comm, Routes(*routes), Payload(*payload), straight_through)


def _all_none(*values: object) -> bool:
    return all(value is None for value in values)


_WEIGHTS, _ZERO_UNUSED, _OUT, _SMS = map(Payload._fields.index, ("weights", "zero_unused", "out", "sms"))
_DEVICE_TOKENS = Routes._fields.index("device_tokens")


def _dispatch_now(
    comm: Communicator, routes: Arguments, payload: Arguments, grad: bool, straight_through: bool
) -> Dispatched:
    try:
        plain = forward_ad._current_level < 0 and not straight_through
        result = comm._native.dispatch(routes, payload, grad) if plain else None
        if result is None:
            got = _checked.dispatch(comm, Routes(*routes), Payload(*payload), straight_through)
        else:
            tensors, host_counts, routing, sizes = result
            weights = stable(payload[_WEIGHTS], grad)
            plan = Plan(*sizes, comm, new_token(routing), payload[_ZERO_UNUSED], payload[_SMS], weights)
            got = dispatched(tensors, host_counts, plan)
    except Exception as error:
        tell_peers(comm, error)
        raise
    if routes[_DEVICE_TOKENS] is not None:
        got.plan._counted_on_device = True
    elif grad and backward_task() >= 0:
        note_recomputed(got.plan._token, (got.plan.tokens, got.plan.topk), payload[_WEIGHTS])
    elif not grad and in_function():
        note_in_function(got.plan._token, (got.plan.tokens, got.plan.topk))
    if payload[_OUT] is not None:
        _note_writes(payload[_OUT])
    return got


def _not_a_plan(plan: object) -> ArgumentError:
    error = ArgumentError(f"plan must be the plan of a dispatch, not {type(plan).__name__}")
    if isinstance(plan, Dispatched) and not is_compiling():
        tell_peers(plan.plan.comm, error)
    return error


def redispatch(
    x: Tensor,
    plan: Plan,
    weights: Tensor | None = None,
    *,
    drop_overflow: bool = False,
    zero_unused: bool | None = None,
    scales: Tensor | None = None,
    quantize: Quantize | None = None,
    scale_format: ScaleFormat = "float32",
    global_scale: Tensor | None = None,
    column_major_scales: bool = False,
    swizzle_scales: bool = False,
    outputs: Collection[str] = _USUAL_OUTPUTS,
    counters: Counters | None = None,
    out: Dispatched | Tensor | None = None,
    split: bool = False,
    stream: torch.cuda.Stream | None = None,
    sms: int | None = None,
) -> Dispatched:
    """Sends other rows the way that a plan's went, into the same places. Collective; the host never waits.

    The arguments are those of `dispatch`. `weights` replace those that the plan holds, and `zero_unused` and
    `sms` default to the first dispatch's.
    """
    if not isinstance(plan, Plan):
        raise _not_a_plan(plan)
    # fmt: off
    payload = (
        x, weights, scales, quantize, scale_format, column_major_scales, drop_overflow,
        plan._zero_unused if zero_unused is None else zero_unused, outputs, counters,
        None if out is None else _tensors_of(out), split, stream, plan._sms if sms is None else sms,
        global_scale, swizzle_scales,
    )
    # fmt: on
    if not is_compiling():
        return _redispatch_now(plan, payload)
    if split or not _all_none(weights, counters, out, stream):
        return torch.compiler.disable(_redispatch_now)(plan, payload)  # type: ignore[no-any-return]
    return _checked.redispatch(plan, Payload(*payload))


def _redispatch_now(plan: Plan, payload: Arguments) -> Dispatched:
    grad = is_grad_enabled()
    try:
        if payload[_WEIGHTS] is not None and backward_task() >= 0:
            _weights.restore_after_backward(plan)
        plain = forward_ad._current_level < 0 and type(plan._token) is Tensor
        tensors = native_of(plan._token).redispatch(payload, grad) if plain else None
        if tensors is None:
            got = _checked.redispatch(plan, Payload(*payload))
        else:
            if payload[_WEIGHTS] is not None:
                _weights.replace(plan, payload[_WEIGHTS], None)
            got = dispatched(tensors, None, plan)
    except Exception as error:
        tell_peers(plan.comm, error)
        raise
    if payload[_OUT] is not None:
        _note_writes(payload[_OUT])
    return got


def combine(
    rows: Tensor,
    plan: Plan,
    *,
    weighted: bool,
    weights: Tensor | None = None,
    bias: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
    slot_values: Tensor | None = None,
    slot_values_out: Tensor | None = None,
    quantize: Literal["fp8_per_128"] | None = None,
    row_counters: Tensor | None = None,
    counter_target: int = 1,
    counter_rows: int = 0,
    counters: Counters | None = None,
    out: Tensor | None = None,
    split: bool = False,
    stream: torch.cuda.Stream | None = None,
    sms: int | None = None,
) -> Tensor:
    """Sums each token's rows into [..., H], on the current stream. Collective, and so is its backward.

    Args:
        rows: BF16, FP16 or FP32, laid out as the dispatch's. The type and H need not be the same.
        weighted: multiplies each row by the weight that the dispatch carried; in the rank layout, by the
            sum of its slots' weights.
        weights: with `weighted`, [..., K] to apply instead, for callers who have none at dispatch. All ranks
            must have given the dispatch the same `max_tokens`, and the plan loses the weights that it held.
        bias: [..., H] or a pair of such, added in float32 before the last rounding.
        slot_values: float32, shaped as the dispatch's `ids`. Each goes home to its slot in `slot_values_out`.
        slot_values_out: float32 [..., K]; 0 for a slot that was unrouted or dropped.
        quantize: each rank's sum of BF16 or FP16 rows travels in FP8. The backward pass is not quantised.
        row_counters: int32, for rows that another stream is still writing. Each row is read once its counter
            has reached `counter_target`. The shape is [L], unless `counter_rows` is given.
        counter_rows: each block of this many rows has a counter: [blocks], or [L, blocks] when masked.
        counters: tensors that the call updates.
        out: where to write the result.
        split: does only what needs no wait for a peer. The result is there after `plan.complete()`.
        stream: runs there, after what the current stream holds. Wait for it before you use the result.
        sms: the SM budget; the default is the dispatch's.
    """
    if not isinstance(plan, Plan):
        raise _not_a_plan(plan)
    first, second = bias if isinstance(bias, tuple) and len(bias) == 2 else (bias, None)
    # fmt: off
    request = (
        rows, weighted, weights, first, second, slot_values, slot_values_out, counters, out, split, stream,
        plan._sms if sms is None else sms, quantize, row_counters, counter_target, counter_rows,
    )
    # fmt: on
    if not is_compiling():
        result = _combine_now(plan, request)
    elif split or not _all_none(slot_values, slot_values_out, row_counters, counters, out, stream):
        result = torch.compiler.disable(_combine_now)(plan, request)
    else:
        result = _checked.combine(plan, Combination(*request))
    return result


_COMBINE_OUT = Combination._fields.index("out")


def _combine_now(plan: Plan, request: Arguments) -> Tensor:
    weighted, weights = request[1], request[2]
    plain = (
        forward_ad._current_level < 0
        and type(plan._token) is Tensor
        and plan._batch_shape is None
        and plan._slot_weights is None
        and (weighted is not True or weights is not None or plan._token_weights is not None)
    )
    grad = is_grad_enabled()
    try:
        if grad and backward_task() >= 0:
            note_recomputed_combine(plan._token, bool(weighted) and weights is None)
            if weights is not None:
                _weights.restore_after_backward(plan)
        out: Tensor | None = native_of(plan._token).combine(request, grad) if plain else None
        if out is None:
            out = _checked.combine(plan, Combination(*request))
        elif weights is not None:
            _weights.lose(plan)
    except Exception as error:
        tell_peers(plan.comm, error)
        raise
    if request[_COMBINE_OUT] is not None:
        increment_version(out)
    return out
