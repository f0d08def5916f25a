#include "protocol/topology.h"

#include <algorithm>
#include <numeric>

namespace epccl {

Topology::Topology(std::vector<int> nodeOfRank)
    : nodeOfRank_(std::move(nodeOfRank)), order_(ranks()), position_(ranks()), groupOfRank_(ranks()) {
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::stable_sort(order_, {}, [&](int rank) { return nodeOf(rank); });
  for (int first = 0; first < ranks(); ++nodes_) {
    int end = first;
    while (end < ranks() && nodeOf(order_[end]) == nodeOf(order_[first])) ++end;
    const int size = end - first <= kMaxGroupRanks ? end - first : 1;
    for (int position = first; position < end; ++position) {
      if ((position - first) % size == 0) groups_.push_back({position, size});
      position_[order_[position]] = position;
      groupOfRank_[order_[position]] = static_cast<int>(groups_.size()) - 1;
    }
    first = end;
  }
}

std::span<const int> Topology::groupOf(int rank, NetPath path) const {
  const Group group = path == NetPath::kDirect ? Group{position_[rank], 1} : groups_[groupOfRank_[rank]];
  return std::span(order_).subspan(group.first, group.size);
}

int Topology::memberIndex(int rank, NetPath path) const {
  return path == NetPath::kDirect ? 0 : position_[rank] - groups_[groupOfRank_[rank]].first;
}

// Positions deal all ranks evenly to a group's members. Among nodes of one size that pairs the ranks of a
// rail, which have the same place in their nodes.
Link Topology::link(int rank, int peer, NetPath path) const {
  if (nodeOf(rank) == nodeOf(peer)) return {Link::kLocal, 0, Link::kLocal, 0};
  const std::span theirs = groupOf(peer, path);
  const std::span ours = groupOf(rank, path);
  return {static_cast<int16_t>(theirs[position_[rank] % theirs.size()]),
          static_cast<int16_t>(path == NetPath::kDirect ? position_[peer] : groupOfRank_[peer]),
          static_cast<int16_t>(ours[position_[peer] % ours.size()]),
          static_cast<int16_t>(position_[peer] / ours.size())};
}

int Topology::shares(NetPath path) const {
  if (path == NetPath::kDirect) return ranks();
  return ceilDiv(ranks(), std::ranges::min(groups_, {}, &Group::size).size);
}

}  // namespace epccl
