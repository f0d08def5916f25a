// Counts one rank's ids by expert and by rank, for epcclCountIds.
#pragma once

#include <cstdint>

#include "protocol/placement.h"

namespace epccl {

struct IdCountsCall {
  epcclDispatchIn_t in;  // its tokens, ids and idType
  int32_t topk;
  int32_t ranks;
  Placement<uint32_t> placement;
  int32_t* expertSlots;  // [E]
  int32_t* rankTokens;   // [R]
  uint8_t* tokenInRank;  // [T, R]

  EPCCL_HD uint8_t* rowOf(uint32_t token) const { return tokenInRank + static_cast<size_t>(token) * ranks; }
  EPCCL_HD int firstExpertOf(int rank) const {
    return rank * (placement.experts / ranks) + min(rank, placement.largerRanks);
  }

  // Writes a token's row of `tokenInRank`, and tells of each of its experts, and once of each of its ranks.
  template <class CountExpert, class CountRank>
  void count(uint32_t token, CountExpert countExpert, CountRank countRank) const {
    uint8_t* inRank = rowOf(token);
    for (int rank = 0; rank < ranks; ++rank) inRank[rank] = 0;
    FoundFault unreported{};
    for (uint32_t slot = token * topk; slot < (token + 1) * topk; ++slot) {
      const int64_t id = idAt(in, slot);
      const int rank = rankOf(placement.targetOf(id, slot, nullptr, unreported));
      if (rank < 0) continue;
      countExpert(static_cast<int>(id));
      if (inRank[rank] == 0) countRank(rank);
      inRank[rank] = 1;
    }
  }
};

}  // namespace epccl
