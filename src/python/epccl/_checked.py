"""The way of a call that the native module cannot take as it is: checks, and then a custom op or the module.

torch.compile traces these, down to their ops.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from . import _ops
from ._checks import SUMMABLE_TYPES
from ._communicator import Communicator
from ._native import ArgumentError
from ._ops import accepted
from ._requests import (
    LAYOUTS,
    QUANTIZERS,
    SCALE_FORMATS,
    Combination,
    Geometry,
    Payload,
    Routes,
    batch_shape_of,
    geometry_of,
    worst_capacity,
)
from ._results import FIELDS, Counters, Dispatched, Plan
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


def _check_differentiable(payload: Payload) -> None:
    x = payload.x
    if torch.is_grad_enabled() and x.requires_grad and (payload.quantize or x.dtype not in SUMMABLE_TYPES):
        raise ArgumentError("x requires a gradient, which needs BF16, FP16 or FP32 rows without quantize")


def stable(weights: Tensor | None, grad: bool) -> Tensor | None:
    """Combine applies the library's copy of the weights, so its gradients need a copy that stays as it is."""
    return weights.detach().clone() if weights is not None and (grad or weights.requires_grad) else weights


def dispatched(tensors: Tensors, host_counts: list[int] | None, plan: Plan) -> Dispatched:
    rows, scales, ids, weights, counts, offsets, demand, rank_offsets, sources = tensors
    return Dispatched(
        rows, scales, ids, weights, counts, offsets, demand, host_counts, plan, rank_offsets, sources
    )


def _run_op(
    payload: Payload, ids: Tensor | None, placement: Tensor | None, token: Tensor, routing: Sequence[int]
) -> tuple[Tensors, Tensor, Tensor | None]:
    """Gives the wanted tensors, the plan's token and the tensor that takes the weights' gradient."""
    _refuse_for_op(out=payload.out, split=payload.split, stream=payload.stream)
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
    ]
    counters = (None, None, None) if payload.counters is None else payload.counters
    *results, token = _ops.dispatch_op(
        payload.x, payload.weights, payload.scales, ids, placement, *counters, token, numbers
    )
    index = FIELDS.index("weights")
    slot_weights = None if payload.weights is None else results[index]
    if wanted[index] and results[index].requires_grad:
        results[index] = results[index].clone()  # the caller may change this one
    return [results[index] if wanted[index] else None for index in range(len(FIELDS))], token, slot_weights


def check_dispatch(comm: Communicator, routes: Routes, payload: Payload) -> tuple[Routes, Payload]:
    batch_shape = batch_shape_of(payload.x)
    x = payload.checked_x(comm.device, None, batch_shape)
    routes = routes.checked(comm, x.shape[0], batch_shape)
    assert routes.local_experts is not None
    payload = payload.checked(comm, x, routes.ids.shape[1], routes.local_experts, batch_shape)
    _check_differentiable(payload)
    if routes.max_tokens is None and (payload.out is not None or payload.split):
        raise ArgumentError(f"{'split' if payload.split else 'out'} needs max_tokens")
    return routes, payload


def dispatch(comm: Communicator, routes: Routes, payload: Payload) -> Dispatched:
    batch_shape = batch_shape_of(payload.x)
    routes, payload = check_dispatch(comm, routes, payload)
    (tokens, topk), id_type, local = routes.ids.shape, routes.ids.dtype, routes.local_experts
    assert local is not None
    pairs, capacity, host_counts = comm.size * (routes.max_tokens or 0), routes.capacity, None
    fixed = routes.max_tokens is not None

    if _needs_op(payload.x, payload.weights):
        _refuse_for_op(device_tokens=routes.device_tokens)
        if not fixed:
            _refuse_for_op(stream=payload.stream)
            capacity, pairs, host_counts = accepted(comm._native.count(routes.dense(), payload.sms))
        numbers = (
            *(LAYOUTS.index(routes.layout), comm.size, routes.experts, local, topk, routes.alignment),
            *(int(routes.direct), int(id_type == torch.int64), int(fixed), pairs),
            *((1, 0) if capacity is None else (0, capacity)),
        )
        tensors, token, slot_weights = _run_op(payload, routes.ids, routes.placement, comm._token, numbers)
        sizes = (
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
    else:
        if payload.out is not None:
            if capacity is None:
                capacity = worst_capacity(routes.layout, pairs, topk, local, routes.alignment)
            geometry = Geometry(routes.layout, comm.size, local, topk, capacity, id_type)
            payload = payload.with_checked_out(comm.device, geometry)
        result = accepted(comm._native.dispatch(routes.dense(), payload.dense(), None, False))
        tensors, host_counts, routing, sizes = result
        token, slot_weights = new_token(routing), None

    weights = stable(payload.weights, torch.is_grad_enabled())
    plan = Plan(*sizes, comm, token, payload.zero_unused, payload.sms, weights, slot_weights, batch_shape)
    return dispatched(tensors, host_counts, plan)


def redispatch(plan: Plan, payload: Payload) -> Dispatched:
    comm, batch_shape = plan.comm, plan._batch_shape
    x = payload.checked_x(comm.device, plan.tokens, batch_shape)
    payload = payload.checked(comm, x, plan.topk, plan.local_experts, batch_shape)
    _check_differentiable(payload)
    if _needs_op(payload.x, payload.weights):
        numbers = (
            *(LAYOUTS.index(plan.layout), comm.size, plan.experts, plan.local_experts, plan.topk, 1),
            *(0, int(plan._id_type == torch.int64), 0, plan.max_received, 0, plan.capacity),
        )
        tensors, _, slot_weights = _run_op(payload, None, None, plan._token, numbers)
    else:
        payload = payload.with_checked_out(comm.device, geometry_of(plan))
        tensors, slot_weights = accepted(native_of(plan._token).redispatch(payload.dense(), False)), None
    if payload.weights is not None:
        plan._token_weights = stable(payload.weights, torch.is_grad_enabled())
        plan._slot_weights = slot_weights
    return dispatched(tensors, None, plan)


def combine(plan: Plan, request: Combination) -> Tensor:
    given = request.out
    request = request.checked(plan)
    sends_weights = request.weights is not None
    slot_weights, token_weights = None, request.weights
    if request.weighted and not sends_weights:
        slot_weights, token_weights = plan._slot_weights, plan._token_weights
    out: Tensor
    if _needs_op(request.rows, slot_weights, request.weights, request.first_bias, request.second_bias):
        _refuse_for_op(
            out=request.out, split=request.split, stream=request.stream, slot_values=request.slot_values
        )
        _, wait_ns, incomplete = Counters() if request.counters is None else request.counters
        out = _ops.combine_op(
            *(request.rows, slot_weights, token_weights, request.first_bias, request.second_bias),
            *(wait_ns, incomplete, plan._token, list(geometry_of(plan).slot_shape()), plan.tokens),
            *(sends_weights, plan._zero_unused, request.sms),
        )
    else:
        out = accepted(native_of(plan._token).combine(request.dense(), False))
    if sends_weights:
        plan._token_weights = plan._slot_weights = None
    if given is not None:
        return given
    return out if plan._batch_shape is None else out.unflatten(0, plan._batch_shape)
