"""Notices when an activation checkpoint recomputes a dispatch with other ids than its first pass had.

That does no harm if the combine is recomputed too. Otherwise the gradients come laid out by the first
routing, and meet the rows of the second.
"""

import inspect
import weakref
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from . import _native
from ._results import targets_of
from ._tokens import History, history_of, is_original

backward_task = torch._C._current_graph_task_id  # -1 outside a backward pass
at_end_of_backward = torch.autograd.Variable._execution_engine.queue_callback

_REROUTED = (
    "a checkpoint recomputed a dispatch with other ids, and its combine lies outside that checkpoint; "
    "move the combine in, or the router out"
)
_WEIGHTS_CUT_OFF = (
    "a reentrant checkpoint holds a dispatch but not its weighted combine, so the weights get no gradient; "
    "move the combine in, or set use_reentrant=False"
)

Slots = tuple[int, int]  # T and K
Routings = dict[History, Slots]


def in_function() -> bool:
    """Whether this is the `forward` of an autograd function, such as a reentrant checkpoint."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _context_of_function() -> FunctionCtx | None:
    """That of the innermost such `forward`. It becomes the function's node, and only the stack has it."""
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount > 0 and code.co_varnames[0] != "self":
            context = frame.f_locals.get(code.co_varnames[0])
            if isinstance(context, FunctionCtx):
                return context
        frame = frame.f_back
    return None


class _Recomputed(NamedTuple):
    slots: Slots | None  # None for a redispatch
    learns_weights: bool


class _Pass:
    """The dispatches that a backward pass has recomputed."""

    def __init__(self) -> None:
        self.lone: dict[History, _Recomputed] = {}  # no combine has followed these
        # For each reentrant checkpoint, the routings of its first pass and those of its second.
        self.reentrant: dict[object, tuple[Routings, Routings]] = {}

    def finish(self) -> None:
        self._check_reentrant()
        self._check_lone()

    def _check_reentrant(self) -> None:
        """A routing whose rows have left the checkpoint must be the same in both passes."""
        for firsts, seconds in self.reentrant.values():
            for history, slots in firsts.items():
                if history.spread:
                    _require_among(history, slots, seconds)
            for history, slots in seconds.items():
                if history in self.lone:
                    _require_among(history, slots, firsts)

    def _check_lone(self) -> None:
        """Nothing may link these to their first passes, so each must equal a routing that was spread."""
        firsts = _first_passes({slots for slots, _ in self.lone.values() if slots is not None})
        for history, (slots, learns_weights) in self.lone.items():
            if slots in firsts:
                targets, harmless = firsts[slots]
                same = (targets == targets_of(history.routing, *slots)).flatten(1).all(1)
                _require(same.any(), history, _REROUTED)
                if learns_weights:
                    _require(same[:harmless].any(), history, _WEIGHTS_CUT_OFF)
            elif learns_weights and history.weighted_in_function and history.constant_weights:
                fail(history, _WEIGHTS_CUT_OFF)


# The autograd engine owns a pass, and the graphs own the routings.
_passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()
_spread: weakref.WeakKeyDictionary[History, Slots] = weakref.WeakKeyDictionary()


def _first_passes(wanted: set[Slots]) -> dict[Slots, tuple[Tensor, int]]:
    """The stacked targets of spread routings, and how many lead whose weights lost no gradient."""
    found = {}
    for slots in wanted:
        histories = [history for history, its in list(_spread.items()) if its == slots]
        histories.sort(key=lambda history: history.constant_weights)
        if histories:
            targets = torch.stack([targets_of(history.routing, *slots) for history in histories])
            found[slots] = targets, sum(not history.constant_weights for history in histories)
    return found


def fail(history: History, message: str) -> NoReturn:
    history.routing.refuse(message)
    raise _native.Error(message)


def _require(condition: Tensor, history: History, message: str) -> None:
    if condition.is_cuda and torch.cuda.is_current_stream_capturing():
        torch._assert_async(condition, message)
    elif not condition:
        fail(history, message)


def _require_among(history: History, slots: Slots, routings: Routings) -> None:
    others = [targets_of(other.routing, *slots) for other, its in routings.items() if its == slots]
    if others:
        same = (torch.stack(others) == targets_of(history.routing, *slots)).flatten(1).all(1)
        _require(same.any(), history, _REROUTED)


def _running_pass() -> _Pass:
    current = _passes.get(backward_task())
    if current is None:
        current = _passes[backward_task()] = _Pass()
        at_end_of_backward(current.finish)
    return current


def _note_second_pass(history: History, slots: Slots) -> None:
    node = torch._C._current_autograd_node()
    if firsts := getattr(node, "epccl_routings", None):
        _running_pass().reentrant.setdefault(node, (firsts, {}))[1][history] = slots


def note_in_function(token: Tensor, slots: Slots) -> None:
    """Of a dispatch in what may be the first pass of a reentrant checkpoint."""
    if not is_original(token):
        return
    if (context := _context_of_function()) is not None:
        vars(context).setdefault("epccl_routings", {})[history_of(token)] = slots
    _note_second_pass(history_of(token), slots)


def note_recomputed(token: Tensor, slots: Slots | None, weights: Tensor | None) -> None:
    """Of a dispatch, or without `slots` a redispatch, during a backward pass."""
    if not is_original(token):
        return
    current, history = _running_pass(), history_of(token)
    if slots is not None:
        history.recomputed = True
        _note_second_pass(history, slots)
    elif history in current.lone:
        slots = current.lone[history].slots
    current.lone[history] = _Recomputed(slots, weights is not None and weights.requires_grad)


def note_combined(token: Tensor) -> None:
    """During a backward pass."""
    for running in list(_passes.values()):
        running.lone.pop(history_of(token), None)


def note_spread(token: Tensor, slots: Slots) -> None:
    """Of the backward pass of a combine."""
    history = history_of(token)
    history.spread, _spread[history] = True, slots
    note_combined(token)  # a compiled backward pass recomputes only what it needs


def check_combine(first: Tensor, second: Tensor, slots: Slots) -> None:
    """In the backward pass of a recomputed combine: one outside the checkpoint may have had the same plan."""
    if is_original(second) and history_of(first) is not history_of(second) and history_of(first).spread:
        _require_among(history_of(second), slots, {history_of(first): slots})


def check_dispatch(first: Tensor, second: Tensor, slots: Slots, routed: bool) -> None:
    """In the backward pass of a dispatch, or unless `routed` of a redispatch, which knows both its passes."""
    if not is_original(second):
        return
    before, after = history_of(first), history_of(second)
    if before is not after:
        note_combined(second)
        if before.spread or not after.spread:
            same = targets_of(before.routing, *slots) == targets_of(after.routing, *slots)
            _require(same.all(), after, _REROUTED)
    if routed:
        _spread.pop(after, None)  # no checkpoint is left to recompute it
