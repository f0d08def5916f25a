"""Where DeepEP 2 keeps the event classes."""

from epccl.deep_ep import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
