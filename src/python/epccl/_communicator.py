"""Communicators, and the one that each group has."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from . import _groups, _native
from ._checks import INT32, ceil_div, check_count, check_experts, check_output, round_up
from ._groups import Group
from ._native import ArgumentError
from ._rendezvous import rendezvous
from ._tokens import new_token

Device = torch.device | str | int


def _resolve_device(device: Device | None, group: Group | None) -> torch.device:
    if device is None and isinstance(group, DeviceMesh):
        device = group.device_type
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


class Stats(NamedTuple):
    """Totals over a rank's finished calls.

    Attributes:
        peer_rows: rows that it has read from other ranks.
        net_rows: rows that came to it over the network.
        wire_bytes: all that it has sent to other nodes, in `wire_messages` messages.
        kernel: what its latest call was given, for logs. Names may change between releases.
    """

    peer_rows: int
    net_rows: int
    wire_bytes: int
    wire_messages: int
    kernel: str


class Verdict(NamedTuple):
    """On the calls since the last `agree` or `admit`.

    Attributes:
        masked: the ranks that are out.
        changed: whether those calls may have lost a rank, and are to be repeated.
    """

    masked: list[int]
    changed: bool


class Communicator:
    """The ranks of a group, and a workspace on one device. Creating one and `barrier` are collective.

    A copy of a model shares its communicator.

    Args:
        group: a process group with any backend, a mesh of one dimension, or an mpi4py communicator; None is
            the default group.
        device: None is the mesh's; or follows `EPCCL_DEVICE`, and is otherwise the current GPU, or else the
            CPU.
        sms: the SM budget of calls that name none; 0 follows `EPCCL_SMS`.
        timeout: seconds that a call may wait for another rank; None follows `EPCCL_TIMEOUT`.
        split_bytes: room for the first halves of split calls, as `split_bytes_for` reckons it.
        masking: goes on without ranks that are masked or gone.
        max_ranks: with `masking`, the `size`, if that is to be more than the group's. The further ranks are
            masked until they `join`.
        grows_across_nodes: ranks may join from other nodes, although all start on one.

    Attributes:
        nodes: sets of ranks that can map each other's memory; this rank's is `node`.
        reuses_nccl: whether the group's NCCL communicator was borrowed, which needs one on every rank.
    """

    def __init__(
        self,
        group: Group | None = None,
        *,
        device: Device | None = None,
        sms: int = 0,
        timeout: float | None = None,
        split_bytes: int = 0,
        masking: bool = False,
        max_ranks: int = 0,
        grows_across_nodes: bool = False,
    ) -> None:
        ranks = _groups.resolve(group)
        self.rank, members = _groups.rank_and_size(ranks)
        meeting = rendezvous(ranks)
        try:
            self.device = _resolve_device(device, group)
            self.masking = bool(masking)
            room = check_count("max_ranks", max_ranks)
            tile_bytes = _native.BANKS * max(members, room) * _native.MAX_TILE_BYTES
            tiles = ceil_div(check_count("split_bytes", split_bytes, 0, 2**63), tile_bytes)
            settings = dict(
                device=self.device,
                sms=check_count("sms", sms),
                timeout=0.0 if timeout is None else _check_seconds("timeout", timeout),
                no_nccl_reuse=os.environ.get("EP_REUSE_NCCL_COMM", "").strip() == "0",
                split_tiles=min(tiles, _native.MAX_MAILBOX_DEPTH),
                masking=self.masking,
                max_ranks=room,
                grows_across_nodes=bool(grows_across_nodes),
            )
            seconds = _native.seconds_of_setting("EPCCL_TIMEOUT") if timeout is None else timeout
            unique_id = _native.unique_id() if self.rank == 0 else b""
        except Exception as error:
            meeting.withdraw(_could_not_create(self.rank, error))
            raise
        with torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext():
            unique_id = meeting.meet(unique_id, seconds)
            self._adopt(_native.Comm(members, unique_id, self.rank, _groups.nccl_pointer(ranks), settings))

    @classmethod
    def join(
        cls,
        token: bytes,
        rank: int,
        *,
        device: Device | None = None,
        sms: int = 0,
        timeout: float | None = None,
    ) -> "Communicator":
        """Makes `rank` of the communicator that gave `token`, while its ranks go on. It needs no group.

        All other ranks are masked here until this one has called `admit`, so it can first warm up.
        """
        if not isinstance(token, bytes):
            raise ArgumentError(
                f"token is {type(token).__name__}; it must be the bytes of Communicator.token()"
            )
        self = cls.__new__(cls)
        self.rank, self.device, self.masking = check_count("rank", rank), _resolve_device(device, None), True
        settings = dict(
            device=self.device,
            sms=check_count("sms", sms),
            timeout=0.0 if timeout is None else _check_seconds("timeout", timeout),
        )
        with torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext():
            self._adopt(_native.Comm(0, token, self.rank, 0, settings))
        return self

    def _adopt(self, native: _native.Comm) -> None:
        self._native = native
        self._read_info()
        with torch.inference_mode(False):
            self._token = new_token(self._native)

    def _read_info(self) -> None:
        self.size, self.nodes, self.node, self.sms, self.reuses_nccl, self.workspace_bytes = (
            self._native.info()
        )

    @staticmethod
    def split_bytes_for(tokens: int, row_bytes: int, ranks: int) -> int:
        """The `split_bytes` with which a first half sends all of so many tokens, of any rank."""
        row_bytes = _native.staged_row_bytes(check_count("row_bytes", row_bytes, 0, 2**40))
        return round_up(_native.BANKS * ranks * tokens * row_bytes, 2 << 20)

    def local_experts(self, experts: int, rank: int | None = None) -> range:
        """Those that this rank holds, or another, when a dispatch has no `placement`."""
        fewer, larger = divmod(check_experts("experts", experts), self.size)
        rank = self.rank if rank is None else check_count("rank", rank, 0, self.size - 1)
        first = rank * fewer + min(rank, larger)
        return range(first, first + fewer + (rank < larger))

    def barrier(self) -> None:
        """On the current stream. With `masking`, it masks the ranks that stay away."""
        self._native.barrier()

    def set_mask(self, rank: int | None, masked: bool = True) -> None:
        """Calls that follow in the current stream leave a rank out, or with None all others. It is local."""
        self._check_masking()
        number = -1 if rank is None else check_count("rank", rank, 0, self.size - 1)
        self._native.set_mask(number, bool(masked))

    def get_mask(self, out: Tensor | None = None) -> Tensor:
        """int32 [R], written on the current stream: 1 for each masked rank, and otherwise 0."""
        self._check_masking()
        if out is None:
            out = torch.empty(self.size, dtype=torch.int32, device=self.device)
        self._native.get_mask(check_output("out", out, self.device, (self.size,), INT32).data_ptr())
        return out

    def agree(self) -> Verdict:
        """Waits for the current stream, and gives all ranks that go on one verdict on their calls."""
        self._check_masking()
        return Verdict(*self._native.agree())

    def token(self) -> bytes:
        """The secret with which a process may `join`. That of any live rank will do."""
        self._check_masking()
        return self._native.token()

    def admit(self, wait: float = 0) -> list[int]:
        """Lets in the ranks that are in this same call, be they evicted or new, and gives those still masked.

        The others `wait` up to so many seconds for evicted ranks whose processes still answer. An evicted
        rank asks only if its `wait` is above 0, and otherwise raises.
        """
        self._check_masking()
        masked = self._native.admit(0.0 if wait == 0 else _check_seconds("wait", wait))
        self._read_info()
        return masked

    def suspend(self) -> None:
        """Collective: waits for the current stream and frees the workspace. Calls raise until `resume`."""
        self._native.suspend()

    def resume(self) -> None:
        """Collective. Graphs that were captured before `suspend` replay again."""
        self._native.resume()
        self._read_info()

    def _check_masking(self) -> None:
        if not self.masking:
            raise _native.Error("masks need a communicator made with masking=True")

    def stats(self) -> Stats:
        return Stats(*self._native.stats())

    def check(self) -> None:
        """Raises what the GPU has found in calls that have run so far. Every call also ends with this."""
        self._native.check()

    def set_timeout(self, seconds: float) -> None:
        """Also applies to calls that are waiting or captured."""
        self._native.set_timeout(_check_seconds("seconds", seconds))

    def refuse(self, reason: str) -> None:
        """Says that this rank did not make a collective call, as epccl's own calls do when they raise.

        Unless it makes one within `EPCCL_RETRY_TIMEOUT`, peers that wait for it fail with this reason.
        """
        self._native.refuse(str(reason).encode(errors="replace").decode().replace("\0", " "))

    def abort(self) -> None:
        """From any thread: ends this rank's waits, fails its later calls and tells the peers."""
        self._native.abort()

    def destroy(self) -> None:
        """Waits for this rank's eager calls and frees the workspace, as dropping the last reference does."""
        self._native.destroy()

    def __copy__(self) -> "Communicator":
        return self

    def __deepcopy__(self, memo: object) -> "Communicator":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a communicator belongs to its process; save the state_dict() of a model that has one"
        )

    def __repr__(self) -> str:
        return f"<epccl.Communicator: rank {self.rank} of {self.size} on {self.device}>"


def tell_peers(comm: Communicator, error: Exception) -> None:
    """Of an error that a collective call is about to raise."""
    if not isinstance(error, _native.DataError):  # which a call raises after it has run
        comm.refuse(f"{type(error).__name__}: {error}")


def check_communicator(comm: object) -> None:
    if not isinstance(comm, Communicator):
        raise ArgumentError(f"comm must be an epccl.Communicator, not {type(comm).__name__}")


def _could_not_create(rank: int, error: Exception) -> str:
    return f"rank {rank} could not create its communicator: {error}"


@contextlib.contextmanager
def before_creation(group: Group | None) -> Iterator[None]:
    """A context for checks that precede `Communicator(group)`. If one raises, the other ranks learn why."""
    try:
        yield
    except Exception as error:
        with contextlib.suppress(ArgumentError):  # a bad group has no ranks to tell
            ranks = _groups.resolve(group)
            rendezvous(ranks).withdraw(_could_not_create(_groups.rank_and_size(ranks)[0], error))
        raise


def _check_seconds(name: str, seconds: object) -> float:
    if not isinstance(seconds, int | float) or not seconds > 0:
        raise ArgumentError(f"{name} is {seconds!r}; it must be a number of seconds above 0")
    return float(seconds)


def communicator(group: Group | None = None, *, device: Device | None = None) -> Communicator:
    """The group's communicator on a device, which is kept for as long as the group lives.

    Only the first call is collective, and the first after that communicator's `destroy()`.
    """
    notes = _groups.notes_on(_groups.resolve(group))
    try:
        device = _resolve_device(device, group)
    except ArgumentError:
        return Communicator(group, device=device)  # which raises it too, and tells the peers
    known: Communicator | None = notes.get(device)
    if known is None or known._native.destroyed():
        known = notes[device] = Communicator(group, device=device)
    return known
