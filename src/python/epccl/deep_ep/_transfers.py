"""DeepEP's rules for its communication stream: what a call waits for, and where it allocates."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

import torch
from torch import Tensor


class Transfer:
    """A call on the current stream, which orders everything by itself. It has no state, so one serves all."""

    stream: torch.cuda.Stream | None = None  # for epccl's calls
    event: torch.cuda.Event | None = None  # the end of an asynchronous transfer

    def __enter__(self) -> "Transfer":
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def keep(self, *values: object) -> None:
        """Takes the call's tensors, which may belong to either stream. Other values are ignored."""

    def follow(self) -> None:
        """Makes PyTorch's operations, for the rest of the transfer, run after what it has launched."""

    def wait(self, event: torch.cuda.Event) -> None:
        """Makes the rest of the transfer wait for an event."""
        self.follow()
        torch.cuda.current_stream().wait_event(event)


ON_CURRENT_STREAM = Transfer()


def order_pending(side: torch.cuda.Stream, inputs: Iterable[object]) -> None:
    """A collective's pending output makes only its first user's stream wait, but both streams may read it."""
    pending = [value for value in inputs if hasattr(value, "trigger_wait")]
    for value in pending:
        value.trigger_wait()
    if pending:
        side.wait_stream(torch.cuda.current_stream(side.device))


class SideTransfer(Transfer):
    """A call on a communication stream. It exists only inside its `with` block.

    Args:
        after: what the call waits for, instead of the current stream. It predates the call's allocations,
            which therefore move to the communication stream; work queued after it still overlaps.
        allocate_there: allocate on the communication stream in any case.
        asynchronous: leave an `event`, instead of making the current stream wait.
    """

    stream: torch.cuda.Stream

    def __init__(
        self,
        side: torch.cuda.Stream,
        after: torch.cuda.Event | None,
        allocate_there: bool,
        asynchronous: bool,
    ) -> None:
        self.stream = side
        self._caller = torch.cuda.current_stream(side.device)
        self._after = after
        self._allocate_there = allocate_there
        self._asynchronous = asynchronous
        self._moved: AbstractContextManager[object] | None = None
        self._tensors: list[Tensor] = []

    def __enter__(self) -> Transfer:
        if self._after is not None:
            self.stream.wait_event(self._after)
            self._move()
        elif self._allocate_there:
            self.follow()
        return self

    def _move(self) -> None:
        self._moved = torch.cuda.stream(self.stream)
        self._moved.__enter__()

    def keep(self, *values: object) -> None:
        self._tensors += [value for value in values if isinstance(value, Tensor)]

    def follow(self) -> None:
        if self._moved is None:
            self.stream.wait_stream(self._caller)
            self._move()

    def __exit__(self, *error: object) -> None:
        if self._moved is not None:
            self._moved.__exit__(None, None, None)
            # Otherwise epccl's calls have recorded all that the other stream touches.
            for tensor in self._tensors if error[0] is None else ():
                tensor.record_stream(self._caller)
                tensor.record_stream(self.stream)
        if self._asynchronous and error[0] is None:
            self.event = self.stream.record_event()
        else:
            self._caller.wait_stream(self.stream)
