// What the kernels that work in phases, without the pipeline, have in common. They are always lean.
#pragma once

#include "gpu/device/vectors.cuh"
#include "gpu/step/step.cuh"

namespace epccl::gpu {

// Their rings take no priority in the L2. A whole batch lies there at once, and would push out the code.

// The last warp fences and announces what was staged, while the others already read.
inline constexpr int kPhaseSignalWarp = kBlockWarps - 1;
inline constexpr int kPhaseReaders = kBlockWarps - 1;

// The whole warp. `rankOffsets` is [R + 1].
__device__ __forceinline__ int sourceOf(const Block& block, const int32_t* rankOffsets, uint32_t pair) {
  return __popc(ballot(laneId() < block.ranks() && static_cast<uint32_t>(rankOffsets[laneId() + 1]) <= pair));
}

}  // namespace epccl::gpu
