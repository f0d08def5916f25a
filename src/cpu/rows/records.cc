#include "cpu/rows/records.h"

#include <cstring>

#include "cpu/routing/router.h"
#include "protocol/quantize.h"

namespace epccl::cpu {
namespace {

// Writes the scale of a group of FP8, and gives its multiplier. Four exponents share a word, so the place of
// any scale follows from its group's number.
float scaleGroup(const epcclDispatchIn_t& in, std::byte* scales, uint32_t group, float largest) {
  if (in.quantize == epcclQuantizeMxfp8) {
    const ByteScale scale = mxfp8Scale(largest);
    scales[group] = static_cast<std::byte>(scale.code);
    return scale.multiplier;
  }
  const Fp8Scale scale = fp8Scale(largest, in.scaleFormat);
  if (in.scaleFormat == epcclScalePackedUe8m0) {
    scales[group] = std::byte{scale.exponent};
  } else {
    std::memcpy(scales + group * sizeof(float), &scale.scale, sizeof(float));
  }
  return scale.multiplier;
}

}  // namespace

RecordWriter::RecordWriter(const Step& step, const DispatchCall& call)
    : call_(call),
      tiling_(call.common.tiling),
      kernels_(rowKernels(call.in.type)),
      format_(quantFormat(call.in.quantize, call.in.scaleFormat)),
      scaler_(call.in),
      spansNodes_(step.map().spansNodes()) {}

void RecordWriter::write(int64_t token, uint32_t tile, std::byte* record) {
  writeForSelf(token, tile, record);
  if (format_.quantizes()) return;
  copyBytes(record + tiling_.dataOffset, inputOf(token, tile),
            Tiling::share(call_.inRowBytes, tiling_.tileBytes, tile), Store::kCached);
}

void RecordWriter::writeForSelf(int64_t token, uint32_t tile, std::byte* record) {
  writeSlots(token, record);
  if (format_.quantizes()) {
    quantize(token, tile, record);
  } else {
    copyScales(token, tile, record + tiling_.scalesOffset);
  }
}

const std::byte* RecordWriter::dataOf(int64_t token, uint32_t tile, const std::byte* record) const {
  return format_.quantizes() ? record + tiling_.dataOffset : inputOf(token, tile);
}

const std::byte* RecordWriter::inputOf(int64_t token, uint32_t tile) const {
  const int64_t offset = min(int64_t{tile} * tiling_.tileBytes, call_.inRowBytes);
  return static_cast<const std::byte*>(call_.in.rows) + token * call_.inRowBytes + offset;
}

void RecordWriter::writeSlots(int64_t token, std::byte* record) const {
  const bool weighted = (call_.in.flags & EPCCL_WEIGHTED) != 0;
  const std::span routes = routesOf(call_.plan, token);
  auto* slots = reinterpret_cast<RecordSlot*>(record);
  for (size_t slot = 0; slot < routes.size(); ++slot) {
    const float weight = weighted ? call_.in.weights[token * routes.size() + slot] : 0.0F;
    slots[slot] = {routes[slot].target, routes[slot].expertIndex, weight, static_cast<int32_t>(token)};
  }
  auto* pairIndices = reinterpret_cast<int32_t*>(slots + routes.size());
  for (size_t slot = 0; spansNodes_ && slot < routes.size(); ++slot)
    pairIndices[slot] = routes[slot].pairIndex;
}

void RecordWriter::copyScales(int64_t token, uint32_t tile, std::byte* scales) const {
  const uint32_t count = Tiling::share(call_.scaleCount, tiling_.tileScales, tile);
  if (count == 0) return;
  const uint32_t bytes = count * call_.scaleBytes;
  std::memset(scales + bytes, 0, roundUp(bytes, kScaleWordBytes) - bytes);
  const int64_t* strides = call_.in.scaleStrides;
  const int64_t first = token * strides[0] + int64_t{tile} * tiling_.tileScales * strides[1];
  copyStrided(scales, 1, static_cast<const std::byte*>(call_.in.scales) + first * call_.scaleBytes,
              strides[1], count, call_.scaleBytes);
}

void RecordWriter::quantize(int64_t token, uint32_t tile, std::byte* record) {
  const uint32_t channels = Tiling::share(call_.inRowBytes, tiling_.tileBytes, tile) / kQuantizeInputBytes;
  const std::byte* input = inputOf(token, tile);
  std::byte* scales = record + tiling_.scalesOffset;
  std::byte* data = record + tiling_.dataOffset;
  std::memset(scales, 0, size_t{tiling_.tileScales} * call_.scaleBytes);

  if (call_.in.quantize == epcclQuantizeNvfp4)
    return kernels_.toNvfp4(data, scales, input, channels, scaler_);
  if (format_.groupElements == 0) {
    if (measuredToken_ != token)
      tokenMagnitude_ = kernels_.largestMagnitude(inputOf(token, 0), call_.in.hidden);
    measuredToken_ = token;
    kernels_.toFp8(data, input, channels, scaleGroup(call_.in, scales, 0, tokenMagnitude_));
    return;
  }
  for (uint32_t first = 0; first < channels; first += format_.groupElements) {
    const uint32_t count = min(format_.groupElements, channels - first);
    const std::byte* group = input + size_t{first} * kQuantizeInputBytes;
    const float multiplier =
        scaleGroup(call_.in, scales, first / format_.groupElements, kernels_.largestMagnitude(group, count));
    kernels_.toFp8(data + format_.bytesOf(first), group, count, multiplier);
  }
}

int32_t pairIndexOf(const std::byte* record, int topk, int rank) {
  const auto* slots = reinterpret_cast<const RecordSlot*>(record);
  for (int slot = 0; slot < topk; ++slot) {
    if (rankOf(slots[slot].target) == rank) return reinterpret_cast<const int32_t*>(slots + topk)[slot];
  }
  return -1;
}

}  // namespace epccl::cpu
