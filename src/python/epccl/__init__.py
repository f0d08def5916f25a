"""Mixture-of-Experts dispatch and combine for PyTorch."""

try:
    from . import _native
except ImportError as error:
    if "libhwloc" not in str(error):
        raise
    raise ImportError(
        f"{error}. epccl needs hwloc 2: `apt install libhwloc15`, or `dnf install hwloc-libs`."
    ) from None

from . import checks as checks
from . import nn as nn  # not in __all__, where it would hide torch.nn
from ._all_to_all import all_to_all
from ._checks import MAX_ALIGNMENT
from ._communicator import Communicator, Stats, Verdict, communicator
from ._groups import Group
from ._moe import combine, dispatch, redispatch
from ._native import MAX_EXPERTS, MAX_TOPK, ArgumentError, DataError, Error, RemoteError
from ._pool import MemoryPool
from ._replicas import Replicas
from ._results import Counters, Dispatched, Plan
from ._routing import count_ids, from_routing_map

__version__ = ".".join(str(_native.VERSION_CODE // unit % 100) for unit in (10000, 100, 1))

__all__ = [
    "MAX_ALIGNMENT",
    "MAX_EXPERTS",
    "MAX_TOPK",
    "ArgumentError",
    "Communicator",
    "Counters",
    "DataError",
    "Dispatched",
    "Error",
    "Group",
    "MemoryPool",
    "Plan",
    "RemoteError",
    "Replicas",
    "Stats",
    "Verdict",
    "all_to_all",
    "combine",
    "communicator",
    "count_ids",
    "dispatch",
    "from_routing_map",
    "redispatch",
]
