"""DeepEP's API, V1 and V2, on epccl. docs/pytorch.md lists the differences."""

import torch

from ._base import get_logical_domain_size, get_physical_domain_size
from ._buffer import Buffer
from ._config import Config
from ._elastic import ElasticBuffer
from ._elastic_handle import EPHandle
from ._events import EventHandle, EventOverlap

__version__ = "2.1.0"  # of the API, which frameworks test
topk_idx_t = torch.int64

# No HybridEPBuffer: Megatron takes that name for a working backend.
__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "get_logical_domain_size",
    "get_physical_domain_size",
    "topk_idx_t",
]
