"""The checks that epccl's calls make of their arguments, for adapters that have arguments of their own.

Each gives the value to use in place of the argument, or raises an `epccl.ArgumentError` that names it.
"""

from ._checks import check_count, check_output, check_tensor

__all__ = ["check_count", "check_output", "check_tensor"]
