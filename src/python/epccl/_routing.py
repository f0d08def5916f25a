"""Making, counting and thinning a routing before it is dispatched, without a wait on the host."""

import torch
from torch import Tensor

from . import _native
from ._all_to_all import exchange
from ._checks import SUMMABLE_TYPES, accepted, check_count, check_experts, check_ids, check_tensor, dense
from ._communicator import Communicator, check_communicator
from ._native import ArgumentError
from ._requests import Routes


def from_routing_map(
    routing_map: Tensor, probs: Tensor | None = None, *, topk: int
) -> tuple[Tensor, Tensor | None]:
    """The ids and weights, as [..., K], of a dense routing. Gradients reach `probs`.

    A token's experts come in ascending order, and then -1. One with more than `topk` experts gets E as its
    last id, which the dispatch reports.

    Args:
        routing_map: bool [..., E].
        probs: [..., E].
    """
    if not isinstance(routing_map, Tensor) or routing_map.ndim < 2:
        raise ArgumentError("routing_map must be a tensor of [..., E]")
    device, shape = routing_map.device, routing_map.shape
    routing_map = check_tensor("routing_map", routing_map, device, shape, (torch.bool,))
    experts, topk = shape[-1], check_count("topk", topk, 1, _native.MAX_TOPK)
    # A token's k-th expert is where its running count reaches k.
    counted = routing_map.cumsum(-1, dtype=torch.int32)
    wanted = torch.arange(1, topk + 1, dtype=torch.int32, device=device).repeat(*shape[:-1], 1)
    ids = torch.searchsorted(counted, wanted)
    unrouted = ids == experts
    weights = None
    if probs is not None:
        probs = check_tensor("probs", probs, device, shape, SUMMABLE_TYPES)
        weights = probs.gather(-1, ids.clamp(max=experts - 1)).masked_fill(unrouted, 0)
    too_many = (counted[..., -1:] > topk) & (wanted == topk)
    return ids.masked_fill(unrouted, -1).masked_fill(too_many, experts), weights


def count_ids(comm: Communicator, ids: Tensor, *, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Counts this rank's [T, K] ids as a dispatch without `placement` would route them. It is local.

    Gives each expert's slots (int32 [E]), each rank's tokens (int32 [R]), and which ranks each token goes to
    (bool [T, R]). An id out of range counts nowhere.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(count_ids)(comm, ids, experts=experts)  # type: ignore[no-any-return]
    check_communicator(comm)
    return comm._native.count_ids(ids, experts) or accepted(
        comm._native.count_ids(
            dense(check_ids("ids", ids, comm.device, None)), check_experts("experts", experts)
        )
    )


def _places_of(ids: Tensor, routes: Routes, comm: Communicator, local: int) -> Tensor:
    """rank * L + local expert, or R * L for a slot that goes nowhere."""
    experts, nowhere = routes.experts, comm.size * local
    if routes.placement is not None:
        table = routes.placement.long()
    else:
        each = torch.arange(experts, device=ids.device)
        fewer, larger = divmod(experts, comm.size)
        ranks = torch.maximum(each // (fewer + 1), (each - larger) // max(fewer, 1))
        ranks = each if fewer == 0 else ranks
        table = ranks * local + each - ranks * fewer - ranks.clamp(max=larger)
    places = table[ids.clamp(0, experts - 1)]
    routed = (ids >= 0) & (ids < experts) & (places >= 0) & (places < nowhere)
    if routes.device_tokens is not None:
        routed &= torch.arange(len(ids), device=ids.device).unsqueeze(1) < routes.device_tokens
    return places.masked_fill(~routed, nowhere)


def _number_within(bins: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """How many earlier items share each item's bin, and the sizes of the first `count` bins."""
    ordered, order = bins.flatten().sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(count + 1, device=bins.device))
    numbers = torch.arange(len(order), device=bins.device) - starts[ordered]
    return numbers[order.argsort()].view_as(bins), starts.diff()


def _fair_shares(wanted: Tensor, room: Tensor | int) -> Tensor:
    """Of [R, n]: no source gets more than it wants, nor two rows more than one that is left wanting."""
    ordered = wanted.sort(0).values
    left = torch.arange(len(wanted), 0, -1, device=wanted.device).unsqueeze(1)
    level = ((room - (ordered.cumsum(0) - ordered)) // left).amax(0).clamp(min=0)
    shares = torch.minimum(wanted, level)
    unmet = wanted > shares
    return shares + (unmet & (unmet.cumsum(0) <= room - shares.sum(0)))


def _swap_rows(comm: Communicator, rows: Tensor) -> Tensor:
    """Sends row r to rank r, and gives a row from each. That of a masked rank is zero."""
    got, arrived = exchange(comm, rows, rows.new_ones(comm.size), comm.size, zero=False)
    if not comm.masking:
        return got
    return torch.where(arrived.unsqueeze(1) > 0, got[(arrived.cumsum(0) - 1).clamp(min=0)], 0)


def drop_fairly(comm: Communicator, routes: Routes) -> tuple[Tensor, Tensor]:
    """Ids without each source's last slots, so that the rest fits everywhere, and the demand before.

    Sources tell each rank what they want to send, and get their shares back. `routes` has been checked.
    """
    ids, ranks, local, capacity = routes.ids, comm.size, routes.local_experts, routes.capacity
    assert local is not None and capacity is not None
    places = _places_of(ids.long(), routes, comm, local)

    if routes.layout == "rank":  # a token counts once at each rank
        targets = places // local
        reached = (targets.unsqueeze(2) == torch.arange(ranks + 1, device=ids.device)).any(1)
        numbers, wanted, bins = reached.cumsum(0).gather(1, targets) - 1, reached.sum(0)[:-1], targets
    else:
        numbers, wanted = _number_within(places, ranks * local)
        bins = places
    asked = _swap_rows(comm, wanted.view(ranks, -1))
    room: Tensor | int = capacity
    demand = asked.sum(0).amax()
    if routes.layout == "expert":  # the experts share the rows, and each may leave a gap
        unit = routes.alignment
        demand = ((asked.sum(0) + (unit - 1)) // unit * unit).sum()
        gaps = (asked.sum(0) > 0).sum() * (unit - 1)
        room = torch.where(demand <= capacity, capacity, (capacity // unit * unit - gaps).clamp(min=0))
        asked, bins = asked.sum(1, keepdim=True), places // local
        numbers = _number_within(bins, ranks)[0]
    shares = _swap_rows(comm, _fair_shares(asked, room)).flatten()
    routed = bins < len(shares)  # the dispatch must still see a bad id
    return ids.masked_fill(routed & (numbers >= shares[bins.clamp(max=len(shares) - 1)]), -1), demand
