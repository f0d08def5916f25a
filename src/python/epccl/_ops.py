"""Dispatch and combine as custom ops with autograd. Their schemas are private.

An op takes only tensors and numbers, so a plan travels as a token: a CPU tensor whose storage owns the
Routing. The plan then lives as long as any graph needs it, and a compiler never moves or reuses its memory.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _calls, _native
from ._calls import Combine, Dispatch, Geometry, Routing
from ._communicator import by_key
from ._streams import Transfer

Context = Any  # autograd's, to which an op adds what it likes


class Settings(NamedTuple):
    """The numbers of a dispatch, in the order in which its op takes them."""

    layout: int
    experts: int
    local_experts: int
    topk: int
    alignment: int
    direct: int
    comm: int
    pairs: int
    fits_worst_case: int  # and then `capacity` means nothing
    capacity: int
    flags: int
    quantize: int
    scale_format: int
    column_major: int
    zero_unused: int
    sms: int

    def geometry(self) -> Geometry:
        return Geometry(self.layout, self.experts, self.local_experts, self.topk, self.alignment, self.direct)

    def output_capacity(self) -> int:
        """Only for use within an op, since Dynamo cannot trace the library."""
        return self.geometry().worst_capacity(self.pairs) if self.fits_worst_case else self.capacity


def _new_token() -> Tensor:
    return torch.empty(1, dtype=torch.uint8, device="cpu")


def _routing_of(token: Tensor) -> Routing:
    routing: Routing | None = getattr(token.untyped_storage(), "epccl_routing", None)
    if routing is None:
        raise _native.ArgumentError("plan is a copy; only the plan that dispatch returned can be used")
    return routing


def _or_empty(tensor: Tensor | None, like: Tensor) -> Tensor:
    """An op cannot return None."""
    return like.new_empty(0, dtype=torch.float32) if tensor is None else tensor


def dispatch(
    x: Tensor,
    weights: Tensor | None,
    ids: Tensor,
    scales: Tensor | None,
    placement: Tensor | None,
    settings: Settings,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Gives rows, weights, scales, ids, counts, offsets, demand and the plan's token."""
    comm = by_key[settings.comm]
    transfer = Transfer(comm.device)
    capacity = settings.output_capacity()
    routing = Routing(transfer, comm, settings.geometry(), x.shape[0], settings.pairs, capacity)
    call = Dispatch(transfer, routing, settings.sms, settings.flags, bool(settings.zero_unused))
    call.route(ids, placement)
    column_major = bool(settings.column_major)
    if settings.quantize:
        rows, scales = call.quantized(x, settings.quantize, settings.scale_format, column_major)
    else:
        rows = call.rows(x)
        scales = None if scales is None else call.scales(scales, column_major)
    weights = None if weights is None else call.weights(weights)
    token = _new_token()
    token.untyped_storage().epccl_routing = routing  # type: ignore[attr-defined]
    results = rows, weights, scales, call.ids(ids.dtype), call.counts(), call.offsets(), call.demand(), token
    call.run()
    return results


def combine(rows: Tensor, bias: Tensor | None, token: Tensor, weighted: bool, sms: int) -> Tensor:
    routing = _routing_of(token)
    call = Combine(Transfer(routing.comm.device), routing, sms, _native.WEIGHTED if weighted else 0)
    out = call.rows(rows)
    call.biases(bias)
    call.run()
    return out


@torch.library.custom_op("epccl::dispatch", mutates_args=())
def dispatch_op(
    x: Tensor,
    weights: Tensor | None,
    ids: Tensor,
    scales: Tensor | None,
    placement: Tensor | None,
    numbers: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    results = dispatch(x, weights, ids, scales, placement, Settings(*numbers))
    return results[0], _or_empty(results[1], x), _or_empty(results[2], x), *results[3:]


@dispatch_op.register_fake
def _(
    x: Tensor,
    weights: Tensor | None,
    ids: Tensor,
    scales: Tensor | None,
    placement: Tensor | None,
    numbers: Sequence[int],
) -> tuple[Tensor, ...]:
    settings = Settings(*numbers)
    capacity = settings.output_capacity()
    row_shape = settings.geometry().row_shape(capacity)
    slot_shape = settings.geometry().slot_shape(capacity)
    if settings.quantize or scales is not None:
        count, dtype = (
            _calls.quantized_scales(x.shape[1], settings.quantize, settings.scale_format)
            if scales is None
            else (scales.shape[1], scales.dtype)
        )
        if settings.column_major:
            scales = x.new_empty(_calls.column_major_shape(row_shape, count), dtype=dtype)
            scales = _calls.column_major_view(scales, capacity)
        else:
            scales = x.new_empty((*row_shape, count), dtype=dtype)
    return (
        x.new_empty((*row_shape, x.shape[1]), dtype=torch.float8_e4m3fn if settings.quantize else x.dtype),
        _or_empty(None if weights is None else weights.new_empty(slot_shape), x),
        _or_empty(scales, x),
        ids.new_empty(slot_shape),
        x.new_empty(settings.local_experts, dtype=torch.int32),
        x.new_empty(settings.local_experts + 1, dtype=torch.int32),
        x.new_empty((), dtype=torch.int64),
        _new_token(),
    )


@torch.library.custom_op("epccl::dispatch_backward", mutates_args=())
def _dispatch_backward_op(
    row_grads: Tensor | None, slot_grads: Tensor | None, token: Tensor, tokens: int, topk: int, sms: int
) -> list[Tensor]:
    """One combine brings home the gradients of the rows, of the weights, or of both."""
    routing = _routing_of(token)
    call = Combine(Transfer(routing.comm.device), routing, sms)
    grads = [] if row_grads is None else [call.rows(row_grads)]
    if slot_grads is not None:
        grads.append(call.slot_values(slot_grads))
    call.run()
    return grads


@_dispatch_backward_op.register_fake
def _(
    row_grads: Tensor | None, slot_grads: Tensor | None, token: Tensor, tokens: int, topk: int, sms: int
) -> list[Tensor]:
    grads = [] if row_grads is None else [row_grads.new_empty(tokens, row_grads.shape[-1])]
    return grads if slot_grads is None else [*grads, slot_grads.new_empty(tokens, topk)]


def _remember_dispatch(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weights = inputs[:2]
    ctx.tokens = x.shape[0]
    ctx.settings = Settings(*inputs[-1])
    ctx.token = output[-1]  # not saved: a hook that offloads saved tensors would hand back a copy
    ctx.wanted = x.requires_grad, weights is not None and weights.requires_grad
    constants = [tensor for tensor, wanted in zip(output[:2], ctx.wanted, strict=True) if not wanted]
    ctx.mark_non_differentiable(*constants, output[2])


def _differentiate_dispatch(
    ctx: Context, row_grads: Tensor, slot_grads: Tensor, *_: Tensor
) -> tuple[Tensor | None, ...]:
    for_x, for_weights = ctx.wanted
    grads = _dispatch_backward_op(
        row_grads if for_x else None,
        slot_grads if for_weights else None,
        ctx.token,
        ctx.tokens,
        ctx.settings.topk,
        ctx.settings.sms,
    )
    return grads[0] if for_x else None, grads[-1] if for_weights else None, None, None, None, None


dispatch_op.register_autograd(_differentiate_dispatch, setup_context=_remember_dispatch)


@torch.library.custom_op("epccl::combine", mutates_args=())
def combine_op(
    rows: Tensor,
    slot_weights: Tensor | None,
    bias: Tensor | None,
    token_weights: Tensor | None,
    token: Tensor,
    tokens: int,
    zero_unused: bool,
    sms: int,
) -> Tensor:
    """The plan holds the weights. `slot_weights` only takes their gradient, for the dispatch to carry."""
    return combine(rows, bias, token, slot_weights is not None, sms)


@combine_op.register_fake
def _(
    rows: Tensor,
    slot_weights: Tensor | None,
    bias: Tensor | None,
    token_weights: Tensor | None,
    token: Tensor,
    tokens: int,
    zero_unused: bool,
    sms: int,
) -> Tensor:
    return rows.new_empty(tokens, rows.shape[-1])


@torch.library.custom_op("epccl::combine_backward", mutates_args=())
def _combine_backward_op(
    grads: Tensor,
    token_weights: Tensor | None,
    expert_rows: Tensor | None,
    token: Tensor,
    row_shape: Sequence[int],
    slot_shape: Sequence[int],
    zero_unused: bool,
    sms: int,
) -> list[Tensor]:
    """One dispatch gives the rows' gradient and, with `expert_rows`, each slot's."""
    routing = _routing_of(token)
    flags = _native.REUSE_ROUTING | _native.DROP_OVERFLOW  # the forward pass has reported any overflow
    call = Dispatch(Transfer(routing.comm.device), routing, sms, flags, zero_unused)
    results = [call.rows(grads)]
    if token_weights is not None:
        call.weigh(token_weights)
        call.inputs.flags |= _native.SCALE_ROWS
    if expert_rows is not None:
        results.append(call.weight_grads(expert_rows))
    call.run()
    return results


@_combine_backward_op.register_fake
def _(
    grads: Tensor,
    token_weights: Tensor | None,
    expert_rows: Tensor | None,
    token: Tensor,
    row_shape: Sequence[int],
    slot_shape: Sequence[int],
    zero_unused: bool,
    sms: int,
) -> list[Tensor]:
    results = [grads.new_empty(row_shape)]
    return results if expert_rows is None else [*results, grads.new_empty(slot_shape, dtype=torch.float32)]


def _remember_combine(ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, slot_weights, bias, token_weights, ctx.token, _, ctx.zero_unused, ctx.sms = inputs
    for_weights = slot_weights is not None and slot_weights.requires_grad
    ctx.wanted = rows.requires_grad, for_weights, bias is not None and bias.requires_grad
    ctx.shapes = list(rows.shape), list(slot_weights.shape) if for_weights else [0]
    ctx.save_for_backward(token_weights, rows if for_weights else None)


def _differentiate_combine(ctx: Context, grads: Tensor) -> tuple[Tensor | None, ...]:
    for_rows, for_weights, for_bias = ctx.wanted
    results = []
    if for_rows or for_weights:
        results = _combine_backward_op(
            grads, *ctx.saved_tensors, ctx.token, *ctx.shapes, ctx.zero_unused, ctx.sms
        )
    wanted = (
        results[0] if for_rows else None,
        results[1] if for_weights else None,
        grads if for_bias else None,
    )
    return *wanted, None, None, None, None, None


combine_op.register_autograd(_differentiate_combine, setup_context=_remember_combine)
