"""DeepEP's two event classes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import ArgumentError


class EventHandle:
    """A point on the current stream. Without a GPU there is nothing to wait for."""

    def __init__(self) -> None:
        self._event = torch.cuda.current_stream().record_event() if torch.cuda.is_initialized() else None

    @classmethod
    def _of(cls, event: torch.cuda.Event | None) -> "EventHandle":
        handle = cls.__new__(cls)
        handle._event = event
        return handle

    def current_stream_wait(self) -> None:
        if self._event is not None:
            torch.cuda.current_stream().wait_event(self._event)


class EventOverlap:
    """The end of a call. `event` is None if the call has already made the current stream wait."""

    def __init__(
        self, event: EventHandle | None = None, extra_tensors: Sequence[Tensor | None] | None = None
    ) -> None:
        self.event = event
        self.extra_tensors = extra_tensors
        self.hook_after_wait: Callable[[], object] | None = None
        self._release_on_exit = False

    def current_stream_wait(self, release_handle: bool = False) -> Any:  # noqa: ANN401
        """Gives what the hook returns, if there is one."""
        if self.event is not None:
            self.event.current_stream_wait()
        hook, self.hook_after_wait = self.hook_after_wait, None
        result = None if hook is None else hook()
        if release_handle:
            self.event = None
        return result

    def wait(self) -> Any:  # noqa: ANN401
        return self.current_stream_wait()

    def register_hook_after_wait(self, hook_after_wait: Callable[[], object]) -> None:
        """The next wait calls it, once."""
        if self.hook_after_wait is not None:
            raise ArgumentError("hook_after_wait: this event already has a hook")
        self.hook_after_wait = hook_after_wait

    def __call__(self, release_handle: bool = False) -> "EventOverlap":
        """For `with event(release_handle=True):`."""
        self._release_on_exit = release_handle
        return self

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *error: object) -> None:
        release, self._release_on_exit = self._release_on_exit, False
        self.current_stream_wait(release)


Event = EventHandle | EventOverlap


def cuda_event(name: str, event: Event | None) -> torch.cuda.Event | None:
    handle = event.event if isinstance(event, EventOverlap) else event
    if handle is None:
        return None
    if not isinstance(handle, EventHandle):
        raise ArgumentError(f"{name} must be an EventOverlap or EventHandle, not {type(handle).__name__}")
    return handle._event
