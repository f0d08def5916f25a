// Where a dispatch puts received rows, and which counts it tells the caller. An engine sums the sources'
// counts in its own way, into these tables:
//   earlier [R, L]  an expert's slots from lower ranks
//   totals  [L]     an expert's slots
//   starts  [L + 1] sums of extentOf(total); the masked layout needs none
#pragma once

#include <cfloat>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "protocol/calls.h"
#include "protocol/fault.h"

namespace epccl {

inline constexpr int32_t kDropped = -1;  // in place of a row for which there is no room

EPCCL_HD constexpr int32_t saturate(int64_t count) {
  return static_cast<int32_t>(min<int64_t>(count, INT32_MAX));
}

// The capacity that holds `pairs` received tokens however they are routed, provided that no token names an
// expert twice. `alignment` is at least 1. Python brings an `Int` that may be symbolic.
template <class Int = int64_t>
constexpr Int worstCapacityOf(epcclLayout_t layout, std::type_identity_t<Int> pairs,
                              std::type_identity_t<Int> topk, std::type_identity_t<Int> localExperts,
                              std::type_identity_t<Int> alignment) {
  if (layout != epcclExpertMajor) return pairs;
  const Int slots = pairs * min(topk, localExperts);
  const Int padded = slots + min(localExperts, slots) * (alignment - 1);
  return padded / alignment * alignment;
}

// Only a running call can see the value.
EPCCL_HD FoundFault globalScaleFault(const epcclDispatchIn_t& in) {
  if (in.globalScale == nullptr || (*in.globalScale > 0.0F && *in.globalScale <= FLT_MAX)) return {};
  uint32_t bits = 0;
  memcpy(&bits, in.globalScale, sizeof bits);
  return {FaultKind::kBadGlobalScale, bits, 0};
}

// Holds nothing but the call, so it costs a kernel no register.
class OutputRules {
 public:
  EPCCL_HD explicit OutputRules(const DispatchCall& call) : call_(call) {}

  EPCCL_HD bool isRankMajor() const { return call_.plan.layout == epcclRankMajor; }
  EPCCL_HD bool isExpertMajor() const { return call_.plan.layout == epcclExpertMajor; }
  EPCCL_HD bool isMasked() const { return call_.plan.layout == epcclMasked; }
  EPCCL_HD int64_t slotsPerRow() const { return isRankMajor() ? call_.plan.topk : 1; }  // of a slot array

  // An expert's rows with their alignment gap. A plan's alignment is 1 unless it is expert-major.
  EPCCL_HD uint32_t extentOf(int32_t total) const { return roundUp<uint32_t>(total, call_.plan.alignment); }

  // Rank-major: the row that all of a pair's slots share, or kDropped.
  EPCCL_HD int32_t pairRow(int32_t pair) const { return pair < call_.out.capacity ? pair : kDropped; }

  // The row of a slot that has come here as part of `pair`, or kDropped.
  EPCCL_HD int32_t rowOf(int source, int32_t pair, const RecordSlot& slot, const int32_t* earlier,
                         const int64_t* starts) const {
    const int expert = localExpertOf(slot.target);
    int64_t row = pair;
    if (!isRankMajor()) row = int64_t{earlier[source * call_.plan.localExperts + expert]} + slot.expertIndex;
    if (isExpertMajor()) row += starts[expert];
    if (row >= call_.out.capacity) return kDropped;
    return static_cast<int32_t>(isMasked() ? row + expert * call_.out.capacity : row);
  }

  EPCCL_HD void storeId(int64_t index, int id) const {
    if (call_.in.idType == ncclInt64) {
      static_cast<int64_t*>(call_.out.ids)[index] = id;
    } else {
      static_cast<int32_t*>(call_.out.ids)[index] = id;
    }
  }

  // The caller's expertOffsets[expert], up to L, and expertCounts[expert]. A dispatch in an expert layout
  // counts only the rows that fit.
  EPCCL_HD int32_t expertOffset(int expert, const int64_t* starts) const {
    return saturate(isMasked() ? expert * call_.out.capacity : keptStart(expert, starts));
  }
  EPCCL_HD int32_t expertCount(int expert, int32_t total, const int64_t* starts) const {
    return saturate(min<int64_t>(total, room() - keptStart(expert, starts)));
  }

  // The capacity that would hold everything.
  EPCCL_HD int64_t demand(int32_t pairs, int32_t largestTotal, const int64_t* starts) const {
    return isRankMajor() ? pairs : isMasked() ? largestTotal : starts[call_.plan.localExperts];
  }

  // For PlanState::keptTokens.
  EPCCL_HD int32_t keptTokens(int32_t pairs) const {
    return static_cast<int32_t>(min<int64_t>(min(pairs, call_.plan.maxRecvTokens), call_.out.capacity));
  }

  // Of a dispatch that moves rows.
  EPCCL_HD FoundFault overflow(int64_t demand, int32_t pairs) const {
    if (demand > call_.out.capacity && (call_.in.flags & EPCCL_DROP_OVERFLOW) == 0)
      return {FaultKind::kOverflow, demand, call_.out.capacity};
    if (pairs > call_.plan.maxRecvTokens) return {FaultKind::kPlanOverflow, pairs, call_.plan.maxRecvTokens};
    return {};
  }

 private:
  EPCCL_HD int64_t room() const {
    return call_.common.operation() == Operation::kDispatch && !isRankMajor() ? call_.out.capacity
                                                                              : INT32_MAX;
  }
  EPCCL_HD int64_t keptStart(int expert, const int64_t* starts) const {
    return isMasked() ? 0 : min(starts[expert], room());
  }

  const DispatchCall& call_;
};

}  // namespace epccl
