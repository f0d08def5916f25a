"""With masking a layer's replicas outlast its call, so that they can stand in for an owner that is lost."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._all_to_all import exchange
from ._communicator import Communicator
from ._replicas import Shape, describe, transfer


class KeptReplicas:
    """Knows which of this rank's spare places hold a whole expert, even after a call that has failed.

    An owner sends its expert's number after the tensors, so a replica that has its number has them all.
    If the layer has a room, compiled calls fill its `spares` too, and every call notes its table in `held`.
    """

    @torch.inference_mode(False)
    def __init__(
        self, comm: Communicator, shape: Shape, spares: Sequence[Tensor] = (), held: Tensor | None = None
    ) -> None:
        self._comm, self._shape, self._spares, self._held = comm, shape, list(spares), held
        owners = [rank for rank in range(comm.size) for _ in comm.local_experts(shape[0], rank)]
        self._owners = torch.tensor(owners, device=comm.device)
        self._own = torch.tensor(comm.local_experts(shape[0]), dtype=torch.int32, device=comm.device)
        self._filled = self._own.new_full((shape[2],), -1)

    def gather_table(self) -> Tensor:
        """Collective. Each rank speaks for its own places, so one that has just been admitted agrees too."""
        comm = self._comm
        counts = self._owners.new_ones(comm.size)
        rows, arrived = exchange(comm, self._filled.expand(comm.size, -1), counts, comm.size, zero=True)
        return rows[arrived.cumsum(0) - 1].where(arrived[:, None] != 0, -1)

    def orphans_in(self, table: Tensor) -> Tensor:
        """The entries whose owners are lost, and otherwise -1."""
        return table.where(self._comm.get_mask()[self._owners[table]] != 0, -1)

    def fill(self, owned: Sequence[Tensor], spare: Sequence[Tensor], table: Tensor, held: Tensor) -> None:
        """Collective: copies the weights. `spare` is the same memory each time."""
        rank, filled = self._comm.rank, self._filled
        filled.masked_fill_((filled != table[rank]) | (filled != held[rank]), -1)
        tables = describe(self._shape, table)
        transfer(self._comm._native, tables, False, [*owned, self._own], [*spare, filled], held)
        if self._held is not None:
            self._held.copy_(table)

    @torch.inference_mode(False)
    def spares_for(self, stacks: Sequence[Tensor]) -> list[Tensor]:
        """For a call whose blocks do not outlast it."""
        if [spare.shape[1:] for spare in self._spares] != [stack.shape[1:] for stack in stacks]:
            self._filled.fill_(-1)
            self._spares = [stack.new_zeros(self._shape[2], *stack.shape[1:]) for stack in stacks]
        self._spares = [spare.to(stack.dtype) for spare, stack in zip(self._spares, stacks, strict=True)]
        return self._spares
