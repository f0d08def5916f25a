"""What epccl needs of a PyTorch process group, a device mesh or an mpi4py communicator."""

import weakref
from typing import Any, Protocol, TypeAlias

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ._native import ArgumentError


class MpiComm(Protocol):
    def Get_rank(self) -> int: ...
    def Get_size(self) -> int: ...
    def bcast(self, obj: Any, root: int = 0) -> Any: ...  # noqa: ANN401


Ranks: TypeAlias = dist.ProcessGroup | MpiComm
Group: TypeAlias = Ranks | DeviceMesh
"""A process group with any backend, an mpi4py communicator, or a device mesh of one dimension."""


def resolve(group: Group | None) -> Ranks:
    if group is None:
        if dist.group.WORLD is None:
            raise ArgumentError("group is None, and torch.distributed has no default process group")
        return dist.group.WORLD
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ArgumentError(
                f"group is a mesh of {group.ndim} dimensions; pass one of them, as mesh['ep']"
            )
        return group.get_group()
    if not isinstance(group, dist.ProcessGroup) and not hasattr(group, "Get_rank"):
        raise ArgumentError(
            f"group must be a process group of this rank, a mesh or an mpi4py communicator, not {group!r}"
        )
    return group


def rank_and_size(group: Ranks) -> tuple[int, int]:
    if isinstance(group, dist.ProcessGroup):
        return group.rank(), group.size()
    return group.Get_rank(), group.Get_size()


def nccl_pointer(group: Ranks) -> int:
    """The group's NCCL communicator on the current GPU, or 0. Only the library's vote may branch on it."""
    if type(group) is not dist.ProcessGroup:  # a subclass may drop the group that it forwards to
        return 0
    try:
        backend = group._get_backend(torch.device("cuda"))
    except RuntimeError:  # the group has no backend for GPUs
        return 0
    return int(backend._comm_ptr()) if hasattr(backend, "_comm_ptr") else 0


# By identity, because an mpi4py communicator has no hash.
_notes: dict[int, dict[object, Any]] = {}


def notes_on(group: Ranks) -> dict[object, Any]:
    """A dictionary that lives as long as the group. Its values must not refer to the group."""
    if id(group) not in _notes:
        weakref.finalize(group, _notes.pop, id(group))
        _notes[id(group)] = {}
    return _notes[id(group)]
