"""Checks of arguments. The library sees only addresses, so shapes and types must be right before it runs."""

from collections.abc import Mapping, Sequence
from typing import SupportsIndex, TypeVar

import torch
from torch import Tensor

from . import _native
from ._native import ArgumentError

ID_TYPES = (torch.int64, torch.int32)
SUMMABLE_TYPES = (torch.bfloat16, torch.float16, torch.float32)
QUANTIZABLE_TYPES = (torch.bfloat16, torch.float16)
FLOAT32 = (torch.float32,)
INT32 = (torch.int32,)
INT64 = (torch.int64,)

_INTEGERS = (int, torch.SymInt)  # not a union, which torch.compile cannot trace in PyTorch 2.8
_MOST = 2**31 - 1
_MOST_ALIGNMENT = 2**16
_Value = TypeVar("_Value")


def check_tensor(
    name: str,
    value: object,
    device: torch.device,
    shape: Sequence[int | None],
    dtypes: Sequence[torch.dtype] | None = None,
) -> Tensor:
    """A None in `shape` admits any size."""
    if not isinstance(value, Tensor):
        raise ArgumentError(f"{name} must be a tensor, not {type(value).__name__}")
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
    name: str, value: object, device: torch.device, shape: Sequence[int], dtypes: Sequence[torch.dtype]
) -> Tensor:
    """For a tensor that is written in place, where a contiguous copy would not do."""
    tensor = check_tensor(name, value, device, shape, dtypes)
    if not tensor.is_contiguous():
        raise ArgumentError(f"{name} must be contiguous")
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
    return check_count(name, value, 1, _MOST_ALIGNMENT)


def check_choice(name: str, value: str, choices: Mapping[str, _Value]) -> _Value:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, choices))}")
    return choices[value]
