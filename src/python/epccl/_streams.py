"""What a call needs of PyTorch's streams and allocators. transfer.cc calls these."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu, _empty_strided_cuda  # type: ignore[attr-defined]

Allocate = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _allocate(
    device: torch.device, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def current(device: torch.device) -> tuple[int, bool, Allocate]:
    """The device's current stream, whether that is being captured, and how to allocate.

    The public ways to do these take longer than the library's whole call, so this takes those of the code
    that torch.compile generates. Those allocate on the current device, and ignore deterministic mode.
    """
    index, fills = device.index, torch._C._get_deterministic_algorithms()
    if index is None:
        return 0, False, functools.partial(_allocate, device) if fills else _empty_strided_cpu
    stream = torch._C._cuda_getCurrentRawStream(index)
    if not fills and torch._C._cuda_getDevice() == index:
        return stream, torch._C._cuda_isCurrentStreamCapturing(), _empty_strided_cuda
    with torch.cuda.device(index):
        return stream, torch.cuda.is_current_stream_capturing(), functools.partial(_allocate, device)


def fill(tensor: Tensor, value: int) -> None:
    """Through integers, since PyTorch cannot fill its narrowest types."""
    tensor.view(_INTEGERS.get(tensor.dtype.itemsize, tensor.dtype)).fill_(value)


def is_stream_of(stream: object, device: torch.device) -> bool:
    return isinstance(stream, torch.cuda.Stream) and stream.device == device


def record_current(tensor: Tensor) -> None:
    tensor.record_stream(torch.cuda.current_stream(tensor.device))


def hand_over(stream: torch.cuda.Stream, tensors: list[Tensor]) -> int:
    """Lets another stream use tensors of the current one."""
    caller = torch.cuda.current_stream(stream.device)
    if caller != stream:
        stream.wait_stream(caller)
    for tensor in tensors:  # unlike a reference, this also holds for a caller that shrinks a tensor's storage
        tensor.record_stream(stream)
    return int(stream.cuda_stream)
