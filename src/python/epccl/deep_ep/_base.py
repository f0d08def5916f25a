"""What Buffer and ElasticBuffer share."""

from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

import torch
from torch import Tensor

from .. import _groups
from .._calls import Dispatch, Geometry, Routing, ceil_div
from .._checks import SUMMABLE_TYPES, check_scales, check_tensor
from .._communicator import Communicator, communicator
from .._groups import Group
from .._native import ArgumentError, Error
from .._streams import SideTransfer, Transfer
from ._events import Event, EventHandle, EventOverlap, cuda_event

Rows = Tensor | tuple[Tensor, Tensor]  # alone, or with their scales
Bias = Tensor | Sequence[Tensor | None] | None

_Handle = TypeVar("_Handle")


def get_physical_domain_size(group: Group) -> tuple[int, int]:
    """Nodes, and ranks on a node. Collective only if no buffer or earlier call has found out."""
    notes = _groups.notes_on(group)
    if "nodes" not in notes:
        notes["nodes"] = communicator(group).nodes
    return notes["nodes"], ceil_div(_groups.rank_and_size(group)[1], notes["nodes"])


def get_logical_domain_size(group: Group, allow_hybrid_mode: bool = True) -> tuple[int, int]:
    """Scale-out and scale-up ranks, whose product is the group's size."""
    nodes, node_ranks = get_physical_domain_size(group)
    size = _groups.rank_and_size(group)[1]
    return (nodes, node_ranks) if allow_hybrid_mode and nodes * node_ranks == size else (1, size)


def left_out(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **keywords: object) -> NoReturn:
        raise NotImplementedError(f"epccl.deep_ep has no {name}")

    return refuse


class BufferBase:
    """Owns a communicator and its stream. Dropping a buffer is local, and its handles stay valid."""

    def __init__(self, group: Group, comm: Communicator, explicitly_destroy: bool) -> None:
        self.group = group
        self.explicitly_destroy = explicitly_destroy
        self.runtime: Communicator | None = comm
        self._device = comm.device
        self._stream: torch.cuda.Stream | None = None
        _groups.notes_on(group)["nodes"] = comm.nodes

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

    def get_comm_stream(self) -> torch.cuda.Stream:
        if self._stream is None:
            if self._device.type != "cuda":
                raise Error("a buffer on the CPU has no stream")
            self._stream = torch.cuda.Stream(self._device, priority=-1)
        return self._stream

    def _transfer(self, previous_event: Event | None, asynchronous: bool, allocate_there: bool) -> Transfer:
        after = cuda_event("previous_event", previous_event)
        # Until something uses the communication stream, no one can tell that a blocking call did not.
        unseen = self._stream is None and after is None and not asynchronous
        if unseen or self._device.type != "cuda":
            return Transfer(self._device)
        return SideTransfer(self.get_comm_stream(), after, bool(allocate_there), bool(asynchronous))

    def _geometry(
        self, layout: int, experts: int, topk: int, alignment: int = 1, direct: int = 0
    ) -> Geometry:
        return Geometry(layout, experts, ceil_div(experts, self._comm().size), topk, alignment, direct)

    def _check_x(self, x: Rows, tokens: int | None) -> tuple[Tensor, Tensor | None]:
        if not isinstance(x, tuple):
            return check_tensor("x", x, self._device, (tokens, None)), None
        if len(x) != 2:
            raise ArgumentError(f"x must be a tensor or a pair of data and scales, not {len(x)} things")
        data = check_tensor("x[0]", x[0], self._device, (tokens, None))
        return data, check_scales("x[1]", x[1], self._device, data.shape[0])

    def _check_received(
        self,
        name: str,
        value: object,
        routing: Routing,
        width: Sequence[int | None] = (None,),
        dtypes: Sequence[torch.dtype] = SUMMABLE_TYPES,
    ) -> Tensor:
        """For what is laid out as a dispatch's output, perhaps with padding behind it."""
        tensor = check_tensor(name, value, self._device, (None, *width), dtypes)
        if tensor.shape[0] < routing.capacity:
            raise ArgumentError(
                f"{name} has {tensor.shape[0]} rows, but the dispatch gave {routing.capacity}"
            )
        return tensor

    def _check_biases(self, bias: Bias, routing: Routing, x: Tensor) -> Sequence[Tensor | None]:
        biases = bias if isinstance(bias, tuple | list) else (bias, None)
        if len(biases) != 2:
            raise ArgumentError(f"bias must be a tensor or a pair, not {len(biases)} things")
        shape = routing.tokens, x.shape[1]
        return [
            None if one is None else check_tensor("bias", one, self._device, shape, (x.dtype,))
            for one in biases
        ]


def check_handle(handle: object, kind: type[_Handle], source: str) -> _Handle:
    if not isinstance(handle, kind):
        raise ArgumentError(f"handle must be one that {source} returned, not a {type(handle).__name__}")
    return handle


def add_rows(call: Dispatch, data: Tensor, scales: Tensor | None, column_major: bool = False) -> Rows:
    rows = call.rows(data)
    return rows if scales is None else (rows, call.scales(scales, column_major))


def overlap_of(transfer: Transfer, asynchronous: bool) -> EventOverlap:
    return EventOverlap(EventHandle._of(transfer.event) if asynchronous else None)
