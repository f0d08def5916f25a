#pragma once

#include "support/step.h"

namespace epccl::test {

inline constexpr double kNever = 1e6;  // as a time-out

// What the others see once a rank is masked: it sends no tokens, and has room for none. Their capacities
// stay, unless they are to `fitExactly`.
inline RoutingPtr without(const reference::Routing& routing, int masked, bool fitExactly = false) {
  std::vector<reference::Batch> batches;
  std::vector<int64_t> capacities;
  for (int rank = 0; rank < routing.shape().ranks; ++rank) {
    batches.push_back(rank == masked ? reference::Batch{} : routing.batch(rank));
    if (!fitExactly) capacities.push_back(rank == masked ? 0 : routing.arrivals(rank).capacity);
  }
  return makeRouting(routing.shape(), std::move(batches), capacities);
}

inline std::vector<int32_t> maskOf(Rank& rank) {
  Block block(rank.engine);
  const Buffer& mask = block.add("mask", ncclInt32, rank.ranks);
  block.reset();
  block.upload();
  REQUIRE_OK(epcclCommGetMask(rank.comm, mask.address<int32_t>(), rank.stream));
  rank.engine.synchronize();
  block.checkGuards();
  std::vector<int32_t> found(rank.ranks);
  std::memcpy(found.data(), mask.found(), mask.bytes());
  return found;
}

}  // namespace epccl::test
