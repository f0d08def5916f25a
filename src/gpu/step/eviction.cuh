// With masking on: which ranks are out for good, and what their loss means for a call.
#pragma once

#include "gpu/step/faults.cuh"

namespace epccl::gpu {

__device__ __forceinline__ bool masksRanks(const StepContext& step) {
  return step.has(kMasking) && step.map().masking;
}

__device__ __forceinline__ int32_t* maskOf(const StepContext& step, int peer) {
  return reinterpret_cast<int32_t*>(step.own() + step.map().maskOffset) + peer;
}

__device__ __forceinline__ bool isEvicted(const StepContext& step, int peer) {
  return masksRanks(step) && peer >= 0 && loadRelaxed(maskOf(step, peer)) == kMaskEvicted;
}

// The call goes on without a rank that had joined it.
__device__ __forceinline__ void noteLoss(const StepContext& step, int peer) {
  if (step.call().operation() == Operation::kAllToAllv)
    return reportFault(step, FaultKind::kRowsLost, peer, 0);
  if (step.call().incomplete != nullptr) *step.call().incomplete = 1;
}

// One thread: whether a peer has evicted this rank.
__device__ __forceinline__ bool failIfEvicted(const StepContext& step) {
  const uint32_t by = masksRanks(step) ? loadAcquire(&step.rankState().evictedBy) : 0;
  if (by != 0) failStep(step, FaultKind::kEvicted, static_cast<int>(by) - 1);
  return by != 0;
}

}  // namespace epccl::gpu
