// Rows as 16-byte vectors: loads and stores that also take odd addresses.
#pragma once

#include "gpu/device/warp.cuh"
#include "protocol/portable.h"

namespace epccl::gpu {

inline constexpr uint32_t kVectorBytes = 16;

// What a thread holds of a row at a time.
inline constexpr int kThreadVectors = 4;
struct Vectors {
  uint4 of[kThreadVectors];
};

EPCCL_HD bool isVectorAligned(const void* pointer, uint32_t bytes) {
  return (static_cast<uint32_t>(reinterpret_cast<uintptr_t>(pointer)) | bytes) % kVectorBytes == 0;
}

// Tiling::share() in 32 bits, for something under 2 GiB.
__device__ __forceinline__ uint32_t shareOf(int64_t total, uint32_t each, uint32_t tile) {
  return min(max(static_cast<uint32_t>(total), tile * each) - tile * each, each);
}

// Up to a vector from anywhere, padded with zeros.
inline __device__ __noinline__ uint4 loadOdd(const std::byte* from, uint32_t bytes) {
  if (bytes >= kVectorBytes && isVectorAligned(from, 0)) return *reinterpret_cast<const uint4*>(from);
  uint32_t words[4] = {};
#pragma unroll
  for (uint32_t i = 0; i < kVectorBytes; ++i) {
    if (i < bytes) words[i / 4] |= static_cast<uint32_t>(from[i]) << (i % 4 * 8);
  }
  return make_uint4(words[0], words[1], words[2], words[3]);
}

inline __device__ __noinline__ void storeOdd(std::byte* to, uint32_t bytes, uint4 vector) {
  if (bytes >= kVectorBytes && isVectorAligned(to, 0)) {
    *reinterpret_cast<uint4*>(to) = vector;
    return;
  }
  const uint32_t words[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (uint32_t i = 0; i < kVectorBytes; ++i) {
    if (i < bytes) to[i] = static_cast<std::byte>(words[i / 4] >> (i % 4 * 8));
  }
}

// The vector at `offset` of a row of `bytes`.
template <bool kAligned>
__device__ __forceinline__ uint4 loadAt(const std::byte* row, uint32_t bytes, uint32_t offset,
                                        uint64_t policy) {
  return kAligned ? loadVector(row + offset, policy) : loadOdd(row + offset, bytes - offset);
}

template <bool kAligned>
__device__ __forceinline__ void storeAt(std::byte* row, uint32_t bytes, uint32_t offset, uint4 vector,
                                        uint64_t policy) {
  kAligned ? storeVector(row + offset, vector, policy) : storeOdd(row + offset, bytes - offset, vector);
}

// The whole warp, between aligned addresses of any kind.
inline __device__ __noinline__ void copyVectors(std::byte* __restrict__ to, const std::byte* from,
                                                uint32_t bytes) {
#pragma unroll 8
  for (uint32_t offset = laneId() * kVectorBytes; offset < bytes; offset += kLanes * kVectorBytes)
    *reinterpret_cast<uint4*>(to + offset) = *reinterpret_cast<const uint4*>(from + offset);
}

// One scale of 1, 2 or 4 bytes.
__device__ __forceinline__ uint32_t loadScale(const void* scales, int64_t index, int bytes) {
  if (bytes == 4) return static_cast<const uint32_t*>(scales)[index];
  return bytes == 2 ? static_cast<const uint16_t*>(scales)[index]
                    : static_cast<const uint8_t*>(scales)[index];
}

__device__ __forceinline__ void storeScale(void* scales, int64_t index, int bytes, uint32_t value) {
  if (bytes == 4) {
    static_cast<uint32_t*>(scales)[index] = value;
  } else if (bytes == 2) {
    static_cast<uint16_t*>(scales)[index] = static_cast<uint16_t>(value);
  } else {
    static_cast<uint8_t*>(scales)[index] = static_cast<uint8_t>(value);
  }
}

}  // namespace epccl::gpu
