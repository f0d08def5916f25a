"""Where Megatron looks for the event classes."""

from epccl.deep_ep import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
