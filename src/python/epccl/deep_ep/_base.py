"""What the buffers share."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from .. import ArgumentError, Communicator, DataError, Dispatched, Error, Group, Plan, communicator
from ..checks import check_tensor
from ._arguments import ceil_div
from ._events import Event, EventHandle, EventOverlap, cuda_event
from ._transfers import ON_CURRENT_STREAM, SideTransfer, Transfer, order_pending

Rows = Tensor | tuple[Tensor, Tensor]  # alone, or with their scales
Bias = Tensor | Sequence[Tensor | None] | None

_Handle = TypeVar("_Handle")
_Method = TypeVar("_Method", bound=Callable[..., Any])

# Each group's nodes and ranks. By identity, because an mpi4py communicator has no hash.
_domains: dict[int, tuple[int, int]] = {}


def _note_domain(group: Group, comm: Communicator) -> None:
    if id(group) not in _domains:
        weakref.finalize(group, _domains.pop, id(group))
    _domains[id(group)] = comm.nodes, comm.size


def _domain_of(group: "Group | BufferBase | None") -> tuple[int, int]:
    known = group.group if isinstance(group, BufferBase) else _or_default(group)
    if id(known) not in _domains:
        _note_domain(known, communicator(known))
    return _domains[id(known)]


def _or_default(group: Group | None) -> Group:
    return cast(Group, dist.group.WORLD) if group is None else group


def get_physical_domain_size(group: "Group | BufferBase") -> tuple[int, int]:
    """Nodes, and ranks on a node. Collective only if no buffer or earlier call has found out."""
    nodes, ranks = _domain_of(group)
    return nodes, ceil_div(ranks, nodes)


def get_logical_domain_size(
    group: "Group | BufferBase", allow_hybrid_mode: bool | None = True
) -> tuple[int, int]:
    """Scale-out and scale-up ranks, whose product is the group's size."""
    nodes, ranks = _domain_of(group)
    hybrid = (allow_hybrid_mode is None or allow_hybrid_mode) and getattr(group, "allow_hybrid_mode", True)
    return (nodes, ranks // nodes) if hybrid and ranks % nodes == 0 else (1, ranks)


class _Absent(NotImplementedError, AttributeError):
    pass


class LeftOut:
    """A method that `hasattr` does not find, since frameworks probe with that, and whose use says why."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> NoReturn:
        raise _Absent(f"epccl.deep_ep has no {self._name}")


def _call(tells_peers: bool, /, **names: str) -> Callable[[_Method], _Method]:
    """Makes a buffer's method run outside compilers and autograd, and may tell waiting peers if it refuses.

    `names` gives the method's own name for arguments of epccl's calls, which their messages begin with.
    """

    def decorate(method: _Method) -> _Method:
        @functools.wraps(method)
        def run(self: BufferBase, /, *args: object, **keywords: object) -> object:
            if is_compiling():
                return torch.compiler.disable(run)(self, *args, **keywords)
            grad = is_grad_enabled()
            try:
                if grad:
                    torch._C._set_grad_enabled(False)  # torch.no_grad() takes ten times as long
                return method(self, *args, **keywords)
            except DataError:  # the call has run
                raise
            except Exception as error:
                name, _, rest = str(error).partition(" ")
                if isinstance(error, ArgumentError) and name in names:
                    error.args = (f"{names[name]} {rest}",)
                if tells_peers and self.runtime is not None:
                    self.runtime.refuse(f"{type(error).__name__}: {error}")
                raise
            finally:
                if grad:
                    torch._C._set_grad_enabled(True)

        return cast(_Method, run)

    return decorate


collective, local_call = functools.partial(_call, True), functools.partial(_call, False)


class BufferBase:
    """Owns a communicator and its stream. Dropping a buffer is local, and its handles stay valid.

    A copy of a model shares its buffer.
    """

    def __init__(self, group: Group | None, comm: Communicator, explicitly_destroy: bool) -> None:
        self.group = _or_default(group)
        self.explicitly_destroy = explicitly_destroy
        self.runtime: Communicator | None = comm
        self._device = comm.device
        self._stream: torch.cuda.Stream | None = None
        _note_domain(self.group, comm)

    def __deepcopy__(self, memo: object) -> "BufferBase":
        return self

    def _comm(self) -> Communicator:
        if self.runtime is None:
            raise Error("the buffer has been destroyed")
        return self.runtime

    def destroy(self) -> None:
        """Frees the workspace now. Unlike DeepEP's, it waits for no peer."""
        if not self.explicitly_destroy:
            raise Error("destroy() needs a buffer made with explicitly_destroy=True")
        if self.runtime is not None:
            self.runtime.destroy()
            self.runtime = None

    def suspend(self) -> None:
        """Collective: frees the workspace until `resume`, after which captured graphs replay again."""
        self._comm().suspend()

    def resume(self) -> None:
        self._comm().resume()

    def get_comm_stream(self) -> torch.cuda.Stream:
        if self._stream is None:
            if self._device.type != "cuda":
                raise Error("a buffer on the CPU has no stream")
            self._stream = torch.cuda.Stream(self._device, priority=-1)
        return self._stream

    def _transfer(
        self, previous_event: Event | None, asynchronous: bool, allocate_there: bool, *inputs: object
    ) -> Transfer:
        after = None if previous_event is None else cuda_event("previous_event", previous_event)
        # Until something uses the communication stream, no one can tell that a blocking call did not.
        unseen = self._stream is None and after is None and not asynchronous
        if unseen or self._device.type != "cuda":
            return ON_CURRENT_STREAM
        side = self.get_comm_stream()
        order_pending(side, inputs)
        return SideTransfer(side, after, bool(allocate_there), bool(asynchronous))


def check_handle(handle: object, kind: type[_Handle], source: str) -> _Handle:
    if not isinstance(handle, kind):
        raise ArgumentError(f"handle must be one that {source} returned, not a {type(handle).__name__}")
    return handle


def checked_weights(weights: Tensor | None) -> Tensor | None:
    """epccl's own calls take other types too, and copy weights that require a gradient."""
    if not isinstance(weights, Tensor):
        return weights
    if weights.dtype is not torch.float32:
        raise ArgumentError(f"topk_weights is {weights.dtype}; it must be {torch.float32}")
    return weights.detach() if weights.requires_grad else weights


def split_rows(x: Rows) -> tuple[Tensor, Tensor | None]:
    """Data and scales."""
    pair = x if isinstance(x, tuple) else (x, None)
    if len(pair) != 2:
        raise ArgumentError(f"x must be a tensor or a pair of data and scales, not {len(pair)} things")
    if isinstance(pair[0], Tensor) and pair[0].ndim != 2:
        raise ArgumentError(f"x has shape {list(pair[0].shape)}; it must be [any, any]")
    return pair


def rows_of(got: Dispatched) -> Rows:
    return got.rows if got.scales is None else (got.rows, got.scales)


def bias_pair(bias: Bias) -> tuple[Tensor | None, Tensor | None]:
    if not isinstance(bias, (tuple, list)):  # noqa: UP038 (a union takes longer)
        return bias, None  # type: ignore[return-value]
    if len(bias) != 2:
        raise ArgumentError(f"bias must be a tensor or a pair, not {len(bias)} things")
    return bias[0], bias[1]


def fit_rows(name: str, value: Tensor, plan: Plan, used: Callable[[], Tensor], transfer: Transfer) -> Tensor:
    """What is laid out as a dispatch's output may be padded, or cut anywhere behind its `used` rows."""
    if not isinstance(value, Tensor) or value.ndim == 0 or value.shape[0] == plan.capacity:
        return value
    tensor = check_tensor(name, value, plan.comm.device, (None,) * value.ndim)
    if len(tensor) > plan.capacity:
        return tensor[: plan.capacity]
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ArgumentError(
            f"{name} has {len(tensor)} rows; a graph needs all {plan.capacity} of the dispatch"
        )
    transfer.follow()
    transfer.keep(tensor)
    if len(tensor) < (least := int(used())):
        raise ArgumentError(f"{name} has {len(tensor)} rows, but the dispatch gave {least}")
    shape = torch.Size((plan.capacity, *tensor.shape[1:]))
    room = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    if tensor.is_contiguous() and room >= shape.numel():
        return tensor.as_strided((shape.numel(),), (1,)).view(shape)
    whole = tensor.new_empty(shape)
    whole[: len(tensor)] = tensor
    return whole


def add_counts(stats: Tensor, counts: Tensor) -> None:
    with torch.inference_mode():  # in which a server may have made them
        stats.add_(counts)


def overlap_of(transfer: Transfer, asynchronous: bool) -> EventOverlap:
    return EventOverlap(EventHandle._of(transfer.event) if asynchronous else None)
