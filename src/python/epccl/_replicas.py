"""Replicas of busy experts: choosing them, routing to them, and moving their tensors."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from . import _native
from ._checks import (
    INT32,
    INT64,
    SUMMABLE_TYPES,
    ceil_div,
    check_count,
    check_experts,
    check_ids,
    check_output,
    check_tensor,
    dense,
)
from ._communicator import Communicator, check_communicator, tell_peers
from ._native import ArgumentError

Tensors = Tensor | Sequence[Tensor]
Shape = tuple[int, int, int, int]  # E, L, S and the SM budget

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_BYTES, *_SUMMABLE = _native.TRANSFER_TYPES
_TYPE_NUMBERS = dict(zip(SUMMABLE_TYPES, _SUMMABLE, strict=True))


def _eager(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """torch.compiler.disable, but without importing the compiler."""

    @functools.wraps(method)
    def run(*args: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        return (torch.compiler.disable(method) if torch.compiler.is_compiling() else method)(
            *args, **keywords
        )

    return run


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def describe(
    shape: Sequence[int], table: Tensor, placement: Tensor | None = None, quotas: Tensor | None = None
) -> tuple[int, ...]:
    return *shape, *map(_address, (placement, table, quotas))


def place_slots(
    comm: _native.Comm, tables: tuple[int, ...], plans: bool, ids: Tensor, load: Tensor | None
) -> Tensor:
    ids = dense(ids)
    places, tokens = torch.empty_like(ids), math.prod(ids.shape[:-1])
    wide = ids.dtype is torch.int64
    _native.place_slots(comm, tables, plans, tokens, ids.shape[-1], wide, *map(_address, (ids, places, load)))
    return places


def transfer(
    comm: _native.Comm,
    tables: tuple[int, ...],
    adds: bool,
    owned: Sequence[Tensor],
    spare: Sequence[Tensor],
    held: Tensor | None = None,
) -> None:
    """Of contiguous tensors. Copies go as bytes, which serves any type."""
    pairs = []
    for ours, theirs in zip(owned, spare, strict=True):
        count = math.prod(ours.shape[1:])
        elements = (count, _TYPE_NUMBERS[ours.dtype]) if adds else (count * ours.itemsize, _BYTES)
        pairs += [(ours.data_ptr(), theirs.data_ptr(), *elements)] if count else []
    if pairs:
        _native.transfer(comm, tables, adds, _address(held), pairs)


class Replicas:
    """Spare places on every rank, in which copies of busy experts take part of their rows.

    Place i of rank r is numbered r * (L + S) + i, the first L being those of its own experts. Dispatch with
    places as ids, and `experts=places`. Creating this is local. Its calls run on the current stream, can be
    captured, and have no gradients; all but `reroute` are collective.

    Args:
        experts: E, over all ranks.
        spares: S, on each rank.
        placement: int32 [E]: the owners, as in `dispatch`.
        local_experts: L; the default is E / R, rounded up.
        sms: the SM budget; 0 is the communicator's.

    Attributes:
        places: R * (L + S).
        table: int32 [R, S]: the expert in each spare place, or -1, as at first. You may write or replace it,
            alike on all ranks.
        quotas: int32 [R, L + S]: each place's part of its expert's rows. Zeros, as at first, split evenly.
    """

    def __init__(
        self,
        comm: Communicator,
        experts: int,
        spares: int,
        *,
        placement: Tensor | None = None,
        local_experts: int | None = None,
        sms: int = 0,
    ) -> None:
        check_communicator(comm)
        self.comm, self.placement = comm, placement
        self._shape = check_shape(comm, experts, spares, local_experts, sms)
        self.experts, self.local_experts, self.spares, _ = self._shape
        self.places = comm.size * (self.local_experts + self.spares)
        self.table = torch.full((comm.size, self.spares), -1, dtype=torch.int32, device=comm.device)
        self.quotas = self.table.new_zeros(comm.size, self.local_experts + self.spares)

    @contextlib.contextmanager
    def _call(self, collective: bool = True) -> Iterator[tuple[int, ...]]:
        comm = self.comm
        try:
            table = self._check_table("table", self.table)
            quotas = check_output(
                "quotas", self.quotas, comm.device, (comm.size, self.places // comm.size), INT32
            )
            placement = self.placement
            if placement is not None:
                placement = dense(check_tensor("placement", placement, comm.device, (self.experts,), INT32))
            yield describe(self._shape, table, placement, quotas)
            comm.check()
        except Exception as error:
            if collective:
                tell_peers(comm, error)
            raise

    def _check_table(self, name: str, table: object) -> Tensor:
        return check_output(name, table, self.comm.device, (self.comm.size, self.spares), INT32)

    def _place(self, plans: bool, ids: Tensor, load: Tensor | None) -> Tensor:
        with self._call(plans) as tables:
            ids = check_slots(self.comm, ids)
            if load is not None:
                load = check_output("load", load, self.comm.device, (self.experts,), INT64)
            return place_slots(self.comm._native, tables, plans, ids, load)

    @_eager
    def balance(self, ids: Tensor, *, load: Tensor | None = None) -> Tensor:
        """Writes the table and quotas for all ranks' `ids`, within each node, and gives this rank's places.

        Args:
            ids: int32 or int64 [..., K]; -1 is unrouted.
            load: int64 [E], to which this rank's slots for each expert are added.
        """
        return self._place(True, ids, load)

    @_eager
    def reroute(self, ids: Tensor, *, load: Tensor | None = None) -> Tensor:
        """Gives the places by the table and quotas as they are. It prefers this node, and live ranks."""
        return self._place(False, ids, load)

    @_eager
    def rebalance(self, load: Tensor) -> None:
        """Updates the quotas, and few entries of the table, for all ranks' `load`, across nodes too."""
        with self._call() as tables:
            load = dense(check_tensor("load", load, self.comm.device, (self.experts,), INT64))
            _native.rebalance(self.comm._native, tables, load.data_ptr())

    @_eager
    def copy_weights(self, owned: Tensors, spare: Tensors, *, held: Tensor | None = None) -> None:
        """Fills the spare places that the table uses.

        Args:
            owned: [L, ...] of any type, or a sequence of such. A rank with fewer experts may give only those.
            spare: [S, ...] for each, with as many bytes an expert. From a `MemoryPool` it needs no staging.
            held: an earlier table, whose replicas are in place already and so are not copied again.
        """
        with self._call() as tables, torch.no_grad():
            held = None if held is None else self._check_table("held", held)
            ours, theirs = self._check_pairs(owned, spare, adds=False)
            increment_version(theirs)
            transfer(self.comm._native, tables, False, ours, theirs, held)

    @_eager
    def add_gradients(self, owned: Tensors, spare: Tensors) -> None:
        """Adds the replicas in `spare` to `owned`, in the table's order. Both are BF16, FP16 or float32."""
        with self._call() as tables, torch.no_grad():
            ours, theirs = self._check_pairs(owned, spare, adds=True)
            increment_version(ours)
            transfer(self.comm._native, tables, True, ours, theirs)

    def _check_pairs(self, owned: Tensors, spare: Tensors, adds: bool) -> tuple[list[Tensor], list[Tensor]]:
        ours = self._check_tensors("owned", owned, adds, written=adds)
        theirs = self._check_tensors("spare", spare, adds, written=not adds)
        if len(ours) != len(theirs):
            raise ArgumentError(f"spare has {len(theirs)} tensors, but owned has {len(ours)}")
        least = len(self.comm.local_experts(self.experts)) if self.placement is None else self.local_experts
        for one, other in zip(ours, theirs, strict=True):
            if not least <= len(one) <= self.local_experts:
                raise ArgumentError(
                    f"owned has shape {list(one.shape)}; it must be [{self.local_experts}, ...]"
                )
            expert_bytes = [math.prod(tensor.shape[1:]) * tensor.itemsize for tensor in (one, other)]
            if (
                len(other) != self.spares
                or expert_bytes[0] != expert_bytes[1]
                or (adds and one.dtype != other.dtype)
            ):
                raise ArgumentError(
                    f"spare is {other.dtype} {list(other.shape)}; it must have {self.spares} experts like "
                    f"those of {one.dtype} {list(one.shape)}"
                )
        return ours, theirs

    def _check_tensors(self, name: str, given: Tensors, summed: bool, written: bool) -> list[Tensor]:
        device, types, checked = self.comm.device, SUMMABLE_TYPES if summed else None, []
        for each in given if isinstance(given, Sequence) else [given]:
            tensor = check_tensor(name, each, device, (None,) * max(getattr(each, "ndim", 1), 1), types)
            checked.append(
                check_output(name, each, device, tensor.shape, [tensor.dtype]) if written else dense(tensor)
            )
        if not checked:
            raise ArgumentError(f"{name} has no tensors")
        return checked


def check_shape(
    comm: Communicator, experts: int, spares: int, local: int | None, sms: int, name: str = "spares"
) -> Shape:
    most, experts = _native.MAX_EXPERTS // comm.size, check_experts("experts", experts)
    fewest = ceil_div(check_count("experts", experts, 1, most * comm.size), comm.size)
    local = fewest if local is None else check_count("local_experts", local, fewest, most)
    return experts, local, check_count(name, spares, 0, most - local), check_count("sms", sms)


def check_slots(comm: Communicator, ids: object) -> Tensor:
    ids = check_tensor("ids", ids, comm.device, (None,) * max(getattr(ids, "ndim", 1), 1))
    check_ids("ids", ids.reshape(math.prod(ids.shape[:-1]), ids.shape[-1]), comm.device, None)
    return ids
