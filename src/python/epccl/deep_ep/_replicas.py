"""DeepEP 2.5's tables of replicas, which each node has for itself, as epccl's one table."""

import torch
from torch import Tensor

from .. import ArgumentError, Communicator, Replicas, all_to_all
from ..checks import check_tensor


def _gather(comm: Communicator, row: Tensor) -> Tensor:
    counts = torch.ones(comm.size, dtype=torch.int64, device=comm.device)
    return all_to_all(comm, row.expand(comm.size, -1), counts, capacity=comm.size)[0]


def replicas_of(comm: Communicator, owned: object, mapping: Tensor, sms: int) -> Replicas:
    """Collective across nodes. The tensors of `owned` are [L, ...]."""
    first = owned[0] if isinstance(owned, list | tuple) and owned else owned
    if not isinstance(first, Tensor) or first.ndim == 0 or len(first) == 0:
        raise ArgumentError("owned must be tensors with a row for each of this rank's experts")
    domain, local = comm.size // comm.nodes, len(first)
    mapping = check_tensor("redundancy_mapping", mapping, comm.device, (domain, None), (torch.int32,))
    replicas = Replicas(comm, comm.size * local, mapping.shape[1], sms=sms)
    if comm.nodes == 1:
        replicas.table = mapping.contiguous()
    if comm.nodes == 1 or replicas.spares == 0:
        return replicas
    beside = _gather(comm, mapping.new_full((1,), comm.node))[:, 0] == comm.node
    members = beside.int().argsort(descending=True, stable=True).int()
    row = mapping.index_select(0, beside[: comm.rank].sum().clamp(max=domain - 1).view(1))[0]
    experts = members[(row // local).clamp(0, domain - 1)] * local + row % local
    # What is out of range stays so, and is reported.
    replicas.table = _gather(comm, experts.where(row < domain * local, replicas.experts).where(row >= 0, row))
    return replicas
