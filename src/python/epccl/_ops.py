"""Dispatch and combine as custom ops with autograd, for checked arguments. Their schemas are private."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _native, _rerouting, _weights
from ._checks import accepted, dense_or_none
from ._formats import QUANTIZERS, SCALE_FORMATS
from ._requests import (
    LAYOUTS,
    Combination,
    Geometry,
    Payload,
    Routes,
    worst_capacity,
)
from ._rerouting import backward_task
from ._results import FIELDS, Counters
from ._tokens import another_token, history_of, is_original, native_of, new_token

Context = Any  # autograd's, to which an op adds what it likes
_WEIGHTS = FIELDS.index("weights")


class Settings(NamedTuple):
    """The numbers of a dispatch, in the order in which its op takes them."""

    layout: int
    ranks: int
    experts: int
    local_experts: int
    topk: int
    alignment: int
    direct: int
    wide_ids: int
    fixed: int
    pairs: int
    fits_worst_case: int  # and then `capacity` means nothing
    capacity: int
    quantize: int
    scale_format: int
    column_major: int
    drop_overflow: int
    zero_unused: int
    outputs: int  # a bit for each of FIELDS
    sms: int
    swizzle: int

    def geometry(self) -> Geometry:
        """Only for use within an op, since Dynamo cannot trace the library."""
        layout, capacity = LAYOUTS[self.layout], self.capacity
        if self.fits_worst_case:
            capacity = worst_capacity(layout, self.pairs, self.topk, self.local_experts, self.alignment)
        id_type = torch.int64 if self.wide_ids else torch.int32
        return Geometry(layout, self.ranks, self.local_experts, self.topk, capacity, id_type)

    def payload(
        self,
        x: Tensor,
        weights: Tensor | None,
        scales: Tensor | None,
        global_scale: Tensor | None = None,
        counters: Counters | None = None,
    ) -> Payload:
        return Payload(
            x,
            weights,
            scales,
            QUANTIZERS[self.quantize],
            SCALE_FORMATS[self.scale_format],
            bool(self.column_major),
            bool(self.drop_overflow),
            bool(self.zero_unused),
            tuple(name for index, name in enumerate(FIELDS) if int(self.outputs) >> index & 1),
            counters,
            sms=self.sms,
            global_scale=global_scale,
            swizzle_scales=bool(self.swizzle),
        )


def _or_empty(tensor: Tensor | None, like: Tensor) -> Tensor:
    """An op cannot return None."""
    return like.new_empty(0, dtype=torch.float32) if tensor is None else tensor


@torch.library.custom_op("epccl::dispatch", mutates_args=())
def dispatch_op(
    x: Tensor,
    weights: Tensor | None,
    scales: Tensor | None,
    ids: Tensor | None,
    placement: Tensor | None,
    global_scale: Tensor | None,
    expert_load: Tensor | None,
    wait_ns: Tensor | None,
    incomplete: Tensor | None,
    token: Tensor,
    numbers: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Gives FIELDS and the plan's token. `token` is the communicator's, or without ids a plan's.

    It writes the counters, so they are never given under a compiler.
    """
    settings, native = Settings(*numbers), native_of(token)
    tensors: tuple[Tensor | None, ...]
    payload = settings.payload(
        x, weights, scales, global_scale, Counters(expert_load, wait_ns, incomplete)
    ).dense()
    found = None
    if ids is None:
        tensors, token = accepted(native.redispatch(payload, False)), another_token(token, None)
    else:
        geometry = settings.geometry()
        routes = Routes(
            ids,
            settings.experts,
            geometry.layout,
            settings.alignment,
            settings.pairs // settings.ranks if settings.fixed else None,
            geometry.capacity if settings.fixed else None,
            placement,
            settings.local_experts,
            bool(settings.direct),
            None,
        )
        comm: _native.Comm = native
        tensors, host_counts, routing, sizes = accepted(comm.dispatch(routes.dense(), payload, False))
        token, found = new_token(routing), (host_counts, sizes)
    if backward_task() >= 0 and (ids is not None or weights is not None):
        _rerouting.note_recomputed(token, None if ids is None else (x.shape[0], settings.topk), weights)
    token.untyped_storage().epccl_found = found  # type: ignore[attr-defined]
    return *(_or_empty(tensor, x) for tensor in tensors), token  # type: ignore[return-value]


def found_by(token: Tensor) -> tuple[list[int], Any]:
    """The host's counts and the plan's sizes, of a dispatch op that waited for them."""
    if not is_original(token):
        raise _native.ArgumentError("max_tokens must be given with fake tensors, which have no counts")
    return token.untyped_storage().epccl_found  # type: ignore[attr-defined, no-any-return]


@dispatch_op.register_fake
def _(x: Tensor, weights: Tensor | None, scales: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:  # noqa: ANN401
    settings = Settings(*rest[-1])
    tensors = []
    for form in settings.payload(x, weights, scales).forms(settings.geometry()):
        if form is None:
            tensors.append(_or_empty(None, x))
        elif form.strides is None:
            tensors.append(x.new_empty(form.shape, dtype=form.dtype))
        else:
            tensors.append(x.new_empty_strided(form.shape, form.strides, dtype=form.dtype))
    return *tensors, torch.empty(1, dtype=torch.uint8, device="cpu")


@torch.library.custom_op("epccl::dispatch_backward", mutates_args=())
def _dispatch_backward_op(
    row_grads: Tensor, slot_grads: Tensor | None, token: Tensor, tokens: int, topk: int, sms: int
) -> list[Tensor]:
    """One combine brings home the gradients of the rows, which may be 0 wide, and those of the weights."""
    home = None if slot_grads is None else slot_grads.new_empty(tokens, topk)
    request = Combination(row_grads, slot_values=slot_grads, slot_values_out=home, sms=sms)
    grads: Tensor = accepted(native_of(token).combine(request.dense(), False))
    return [grads] if home is None else [grads, home]


@_dispatch_backward_op.register_fake
def _(
    row_grads: Tensor, slot_grads: Tensor | None, token: Tensor, tokens: int, topk: int, sms: int
) -> list[Tensor]:
    grads = row_grads.new_empty(tokens, row_grads.shape[-1])
    return [grads] if slot_grads is None else [grads, slot_grads.new_empty(tokens, topk)]


def _without_width(rows: Tensor) -> Tensor:
    return rows.new_empty((*rows.shape[:-1], 0), dtype=torch.float32)


def _save_token(ctx: Context, token: Tensor, *others: Tensor | None) -> None:
    """Saves it only under a hook, since what is saved forbids a second backward pass."""
    ctx.token = token
    ctx.is_token_saved = (
        not torch.compiler.is_compiling()
        and torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        and not token.is_inference()
    )
    ctx.save_for_backward(*others, *([token] if ctx.is_token_saved else []))


def _token_for_backward(ctx: Context, saved: Sequence[Tensor] | None = None) -> Tensor:
    """A checkpoint hands back the token of its recomputation, which made the rows that backward sees.

    A hook that offloads saved tensors hands back a copy, which owns nothing. A checkpoint hands them back
    only once, so a caller that has them passes them on.
    """
    token: Tensor = (saved or ctx.saved_tensors)[-1] if ctx.is_token_saved else ctx.token
    return token if is_original(token) else ctx.token


def _remember_dispatch(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weights = inputs[:2]
    ctx.tokens, ctx.routed = x.shape[0], inputs[3] is not None
    ctx.settings = Settings(*inputs[-1])
    _save_token(ctx, output[-1])
    ctx.wanted = x.requires_grad, weights is not None and weights.requires_grad
    learnt = {0: ctx.wanted[0], _WEIGHTS: ctx.wanted[1]}
    ctx.mark_non_differentiable(*(tensor for index, tensor in enumerate(output) if not learnt.get(index)))


def _differentiate_dispatch(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
    for_x, for_weights = ctx.wanted
    token = _token_for_backward(ctx)
    _rerouting.check_dispatch(ctx.token, token, (ctx.tokens, ctx.settings.topk), ctx.routed)
    home = _dispatch_backward_op(
        grads[0] if for_x else _without_width(grads[0]),
        grads[_WEIGHTS] if for_weights else None,
        token,
        ctx.tokens,
        ctx.settings.topk,
        ctx.settings.sms,
    )
    return home[0] if for_x else None, home[1] if for_weights else None, *[None] * 9


dispatch_op.register_autograd(_differentiate_dispatch, setup_context=_remember_dispatch)


class StraightThrough(torch.autograd.Function):
    """Gives rows that were made from a dispatch of `x`, and brings their gradient home as that of `x`."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, rows: Tensor, token: Tensor, topk: int, sms: int) -> Tensor:
        ctx.sizes, ctx.sms = (x.shape[0], topk), sms
        _save_token(ctx, token)
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        token = ctx.token
        if not torch.compiler.is_compiling():
            token = _token_for_backward(ctx)
            _rerouting.check_dispatch(ctx.token, token, ctx.sizes, routed=True)
        return _dispatch_backward_op(grads[0], None, token, *ctx.sizes, ctx.sms)[0], None, None, None, None


def note_recomputed_combine(token: Tensor, applies_plans_weights: bool) -> None:
    if is_original(token):
        _rerouting.note_combined(token)
        if applies_plans_weights:
            _weights.check_recomputed_combine(token)


@torch.library.custom_op("epccl::combine", mutates_args=())
def combine_op(
    rows: Tensor,
    slot_weights: Tensor | None,
    token_weights: Tensor | None,
    first_bias: Tensor | None,
    second_bias: Tensor | None,
    wait_ns: Tensor | None,
    incomplete: Tensor | None,
    quantize: int,
    token: Tensor,
    slot_shape: Sequence[int],
    topk: int,
    tokens: int,
    sends_weights: bool,
    zero_unused: bool,
    sms: int,
) -> Tensor:
    """Unless it sends `token_weights`, the plan holds them, and `slot_weights` takes their gradient."""
    applies_plans = token_weights is not None and not sends_weights
    if token_weights is not None:
        history = history_of(token)
        history.weighted = True
        history.constant_weights |= applies_plans and slot_weights is None
    if backward_task() >= 0:
        note_recomputed_combine(token, applies_plans)
    request = Combination(
        rows,
        token_weights is not None,
        token_weights if sends_weights else None,
        first_bias,
        second_bias,
        counters=Counters(None, wait_ns, incomplete),
        sms=sms,
        quantize=QUANTIZERS[quantize],
    )
    out: Tensor = accepted(native_of(token).combine(request.dense(), False))
    return out


@combine_op.register_fake
def _(rows: Tensor, *rest: Any) -> Tensor:  # noqa: ANN401
    return rows.new_empty(rest[-4], rows.shape[-1])


@torch.library.custom_op("epccl::combine_backward", mutates_args=())
def _combine_backward_op(
    grads: Tensor,
    token_weights: Tensor | None,
    expert_rows: Tensor | None,
    token: Tensor,
    row_shape: Sequence[int],
    slot_shape: Sequence[int],
    topk: int,
    zero_unused: bool,
    sms: int,
) -> list[Tensor]:
    """One dispatch gives the rows' gradient and, with `expert_rows`, each slot's."""
    _rerouting.note_spread(token, (grads.shape[0], topk))
    # The forward pass has reported any overflow.
    payload = Payload(grads, token_weights, drop_overflow=True, zero_unused=zero_unused, sms=sms)
    routing: _native.Routing = native_of(token)
    results = accepted(routing.spread_gradient(payload.dense(), dense_or_none(expert_rows)))
    if token_weights is not None:
        _weights.restore_after_spread(token, sms)
    return [tensor for tensor in results if tensor is not None]


@_combine_backward_op.register_fake
def _(
    grads: Tensor,
    token_weights: Tensor | None,
    expert_rows: Tensor | None,
    token: Tensor,
    row_shape: Sequence[int],
    slot_shape: Sequence[int],
    topk: int,
    zero_unused: bool,
    sms: int,
) -> list[Tensor]:
    results = [grads.new_empty(row_shape)]
    return results if expert_rows is None else [*results, grads.new_empty(slot_shape, dtype=torch.float32)]


def _remember_combine(ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, _, token_weights = inputs[:3]
    token, slot_shape, topk, _, ctx.sends_weights, ctx.zero_unused, ctx.sms = inputs[-7:]
    ctx.wanted = [tensor is not None and tensor.requires_grad for tensor in inputs[:5]]
    ctx.shapes = list(rows.shape), list(slot_shape), topk
    _save_token(ctx, token, token_weights, rows if any(ctx.wanted[1:3]) else None)


def _differentiate_combine(ctx: Context, grads: Tensor) -> tuple[Tensor | None, ...]:
    for_rows, for_slots, for_tokens, *for_biases = ctx.wanted
    results: list[Tensor | None] = [None, None, None]
    if for_rows or for_slots or for_tokens:
        saved = ctx.saved_tensors
        (token_weights, rows), token = saved[:2], _token_for_backward(ctx, saved)
        _rerouting.check_combine(ctx.token, token, (grads.shape[0], ctx.shapes[2]))
        if token_weights is not None and not ctx.sends_weights:
            _weights.check_same_weights(ctx.token, token)
        spread = _combine_backward_op(
            grads, token_weights, rows, token, *ctx.shapes, ctx.zero_unused, ctx.sms
        )
        results[:2] = spread[0] if for_rows else None, spread[1] if for_slots else None
        if for_tokens:
            nothing = _without_width(spread[0])
            results[2] = _dispatch_backward_op(nothing, spread[1], token, *token_weights.shape, ctx.sms)[1]
    return *results, *(grads if wanted else None for wanted in for_biases), *[None] * 10


combine_op.register_autograd(_differentiate_combine, setup_context=_remember_combine)
