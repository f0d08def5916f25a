"""Communicators, and the one that each group has."""

import contextlib
import itertools
import os
import weakref

import torch

from . import _groups, _native
from ._checks import check_count
from ._groups import Group
from ._native import ArgumentError

Device = torch.device | str | int

# A custom op takes only tensors and numbers, so it finds its communicator here.
by_key: "weakref.WeakValueDictionary[int, Communicator]" = weakref.WeakValueDictionary()
_keys = itertools.count()


def _resolve_device(device: Device | None) -> torch.device:
    if device is None:
        setting = os.environ.get("EPCCL_DEVICE", "").strip().lower()
        device = "cuda" if setting == "cuda" or (setting != "host" and torch.cuda.is_available()) else "cpu"
    try:
        given = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"device is {device!r}: {error}") from None
    if given.type == "cpu":
        return torch.device("cpu")
    if given.type != "cuda" or (given.index or 0) >= torch.cuda.device_count():
        raise ArgumentError(f"device is {given}; it must be the CPU or a CUDA device that PyTorch can use")
    return torch.device("cuda", torch.cuda.current_device() if given.index is None else given.index)


class Communicator:
    """The ranks of a group, and a workspace on one device. Creating one is collective; nothing else here is.

    Args:
        group: a process group with any backend, or an mpi4py communicator; None is the default group.
        device: None follows `EPCCL_DEVICE`, and is otherwise the current GPU, or the CPU without one.
        sms: the SM budget of calls that name none; 0 follows `EPCCL_SMS`.
        timeout: seconds that any wait for another rank may last; None follows `EPCCL_TIMEOUT`.

    Attributes:
        nodes: sets of ranks that can map each other's memory.
        reuses_nccl: whether the group's NCCL communicator was borrowed, which needs one on every rank.
    """

    def __init__(
        self,
        group: Group | None = None,
        *,
        device: Device | None = None,
        sms: int = 0,
        timeout: float | None = None,
    ) -> None:
        group = _groups.resolve(group)
        self.rank, self.size = _groups.rank_and_size(group)
        self.device = _resolve_device(device)
        on_gpu = self.device.type == "cuda"

        config = self._config()
        config.device = _native.DEVICE_CUDA if on_gpu else _native.DEVICE_HOST
        config.sms = check_count("sms", sms)
        config.timeout_seconds = 0.0 if timeout is None else _check_seconds("timeout", timeout)
        config.no_nccl_reuse = int(os.environ.get("EP_REUSE_NCCL_COMM", "").strip() == "0")
        with torch.cuda.device(self.device) if on_gpu else contextlib.nullcontext():
            nccl = _groups.nccl_pointer(group)
            self._native = _native.Comm(self.size, _groups.share_unique_id(group), self.rank, nccl, config)

        info = self._native.info()
        self.nodes = info.nodes
        self.sms = info.sms
        self.reuses_nccl = bool(info.reuses_nccl)
        self.workspace_bytes = info.workspace_bytes
        # What open split calls use. A later call may finish one, even if its caller has dropped it.
        self._open_transfers: set[object] = set()
        self._key = next(_keys)
        by_key[self._key] = self

    def _config(self) -> _native.Config:
        return _native.Config()

    def check(self) -> None:
        """Raises what the GPU has found in calls that have run so far. Every call also ends with this."""
        self._native.check()

    def set_timeout(self, seconds: float) -> None:
        """Also applies to calls that are waiting or captured."""
        self._native.set_timeout(_check_seconds("seconds", seconds))

    def abort(self) -> None:
        """From any thread: ends this rank's waits, fails its later calls and tells the peers."""
        self._native.abort()

    def destroy(self) -> None:
        """Waits for this rank's eager calls and frees the workspace, as dropping the last reference does."""
        self._native.destroy()

    def __repr__(self) -> str:
        return f"<epccl.Communicator: rank {self.rank} of {self.size} on {self.device}>"


def _check_seconds(name: str, seconds: object) -> float:
    if not isinstance(seconds, int | float) or not seconds > 0:
        raise ArgumentError(f"{name} is {seconds!r}; it must be a number of seconds above 0")
    return float(seconds)


def communicator(group: Group | None = None, *, device: Device | None = None) -> Communicator:
    """The group's communicator on a device, which is kept for as long as the group lives.

    Only the first call is collective, and the first after that communicator's `destroy()`.
    """
    group = _groups.resolve(group)
    device = _resolve_device(device)
    notes = _groups.notes_on(group)
    known: Communicator | None = notes.get(device)
    if known is None or known._native.destroyed():
        known = notes[device] = Communicator(group, device=device)
    return known
