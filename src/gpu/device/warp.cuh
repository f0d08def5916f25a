// Small collectives. The whole warp calls each of them.
#pragma once

#include "gpu/device/ptx.cuh"

namespace epccl::gpu {

inline constexpr int kLanes = 32;
inline constexpr uint32_t kAllLanes = 0xffffffffU;

__device__ __forceinline__ int laneId() { return static_cast<int>(threadIdx.x % kLanes); }
__device__ __forceinline__ int warpId() { return static_cast<int>(threadIdx.x / kLanes); }
__device__ __forceinline__ uint32_t lanesBelow() { return (1U << laneId()) - 1; }
__device__ __forceinline__ uint32_t ballot(bool vote) { return __ballot_sync(kAllLanes, vote); }
__device__ __forceinline__ int firstLane(uint32_t lanes) { return __ffs(static_cast<int>(lanes)) - 1; }
__device__ __forceinline__ int lastLane(uint32_t lanes) { return 31 - __clz(static_cast<int>(lanes)); }

template <class T>
__device__ __forceinline__ T fromLane(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

template <class T>
__device__ __forceinline__ T* fromLane(T* pointer, int lane) {
  return reinterpret_cast<T*>(fromLane(reinterpret_cast<uint64_t>(pointer), lane));
}

// The compiler cannot tell that warpId() is the same in all lanes, and would guard every branch on it.
__device__ __forceinline__ int uniformWarpId() { return fromLane(warpId(), 0); }

template <class Visit>
__device__ __forceinline__ void forEachLane(uint32_t lanes, Visit visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(firstLane(lanes));
}

// The sum of this lane's value and those below.
template <class T>
__device__ __forceinline__ T prefixSum(T value) {
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const T below = __shfl_up_sync(kAllLanes, value, distance);
    if (laneId() >= distance) value += below;
  }
  return value;
}

// Over each aligned group of `width` lanes, in an order that never varies.
template <class T, class Merge>
__device__ __forceinline__ T reduce(T value, Merge merge, int width = kLanes) {
  for (int distance = width / 2; distance > 0; distance /= 2) {
    value = merge(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Turns sizes in sums[1..count] into offsets in sums[0..count].
template <class T>
__device__ __forceinline__ void sizesToOffsets(T* sums, int count) {
  __syncwarp();
  T carry = 0;
#pragma unroll 1
  for (int first = 0; first <= count; first += kLanes) {
    const int index = first + laneId();
    const T sum = carry + prefixSum<T>(index > 0 && index <= count ? sums[index] : 0);
    if (index <= count) sums[index] = sum;
    carry = fromLane(sum, kLanes - 1);
  }
  __syncwarp();
}

}  // namespace epccl::gpu
