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
};

}  // namespace epccl
