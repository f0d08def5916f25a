"""An op takes only tensors and numbers, so a plan or a communicator travels as a token.

That is a CPU tensor whose storage owns the native object. The object then lives as long as any graph needs
it, a compiler never moves or reuses its memory, and a compiled function serves any such object.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from ._native import ArgumentError, Routing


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


class Weights(NamedTuple):
    """Weights that a redispatch gave to a plan, and when, in autograd's terms."""

    tensor: Tensor
    task: int  # the backward pass that was running, or -1
    node: int  # the number of the node that this pass was running
    next_node: int  # the number of the first node that was made afterwards


@dataclass(eq=False)
class History:
    """What has happened to a routing, as far as a backward pass needs to know. All its tokens share this."""

    routing: Routing
    weights: Weights | None = None  # the latest, unless they are still those of the dispatch
    undoing: tuple[int, ...] = ()  # the backward passes that will put the weights back as they end
    recomputed: bool = False  # it was made during a backward pass
    spread: bool = False  # the backward pass of a combine has laid out gradients by it
    weighted: bool = False  # such a pass may yet overwrite its weights
    weighted_in_function: bool = False  # it got weights in the first pass of a reentrant checkpoint
    constant_weights: bool = False  # a combine with gradients applied its weights, and gave them none


def history_of(token: Tensor) -> History:
    storage: Any = token.untyped_storage()
    if not hasattr(storage, "epccl_history"):
        storage.epccl_history = History(native_of(token))
    history: History = storage.epccl_history
    return history


def weights_of(token: Tensor) -> Weights | None:
    """Those that the plan held while this was its token."""
    return getattr(token.untyped_storage(), "epccl_weights", None)


def another_token(token: Tensor, weights: Weights | None) -> Tensor:
    """For the same routing."""
    other = new_token(native_of(token))
    storage: Any = other.untyped_storage()
    storage.epccl_history, storage.epccl_weights = history_of(token), weights
    return other
