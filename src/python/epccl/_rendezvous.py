"""How the ranks of a group come by a unique id, or learn why one of them cannot create its communicator."""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from . import _native
from ._groups import Ranks, notes_on, rank_and_size
from ._native import ArgumentError, RemoteError


class _Gathering:
    """Through a collective of the group, whose own time-out applies."""

    def __init__(self, group: Ranks) -> None:
        self._group = group

    def _gather(self, own: bytes | str) -> list[Any]:
        rank, size = rank_and_size(self._group)
        if not isinstance(self._group, dist.ProcessGroup):
            return [self._group.bcast(own if root == rank else None, root=root) for root in range(size)]
        gathered = [None] * size
        dist.all_gather_object(gathered, own, self._group)
        return gathered

    def withdraw(self, reason: str) -> None:
        self._gather(reason)

    def meet(self, unique_id: bytes, seconds: float) -> bytes:
        gathered = self._gather(unique_id)
        for reason in gathered:
            if isinstance(reason, str):
                raise RemoteError(reason)
        return bytes(gathered[0])


class _StoreMeeting:
    """Through the group's store, because a collective would make PyTorch create an NCCL communicator.

    Each rank keeps its state under a key: waiting for an answer, or failed. Rank 0 answers once all are
    waiting, or when one has failed and has not come again within EPCCL_RETRY_TIMEOUT. So a rank may try any
    number of times. A failure carries its rank's count of them, and is no news to a rank that has failed as
    often.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._store = group.get_group_store()
        self._rank, self._size = rank_and_size(group)
        self._notes = notes_on(group)
        self._failures = self._notes.get("failures", 0)
        self._failed_since: dict[int, float] = {}
        self._reason: str | None = None  # of the latest failure seen

    # A key is never deleted while another rank may read it, since reading waits for it.
    def _post(self, key: object, **state: object) -> None:
        self._store.set(f"epccl/{key}", json.dumps(state))

    def _read(self, key: object) -> dict[str, Any]:
        return (
            dict(json.loads(self._store.get(f"epccl/{key}"))) if self._store.check([f"epccl/{key}"]) else {}
        )

    def withdraw(self, reason: str) -> None:
        self._notes["failures"] = self._failures + 1
        self._post(self._rank, reason=reason, failures=self._failures + 1)

    def meet(self, unique_id: bytes, seconds: float) -> bytes:
        try:
            unique_id = self._lead(unique_id, seconds) if self._rank == 0 else self._follow(seconds)
        except BaseException as error:
            told = isinstance(error, RemoteError)
            self.withdraw(str(error) if told else f"rank {self._rank} stopped waiting: {error!r}")
            raise
        self._notes["failures"] = 0
        return unique_id

    @staticmethod
    def _polls(seconds: float) -> Iterator[None]:
        start = time.monotonic()
        while (waited := time.monotonic() - start) < seconds:
            yield
            time.sleep(min(max(waited / 10, 0.001), 0.1))

    def _has_given_up(self, rank: int, state: dict[str, Any]) -> bool:
        if "reason" not in state:
            self._failed_since.pop(rank, None)
            return False
        self._reason = state["reason"]
        if state["failures"] <= self._failures:
            return False
        since = self._failed_since.setdefault(rank, time.monotonic())
        return time.monotonic() - since >= _native.seconds_of_setting("EPCCL_RETRY_TIMEOUT")

    def _timed_out(self, absent: list[int], seconds: float) -> str:
        ranks = f"rank {absent[0]}" if len(absent) == 1 else f"{len(absent)} ranks, from rank {absent[0]} on,"
        late = f"{ranks} did not come to create the communicator within {seconds:g} s"
        return late if self._reason is None else f"{late}; before that, {self._reason}"

    def _lead(self, unique_id: bytes, seconds: float) -> bytes:
        self._post(0)
        peers = range(1, self._size)
        waiting: dict[int, str] = {}
        reason = None
        for _ in self._polls(seconds):
            self._reason = None
            # All are read again at the end, since one may have left meanwhile.
            for wanted in [peer for peer in peers if peer not in waiting], peers:
                for peer in wanted:
                    state = self._read(peer)
                    waiting.pop(peer, None)
                    if "answer" in state:
                        waiting[peer] = state["answer"]
                    if self._has_given_up(peer, state):
                        reason = state["reason"]
                if len(waiting) < len(peers):
                    break
            if reason is not None or len(waiting) == len(peers):
                break
        else:
            reason = self._timed_out([peer for peer in peers if peer not in waiting] or [0], seconds)
        for peer, key in waiting.items():
            self._post(peer)
            self._post(key, id=unique_id.hex(), refusal=reason)
        if reason is not None:
            raise RemoteError(reason)
        return unique_id

    def _follow(self, seconds: float) -> bytes:
        key = uuid.uuid4().hex
        self._post(self._rank, answer=key)
        # A little longer than rank 0, which knows who is missing.
        for _ in self._polls(seconds + min(seconds / 4, 1)):
            if answer := self._read(key):
                self._store.delete_key(f"epccl/{key}")
                if answer["refusal"] is not None:
                    raise RemoteError(answer["refusal"])
                return bytes.fromhex(answer["id"])
            self._reason = None
            if self._has_given_up(0, self._read(0)):
                raise RemoteError(self._reason)
        late = f"rank 0 gave no answer within {seconds:g} s; it, or a rank that it waits for, has not come"
        raise RemoteError(late if self._reason is None else f"{late}; before that, {self._reason}")


def rendezvous(group: Ranks) -> _Gathering | _StoreMeeting:
    """A rank calls `meet`, in which rank 0 gives an id and all get it, or else `withdraw`."""
    if type(group) is not dist.ProcessGroup:  # a subclass has no store
        return _Gathering(group)
    if group.size() > 1 and _is_fake(group):
        raise ArgumentError("group has PyTorch's fake backend, whose other ranks do not exist")
    return _StoreMeeting(group) if hasattr(group, "get_group_store") else _Gathering(group)  # PyTorch 2.8


def _is_fake(group: dist.ProcessGroup) -> bool:
    try:
        return "fake" in dist.get_backend(group)
    except ValueError:  # made without torch.distributed's knowledge
        return False
