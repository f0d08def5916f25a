"""The one place that orders a call's allocations against its stream, and keeps its tensors alive.

Allocating is work on the current stream: in deterministic mode `torch.empty` launches a fill, and in any mode
the block may still be in use by kernels queued there. So every tensor that a call touches comes from its
Transfer or is handed to it, and every launch takes its stream from `Transfer.begin`.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor


def _raw_stream(device: torch.device) -> int:
    # The public way builds a Stream object, which takes longer than the library's whole call.
    index = device.index
    return 0 if index is None else torch._C._cuda_getCurrentRawStream(index)


class Transfer:
    """A call on the current stream, which orders everything by itself."""

    __slots__ = ("device", "event", "home", "tensors")

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.home = _raw_stream(device)  # the stream that allocations belong to
        self.tensors: list[Tensor] = []
        self.event: torch.cuda.Event | None = None  # the end of an asynchronous transfer

    def __enter__(self) -> "Transfer":
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def empty(self, shape: Sequence[int], dtype: torch.dtype, fill: int | None = None) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        if fill is not None:
            tensor.fill_(fill)
        self.tensors.append(tensor)
        return tensor

    def keep(self, tensor: Tensor) -> Tensor:
        self.tensors.append(tensor)
        return tensor

    def dense(self, tensor: Tensor) -> Tensor:
        """Keeps an input, or a contiguous copy of it."""
        self.tensors.append(tensor)
        return tensor if tensor.is_contiguous() else self.keep(tensor.contiguous())

    def borrow(self, tensor: Tensor, home: int) -> None:
        """Keeps a tensor of an earlier transfer, which the caller cannot see and so cannot record."""
        self.tensors.append(tensor)
        if home != self.home:
            tensor.record_stream(torch.cuda.current_stream(self.device))

    def wait(self, event: torch.cuda.Event | None) -> None:
        """Makes the rest of the transfer wait for an event."""
        if event is not None:
            self.follow()
            torch.cuda.current_stream(self.device).wait_event(event)

    def begin(self) -> int:
        """Ends a phase of allocation, and gives the stream to launch on."""
        return self.home

    def follow(self) -> None:
        """Makes PyTorch's operations, for the rest of the transfer, run after what it has launched."""


class SideTransfer(Transfer):
    """A call on a communication stream. It exists only inside its `with` block.

    Args:
        after: what the call waits for, instead of the current stream. It predates the call's allocations,
            which therefore move to the communication stream; work queued after it still overlaps.
        allocate_there: allocate on the communication stream in any case.
        asynchronous: leave an `event`, instead of making the current stream wait.
    """

    __slots__ = ("_after", "_allocate_there", "_asynchronous", "_caller", "_moved", "_side")

    def __init__(
        self,
        side: torch.cuda.Stream,
        after: torch.cuda.Event | None,
        allocate_there: bool,
        asynchronous: bool,
    ) -> None:
        super().__init__(side.device)
        self._side = side
        self._caller = torch.cuda.current_stream(self.device)
        self._after = after
        self._allocate_there = allocate_there
        self._asynchronous = asynchronous
        self._moved: AbstractContextManager[object] | None = None

    def __enter__(self) -> Transfer:
        if self._after is not None:
            self._side.wait_event(self._after)
            self._move()
        elif self._allocate_there:
            self.follow()
        return self

    def _move(self) -> None:
        self._moved = torch.cuda.stream(self._side)
        self._moved.__enter__()
        self.home = self._side.cuda_stream

    def begin(self) -> int:
        if self._moved is None:
            self._side.wait_stream(self._caller)
        return self._side.cuda_stream

    def follow(self) -> None:
        if self._moved is None:
            self.begin()
            self._move()

    def __exit__(self, *error: object) -> None:
        if self._moved is not None:
            self._moved.__exit__(None, None, None)
            for tensor in self.tensors:
                tensor.record_stream(self._caller)
        if self._asynchronous and error[0] is None:
            # Unlike a reference, this also holds for a caller that shrinks a tensor's storage.
            for tensor in self.tensors:
                tensor.record_stream(self._side)
            self.event = self._side.record_event()
        else:
            self._caller.wait_stream(self._side)
