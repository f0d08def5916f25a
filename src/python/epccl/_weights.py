"""Keeps the weights that a plan holds right, through backward passes and recomputations.

The library keeps one set of weights for a plan. The backward pass of a weighted combine overwrites them with
its own, and so does a checkpoint that recomputes a redispatch. A plan gets a new token with each set, so a
token tells which set a call has used. Whether weights are sent again depends only on collective calls.
"""

from functools import partial

import torch
from torch import Tensor

from ._checks import accepted
from ._requests import Payload
from ._rerouting import at_end_of_backward, backward_task, fail, in_function
from ._results import Plan
from ._tokens import History, Weights, another_token, history_of, is_original, weights_of

_REPLACED = (
    "a checkpoint recomputed a weighted combine whose plan has got other weights since; "
    "move the redispatch that gave it its weights into the checkpoint, or give them to the combine"
)


def stable(weights: Tensor | None, grad: bool) -> Tensor | None:
    """Combine applies the library's copy of the weights, so its gradients need a copy that stays as it is."""
    return weights.detach().clone() if weights is not None and (grad or weights.requires_grad) else weights


def _running_node() -> int:
    node = torch._C._current_autograd_node()
    return -1 if node is None else node._sequence_nr()


def replace(plan: Plan, weights: Tensor, slot_weights: Tensor | None) -> None:
    """After a redispatch with weights."""
    if not is_original(plan._token):
        plan._token_weights, plan._slot_weights = weights, slot_weights
        return
    history = history_of(plan._token)
    history.weighted_in_function |= in_function()
    kept = stable(weights, torch.is_grad_enabled() or history.weighted or history.weighted_in_function)
    assert kept is not None
    history.weights = Weights(kept, backward_task(), _running_node(), torch._C._autograd._get_sequence_nr())
    plan._token = another_token(plan._token, history.weights)
    plan._token_weights, plan._slot_weights = kept, slot_weights


def lose(plan: Plan) -> None:
    """After a combine with weights of its own."""
    plan._token_weights = plan._slot_weights = None
    if in_function():
        history_of(plan._token).weighted_in_function = True


def _send(history: History, weights: Tensor, sms: int) -> None:
    payload = Payload(weights.new_empty(len(weights), 0), weights, drop_overflow=True, sms=sms)
    accepted(history.routing.redispatch(payload.dense(), False))


def restore_after_spread(token: Tensor, sms: int) -> None:
    """The backward pass of a combine has sent the plan the weights that it had with this token."""
    history = history_of(token)
    if history.weights is not None and history.weights is not weights_of(token):
        _send(history, history.weights.tensor, sms)


def restore_after_backward(plan: Plan) -> None:
    """Before a call in a backward pass changes a plan's weights: a recomputation must leave no trace."""
    if not is_original(plan._token):
        return
    history, task = history_of(plan._token), backward_task()
    if (torch.is_grad_enabled() or in_function()) and not history.recomputed and task not in history.undoing:
        history.undoing += (task,)
        at_end_of_backward(partial(_undo, plan, task, plan._token, plan._token_weights, plan._slot_weights))


def _undo(plan: Plan, task: int, token: Tensor, weights: Tensor | None, slot_weights: Tensor | None) -> None:
    plan._token, plan._token_weights, plan._slot_weights = token, weights, slot_weights
    history = history_of(token)
    history.weights = weights_of(token)
    history.undoing = tuple(other for other in history.undoing if other != task)
    if weights is not None:
        _send(history, weights, plan._sms)


def check_recomputed_combine(token: Tensor) -> None:
    """In a backward pass, a plan's weights must be older than the running node, or come from that node."""
    history, node = history_of(token), _running_node()
    if (latest := history.weights) is None or node < 0:
        return
    right = latest.node == node if latest.task == backward_task() else latest.next_node <= node
    if not right or latest is not weights_of(token):
        fail(history, _REPLACED)


def check_same_weights(first: Tensor, second: Tensor) -> None:
    """Of a weighted combine's two passes. This finds weights that were replaced later in its checkpoint."""
    if is_original(second):
        used = weights_of(second)
        if used is not None and used is not weights_of(first) and used.task < 0:
            fail(history_of(second), _REPLACED)
