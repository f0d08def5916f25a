from epccl.deep_ep import BufferBase

__all__ = ["BufferBase"]
