"""A call's arguments, in the order in which the native module reads them, and their checks.

The module takes them as they are if it can. Otherwise `checked` says what is wrong with one or resolves it,
and `dense` makes the copies that the library needs.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from . import _native
from ._checks import (
    FLOAT32,
    INT32,
    INT64,
    QUANTIZABLE_TYPES,
    SUMMABLE_TYPES,
    ceil_div,
    check_alignment,
    check_choice,
    check_count,
    check_experts,
    check_ids,
    check_output,
    check_scales,
    check_tensor,
    dense,
    dense_or_none,
    round_up,
)
from ._communicator import Communicator
from ._formats import QUANTIZERS, SCALE_FORMATS, codes_of, scale_count, scale_type, swizzled_shape
from ._native import ArgumentError
from ._results import FIELDS, Counters, Plan
from ._streams import is_stream_of

LAYOUTS = ("rank", "expert", "masked")  # in the order of the C API's enum

_SCALE_PITCH = 4  # elements; what a TMA descriptor needs


class Geometry(NamedTuple):
    """What the shapes of a dispatch's outputs depend on, besides its payload."""

    layout: str
    ranks: int
    local_experts: int
    topk: int
    capacity: int
    id_type: torch.dtype

    def row_shape(self) -> tuple[int, ...]:
        return (self.local_experts, self.capacity) if self.layout == "masked" else (self.capacity,)

    def slot_shape(self) -> tuple[int, ...]:
        return (self.capacity, self.topk) if self.layout == "rank" else self.row_shape()


def geometry_of(plan: Plan) -> Geometry:
    return Geometry(plan.layout, plan.comm.size, plan.local_experts, plan.topk, plan.capacity, plan._id_type)


def worst_capacity(layout: str, pairs: int, topk: int, local_experts: int, alignment: int) -> int:
    return _native.worst_capacity(LAYOUTS.index(layout), pairs, topk, local_experts, alignment)


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] | None = None  # unless it is contiguous


def _column_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    pitch = torch.sym_max(round_up(shape[-2], _SCALE_PITCH), 1)
    return (1, pitch) if len(shape) == 2 else (torch.sym_max(shape[-1], 1) * pitch, 1, pitch)


def _checked_counters(given: object, comm: Communicator, local_experts: int) -> Counters | None:
    if given is None:
        return None
    if not isinstance(given, Counters):
        raise ArgumentError(f"counters must be an epccl.Counters, not {type(given).__name__}")
    forms = ((local_experts,), INT64), ((comm.size,), INT64), ((), INT32)
    return Counters(
        *(
            None if tensor is None else check_output(f"counters.{name}", tensor, comm.device, *form)
            for name, tensor, form in zip(Counters._fields, given, forms, strict=True)
        )
    )


def _checked_stream(stream: torch.cuda.Stream | None, comm: Communicator) -> torch.cuda.Stream | None:
    if stream is not None and not is_stream_of(stream, comm.device):
        raise ArgumentError(f"stream is {stream!r}; it must be a torch.cuda.Stream of {comm.device}")
    return stream


def _checked_global_scale(given: object, device: torch.device) -> Tensor:
    shape = (1,) * given.dim() if isinstance(given, Tensor) else ()
    return check_tensor("global_scale", given, device, shape, FLOAT32).detach().reshape(())


def _flat(name: str, value: object, batch_shape: tuple[int, ...] | None) -> object:
    """[T, n], where the batch has more than one dimension."""
    if batch_shape is None or not isinstance(value, Tensor):
        return value
    if value.shape[:-1] != batch_shape:
        sizes = ", ".join(map(str, batch_shape))
        raise ArgumentError(f"{name} has shape {list(value.shape)}; it must be [{sizes}, any]")
    return value.flatten(0, -2)


def batch_shape_of(x: object) -> tuple[int, ...] | None:
    return tuple(x.shape[:-1]) if isinstance(x, Tensor) and x.dim() > 2 and not x.is_nested else None


class Routes(NamedTuple):
    """Where a dispatch's tokens go."""

    ids: Tensor
    experts: int
    layout: str
    alignment: int
    max_tokens: int | None
    capacity: int | None
    placement: Tensor | None
    local_experts: int | None
    direct: bool
    device_tokens: Tensor | None

    def checked(self, comm: Communicator, tokens: int, batch_shape: tuple[int, ...] | None) -> "Routes":
        device = comm.device
        ids = check_ids("ids", _flat("ids", self.ids, batch_shape), device, tokens)
        experts = check_experts("experts", self.experts)
        local = ceil_div(experts, comm.size)
        if self.local_experts is not None:
            most = _native.MAX_EXPERT_PLACES // comm.size
            local = check_count("local_experts", self.local_experts, local, most)
        if self.max_tokens is None and self.capacity is not None:
            raise ArgumentError("capacity needs max_tokens")
        placement, device_tokens = self.placement, self.device_tokens
        return Routes(
            ids,
            experts,
            check_choice("layout", self.layout, LAYOUTS),
            check_alignment("alignment", self.alignment),
            None if self.max_tokens is None else check_count("max_tokens", self.max_tokens, tokens),
            None if self.capacity is None else check_count("capacity", self.capacity),
            None if placement is None else check_tensor("placement", placement, device, (experts,), INT32),
            local,
            bool(self.direct),
            None
            if device_tokens is None
            else check_tensor("device_tokens", device_tokens, device, (), INT32),
        )

    def geometry(self, comm: Communicator) -> Geometry:
        """Of checked routes with `max_tokens`."""
        assert self.max_tokens is not None and self.local_experts is not None
        topk, capacity = self.ids.shape[1], self.capacity
        if capacity is None:
            pairs = comm.size * self.max_tokens
            capacity = worst_capacity(self.layout, pairs, topk, self.local_experts, self.alignment)
        return Geometry(self.layout, comm.size, self.local_experts, topk, capacity, self.ids.dtype)

    def dense(self) -> "Routes":
        return self._replace(
            ids=dense(self.ids),
            placement=dense_or_none(self.placement),
            device_tokens=dense_or_none(self.device_tokens),
        )


class Payload(NamedTuple):
    """What a dispatch carries, and how it delivers that."""

    x: Tensor
    weights: Tensor | None = None
    scales: Tensor | None = None
    quantize: str | None = None
    scale_format: str = "float32"
    column_major_scales: bool = False
    drop_overflow: bool | str = False
    zero_unused: bool = False
    outputs: Collection[str] = ()
    counters: Counters | None = None
    out: tuple[Tensor | None, ...] | None = None  # one for each of FIELDS
    split: bool = False
    stream: torch.cuda.Stream | None = None
    sms: int = 0
    global_scale: Tensor | None = None
    swizzle_scales: bool = False

    def checked_x(
        self, device: torch.device, tokens: int | None, batch_shape: tuple[int, ...] | None
    ) -> Tensor:
        types = None if self.quantize is None else QUANTIZABLE_TYPES
        return check_tensor("x", _flat("x", self.x, batch_shape), device, (tokens, None), types)

    def checked(
        self,
        comm: Communicator,
        x: Tensor,
        topk: int,
        local_experts: int,
        batch_shape: tuple[int, ...] | None,
    ) -> "Payload":
        """`x` is from `checked_x`. This leaves `out` to `with_checked_out`."""
        device, tokens = comm.device, x.shape[0]
        weights, scales = self.weights, self.scales
        if weights is not None:
            flat = _flat("weights", weights, batch_shape)
            weights = check_tensor("weights", flat, device, (tokens, topk), SUMMABLE_TYPES).float()
        if scales is not None:
            scales = check_scales("scales", _flat("scales", scales, batch_shape), device, tokens)
            if self.quantize is not None:
                raise ArgumentError("scales cannot be given with quantize, which makes them")
        if isinstance(self.outputs, str) or not isinstance(self.outputs, Collection):
            raise ArgumentError(f"outputs must be a collection of names, not {type(self.outputs).__name__}")
        quantize = None if self.quantize is None else check_choice("quantize", self.quantize, QUANTIZERS[1:])
        scale_format = check_choice("scale_format", self.scale_format, SCALE_FORMATS)
        global_scale = self.global_scale
        if global_scale is not None:
            if (quantize, scale_format) != ("nvfp4", "float32"):
                raise ArgumentError('global_scale needs quantize="nvfp4" and the default scale_format')
            global_scale = _checked_global_scale(global_scale, device)
        if self.swizzle_scales:
            self._check_swizzle(scales)
        return Payload(
            x,
            weights,
            scales,
            quantize,
            scale_format,
            bool(self.column_major_scales),
            bool(self.drop_overflow),
            bool(self.zero_unused),
            tuple(check_choice("outputs", name, FIELDS[2:]) for name in self.outputs),
            _checked_counters(self.counters, comm, local_experts),
            self.out,
            bool(self.split),
            _checked_stream(self.stream, comm),
            check_count("sms", self.sms),
            global_scale,
            bool(self.swizzle_scales),
        )

    def _check_swizzle(self, scales: Tensor | None) -> None:
        if self.column_major_scales:
            raise ArgumentError("swizzle_scales and column_major_scales exclude each other")
        made = None if self.quantize is None else scale_type(self.quantize, self.scale_format)
        dtype = made if scales is None else scales.dtype
        if dtype is None or dtype.itemsize != 1:
            raise ArgumentError(f"swizzle_scales needs scales of one byte each, not {dtype}")

    def with_checked_out(self, device: torch.device, geometry: Geometry) -> "Payload":
        if self.out is None:
            return self
        out: list[Tensor | None] = []
        for name, tensor, form in zip(FIELDS, self.out, self.forms(geometry), strict=True):
            if tensor is None or form is None:
                out.append(None)
            else:
                label = "out" if name == "rows" else f"out.{name}"
                out.append(check_output(label, tensor, device, form.shape, (form.dtype,), form.strides))
        return self._replace(out=tuple(out))

    def forms(self, geometry: Geometry) -> Iterator[Form | None]:
        """Of each of FIELDS, as dispatch.cc makes it."""
        rows, slots, local = geometry.row_shape(), geometry.slot_shape(), geometry.local_experts
        hidden = self.x.shape[1]
        width, dtype = (hidden, self.x.dtype) if self.quantize is None else codes_of(self.quantize, hidden)
        yield Form((*rows, width), dtype)
        yield self._form_of_scales(rows)
        optional = (
            Form(slots, geometry.id_type),
            None if self.weights is None else Form(slots, torch.float32),
            Form((local,), torch.int32),
            Form((local + 1,), torch.int32),
            Form((), torch.int64),
            Form((geometry.ranks + 1,), torch.int32),
            Form((2, *rows), torch.int32),
        )
        for name, form in zip(FIELDS[2:], optional, strict=True):
            yield form if name in self.outputs else None

    def _form_of_scales(self, rows: tuple[int, ...]) -> Form | None:
        if self.scales is not None:
            count, dtype = self.scales.shape[1], self.scales.dtype
        elif self.quantize is not None:
            count = scale_count(self.quantize, self.scale_format, self.x.shape[1])
            dtype = scale_type(self.quantize, self.scale_format)
        else:
            return None
        shape = *rows, count
        if self.swizzle_scales:
            return Form(swizzled_shape(shape), dtype)
        return Form(shape, dtype, _column_major_strides(shape) if self.column_major_scales else None)

    def dense(self) -> "Payload":
        scales = self.scales
        if scales is not None:  # the library takes any strides but two of 0
            scales = scales.resolve_conj().resolve_neg() if any(scales.stride()) else dense(scales)
        return self._replace(
            x=dense(self.x),
            weights=dense_or_none(self.weights),
            scales=scales,
            global_scale=dense_or_none(self.global_scale),
        )


class Combination(NamedTuple):
    """A combine."""

    rows: Tensor
    weighted: bool = False
    weights: Tensor | None = None
    first_bias: Tensor | None = None
    second_bias: Tensor | None = None
    slot_values: Tensor | None = None
    slot_values_out: Tensor | None = None
    counters: Counters | None = None
    out: Tensor | None = None
    split: bool = False
    stream: torch.cuda.Stream | None = None
    sms: int = 0
    quantize: str | None = None
    row_counters: Tensor | None = None
    counter_target: int = 1
    counter_rows: int = 0

    def checked(self, plan: Plan) -> "Combination":
        comm, geometry, batch_shape = plan.comm, geometry_of(plan), plan._batch_shape
        device, batch = comm.device, (plan.tokens,) if batch_shape is None else batch_shape
        quantize = None if self.quantize is None else check_choice("quantize", self.quantize, QUANTIZERS[1:2])
        types = SUMMABLE_TYPES if quantize is None else QUANTIZABLE_TYPES
        rows = check_tensor("rows", self.rows, device, (*geometry.row_shape(), None), types)
        counter_rows = check_count("counter_rows", self.counter_rows)
        shape, slots = (*batch, rows.shape[-1]), (*batch, plan.topk)
        weights, values, home, out = self.weights, self.slot_values, self.slot_values_out, self.out
        if weights is not None:
            if not self.weighted:
                raise ArgumentError("weights cannot be given without weighted")
            if not plan._fixed:
                raise ArgumentError("weights need a dispatch with max_tokens")
            weights = check_tensor("weights", weights, device, slots, SUMMABLE_TYPES).flatten(0, -2).float()
        elif self.weighted and plan._token_weights is None:
            raise ArgumentError("weighted is set, but the plan holds no weights of a dispatch")
        if values is not None or home is not None:
            values = check_tensor("slot_values", values, device, geometry.slot_shape(), FLOAT32)
            home = check_output("slot_values_out", home, device, slots, FLOAT32).flatten(0, -2)
        if out is not None:
            out = check_output("out", out, device, shape, (rows.dtype,)).flatten(0, -2)
        first, second = (
            None if bias is None else check_tensor("bias", bias, device, shape, (rows.dtype,)).flatten(0, -2)
            for bias in (self.first_bias, self.second_bias)
        )
        return Combination(
            rows,
            bool(self.weighted),
            weights,
            first,
            second,
            values,
            home,
            _checked_counters(self.counters, comm, plan.local_experts),
            out,
            bool(self.split),
            _checked_stream(self.stream, comm),
            check_count("sms", self.sms),
            quantize,
            None if self.row_counters is None else self._checked_row_counters(rows, counter_rows, geometry),
            check_count("counter_target", self.counter_target, 1),
            counter_rows,
        )

    def _checked_row_counters(self, rows: Tensor, counter_rows: int, geometry: Geometry) -> Tensor:
        if not rows.is_contiguous() or rows.is_neg():  # a copy would be made before the rows are there
            raise ArgumentError("rows must be contiguous with row_counters")
        shape: tuple[int, ...] = (geometry.local_experts,)
        if counter_rows != 0:
            shape = *geometry.row_shape()[:-1], ceil_div(geometry.capacity, counter_rows)
        elif geometry.layout == "rank":
            raise ArgumentError(
                "row_counters needs counter_rows in the rank layout, whose rows have no expert"
            )
        return check_output("row_counters", self.row_counters, rows.device, shape, INT32)

    def dense(self) -> "Combination":
        return self._replace(
            rows=dense(self.rows),
            weights=dense_or_none(self.weights),
            first_bias=dense_or_none(self.first_bias),
            second_bias=dense_or_none(self.second_bias),
            slot_values=dense_or_none(self.slot_values),
        )
