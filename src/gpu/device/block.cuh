// The shape of a thread block, and how its threads and its shared memory are divided.
#pragma once

#include "gpu/device/warp.cuh"

namespace epccl::gpu {

inline constexpr int kBlockWarps = 16;
inline constexpr int kBlockThreads = kBlockWarps * kLanes;

// For syncGroup().
enum GroupBarrier : int {
  kReadersBarrier = 1,
  kCountersBarrier,
  kNumberingBarrier,
  kEntryBarrier,
  kConsumersBarrier  // and one more for each further queue of the pipeline
};

// The threads of one block that share a loop.
struct Team {
  uint32_t thread;
  uint32_t threads;

  // Numbered from the last warp but one downwards: at a call's start those have least to do.
  __device__ static Team lastWarps() {
    return {(2 * kBlockThreads - kLanes - 1 - threadIdx.x) % kBlockThreads, kBlockThreads};
  }
};

// One of the warps, over all blocks, that share a job. Neighbours are in different blocks, so that a
// few items already spread over many SMs.
struct Worker {
  uint32_t index;
  uint32_t count;
  uint32_t warps;  // a block

  __device__ static Worker of(int warpInRole, int warpsInRole) {
    return {warpInRole * gridDim.x + blockIdx.x, warpsInRole * gridDim.x, static_cast<uint32_t>(warpsInRole)};
  }
};

// An array in a block's shared memory, placed by the host.
template <class T>
struct SharedArray {
  uint32_t offset;

  __device__ T* get() const { return reinterpret_cast<T*>(sharedMemory() + offset); }
  __device__ T& operator[](uint32_t index) const { return get()[index]; }
};

}  // namespace epccl::gpu
