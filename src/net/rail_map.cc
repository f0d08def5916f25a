#include "net/rail_map.h"

#include <algorithm>
#include <optional>

#include "base/error.h"

namespace epccl::net {
namespace {

// The NIC of `to` that is on one rail with a NIC of `from`, if it has one.
std::optional<uint16_t> railmateOf(uint16_t device, const RailMap::Nics& from, const RailMap::Nics& to) {
  if (from.devices == to.devices) return device;
  const auto counts = [](const RailMap::Nics& nics, uint16_t index) {
    return index >= RailMap::kMaskedDevices || (nics.passedOver >> index & 1U) == 0;
  };
  int rail = 0;
  for (uint16_t index = 0; index < device; ++index) rail += counts(from, index) ? 1 : 0;
  for (uint16_t index = 0; index < to.devices; ++index) {
    if (counts(to, index) && rail-- == 0) return index;
  }
  return std::nullopt;
}

}  // namespace

std::vector<RailMap::Lane> RailMap::lanes(int rank, int peer) const {
  const Nics& ours = nicsOfRank_[rank];
  const Nics& theirs = nicsOfRank_[peer];
  const Nics& lower = rank < peer ? ours : theirs;
  const Nics& higher = rank < peer ? theirs : ours;
  std::vector<Lane> found;
  if (cross_) {
    for (size_t index = 0; index < std::min(ours.count, theirs.count); ++index)
      found.push_back({ours.own[index], theirs.own[index]});
    return found;
  }
  const auto laneOf = [&](bool fromLower, uint16_t device, uint16_t mate) {
    return fromLower == (rank < peer) ? Lane{device, mate} : Lane{mate, device};
  };
  for (const uint16_t device : std::span(lower.own).first(lower.count)) {
    const std::optional<uint16_t> mate = railmateOf(device, lower, higher);
    if (mate && std::ranges::count(std::span(higher.own).first(higher.count), *mate) != 0)
      found.push_back(laneOf(true, device, *mate));
  }
  if (!found.empty()) return found;
  // Each rank leaves its own rail for half of such peers.
  const bool isLowers = (rank + peer) % 2 == 0;
  for (const bool fromLower : {isLowers, !isLowers}) {
    const Nics& owner = fromLower ? lower : higher;
    if (const std::optional<uint16_t> mate = railmateOf(owner.own[0], owner, fromLower ? higher : lower))
      return {laneOf(fromLower, owner.own[0], *mate)};
  }
  fail(ncclInternalError, "ranks {} and {} have no rail in common", rank, peer);
}

}  // namespace epccl::net
