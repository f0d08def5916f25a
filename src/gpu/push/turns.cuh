// How the warps of a grid share the cells that pass between this rank and its peers, and wait for them.
#pragma once

#include "gpu/channel/inbox.cuh"
#include "gpu/device/block.cuh"
#include "gpu/push/entry.cuh"

namespace epccl::gpu {

// Turns go through every peer's first cell, then every peer's second one, and so on. Each rank starts at the
// one after itself, so that no port has all of them at once. A peer with fewer cells leaves its turns empty.
struct Turn {
  int peer;
  uint32_t cell;
  uint32_t strip;

  __device__ static Turn at(const StepContext& step, uint32_t number, const Divisor& strips) {
    const uint32_t row = number / strips;
    return {static_cast<int>((step.rank() + 1 + row) % step.byRanks()), row / step.byRanks(),
            number % strips};
  }
};

// Block 0 has other duties, so it comes last. Turns are spread over all blocks, unless there are very few.
// Then a block takes one for each of its four schedulers, and the other SMs need not fetch the code.
__device__ __forceinline__ Worker workerFor(int warp, uint32_t turns) {
  const int shift = turns <= 2 * gridDim.x ? 2 : 0;
  const uint32_t block = ((warp >> shift) + 1) * gridDim.x - 1 - blockIdx.x;
  return {(block << shift) + (warp & ((1 << shift) - 1)), kBlockWarps * gridDim.x, kBlockWarps};
}

enum class Wait : uint8_t { kGoesOn, kCame, kLost, kStop };

// The whole warp, when something that `peer` pushes has not come yet.
__device__ __forceinline__ Wait afterMiss(const StepContext& step, int peer, SpinTimeout& timeout) {
  if (HeaderWords::answer(step) == HeaderWords::Answer::kNo) return Wait::kStop;
  if (masksRanks(step) && ballot(isEvicted(step, peer)) != 0) return Wait::kLost;
  return timeout.runsOut(step, kAllLanes, peer) ? Wait::kStop : Wait::kGoesOn;
}

// The whole warp, until `hasCome()` holds on every lane.
template <class HasCome>
__device__ __forceinline__ Wait awaitPushed(const StepContext& step, int peer, HasCome hasCome) {
  for (SpinTimeout timeout;;) {
    if (ballot(!hasCome()) == 0) return Wait::kCame;
    if (const Wait wait = afterMiss(step, peer, timeout); wait != Wait::kGoesOn) return wait;
  }
}

}  // namespace epccl::gpu
