from epccl.deep_ep import BufferAllocator

__all__ = ["BufferAllocator"]
