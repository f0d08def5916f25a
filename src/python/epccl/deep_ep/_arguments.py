"""Checks and arithmetic for DeepEP's arguments."""

import torch

from .. import MAX_ALIGNMENT, MAX_EXPERTS
from ..checks import check_count

ID_TYPES = (torch.int64, torch.int32)
FLOAT32 = (torch.float32,)
INT32 = (torch.int32,)


def ceil_div(value: int, unit: int) -> int:
    return -(-value // unit)


def round_up(value: int, unit: int) -> int:
    return value + -value % unit


def check_num_experts(name: str, value: object) -> int:
    return check_count(name, value, 1, MAX_EXPERTS)


def check_multiple(name: str, value: object) -> int:
    return check_count(name, value, 1, MAX_ALIGNMENT)
