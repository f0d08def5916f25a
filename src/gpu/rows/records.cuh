// Dispatch at the source: a record is a tile of a token's row, behind its slots and scales
// (protocol/tiling.h).
#pragma once

#include "gpu/channel/dispatch_channel.cuh"
#include "gpu/device/fp8.cuh"

namespace epccl::gpu {

__device__ __forceinline__ int scaleBytesOf(const StepContext& step, const DispatchCall& call) {
  return step.has(kRareFormats) ? call.scaleBytes : 4;
}

// A tile of the caller's rows.
struct InputTile {
  const std::byte* data;
  uint32_t bytes;

  __device__ static InputTile at(const DispatchCall& call, uint32_t token, uint32_t tile) {
    const uint32_t tileBytes = call.common.tiling.tileBytes;
    return {static_cast<const std::byte*>(call.in.rows) +
                uint64_t{token} * static_cast<uint32_t>(call.inRowBytes) + tile * tileBytes,
            shareOf(call.inRowBytes, tileBytes, tile)};
  }
};

__device__ __forceinline__ bool quantizesPerToken(const StepContext& step, const DispatchCall& call) {
  return step.has(kRareFormats) && call.in.quantize == epcclQuantizeFp8PerToken;
}

// The whole warp: the largest magnitude in a token's row, which is aligned.
template <class Row>
__device__ __noinline__ float largestOfToken(const InputTile first, uint32_t rowBytes) {
  float largest = 0.0F;
#pragma unroll 8
  for (uint32_t offset = laneId() * kVectorBytes; offset < rowBytes; offset += kLanes * kVectorBytes)
    largest = fmaxf(largest, largestOf(Row::unpack(*reinterpret_cast<const uint4*>(first.data + offset))));
  return largestOfWarp(largest);
}

// The whole warp copies a tile's `scales` for each of the `lanes`, `stride` elements apart from its `to` on.
__device__ __forceinline__ void spreadScales(const StepContext& step, const DispatchCall& call,
                                             const std::byte* scales, uint32_t tile, uint32_t lanes,
                                             std::byte* to, int64_t stride) {
  const uint32_t count = shareOf(call.scaleCount, step.tiling().tileScales, tile);
#pragma unroll 1
  for (uint32_t start = 0; start < count; start += kLanes) {
    const uint32_t index = start + laneId();
    const uint32_t value = index < count ? loadScale(scales, index, scaleBytesOf(step, call)) : 0;
    forEachLane(lanes, [&](int lane) {
      std::byte* theirs = fromLane(to, lane);
      if (index < count) storeScale(theirs, index * stride, scaleBytesOf(step, call), value);
    });
  }
}

class RecordWriter {
 public:
  __device__ RecordWriter(const StepContext& step, const DispatchCall& call, std::byte* record)
      : step_(step), call_(call), record_(record) {}

  __device__ std::byte* data() const { return record_ + step_.tiling().dataOffset; }

  __device__ __forceinline__ void writeSlot(const DispatchChannel& channel, uint32_t token, int slot,
                                            const SlotRoute& route, float weight) const {
    reinterpret_cast<RecordSlot*>(record_)[slot] = {route.target, route.expertIndex, weight,
                                                    static_cast<int32_t>(token)};
    channel.labelSlot(record_, slot, route);
  }

  // What the vector at `offset` of the input tile has become.
  __device__ __forceinline__ void writeFp8(uint32_t offset, uint2 bytes) const {
    constexpr QuantFormat kFormat = quantFormat(epcclQuantizeFp8Per128);
    *reinterpret_cast<uint2*>(data() + kFormat.outputOffset(offset)) = bytes;
  }

  // Each thread of a tile that was quantised in `groups`.
  __device__ __forceinline__ void writeScale(uint32_t thread, uint32_t groups, const Fp8Scale& scale) const {
    constexpr QuantFormat kPacked = quantFormat(epcclQuantizeFp8Per128, epcclScalePackedUe8m0);
    if (thread % kGroupThreads != 0) return;
    const uint32_t group = thread / kGroupThreads;
    if (call_.in.scaleFormat != epcclScalePackedUe8m0) {
      if (group < groups) reinterpret_cast<float*>(scales())[group] = scale.scale;
    } else if (group < roundUp(groups, kPacked.groupsPerScale)) {
      scales()[group] = static_cast<std::byte>(group < groups ? scale.exponent : 0);
    }
  }

  // One warp copies the scales that the caller gave, if it gave any.
  __device__ __forceinline__ void copyScales(uint32_t token, uint32_t tile) const {
    constexpr int kBatch = 2;  // loads in flight
    const epcclDispatchIn_t& in = call_.in;
    if (in.quantize != epcclQuantizeNone || call_.scaleCount == 0) return;
    const uint32_t tileScales = step_.tiling().tileScales;
    const int bytes = scaleBytesOf(step_, call_);
    const uint32_t count = shareOf(call_.scaleCount, tileScales, tile);
    const int64_t start = token * in.scaleStrides[0] + int64_t{tile} * tileScales * in.scaleStrides[1];
#pragma unroll 1
    for (uint32_t first = laneId(); first < count; first += kBatch * kLanes) {
      uint32_t values[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t index = first + i * kLanes;
        if (index < count) values[i] = loadScale(in.scales, start + index * in.scaleStrides[1], bytes);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kLanes < count) storeScale(scales(), first + i * kLanes, bytes, values[i]);
      }
    }
  }

 private:
  __device__ std::byte* scales() const { return record_ + step_.tiling().scalesOffset; }

  const StepContext& step_;
  const DispatchCall& call_;
  std::byte* record_;
};

}  // namespace epccl::gpu
