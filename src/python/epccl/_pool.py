"""Ordinary tensors in memory that a communicator's peers can reach."""

import contextlib
import ctypes
import functools
import math
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from . import _native, _streams
from ._checks import check_count, round_up
from ._communicator import Communicator, check_communicator, tell_peers
from ._native import ArgumentError

_ALIGNMENT = 512  # that of PyTorch's caching allocator
# It asks for a segment of just the size of a tensor only from 10 MiB on, and in steps of 2 MiB.
_LEAST_BYTES, _STEP_BYTES = 10 << 20, 2 << 20
_LARGE_BYTES = (1 << 20) + _ALIGNMENT  # the least that it takes from such a segment


def _tensor_in(storage: torch.UntypedStorage, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Not a view, whose base autograd would track. No strides mean contiguous ones."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, 0, shape, ())


class _HostBlocks:
    """First fit. On the CPU PyTorch has no pools, and no stream can still be using a freed block."""

    def __init__(self, arena: _native.Arena, nbytes: int) -> None:
        self._arena, self._nbytes, self._lock = arena, nbytes, threading.Lock()
        self._ends: dict[int, int] = {}  # of the live blocks, by their starts

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
        nbytes, start = math.prod(shape) * dtype.itemsize, 0
        with self._lock:
            for other, end in sorted(self._ends.copy().items()):
                if other - start >= nbytes:
                    break
                start = end
            if nbytes == 0 or start + nbytes > self._nbytes:
                return None
            self._ends[start] = start + round_up(nbytes, _ALIGNMENT)
        block = (ctypes.c_uint8 * nbytes).from_address(self._arena.address + start)
        weakref.finalize(block, self._free, start).atexit = False
        return _tensor_in(torch.frombuffer(block, dtype=torch.uint8).untyped_storage(), shape, dtype)

    def _free(self, start: int) -> None:
        del self._ends[start]  # without the lock, which this thread may hold as it collects garbage

    def use(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext()


@functools.cache
def _segment_allocator() -> Any:  # noqa: ANN401
    return torch._C._cuda_customAllocator(*_native.SEGMENT_FUNCTIONS)


class _CudaBlocks:
    """The arena is one segment of PyTorch's caching allocator, which keeps its blocks safe across streams."""

    def __init__(self, arena: _native.Arena, nbytes: int, device: torch.device) -> None:
        self._arena, self._nbytes, self._device = arena, nbytes, device
        with torch.cuda.device(device):
            self._pool = torch.cuda.MemPool(_segment_allocator())
        self._stream: int | None = None  # a segment belongs to one
        self._entered = threading.Lock()  # PyTorch admits one user of a pool at a time
        self._given: dict[int, int] = {}  # the sizes of the live tensors that `empty` has put in the arena

    def _served_stream(self) -> int | None:
        """The current stream, if it may allocate here."""
        stream, capturing, _ = _streams.current(self._device)  # a graph must own what it allocates
        return None if capturing or self._stream not in (None, stream) else stream

    @contextlib.contextmanager
    def use(self) -> Iterator[None]:
        stream = self._served_stream()
        if stream is None or not self._entered.acquire(blocking=False):
            yield
            return
        try:
            with torch.cuda.use_mem_pool(self._pool, self._device.index):
                if self._stream is None:
                    self._hand_over_arena(stream)
                yield
        finally:
            self._entered.release()

    def _hand_over_arena(self, stream: int) -> None:
        self._stream = stream
        self._arena.offer()
        try:
            taken = torch.UntypedStorage(self._nbytes, device=self._device).data_ptr() == self._arena.address
        finally:
            self._arena.withdraw()
        if not taken:
            self._nbytes = 0
            warnings.warn("PyTorch's allocator settings keep it from using epccl's pool", stacklevel=1)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
        # What a pool allocates beyond its arena stays in that pool, so this avoids it where it can.
        nbytes = math.prod(shape) * dtype.itemsize
        if not 0 < nbytes <= self._nbytes - sum(self._given.copy().values()) or self._served_stream() is None:
            return None
        with self.use():
            storage = torch.UntypedStorage(max(nbytes, _LARGE_BYTES), device=self._device)
        if 0 <= storage.data_ptr() - self._arena.address < self._nbytes:
            self._given[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self._given.pop, id(storage)).atexit = False
        return _tensor_in(storage, shape, dtype)


class MemoryPool:
    """Registered memory for a communicator, from which tensors are then allocated locally. Collective.

    The rows and row-major scales that its dispatches and backward passes deliver come from the pool. That
    saves a copy of a large batch in the rank layout: peers write a dispatch's rows in place, and an
    unweighted combine reads its rows in place. On a few SMs the expert layouts gain in the same way. When
    the pool is full, or the communicator has failed or is destroyed, tensors come from ordinary memory, with
    the same results.

    On a GPU the pool serves the first stream that allocates from it, and no stream that is being captured.

    Args:
        comm: a communicator that has no pool yet.
        nbytes: this rank's size, which is rounded up to at least 10 MiB. It may differ between ranks, and 0
            gives this rank no pool.

    Attributes:
        nbytes: the size after rounding.
    """

    def __init__(self, comm: Communicator, nbytes: int) -> None:
        check_communicator(comm)
        try:
            nbytes = check_count("nbytes", nbytes, 0, 2**48)
            if comm._native.pool() is not None:
                raise ArgumentError("comm already has a pool")
        except ArgumentError as error:
            tell_peers(comm, error)
            raise
        self.comm, self.nbytes = comm, nbytes and max(round_up(nbytes, _STEP_BYTES), _LEAST_BYTES)
        arena = _native.Arena(comm._native, self.nbytes)
        self._addresses = range(arena.address, arena.address + self.nbytes)
        on_gpu = comm.device.type == "cuda" and self.nbytes > 0
        comm._native.set_pool(
            _CudaBlocks(arena, self.nbytes, comm.device) if on_gpu else _HostBlocks(arena, self.nbytes)
        )

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A contiguous tensor, from the pool if it has room. It is local."""
        if not isinstance(dtype, torch.dtype):
            raise ArgumentError(f"dtype must be a torch.dtype, not {type(dtype).__name__}")
        if not isinstance(shape, Sequence):
            raise ArgumentError(f"shape must be a sequence of sizes, not {type(shape).__name__}")
        shape, blocks = [check_count("shape", size, 0, 2**48) for size in shape], self.comm._native.pool()
        tensor = None if blocks is None else blocks.empty(shape, dtype)
        return torch.empty(shape, dtype=dtype, device=self.comm.device) if tensor is None else tensor

    def use(self) -> AbstractContextManager[object]:
        """Within this context, CUDA tensors above 1 MiB that this thread makes come from the pool.

        It has no effect on the CPU, where PyTorch has no pools: there, pass `empty()` as an `out` argument.
        """
        blocks = self.comm._native.pool()
        return contextlib.nullcontext() if blocks is None else blocks.use()

    def __contains__(self, tensor: Tensor) -> bool:
        """Whether a tensor lies in the pool's registered memory."""
        return tensor.device == self.comm.device and tensor.data_ptr() in self._addresses

    def __deepcopy__(self, memo: object) -> "MemoryPool":
        return self
