// The end of a call in which ranks use each other's registered memory where it lies. Each tells those whose
// memory it has used that it has finished, and their streams go on only then.
#pragma once

#include "gpu/channel/channel.cuh"

namespace epccl::gpu {

// Once our loads have landed: whether `peer` has stopped waiting, and so may have overwritten what we read.
__device__ __forceinline__ bool hasStoppedWaiting(const StepContext& step, int peer) {
  return loadRelaxed(&step.rankStateOf(peer).failed) != 0;
}

// The whole warp waits for the "finished" word of each peer that `mayUseOurs(peer)`.
template <class MayUseOurs>
__device__ __forceinline__ void awaitFinished(const Channel& channel, MayUseOurs mayUseOurs) {
  const StepContext& step = channel.step();
#pragma unroll 1
  for (int first = 0; first < step.ranks(); first += kLanes) {
    const int peer = first + laneId();
    const auto hasFinished = [&] {
      return isCurrent(step, channel.acquire(step.map().header(step.number(), peer, kFieldFinished)));
    };
    if (!await(step, peer < step.ranks() && mayUseOurs(peer), peer, hasFinished)) return;
  }
}

}  // namespace epccl::gpu
