// From a caller's ids to ranks and their local experts, with what is wrong in them.
#pragma once

#include "gpu/step/step.cuh"

namespace epccl::gpu {

EPCCL_HD bool routesAnew(const DispatchCall& call) {
  return (call.in.flags & EPCCL_REUSE_ROUTING) == 0 && call.common.half != Half::kSecond;
}

struct TargetParams {
  Divisor localExperts;
  Divisor fewerExperts;  // even placement: E / R, at least 1
  Divisor moreExperts;   // E / R + 1, which the first E % R ranks have
  int32_t largerRanks;   // E % R
};

class Targets {
 public:
  __device__ Targets(const Block& block, const DispatchCall& call, const TargetParams& params)
      : block_(block), call_(call), params_(params) {}

  __device__ int places() const { return block_.ranks() * call_.plan.localExperts; }
  __device__ int placeOf(int32_t target) const {
    return rankOf(target) * call_.plan.localExperts + localExpertOf(target);
  }

  __device__ __forceinline__ int readTokens() {
    const epcclDispatchIn_t& in = call_.in;
    const int tokens = in.deviceTokens != nullptr ? *in.deviceTokens : static_cast<int>(in.tokens);
    if (tokens >= 0 && tokens <= in.tokens) return tokens;
    fault_ = {FaultKind::kBadTokenCount, tokens, in.tokens};
    return 0;
  }

  __device__ __forceinline__ int64_t readId(uint32_t slot) const {
    return call_.in.idType == ncclInt64 ? static_cast<const int64_t*>(call_.in.ids)[slot]
                                        : static_cast<const int32_t*>(call_.in.ids)[slot];
  }

  __device__ __forceinline__ int32_t of(int64_t id, uint32_t slot) {
    if (id < 0 || id >= call_.plan.experts) {
      if (id != kUnrouted && fault_.kind == FaultKind::kNone) fault_ = {FaultKind::kBadId, id, slot};
      return kUnrouted;
    }
    if (call_.in.placement == nullptr) {
      return evenTarget(static_cast<uint32_t>(id), params_.largerRanks, params_.fewerExperts,
                        params_.moreExperts);
    }
    const int32_t place = call_.in.placement[id];
    if (place >= 0 && place < places())
      return makeTarget(place / params_.localExperts, place % params_.localExperts);
    if (fault_.kind == FaultKind::kNone) fault_ = {FaultKind::kBadPlacement, place, id};
    return kUnrouted;
  }

  // After Block::enter(), in the blocks that answer for the slots that they read.
  __device__ __forceinline__ void reportFault() const {
    if (fault_.kind != FaultKind::kNone) block_.report(fault_.kind, fault_.a, fault_.b);
  }

  // Whole warps of block 0, after Block::enter(). It is in the header once they have met.
  __device__ void hashPlacement(Team team) const {
    uint32_t hash = 0;
#pragma unroll 1
    for (int expert = team.thread; expert < call_.plan.experts; expert += team.threads) {
      hash += placementHash(expert, call_.in.placement[expert]);
    }
    hash = __reduce_add_sync(kAllLanes, hash);
    if (laneId() == 0) atomicAdd(&block_.state().fields[kFieldPlacement], hash);
  }

  // One thread of block 0.
  __device__ __forceinline__ void markRouted(int tokens) const {
    PlanState& plan = *call_.plan.state;
    plan.routedCookie = call_.plan.cookie;
    plan.dispatchedCookie = 0;
    plan.routingStep = block_.step();
    plan.placement = block_.state().fields[kFieldPlacement];
    plan.tokens = tokens;
  }

 private:
  struct FoundFault {
    FaultKind kind;
    int64_t a;
    int64_t b;
  };

  const Block& block_;
  const DispatchCall& call_;
  const TargetParams& params_;
  FoundFault fault_{FaultKind::kNone, 0, 0};
};

}  // namespace epccl::gpu
