"""Mixture-of-Experts dispatch and combine for PyTorch."""

try:
    from . import _native
except ImportError as error:
    if "libhwloc" not in str(error):
        raise
    raise ImportError(
        f"{error}. epccl needs hwloc 2: `apt install libhwloc15`, or `dnf install hwloc-libs`."
    ) from None

from ._communicator import Communicator, communicator
from ._moe import Dispatched, Plan, combine, dispatch
from ._native import ArgumentError, Error, RemoteError

__version__ = ".".join(str(_native.VERSION_CODE // unit % 100) for unit in (10000, 100, 1))

__all__ = [
    "ArgumentError",
    "Communicator",
    "Dispatched",
    "Error",
    "Plan",
    "RemoteError",
    "combine",
    "communicator",
    "dispatch",
]
