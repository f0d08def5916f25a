// The movers' job when dispatch quantises: a tile of BF16 or FP16 becomes FP8 and scales in its record.
#pragma once

#include <cuda_fp8.h>

#include "gpu/pipelined/pipeline.cuh"
#include "protocol/quantize.h"

namespace epccl::gpu {

inline constexpr uint32_t kGroupBytes = kQuantizeGroup * 2;
inline constexpr uint32_t kGroupThreads = kGroupBytes / kVectorBytes / kTileRounds;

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

template <class Row>
__device__ __forceinline__ float largestOf(const Row& row) {
  float pairs[Row::kCount / 2];
#pragma unroll
  for (int i = 0; i < Row::kCount / 2; ++i)
    pairs[i] = fmaxf(fabsf(row.values[2 * i]), fabsf(row.values[2 * i + 1]));
  return fmaxf(fmaxf(pairs[0], pairs[1]), fmaxf(pairs[2], pairs[3]));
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

// Each thread of a tile, which has `groups` scales.
__device__ __forceinline__ void stageScale(const DispatchCall& call, std::byte* record, uint32_t thread,
                                           uint32_t groups, const Fp8Scale& scale) {
  if (thread % kGroupThreads != 0) return;
  const uint32_t group = thread / kGroupThreads;
  std::byte* scales = record + call.common.tiling.scalesOffset;
  if (call.in.scaleFormat != epcclScalePackedUe8m0) {
    if (group < groups) reinterpret_cast<float*>(scales)[group] = scale.scale;
  } else if (group < roundUp(groups, 4U)) {
    scales[group] = static_cast<std::byte>(group < groups ? scale.exponent : 0);
  }
}

template <class Row>
class Quantizer {
 public:
  // `warpMaxima` is [2, kMoverWarps] in shared memory.
  __device__ Quantizer(const Block& block, const Pipeline& pipeline, const DispatchCall& call,
                       float* warpMaxima)
      : block_(block), pipeline_(pipeline), call_(call), warpMaxima_(warpMaxima) {}

  // All movers. `job.to` is the record's data, and `job.item` the source's item.
  __device__ __forceinline__ void operator()(const Job& job, const std::byte* stage) {
    const Tiling& tiling = call_.common.tiling;
    const bool perToken = block_.isGeneral() && call_.in.quantize == epcclQuantizeFp8PerToken;
    // Two passes over the stage in rolled loops: unrolled, dispatch outgrows the instruction cache.
    float largest = 0.0F;
#pragma unroll 1
    for (int round = 0; round < kTileRounds; ++round) {
      largest = fmaxf(largest, largestOf(Row::unpack(pipeline_.vectorAt(job, stage, offsetOf(round)))));
    }
    largest = perToken ? largestOfRow(job, largest) : reduce(largest, Larger{}, kGroupThreads);
    const Fp8Scale scale = fp8Scale(largest, call_.in.scaleFormat);
#pragma unroll 1
    for (int round = 0; round < kTileRounds; ++round) {
      const uint2 bytes =
          toFp8(Row::unpack(pipeline_.vectorAt(job, stage, offsetOf(round))), scale.multiplier);
      if (offsetOf(round) < job.bytes) *reinterpret_cast<uint2*>(job.to + offsetOf(round) / 2) = bytes;
    }

    stageScale(call_, job.to - tiling.dataOffset, threadIdx.x,
               perToken ? 1 : ceilDiv<uint32_t>(job.bytes, kGroupBytes), scale);
  }

 private:
  __device__ static uint32_t offsetOf(int round) { return groupedOffset(threadIdx.x, round); }

  // `largest` is this thread's, in this tile.
  __device__ __forceinline__ float largestOfRow(const Job& job, float largest) {
    const uint32_t tiles = call_.common.tiling.tiles;
    if (tiles > 1) {
      const std::byte* row =
          static_cast<const std::byte*>(call_.in.rows) + job.item / tiles * call_.inRowBytes;
      for (int64_t offset = threadIdx.x * kVectorBytes; offset < call_.inRowBytes;
           offset += kMoverThreads * kVectorBytes) {
        const auto bytes = static_cast<uint32_t>(min<int64_t>(kVectorBytes, call_.inRowBytes - offset));
        largest = fmaxf(largest, largestOf(Row::unpack(loadOdd(row + offset, bytes))));
      }
    }
    // Two sets of maxima take turns, so that one barrier a row is enough.
    float* maxima = warpMaxima_ + (rows_++ % 2) * kMoverWarps;
    largest = reduce(largest, Larger{});
    if (laneId() == 0) maxima[warpId()] = largest;
    __syncwarp();
    syncGroup(kMoversBarrier, kMoverThreads);
    return reduce(maxima[laneId() % kMoverWarps], Larger{}, kMoverWarps);
  }

  const Block& block_;
  const Pipeline& pipeline_;
  const DispatchCall& call_;
  float* warpMaxima_;
  uint32_t rows_ = 0;
};

}  // namespace epccl::gpu
