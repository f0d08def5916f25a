// What the one-shot kernels have in common. They run on one node, with at most a warp's lanes of ranks.
// Their rings take no priority in the L2: a whole batch lies there at once, and would push out the code.
#pragma once

#include "gpu/step/context.cuh"

namespace epccl::gpu {

// The last warp fences and announces what was staged, while the others already read.
inline constexpr int kReaderWarps = kBlockWarps - 1;
__device__ __forceinline__ bool isSignalWarp() { return warpId() == kReaderWarps; }

// The whole warp. `rankOffsets` is [R + 1].
__device__ __forceinline__ int sourceOf(const StepContext& step, const int32_t* rankOffsets, uint32_t pair) {
  return __popc(ballot(laneId() < step.ranks() && static_cast<uint32_t>(rankOffsets[laneId() + 1]) <= pair));
}

}  // namespace epccl::gpu
