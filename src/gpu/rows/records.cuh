// Dispatch at the source: a record is a tile of a token's row, behind its slots and scales
// (protocol/tiling.h).
#pragma once

#include "gpu/device/microscaling.cuh"
#include "gpu/rows/output_layout.cuh"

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

__device__ __forceinline__ bool microscales(const StepContext& step, const DispatchCall& call) {
  return step.has(kMicroscaling) && isMicroscaled(call.in.quantize);
}

// It loads and divides, so a warp makes one for all its rows.
__device__ __forceinline__ Nvfp4Scaler scalerOf(const StepContext& step, const DispatchCall& call) {
  return step.has(kMicroscaling) && call.in.quantize == epcclQuantizeNvfp4 ? Nvfp4Scaler(call.in)
                                                                           : Nvfp4Scaler{};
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

// spreadScales() for `count` swizzled words, of which a row of NVFP4 has many.
__device__ __forceinline__ void spreadSwizzled(const uint32_t* words, uint32_t count, uint32_t lanes,
                                               std::byte* to) {
  constexpr uint32_t kBatch = 4;
#pragma unroll 1
  for (uint32_t start = 0; start < count; start += kBatch * kLanes) {
    const uint32_t first = start + laneId();
    uint32_t values[kBatch];
#pragma unroll
    for (uint32_t i = 0; i < kBatch; ++i) values[i] = words[min(first + i * kLanes, count - 1)];
    forEachLane(lanes, [&](int lane) {
      uint32_t* theirs = reinterpret_cast<uint32_t*>(fromLane(to, lane)) + first * kSwizzleRows;
#pragma unroll
      for (uint32_t i = 0; i < kBatch; ++i) {
        if (first + i * kLanes < count) theirs[i * kLanes * kSwizzleRows] = values[i];
      }
    });
  }
}

// The whole warp copies a tile's `scales` for each of the `lanes`, from its `to` on.
__device__ __forceinline__ void spreadScales(const StepContext& step, const DispatchCall& call,
                                             const std::byte* scales, uint32_t tile, uint32_t lanes,
                                             std::byte* to) {
  const ScaleLayout layout = scaleLayoutOf(step, call);
  const uint32_t count = shareOf(layout.perRow(), layout.perTile(), tile);
  if (layout.isSwizzled()) return spreadSwizzled(reinterpret_cast<const uint32_t*>(scales), count, lanes, to);
#pragma unroll 1
  for (uint32_t start = 0; start < count; start += kLanes) {
    const uint32_t index = start + laneId();
    const uint32_t value = index < count ? loadScale(scales, index, layout.elementBytes()) : 0;
    forEachLane(lanes, [&](int lane) {
      std::byte* theirs = fromLane(to, lane);
      if (index < count) storeScale(theirs, index * layout.stride(), layout.elementBytes(), value);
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

  // The whole warp, each lane with the twin vectors at `offset` of a tile of `bytes`. Beyond those they hold
  // zeros, whose scale is the zero that pads the last word.
  template <class Row>
  __device__ __forceinline__ void writeMicroscaled(const Nvfp4Scaler& scaler, uint32_t offset, uint32_t bytes,
                                                   uint4 first, uint4 second) const {
    const auto write = [&]<class Codes>(QuantFormat format, const Microscaled<Codes>& result) {
      const uint32_t groupBytes = format.groupInputBytes();
      if (offset < bytes) *reinterpret_cast<Codes*>(data() + format.outputOffset(offset)) = result.codes;
      if (offset % groupBytes == 0 && offset < roundUp(bytes, kScaleWordBytes * groupBytes))
        scales()[offset / groupBytes] = static_cast<std::byte>(result.scale);
    };
    if (call_.in.quantize == epcclQuantizeMxfp8) {
      write(quantFormat(epcclQuantizeMxfp8), toMxfp8<Row>(first, second));
    } else {
      write(quantFormat(epcclQuantizeNvfp4), toNvfp4<Row>(first, second, scaler));
    }
  }
  // The same for all that a thread holds of a tile, at twinnedOffset().
  __device__ __forceinline__ void writeMicroscaled(const Nvfp4Scaler& scaler, uint32_t thread, uint32_t bytes,
                                                   Vectors vectors) const {
    withHalves(call_.in.type, [&]<class Row>(Row) {
#pragma unroll 1
      for (int round = 0; round < kThreadVectors; round += 2) {
        writeMicroscaled<Row>(scaler, twinnedOffset(thread, round), bytes, vectors.of[0], vectors.of[1]);
        vectors.of[0] = vectors.of[2];
        vectors.of[1] = vectors.of[3];
      }
    });
  }

  // One warp copies the scales that the caller gave, if it gave any.
  __device__ __forceinline__ void copyScales(uint32_t token, uint32_t tile) const {
    constexpr int kBatch = 2;  // loads in flight
    const epcclDispatchIn_t& in = call_.in;
    if (in.quantize != epcclQuantizeNone || call_.scaleCount == 0) return;
    const uint32_t tileScales = step_.tiling().tileScales;
    const int bytes = scaleBytesOf(step_, call_);
    const uint32_t count = shareOf(call_.scaleCount, tileScales, tile);
    const uint32_t padded =
        step_.has(kRareFormats) ? roundUp(count * bytes, kScaleWordBytes) >> bytes / 2 : count;
    const int64_t start = token * in.scaleStrides[0] + int64_t{tile} * tileScales * in.scaleStrides[1];
#pragma unroll 1
    for (uint32_t first = laneId(); first < padded; first += kBatch * kLanes) {
      uint32_t values[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t index = first + i * kLanes;
        if (index < count) values[i] = loadScale(in.scales, start + index * in.scaleStrides[1], bytes);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kLanes < padded) storeScale(scales(), first + i * kLanes, bytes, values[i]);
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
