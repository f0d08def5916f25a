// A block and a warp as the teams of protocol/balancing/team.h, whose LoneThread says what each member does.
#pragma once

#include "gpu/device/block.cuh"
#include "protocol/balancing/team.h"

namespace epccl::gpu {

struct WholeBlock {
  template <class Visit>
  __device__ __forceinline__ static void forEach(int count, Visit visit) {
#pragma unroll 1
    for (int index = static_cast<int>(threadIdx.x); index < count; index += kBlockThreads) visit(index);
    __syncthreads();
  }

  __device__ static void lower(int32_t& word, int32_t value) { atomicMin(&word, value); }
  __device__ static void add(uint32_t& word, uint32_t value) { atomicAdd(&word, value); }
};

// Its lanes may read shared state between calls, so those that write wait for them first.
struct WholeWarp {
  template <class Visit>
  __device__ __forceinline__ static void forEach(int count, Visit visit) {
    __syncwarp();
#pragma unroll 1
    for (int index = laneId(); index < count; index += kLanes) visit(index);
    __syncwarp();
  }

  template <class Work>
  __device__ __forceinline__ static int32_t once(Work work) {
    __syncwarp();
    const int32_t result = laneId() == 0 ? work() : 0;
    __syncwarp();
    return fromLane(result, 0);
  }

  template <class ValueOf>
  __device__ __forceinline__ static uint32_t sum(int count, ValueOf valueOf) {
    uint32_t total = 0;
#pragma unroll 1
    for (int index = laneId(); index < count; index += kLanes) total += valueOf(index);
    return __reduce_add_sync(kAllLanes, total);
  }

  template <class KeyOf>
  __device__ __forceinline__ static Best best(int count, KeyOf keyOf) {
    Best mine{-1, -1};
#pragma unroll 1
    for (int index = laneId(); index < count; index += kLanes) {
      if (const int32_t key = keyOf(index); key > mine.key) mine = {index, key};
    }
    const int32_t key = __reduce_max_sync(kAllLanes, mine.key);
    return {__reduce_min_sync(kAllLanes, mine.key == key ? mine.index : INT32_MAX), key};
  }
};

}  // namespace epccl::gpu
