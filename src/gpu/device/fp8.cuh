// The codec for FP8 e4m3: vectors of BF16 or FP16 become bytes and a scale, and back.
#pragma once

#include <cuda_fp8.h>

#include <type_traits>

#include "gpu/device/floats.cuh"
#include "protocol/formats.h"
#include "protocol/quantize.h"

namespace epccl::gpu {

inline constexpr uint32_t kGroupBytes = quantFormat(epcclQuantizeFp8Per128).groupInputBytes();
inline constexpr uint32_t kGroupThreads = kGroupBytes / kVectorBytes / kThreadVectors;

// Where a thread's vectors lie in a tile. They are all in one group, so it works out one scale. Odd groups
// swap their rounds, or two groups would read the same banks of shared memory at once.
__device__ __forceinline__ uint32_t groupedOffset(uint32_t thread, int round) {
  const uint32_t group = thread / kGroupThreads;
  return group * kGroupBytes +
         ((round ^ (group % 2)) * kGroupThreads + thread % kGroupThreads) * kVectorBytes;
}

struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }  // which ignores NaN
};

// The whole warp: the largest value among the threads that hold a group.
__device__ __forceinline__ float largestOfGroup(float own) { return reduce(own, Larger{}, kGroupThreads); }

// The same among all lanes. Magnitudes that are not NaN order as their bits do.
__device__ __forceinline__ float largestOfWarp(float own) {
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(own)));
}

template <class Row>
__device__ __forceinline__ float largestOf(const Row& row) {
  float pairs[Row::kCount / 2];
#pragma unroll
  for (int i = 0; i < Row::kCount / 2; ++i)
    pairs[i] = fmaxf(fabsf(row.values[2 * i]), fabsf(row.values[2 * i + 1]));
  return fmaxf(fmaxf(pairs[0], pairs[1]), fmaxf(pairs[2], pairs[3]));
}

// The same of two vectors as they are packed, in half the instructions. With `kHeedsNan` it is NaN if any
// value is.
template <class Row, bool kHeedsNan = false>
__device__ __forceinline__ float largestOfPair(uint4 first, uint4 second) {
  using Pair = std::conditional_t<std::is_same_v<Row, Floats<ncclBfloat16>>, __nv_bfloat162, __half2>;
  const auto most = [](Pair a, Pair b) { return kHeedsNan ? __hmax2_nan(a, b) : __hmax2(a, b); };
  const auto larger = [&](uint32_t a, uint32_t b) {
    return most(__habs2(sameBits<Pair>(a)), __habs2(sameBits<Pair>(b)));
  };
  const Pair largest = most(most(larger(first.x, first.y), larger(first.z, first.w)),
                            most(larger(second.x, second.y), larger(second.z, second.w)));
  if (kHeedsNan) return __low2float(most(largest, __lowhigh2highlow(largest)));
  return fmaxf(__low2float(largest), __high2float(largest));
}

template <class Row>
__device__ __forceinline__ uint2 toFp8(const Row& row, float multiplier) {
  uint32_t pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = make_float2(row.values[2 * i] * multiplier, row.values[2 * i + 1] * multiplier);
    pairs[i] = __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
  }
  return make_uint2(pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16);
}

// Two codes, which is exact.
__device__ __forceinline__ float2 widenFp8(uint32_t pair) {
  return __half22float2(__half2(__nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(pair), __NV_E4M3)));
}

template <class Row>
__device__ __forceinline__ Row fromFp8(uint2 codes) {
  Row row;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = widenFp8((i < 2 ? codes.x : codes.y) >> i % 2 * 16);
    row.values[2 * i] = pair.x;
    row.values[2 * i + 1] = pair.y;
  }
  return row;
}

// Quantises a thread's vectors, which `load(round)` gives twice, and hands each to `store(round, bytes)`.
// `share(largest)` turns the thread's largest magnitude into that of all threads under the same scale.
// Vectors in registers need the loop unrolled; from memory, a rolled loop spares the instruction cache.
template <class Row, int kUnroll, class Load, class Share, class Store>
__device__ __forceinline__ Fp8Scale quantizeToFp8(epcclScaleFormat_t format, Load load, Share share,
                                                  Store store) {
  float largest = 0.0F;
#pragma unroll
  for (int round = 0; round < kThreadVectors; round += 2)
    largest = fmaxf(largest, largestOfPair<Row>(load(round), load(round + 1)));
  const Fp8Scale scale = fp8Scale(share(largest), format);
#pragma unroll kUnroll
  for (int round = 0; round < kThreadVectors; ++round)
    store(round, toFp8(Row::unpack(load(round)), scale.multiplier));
  return scale;
}

}  // namespace epccl::gpu
