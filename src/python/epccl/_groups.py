"""What epccl needs of a PyTorch process group or an mpi4py communicator."""

import weakref
from typing import Any, Protocol, TypeAlias

import torch
import torch.distributed as dist

from . import _native
from ._native import ArgumentError


class MpiComm(Protocol):
    def Get_rank(self) -> int: ...
    def Get_size(self) -> int: ...
    def bcast(self, obj: Any, root: int = 0) -> Any: ...  # noqa: ANN401


Group: TypeAlias = dist.ProcessGroup | MpiComm


def resolve(group: Group | None) -> Group:
    if group is None:
        if dist.group.WORLD is None:
            raise ArgumentError("group is None, and torch.distributed has no default process group")
        return dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup) and not hasattr(group, "Get_rank"):
        raise ArgumentError(
            f"group must be a process group of this rank, or an mpi4py communicator, not {group!r}"
        )
    return group


def rank_and_size(group: Group) -> tuple[int, int]:
    if isinstance(group, dist.ProcessGroup):
        return group.rank(), group.size()
    return group.Get_rank(), group.Get_size()


def nccl_pointer(group: Group) -> int:
    """The group's NCCL communicator on the current GPU, or 0. Only the library's vote may branch on it."""
    if not isinstance(group, dist.ProcessGroup):
        return 0
    try:
        backend = group._get_backend(torch.device("cuda"))
    except RuntimeError:  # the group has no backend for GPUs
        return 0
    return int(backend._comm_ptr()) if hasattr(backend, "_comm_ptr") else 0


def share_unique_id(group: Group) -> bytes:
    rank, size = rank_and_size(group)
    if not isinstance(group, dist.ProcessGroup):
        return bytes(group.bcast(_native.unique_id() if rank == 0 else None, root=0))
    if not hasattr(group, "get_group_store"):  # PyTorch 2.8
        gathered = [b""] * size
        dist.all_gather_object(gathered, _native.unique_id() if rank == 0 else b"", group)
        return gathered[0]

    # Through the store, because a broadcast would make PyTorch create an NCCL communicator. Rank 0 cannot
    # post again before all have taken their copy, since it waits for them in the communicator's creation.
    store = group.get_group_store()
    if rank != 0:
        unique_id = bytes(store.get(f"epccl/id/{rank}"))
        store.delete_key(f"epccl/id/{rank}")
        return unique_id
    unique_id = _native.unique_id()
    for peer in range(1, size):
        store.set(f"epccl/id/{peer}", unique_id)  # type: ignore[arg-type]
    return unique_id


# By identity, because an mpi4py communicator has no hash.
_notes: dict[int, dict[object, Any]] = {}


def notes_on(group: Group) -> dict[object, Any]:
    """A dictionary that lives as long as the group. Its values must not refer to the group."""
    if id(group) not in _notes:
        weakref.finalize(group, _notes.pop, id(group))
        _notes[id(group)] = {}
    return _notes[id(group)]
