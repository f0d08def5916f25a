"""The checks that epccl's calls make of their arguments, for adapters that have arguments of their own.

A check gives the value to use in place of the argument, or raises an `epccl.ArgumentError` that names it.
"""

from ._checks import check_count, check_output, check_tensor
from ._communicator import before_creation

__all__ = ["before_creation", "check_count", "check_output", "check_tensor"]
