// What every router is made of. A router turns a rank's ids into SlotRoutes and counts, and needs no peer.
#pragma once

#include "gpu/step/faults.cuh"

namespace epccl::gpu {

EPCCL_HD bool routesAnew(const DispatchCall& call) {
  return (call.in.flags & EPCCL_REUSE_ROUTING) == 0 && call.common.half != Half::kSecond;
}

inline Placement<Divisor> placementOf(const PlanView& plan, int ranks) {
  return Placement<Divisor>::make(plan.experts, plan.localExperts, ranks);
}

// The lanes of a warp that have the same key, each for one slot. A negative key is none.
struct SameKey {
  int key;
  uint32_t lanes;

  __device__ static SameKey of(int key) { return {key, __match_any_sync(kAllLanes, key)}; }

  // The whole warp: how many earlier slots with this key are `counted`, going on from `seen[key]`, which then
  // includes these.
  __device__ __forceinline__ int32_t number(bool counted, int32_t* seen) const {
    const uint32_t mine = lanes & ballot(counted);
    const int32_t index = key >= 0 ? seen[key] + __popc(mine & lanesBelow()) : 0;
    __syncwarp();
    if (counted && laneId() == lastLane(mine)) seen[key] = index + 1;
    return index;
  }
};

// Counts lie in bins as in PlanView::sentCounts: slots for each place, then tokens for each rank.
class Routing {
 public:
  __device__ Routing(const StepContext& step, const DispatchCall& call, const Placement<Divisor>& placement)
      : step_(step), call_(call), placement_(placement) {}

  __device__ int firstPairBin() const { return placement_.places; }
  __device__ int bins() const { return firstPairBin() + step_.ranks(); }
  // Both are negative for a slot that is not routed.
  __device__ int placeBin(int32_t target) const {
    return target != kUnrouted ? placeOfTarget(target, call_.plan.localExperts) : -1;
  }
  __device__ int pairBin(int32_t target) const {
    return target != kUnrouted ? firstPairBin() + rankOf(target) : -1;
  }

  __device__ __forceinline__ int readTokens() { return tokensToRoute(call_.in, fault_); }
  __device__ __forceinline__ int32_t targetOf(int64_t id, uint32_t slot) {
    return placement_.targetOf(id, slot, call_.in.placement, fault_);
  }

  // The whole warp, for consecutive slots, after those that `seen` has counted. `samePair` is by pairBin().
  __device__ __forceinline__ SlotRoute number(int32_t target, bool isLast, SameKey samePair,
                                              int32_t* seen) const {
    const int32_t expertIndex = SameKey::of(placeBin(target)).number(target != kUnrouted, seen);
    return {target, expertIndex, samePair.number(isLast, seen), isLast};
  }

  // After enterStep(), in the blocks that answer for the ids that they read.
  __device__ __forceinline__ void reportBadInput() const {
    if (fault_.found()) reportFault(step_, fault_.kind, fault_.a, fault_.b);
  }

  // Whole warps of block 0, after enterStep(). It is in the header once they have met.
  __device__ __forceinline__ void hashPlacement(Team team) const {
    if (call_.in.placement == nullptr) return;
    uint32_t hash = 0;
#pragma unroll 1
    for (int expert = team.thread; expert < call_.plan.experts; expert += team.threads) {
      hash += placementHash(expert, call_.in.placement[expert]);
    }
    hash = __reduce_add_sync(kAllLanes, hash);
    if (laneId() == 0) atomicAdd(&step_.state().fields[kFieldPlacement], hash);
  }

  // A team of block 0 leaves the counts in the plan, which is then routed.
  __device__ __forceinline__ void save(Team team, const int32_t* counts, int tokens) const {
#pragma unroll 1
    for (int bin = team.thread; bin < bins(); bin += team.threads) call_.plan.sentCounts[bin] = counts[bin];
    if (team.thread != 0) return;
    PlanState& plan = *call_.plan.state;
    plan.routedCookie = call_.plan.cookie;
    plan.dispatchedCookie = 0;
    plan.routingStep = step_.number();
    plan.placement = step_.state().fields[kFieldPlacement];
    plan.tokens = tokens;
  }

 private:
  const StepContext& step_;
  const DispatchCall& call_;
  const Placement<Divisor>& placement_;
  FoundFault fault_{};
};

}  // namespace epccl::gpu
