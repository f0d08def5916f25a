"""DeepEP's API on epccl: V1, V2, 2.5 and HybridEP. docs/deep-ep.md lists the differences."""

import torch

from . import comm
from ._base import BufferBase, get_logical_domain_size, get_physical_domain_size
from ._buffer import Buffer
from ._config import Config
from ._elastic import ElasticBuffer
from ._elastic_handle import EPHandle
from ._ep_buffer import (
    BufferAllocator,
    EPBuffer,
    get_num_allocation_alignment,
    get_num_rdma_alignment,
    get_num_tma_alignment,
)
from ._events import EventHandle, EventOverlap
from ._hybrid import HybridEPBuffer, indices_to_map
from .comm import destroy_all_managed_nccl_comm

__version__ = "2.1.0"  # of the API, which frameworks test
topk_idx_t = torch.int64

__all__ = [
    "Buffer",
    "BufferAllocator",
    "BufferBase",
    "Config",
    "EPBuffer",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "HybridEPBuffer",
    "comm",
    "destroy_all_managed_nccl_comm",
    "get_logical_domain_size",
    "get_num_allocation_alignment",
    "get_num_rdma_alignment",
    "get_num_tma_alignment",
    "get_physical_domain_size",
    "indices_to_map",
    "topk_idx_t",
]
