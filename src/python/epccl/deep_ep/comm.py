"""DeepEP 2.5's functions on buffers and groups."""

import torch

from ._base import BufferBase, get_logical_domain_size, get_physical_domain_size
from ._ep_buffer import EPBuffer

__all__ = [
    "barrier",
    "destroy_all_managed_nccl_comm",
    "get_comm_stream",
    "get_logical_domain_size",
    "get_physical_domain_size",
]

barrier = EPBuffer.barrier


def get_comm_stream(buffer: BufferBase) -> torch.cuda.Stream:
    return buffer.get_comm_stream()


def destroy_all_managed_nccl_comm() -> None:
    """There are none: no buffer creates an NCCL communicator."""
