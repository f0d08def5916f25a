"""An op takes only tensors and numbers, so a plan or a communicator travels as a token.

That is a CPU tensor whose storage owns the native object. The object then lives as long as any graph needs
it, a compiler never moves or reuses its memory, and a compiled function serves any such object.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from ._native import ArgumentError


def new_token(native: object) -> Tensor:
    token: Tensor = _empty_strided_cpu((1,), (1,), torch.uint8)
    token.untyped_storage().epccl_native = native  # type: ignore[attr-defined]
    return token


def is_original(token: Tensor) -> bool:
    """False for a copy, and for a compiler's stand-in."""
    return type(token) is Tensor and hasattr(token.untyped_storage(), "epccl_native")


def native_of(token: Tensor) -> Any:  # noqa: ANN401
    try:
        return token.untyped_storage().epccl_native  # type: ignore[attr-defined]
    except AttributeError:
        raise ArgumentError("plan is a copy; only the plan that dispatch returned can be used") from None
