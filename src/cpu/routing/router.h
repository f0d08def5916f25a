// The source's side of a plan: where each slot of this rank's tokens goes.
#pragma once

#include <span>

#include "cpu/step/step.h"

namespace epccl::cpu {

// Fills the plan's routes and counts from the call's ids, and leaves the plan routed but undispatched.
void route(Step& step, const PlanView& plan, const epcclDispatchIn_t& in);

inline std::span<const SlotRoute> routesOf(const PlanView& plan, int64_t token) {
  return {plan.routes + token * plan.topk, static_cast<size_t>(plan.topk)};
}

inline std::span<int32_t> linkIndicesOf(const PlanView& plan, int64_t token) {
  return {plan.linkIndices + token * plan.topk, static_cast<size_t>(plan.topk)};
}

// [R] tokens for each rank.
inline int32_t* tokensSent(const PlanView& plan, int ranks) {
  return plan.sentCounts + static_cast<ptrdiff_t>(ranks) * plan.localExperts;
}

}  // namespace epccl::cpu
