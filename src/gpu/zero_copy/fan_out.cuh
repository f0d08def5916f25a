// One warp loads a tile once, and stores it with its scales to a row for each of some lanes. Its stage in
// shared memory is laid out as a record.
#pragma once

#include "gpu/device/tma.cuh"
#include "gpu/rows/records.cuh"
#include "protocol/manifest.h"

namespace epccl::gpu {

class FanOut {
 public:
  __device__ FanOut(const StepContext& step, const DispatchCall& call, std::byte* stage, Mbarrier& full)
      : step_(step), call_(call), stage_(stage), full_(full), scaler_(scalerOf(step, call)) {
    if (laneId() == 0) full_.init(1);
  }

  // A tile of one of our tokens, to `row` of each lane's `output`. A lane whose row is negative has none.
  __device__ __forceinline__ void fromInput(uint32_t token, uint32_t tile, OutputAddresses output,
                                            int32_t row) {
    const InputTile input = InputTile::at(call_, token, tile);
    const bool quantizes = call_.in.quantize != epcclQuantizeNone;
    startLoad(quantizes ? stage_ : record().data(), input.data, input.bytes);
    record().copyScales(token, tile);
    finishLoad();
    if (microscales(step_, call_)) {
      microscale(input.bytes);
    } else if (quantizes) {
      withHalves(call_.in.type, [&]<class Row>(Row) { quantize<Row>(token, input.bytes); });
    }
    store(tile, stage_ + step_.tiling().scalesOffset, output, row);
  }

  // A tile of row `from` of our own output, to other rows of it.
  __device__ __forceinline__ void fromOutput(int32_t from, uint32_t tile, int32_t row) {
    const OutputAddresses own{static_cast<std::byte*>(call_.out.rows),
                              static_cast<std::byte*>(call_.out.scales)};
    startLoad(record().data(), own.rows + dataOffsetOf(from, tile), dataBytes(tile));
    finishLoad();
    store(tile, own.scales + scalesOffsetOf(from, tile), own, row);
  }

  // A system fence then covers all that the warp has stored.
  __device__ __forceinline__ static void finish() {
    awaitTmaWrites();
    fenceGlobalForTma();
  }

 private:
  __device__ RecordWriter record() const { return {step_, call_, stage_}; }
  __device__ uint32_t dataBytes(uint32_t tile) const {
    return shareOf(call_.outRowBytes, step_.tiling().outTileBytes, tile);
  }
  __device__ int64_t dataOffsetOf(int32_t row, uint32_t tile) const {
    return int64_t{row} * static_cast<int32_t>(call_.outRowBytes) + tile * step_.tiling().outTileBytes;
  }
  __device__ int64_t scalesOffsetOf(int32_t row, uint32_t tile) const {
    return (row * call_.scaleCount + int64_t{tile} * step_.tiling().tileScales) * scaleBytesOf(step_, call_);
  }

  __device__ __forceinline__ void startLoad(std::byte* to, const std::byte* from, uint32_t bytes) const {
    if (laneId() != 0) return;
    fenceGlobalForTma();  // an ordinary load acquired the rows that peers wrote
    fenceSharedForTma();  // and ordinary accesses last used the stage
    if (bytes != 0) full_.tmaLoad(to, from, bytes, rowPolicy());
    full_.arrive();
  }

  __device__ __forceinline__ void finishLoad() {
    __syncwarp();
    full_.wait(parity_);
    parity_ ^= 1;
  }

  // In place: the record's prefix and a chunk's result end before the next chunk begins. Each of `threads`
  // has its vectors at `offsetOf(thread, round)`, and gives them to `convert(thread, chunk)`.
  template <class OffsetOf, class Convert>
  __device__ __forceinline__ void convertChunks(uint32_t threads, uint32_t bytes, OffsetOf offsetOf,
                                                Convert convert) const {
#pragma unroll 1
    for (uint32_t thread = laneId(); thread < roundUp<uint32_t>(threads, kLanes); thread += kLanes) {
      Vectors chunk;
#pragma unroll
      for (int round = 0; round < kThreadVectors; ++round) {
        const uint32_t offset = offsetOf(thread, round);
        chunk.of[round] = offset < bytes ? *reinterpret_cast<const uint4*>(stage_ + offset) : uint4{};
      }
      __syncwarp();
      convert(thread, chunk);
    }
    fenceSharedForTma();  // TMA reads what each lane has just written
    __syncwarp();
  }

  __device__ __forceinline__ void microscale(uint32_t bytes) const {
    convertChunks(
        ceilDiv<uint32_t>(bytes, sizeof(Vectors)), bytes,
        [](uint32_t thread, int round) { return twinnedOffset(thread, round); },
        [&](uint32_t thread, const Vectors& chunk) {
          record().writeMicroscaled(scaler_, thread, bytes, chunk);
        });
  }

  template <class Row>
  __device__ __forceinline__ void quantize(uint32_t token, uint32_t bytes) const {
    const bool perToken = quantizesPerToken(step_, call_);
    const InputTile row = step_.tiling().tiles == 1 ? InputTile{stage_} : InputTile::at(call_, token, 0);
    const float rowLargest = perToken ? largestOfToken<Row>(row, call_.inRowBytes) : 0.0F;
    const uint32_t threads = max(1U, ceilDiv(bytes, kGroupBytes)) * kGroupThreads;
    const auto offsetOf = [](uint32_t thread, int round) { return groupedOffset(thread, round); };
    convertChunks(threads, bytes, offsetOf, [&](uint32_t thread, const Vectors& chunk) {
      const Fp8Scale scale = quantizeToFp8<Row, kThreadVectors>(
          call_.in.scaleFormat, [&](int round) { return chunk.of[round]; },
          [&](float largest) { return perToken ? rowLargest : largestOfGroup(largest); },
          [&](int round, uint2 codes) {
            if (groupedOffset(thread, round) < bytes) record().writeFp8(groupedOffset(thread, round), codes);
          });
      record().writeScale(thread, perToken ? 1 : ceilDiv(bytes, kGroupBytes), scale);
    });
  }

  __device__ __forceinline__ void store(uint32_t tile, const std::byte* scales, OutputAddresses output,
                                        int32_t row) const {
    if (row >= 0 && dataBytes(tile) != 0)
      tmaStore(output.rows + dataOffsetOf(row, tile), record().data(), dataBytes(tile), rowPolicy());
    if (call_.scaleCount != 0) {
      std::byte* to = row >= 0 ? output.scales + scalesOffsetOf(row, tile) : nullptr;
      spreadScales(step_, call_, scales, tile, ballot(row >= 0), to);
    }
    awaitTmaReads();
    __syncwarp();
  }

  const StepContext& step_;
  const DispatchCall& call_;
  std::byte* const stage_;
  Mbarrier& full_;
  const Nvfp4Scaler scaler_;
  uint32_t parity_ = 0;
};

}  // namespace epccl::gpu
