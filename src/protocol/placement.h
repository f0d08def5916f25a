// From a caller's expert ids to ranks and their local experts, with what is wrong in them.
#pragma once

#include <cstdint>

#include "epccl.h"
#include "protocol/fault.h"
#include "protocol/portable.h"

namespace epccl {

inline constexpr int32_t kUnrouted = -1;

// A target is a rank and one of its local experts. A place is the same as one dense number, rank * L + local.
EPCCL_HD constexpr int32_t makeTarget(int rank, int localExpert) { return rank << 16 | localExpert; }
EPCCL_HD constexpr int rankOf(int32_t target) { return target >> 16; }  // -1 if unrouted
EPCCL_HD constexpr int localExpertOf(int32_t target) { return target & 0xffff; }
EPCCL_HD constexpr int placeOfTarget(int32_t target, int localExperts) {
  return rankOf(target) * localExperts + localExpertOf(target);
}

// The first `largerRanks` ranks have `more` experts, and the rest `fewer`.
template <class Count>
EPCCL_HD constexpr int32_t evenTarget(uint32_t expert, uint32_t largerRanks, Count fewer, Count more) {
  if (expert / more < largerRanks) return makeTarget(expert / more, expert % more);
  return makeTarget((expert - largerRanks) / fewer, (expert - largerRanks) % fewer);
}

// Made on the host. `Count` is uint32_t, or a type that divides faster.
template <class Count>
struct Placement {
  Count localExperts;
  Count fewerExperts;   // even placement: E / R, at least 1
  Count moreExperts;    // E / R + 1, which the first E % R ranks have
  int32_t largerRanks;  // E % R
  int32_t experts;
  int32_t places;  // R * L

  static Placement make(int experts, int localExperts, int ranks) {
    return {Count(localExperts),
            Count(max(experts / ranks, 1)),
            Count(experts / ranks + 1),
            experts % ranks,
            experts,
            ranks * localExperts};
  }

  // Under even placement, for a rank or for R.
  EPCCL_HD int firstExpertOf(int rank) const { return rank * (moreExperts - 1) + min(rank, largerRanks); }
  EPCCL_HD int expertsOf(int rank) const { return firstExpertOf(rank + 1) - firstExpertOf(rank); }

  // `table` is the caller's, or null for even placement. A bad id or entry leaves its slot unrouted.
  EPCCL_HD int32_t targetOf(int64_t id, uint32_t slot, const int32_t* table, FoundFault& fault) const {
    if (id < 0 || id >= experts) {
      if (id != kUnrouted) fault.note(FaultKind::kBadId, id, slot);
      return kUnrouted;
    }
    if (table == nullptr)
      return evenTarget(static_cast<uint32_t>(id), largerRanks, fewerExperts, moreExperts);
    const int32_t place = table[id];
    if (place >= 0 && place < places) return makeTarget(place / localExperts, place % localExperts);
    fault.note(FaultKind::kBadPlacement, place, id);
    return kUnrouted;
  }
};

// The tokens to route: none if the count in memory is out of range.
EPCCL_HD int tokensToRoute(const epcclDispatchIn_t& in, FoundFault& fault) {
  const int tokens = in.deviceTokens != nullptr ? *in.deviceTokens : static_cast<int>(in.tokens);
  if (tokens >= 0 && tokens <= in.tokens) return tokens;
  fault.note(FaultKind::kBadTokenCount, tokens, in.tokens);
  return 0;
}

// `slot` is token * K + the slot within the token.
EPCCL_HD int64_t idAt(const epcclDispatchIn_t& in, uint32_t slot) {
  return in.idType == ncclInt64 ? static_cast<const int64_t*>(in.ids)[slot]
                                : static_cast<const int32_t*>(in.ids)[slot];
}

// The hash of a placement table is the sum of these over its experts; that of even placement is 0. Each
// term is a bijection of the place, so tables that differ in one entry always differ in their hash.
EPCCL_HD constexpr uint32_t placementHash(int expert, int32_t place) {
  uint32_t mixed =
      (static_cast<uint32_t>(place) + 1) * 0x9e3779b1U + static_cast<uint32_t>(expert) * 0x85ebca6bU;
  mixed = (mixed ^ mixed >> 15) * 0xc2b2ae35U;
  return mixed ^ mixed >> 13;
}

}  // namespace epccl
