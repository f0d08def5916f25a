// How a kernel tells its host what went wrong (protocol/fault.h). It never traps.
#pragma once

#include "gpu/step/context.cuh"

namespace epccl::gpu {

__device__ __forceinline__ bool gaveUp(const StepContext& step) {
  return *static_cast<volatile uint32_t*>(&step.state().gaveUp) != 0;
}

__device__ __forceinline__ void giveUp(const StepContext& step) {
  *static_cast<volatile uint32_t*>(&step.state().gaveUp) = 1;
}

// All threads: a __syncthreads() after which they all get the same answer. Whoever gave up has voted.
__device__ __forceinline__ bool blockGaveUp(const StepContext& step) {
  return __syncthreads_or(gaveUp(step)) != 0;
}

__device__ __forceinline__ uint32_t* kindOf(Fault& fault) { return reinterpret_cast<uint32_t*>(&fault.kind); }

inline __device__ __noinline__ void recordFault(Fault& to, const Fault fault) {
  to.peer = fault.peer;
  to.operation = fault.operation;
  to.step = fault.step;
  to.a = fault.a;
  to.b = fault.b;
  fenceSystem();  // the host reads the details once it sees the kind
  storeRelaxed(kindOf(to), static_cast<uint32_t>(fault.kind));
}

// One thread. The first final fault of a communicator is the one that its user sees.
inline __device__ __noinline__ void failStep(const StepContext step, FaultKind kind, int peer, int64_t a = 0,
                                             int64_t b = 0) {
  giveUp(step);
  if (atomicExch(&step.rankState().failed, 1U) == 0)
    recordFault(step.comm().status->final, {kind, peer, step.call().named(), step.number(), a, b});
}

__device__ __forceinline__ void failOnMismatch(const StepContext& step, int peer, int field, uint32_t ours,
                                               uint32_t theirs) {
  failStep(step, FaultKind::kMismatch, peer, field, static_cast<int64_t>(uint64_t{ours} << 32 | theirs));
}

// One thread. A recoverable fault is kept unless an earlier one is still unread.
inline __device__ __noinline__ void reportFault(const StepContext step, FaultKind kind, int64_t a,
                                                int64_t b) {
  if (atomicExch(&step.rankState().reportedLaunch, step.state().launch) == step.state().launch) return;
  Fault& fault = step.comm().status->recoverable;
  if (loadAcquire(kindOf(fault)) == static_cast<uint32_t>(FaultKind::kNone))
    recordFault(fault, {kind, -1, step.call().named(), step.number(), a, b});
}

}  // namespace epccl::gpu
