"""The way of a call that the native module cannot take as it is: checks, and then a custom op or the module.

torch.compile traces these, down to their ops.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from . import _ops, _weights
from ._checks import SUMMABLE_TYPES, accepted, check_choice
from ._communicator import Communicator
from ._formats import QUANTIZERS, SCALE_FORMATS, dequantize
from ._native import ArgumentError
from ._requests import (
    LAYOUTS,
    Combination,
    Payload,
    Routes,
    batch_shape_of,
    geometry_of,
)
from ._results import FIELDS, Counters, Dispatched, Plan
from ._routing import drop_fairly
from ._tokens import native_of, new_token

Tensors = Sequence[Any]  # one for each of FIELDS, or None


def _needs_op(*tensors: Tensor | None) -> bool:
    if torch.compiler.is_compiling():
        return True
    grad = torch.is_grad_enabled()
    needed = False
    for tensor in tensors:
        if tensor is None:
            continue
        if unpack_dual(tensor).tangent is not None:  # either way it would be dropped unseen
            raise ArgumentError("epccl has no forward-mode derivatives")
        is_fake = type(tensor) not in (Tensor, torch.nn.Parameter)
        needed = needed or is_fake or (grad and tensor.requires_grad)
    return needed


def _refuse_for_op(**options: object) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise ArgumentError(f"{name} cannot be given while an input requires a gradient")


def _check_plan_has_gradients(plan: Plan, *inputs: Tensor | None) -> None:
    if plan._counted_on_device and torch.is_grad_enabled():
        _refuse_for_op(device_tokens=any(tensor is not None and tensor.requires_grad for tensor in inputs))


def _check_differentiable(payload: Payload) -> None:
    x = payload.x
    if torch.is_grad_enabled() and x.requires_grad and (payload.quantize or x.dtype not in SUMMABLE_TYPES):
        raise ArgumentError("x requires a gradient, which needs BF16, FP16 or FP32 rows without quantize")


def dispatched(tensors: Tensors, host_counts: list[int] | None, plan: Plan) -> Dispatched:
    rows, scales, ids, weights, counts, offsets, demand, rank_offsets, sources = tensors
    return Dispatched(
        rows, scales, ids, weights, counts, offsets, demand, host_counts, plan, rank_offsets, sources
    )


def _run_op(
    payload: Payload, ids: Tensor | None, placement: Tensor | None, token: Tensor, routing: Sequence[int]
) -> tuple[Tensors, Tensor, Tensor | None]:
    """Gives the wanted tensors, the plan's token and the tensor that takes the weights' gradient."""
    wanted = [
        True,
        payload.scales is not None or payload.quantize is not None,
        *(
            name in payload.outputs and (name != "weights" or payload.weights is not None)
            for name in FIELDS[2:]
        ),
    ]
    numbers = [
        *routing,
        QUANTIZERS.index(payload.quantize),
        SCALE_FORMATS.index(payload.scale_format),
        int(payload.column_major_scales),
        int(payload.drop_overflow),
        int(payload.zero_unused),
        sum(1 << index for index in range(2, len(FIELDS)) if wanted[index] or FIELDS[index] == "weights"),
        payload.sms,
        int(payload.swizzle_scales),
    ]
    counters = (None, None, None) if payload.counters is None else payload.counters
    outputs = _ops.dispatch_op(
        payload.x,
        payload.weights,
        payload.scales,
        ids,
        placement,
        payload.global_scale,
        *counters,
        token,
        numbers,
    )
    results, token, index = list(outputs[:-1]), outputs[-1], FIELDS.index("weights")
    slot_weights = None if payload.weights is None else results[index]
    if wanted[index] and results[index].requires_grad:
        results[index] = results[index].clone()  # the caller may change this one
    return [results[index] if wanted[index] else None for index in range(len(FIELDS))], token, slot_weights


def _check_dispatch(comm: Communicator, routes: Routes, payload: Payload) -> tuple[Routes, Payload]:
    batch_shape = batch_shape_of(payload.x)
    x = payload.checked_x(comm.device, None, batch_shape)
    routes = routes.checked(comm, x.shape[0], batch_shape)
    assert routes.local_experts is not None
    payload = payload.checked(comm, x, routes.ids.shape[1], routes.local_experts, batch_shape)
    if routes.max_tokens is None and (payload.out is not None or payload.split):
        raise ArgumentError(f"{'split' if payload.split else 'out'} needs max_tokens")
    return routes, payload


def dispatch(comm: Communicator, routes: Routes, payload: Payload, straight_through: bool) -> Dispatched:
    batch_shape, fair = batch_shape_of(payload.x), isinstance(payload.drop_overflow, str)
    if fair:
        check_choice("drop_overflow", payload.drop_overflow, ("fair",))
    routes, payload = _check_dispatch(comm, routes, payload)
    x = payload.x
    if fair and payload.counters is not None and payload.counters.expert_load is not None:
        raise ArgumentError(
            'counters.expert_load cannot be given with "fair", whose drops it would not count'
        )
    if straight_through:
        if payload.quantize is None:
            raise ArgumentError("straight_through needs quantize")
        if payload.split or payload.stream is not None or routes.device_tokens is not None:
            raise ArgumentError("straight_through cannot be given with split, stream or device_tokens")
        if payload.global_scale is not None:
            raise ArgumentError(
                "straight_through cannot be given with global_scale, which is each sender's own"
            )
        payload = Payload(x.detach(), *payload[1:])
    _check_differentiable(payload)
    if _needs_op(payload.x, payload.weights):
        _refuse_for_op(
            out=payload.out, split=payload.split, stream=payload.stream, device_tokens=routes.device_tokens
        )
    elif payload.out is not None:
        payload = payload.with_checked_out(comm.device, routes.geometry(comm))

    demand = None
    if fair and routes.max_tokens is not None:
        ids, demand = drop_fairly(comm, routes._replace(capacity=routes.geometry(comm).capacity))
        routes = routes._replace(ids=ids)
    got = _dispatch(comm, routes, payload, batch_shape)
    if demand is not None and got.demand is not None:
        if payload.split or payload.stream is not None:
            got.demand = demand  # the call may yet write its own
        else:
            got.demand.copy_(demand)
    if straight_through:
        got.dequantized = _dequantize(got, x, payload)
    return got


def _dequantize(got: Dispatched, x: Tensor, payload: Payload) -> Tensor:
    assert got.scales is not None and payload.quantize is not None
    rows = dequantize(got.rows, got.scales, payload.quantize, x.shape[1], payload.swizzle_scales).to(x.dtype)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return rows
    carried: Tensor = _ops.StraightThrough.apply(x, rows, got.plan._token, got.plan.topk, payload.sms)  # type: ignore[no-untyped-call]
    return carried


def _dispatch(
    comm: Communicator, routes: Routes, payload: Payload, batch_shape: tuple[int, ...] | None
) -> Dispatched:
    (tokens, topk), id_type, local = routes.ids.shape, routes.ids.dtype, routes.local_experts
    assert local is not None
    pairs, capacity, host_counts = comm.size * (routes.max_tokens or 0), routes.capacity, None
    fixed = routes.max_tokens is not None

    if _needs_op(payload.x, payload.weights):
        numbers = (
            *(LAYOUTS.index(routes.layout), comm.size, routes.experts, local, topk, routes.alignment),
            *(int(routes.direct), int(id_type == torch.int64), int(fixed), pairs),
            *((1, 0) if capacity is None else (0, capacity)),
        )
        tensors, token, slot_weights = _run_op(payload, routes.ids, routes.placement, comm._token, numbers)
        sizes: tuple[str, int, int, int, int, int, int, torch.dtype, bool] = (
            routes.layout,
            routes.experts,
            local,
            topk,
            tokens,
            pairs,
            tensors[0].shape[-2],
            id_type,
            fixed,
        )
        if not fixed:
            host_counts, sizes = _ops.found_by(token)
    else:
        result = accepted(comm._native.dispatch(routes.dense(), payload.dense(), False))
        tensors, host_counts, routing, sizes = result
        token, slot_weights = new_token(routing), None

    weights = _weights.stable(payload.weights, torch.is_grad_enabled())
    plan = Plan(*sizes, comm, token, payload.zero_unused, payload.sms, weights, slot_weights, batch_shape)
    return dispatched(tensors, host_counts, plan)


def redispatch(plan: Plan, payload: Payload) -> Dispatched:
    comm, batch_shape = plan.comm, plan._batch_shape
    x = payload.checked_x(comm.device, plan.tokens, batch_shape)
    payload = payload.checked(comm, x, plan.topk, plan.local_experts, batch_shape)
    _check_differentiable(payload)
    if _needs_op(payload.x, payload.weights):
        _refuse_for_op(out=payload.out, split=payload.split, stream=payload.stream)
        _check_plan_has_gradients(plan, payload.x, payload.weights)
        numbers = (
            *(LAYOUTS.index(plan.layout), comm.size, plan.experts, plan.local_experts, plan.topk, 1),
            *(0, int(plan._id_type == torch.int64), 0, plan.max_received, 0, plan.capacity),
        )
        tensors, _, slot_weights = _run_op(payload, None, None, plan._token, numbers)
    else:
        payload = payload.with_checked_out(comm.device, geometry_of(plan))
        tensors, slot_weights = accepted(native_of(plan._token).redispatch(payload.dense(), False)), None
    if payload.weights is not None:
        _weights.replace(plan, payload.weights, slot_weights)
    return dispatched(tensors, None, plan)


def combine(plan: Plan, request: Combination) -> Tensor:
    given = request.out
    request = request.checked(plan)
    sends_weights = request.weights is not None
    slot_weights, token_weights = None, request.weights
    if request.weighted and not sends_weights:
        slot_weights, token_weights = plan._slot_weights, plan._token_weights
    out: Tensor
    inputs = request.rows, slot_weights, request.weights, request.first_bias, request.second_bias
    if _needs_op(*inputs):
        _refuse_for_op(
            out=request.out,
            split=request.split,
            stream=request.stream,
            slot_values=request.slot_values,
            row_counters=request.row_counters,
        )
        _check_plan_has_gradients(plan, *inputs)
        _, wait_ns, incomplete = Counters() if request.counters is None else request.counters
        out = _ops.combine_op(
            *(request.rows, slot_weights, token_weights, request.first_bias, request.second_bias),
            *(wait_ns, incomplete, QUANTIZERS.index(request.quantize), plan._token),
            *(list(geometry_of(plan).slot_shape()), plan.topk, plan.tokens),
            *(sends_weights, plan._zero_unused, request.sms),
        )
        if sends_weights:
            plan._token_weights = plan._slot_weights = None
    else:
        out = accepted(native_of(plan._token).combine(request.dense(), False))
        if sends_weights:
            _weights.lose(plan)
    if given is not None:
        return given
    return out if plan._batch_shape is None else out.unflatten(0, plan._batch_shape)
