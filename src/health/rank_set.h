#pragma once

#include <bitset>
#include <span>
#include <vector>

#include "epccl.h"

namespace epccl::health {

using RankSet = std::bitset<EPCCL_MAX_RANKS>;

inline RankSet firstRanks(int count) { return ~RankSet() >> (EPCCL_MAX_RANKS - count); }

inline RankSet setOf(std::span<const int> ranks) {
  RankSet set;
  for (const int rank : ranks) set.set(rank);
  return set;
}

inline std::vector<int> ranksIn(const RankSet& set) {
  std::vector<int> ranks;
  for (size_t rank = 0, count = set.count(); ranks.size() < count; ++rank) {
    if (set[rank]) ranks.push_back(static_cast<int>(rank));
  }
  return ranks;
}

// Of two sides that have gone on without each other, the larger stays, or else the one with the lowest rank.
inline bool prevails(const RankSet& side, const RankSet& other) {
  if (side.count() != other.count()) return side.count() > other.count();
  return side != other && side[ranksIn(side ^ other).front()];
}

}  // namespace epccl::health
