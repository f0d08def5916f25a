// The consumers' job when dispatch quantises: a tile of BF16 or FP16 becomes codes and scales in its record.
#pragma once

#include "gpu/pipelined/pipeline.cuh"
#include "gpu/rows/records.cuh"

namespace epccl::gpu {

// All consumers, for MXFP8 and NVFP4. `job.to` is the record's data.
__device__ __forceinline__ void microscale(const StepContext& step, const Pipeline& pipeline,
                                           const DispatchCall& call, const Nvfp4Scaler& scaler,
                                           const Job& job, const std::byte* stage) {
  const Team team = pipeline.consumers();
  // A tile is seldom as many chunks for each warp, so the warps take turns at having fewer.
  const uint32_t first = (team.thread + job.consumer * kLanes) & (team.threads - 1);
#pragma unroll 1
  for (uint32_t thread = first; twinnedOffset(thread - laneId(), 0) < job.bytes; thread += team.threads) {
    Vectors vectors;
#pragma unroll
    for (int round = 0; round < kThreadVectors; ++round)
      vectors.of[round] = pipeline.vectorAt(job, stage, twinnedOffset(thread, round));
    RecordWriter(step, call, job.to - step.tiling().dataOffset)
        .writeMicroscaled(scaler, thread, job.bytes, vectors);
  }
}

// For the other formats.
template <class Row>
class Quantizer {
 public:
  // `warpMaxima` is [2, kConsumerWarps] in shared memory.
  __device__ Quantizer(const StepContext& step, const Pipeline& pipeline, const DispatchCall& call,
                       float* warpMaxima)
      : step_(step), pipeline_(pipeline), call_(call), warpMaxima_(warpMaxima) {}

  // All consumers. `job.to` is the record's data, and `job.item` the source's item.
  __device__ __forceinline__ void operator()(const Job& job, const std::byte* stage) {
    const RecordWriter record(step_, call_, job.to - step_.tiling().dataOffset);
    const bool perToken = quantizesPerToken(step_, call_);
    const Fp8Scale scale = quantizeToFp8<Row, 1>(
        call_.in.scaleFormat, [&](int round) { return pipeline_.vectorAt(job, stage, offsetOf(round)); },
        [&](float largest) { return perToken ? largestOfRow(job, largest) : largestOfGroup(largest); },
        [&](int round, uint2 bytes) {
          if (offsetOf(round) < job.bytes) record.writeFp8(offsetOf(round), bytes);
        });
    record.writeScale(pipeline_.consumers().thread, perToken ? 1 : ceilDiv<uint32_t>(job.bytes, kGroupBytes),
                      scale);
  }

 private:
  __device__ uint32_t offsetOf(int round) const { return groupedOffset(pipeline_.consumers().thread, round); }

  // `largest` is this thread's, in this tile.
  __device__ __forceinline__ float largestOfRow(const Job& job, float largest) {
    const uint32_t tiles = call_.common.tiling.tiles;
    const Team team = pipeline_.consumers();
    if (tiles > 1) {
      const std::byte* row =
          static_cast<const std::byte*>(call_.in.rows) + job.item / tiles * call_.inRowBytes;
      for (int64_t offset = team.thread * kVectorBytes; offset < call_.inRowBytes;
           offset += team.threads * kVectorBytes) {
        const auto bytes = static_cast<uint32_t>(min<int64_t>(kVectorBytes, call_.inRowBytes - offset));
        largest = fmaxf(largest, largestOf(Row::unpack(loadOdd(row + offset, bytes))));
      }
    }
    // Two sets of maxima take turns, so that one barrier a row is enough.
    float* maxima = warpMaxima_ + (rows_++ % 2) * kConsumerWarps;
    largest = largestOfWarp(largest);
    if (laneId() == 0) maxima[warpId()] = largest;
    __syncwarp();
    syncGroup(kConsumersBarrier + pipeline_.ownQueue(), team.threads);
    const uint32_t warps = team.threads / kLanes;
    return largestOfWarp(maxima[pipeline_.ownQueue() * warps + (laneId() & (warps - 1))]);
  }

  const StepContext& step_;
  const Pipeline& pipeline_;
  const DispatchCall& call_;
  float* warpMaxima_;
  uint32_t rows_ = 0;
};

}  // namespace epccl::gpu
