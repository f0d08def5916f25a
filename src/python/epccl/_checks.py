"""Checks of arguments. The library sees only addresses, so shapes and types must be right before it runs."""

from collections.abc import Sequence
from typing import SupportsIndex, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from . import _native
from ._native import ArgumentError

ID_TYPES = (torch.int64, torch.int32)
SUMMABLE_TYPES = (torch.bfloat16, torch.float16, torch.float32)
QUANTIZABLE_TYPES = (torch.bfloat16, torch.float16)
FLOAT32 = (torch.float32,)
INT32 = (torch.int32,)
INT64 = (torch.int64,)
MAX_ALIGNMENT = 2**16
"""The largest `alignment` of a dispatch."""

_INTEGERS = (int, torch.SymInt)  # not a union, which torch.compile cannot trace in PyTorch 2.8
_MOST = 2**31 - 1
_PLAIN = (Tensor, torch.nn.Parameter)
_Result = TypeVar("_Result")


def accepted(result: _Result | None) -> _Result:
    """The result of a native call whose arguments have passed their checks."""
    if result is None:
        raise _native.Error("an argument passed epccl's checks, but the library cannot read it")
    return result


def ceil_div(value: int, unit: int) -> int:
    return (value + unit - 1) // unit


def round_up(value: int, unit: int) -> int:
    return ceil_div(value, unit) * unit


def _resolve(name: str, value: Tensor) -> Tensor:
    """A plain tensor with the same values and gradient, or a fake one."""
    kind = type(value)
    if kind not in _PLAIN:
        if is_fake(value):
            return value
        if kind.__torch_dispatch__ is Tensor.__torch_dispatch__:  # its memory holds its values
            value = value.as_subclass(Tensor)
        elif hasattr(value, "trigger_wait"):  # the output of a collective, which any operation waits for
            value = value.clone() if value.requires_grad and torch.is_grad_enabled() else value.trigger_wait()
        if type(value) not in _PLAIN:
            raise ArgumentError(f"{name} is a {kind.__name__}; it must be a plain tensor")
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise ArgumentError(f"{name} is sparse, nested or quantised by PyTorch; it must be a plain tensor")
    if torch._C._functorch.is_functorch_wrapped_tensor(value):
        raise ArgumentError(f"{name} comes from a torch.func transform, which epccl does not support")
    if value._is_zerotensor():
        return value.clone()
    if not value.is_meta and value.numel() > 0 and value.untyped_storage().nbytes() == 0:
        raise ArgumentError(f"{name} has no memory; its storage has been freed")
    return value


def dense(tensor: Tensor) -> Tensor:
    """The tensor, or a copy whose memory holds its values in order."""
    return tensor.resolve_conj().resolve_neg().contiguous()


def dense_or_none(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else dense(tensor)


def check_tensor(
    name: str,
    value: object,
    device: torch.device,
    shape: Sequence[int | None],
    dtypes: Sequence[torch.dtype] | None = None,
) -> Tensor:
    """Checks a tensor, and gives a plain one to use in its place. A None in `shape` admits any size."""
    if not isinstance(value, Tensor):
        raise ArgumentError(f"{name} must be a tensor, not {type(value).__name__}")
    if not torch.compiler.is_compiling():
        value = _resolve(name, value)
    if value.device != device:
        raise ArgumentError(f"{name} is on {value.device}, but the communicator is on {device}")
    if dtypes is not None and value.dtype not in dtypes:
        raise ArgumentError(f"{name} is {value.dtype}; it must be {' or '.join(map(str, dtypes))}")
    actual = value.shape
    fits = len(actual) == len(shape)
    if fits:
        for size, wanted in zip(actual, shape):  # noqa: B905 (the keyword doubles the time)
            if wanted is not None and size != wanted:
                fits = False
    if not fits:
        sizes = ", ".join("any" if size is None else str(size) for size in shape)
        raise ArgumentError(f"{name} has shape {list(actual)}; it must be [{sizes}]")
    return value


def check_output(
    name: str,
    value: object,
    device: torch.device,
    shape: Sequence[int],
    dtypes: Sequence[torch.dtype],
    strides: tuple[int, ...] | None = None,
) -> Tensor:
    """Checks a tensor that will be written in place. It must be contiguous, or have the given strides."""
    tensor = check_tensor(name, value, device, shape, dtypes)
    if tensor.is_neg() or tensor.is_conj() or (isinstance(value, Tensor) and value._is_zerotensor()):
        raise ArgumentError(f"{name} is a lazy view, which cannot be written")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(f"{name} requires a gradient, so it cannot be written")
    if strides is None and not tensor.is_contiguous():
        raise ArgumentError(f"{name} must be contiguous")
    if strides is not None and tensor.stride() != strides:
        raise ArgumentError(f"{name} has strides {list(tensor.stride())}; they must be {list(strides)}")
    return tensor


def check_ids(name: str, value: object, device: torch.device, tokens: int | None) -> Tensor:
    ids = check_tensor(name, value, device, (tokens, None), ID_TYPES)
    if not 1 <= ids.shape[1] <= _native.MAX_TOPK:
        raise ArgumentError(f"{name} has {ids.shape[1]} ids a token; it must have 1 to {_native.MAX_TOPK}")
    return ids


def check_scales(name: str, value: object, device: torch.device, tokens: int) -> Tensor:
    scales = check_tensor(name, value, device, (tokens, None))
    if scales.dtype.itemsize > 4:
        raise ArgumentError(f"{name} is {scales.dtype}; it must be a type of 1, 2 or 4 bytes")
    return scales


def check_count(name: str, value: object, least: int = 0, most: int = _MOST) -> int:
    """Checks that a value is an integer of any type, from `least` to `most`, and gives it as an int."""
    if not isinstance(value, _INTEGERS):
        if not isinstance(value, SupportsIndex):
            raise ArgumentError(f"{name} must be an integer, not {type(value).__name__}")
        value = value.__index__()
    number: int = value  # type: ignore[assignment]
    if not least <= number <= most:
        raise ArgumentError(f"{name} is {number}; it must be from {least} to {most}")
    return number


def check_experts(name: str, value: object) -> int:
    return check_count(name, value, 1, _native.MAX_EXPERTS)


def check_alignment(name: str, value: object) -> int:
    return check_count(name, value, 1, MAX_ALIGNMENT)


def check_choice(name: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, choices))}")
    return value
