#include "reference/quantizing.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <vector>

#include "reference/numbers.h"
#include "reference/vectorized.h"

namespace epccl::reference {
namespace {

constexpr float kLargestFp8 = 448;
constexpr float kLargestFp4 = 6;
constexpr uint32_t kNanExponent = 0xff;
constexpr uint8_t kNanFp8 = 0x7f;

int64_t groupSize(int64_t hidden, epcclQuantize_t quantize) {
  switch (quantize) {
    case epcclQuantizeFp8Per128: return 128;
    case epcclQuantizeMxfp8: return 32;
    case epcclQuantizeNvfp4: return 16;
    default: return std::max<int64_t>(hidden, 1);
  }
}

int64_t groupCount(int64_t hidden, epcclQuantize_t quantize) {
  const int64_t size = groupSize(hidden, quantize);
  return quantize == epcclQuantizeFp8PerToken ? 1 : (hidden + size - 1) / size;
}

bool hasByteScales(epcclQuantize_t quantize) {
  return quantize == epcclQuantizeMxfp8 || quantize == epcclQuantizeNvfp4;
}

EPCCL_VECTORIZED float largestMagnitude(std::span<const float> values) {
  uint32_t largest = 0;  // magnitudes order as their bits do
  for (const float value : values) {
    const uint32_t magnitude = std::bit_cast<uint32_t>(value) & 0x7fffffffU;
    largest = std::max(largest, magnitude * static_cast<uint32_t>(magnitude <= 0x7f800000U));
  }
  return std::bit_cast<float>(largest);
}

// Divides the group by the power of two that brings `largest` within `limit`, and gives its biased exponent.
uint32_t divideByPowerOfTwo(std::span<float> group, float largest, float limit) {
  const float least = std::max(std::min(largest, FLT_MAX) / limit, 0x1p-127F);
  int exponent = 0;
  if (std::frexp(least, &exponent) == 0.5F) --exponent;
  const float scale = std::ldexp(1.0F, exponent);
  for (float& value : group) value /= scale;
  return exponent + 127;
}

// These two scale a group's values in place, and give the bits of its scale.
uint32_t scaleForFp8(std::span<float> group, const Quantizing& how) {
  if (how.quantize == epcclQuantizeMxfp8)
    return divideByPowerOfTwo(group, largestMagnitude(group), kLargestFp8);
  const float largest = std::clamp(largestMagnitude(group), 1e-4F, FLT_MAX);
  if (how.scaleFormat == epcclScaleFloat32) {
    for (float& value : group) value *= kLargestFp8 / largest;
    return std::bit_cast<uint32_t>(largest / kLargestFp8);
  }
  const uint32_t exponent = divideByPowerOfTwo(group, largest, kLargestFp8);
  return how.scaleFormat == epcclScalePackedUe8m0 ? exponent : exponent << 23;
}

uint32_t scaleForFp4(std::span<float> group, const Quantizing& how) {
  const bool powerOfTwo = how.scaleFormat != epcclScaleFloat32;
  if (std::ranges::any_of(group, [](float value) { return std::isnan(value); })) {
    std::ranges::fill(group, 0.0F);
    return powerOfTwo ? kNanExponent : kNanFp8;
  }
  if (powerOfTwo) return divideByPowerOfTwo(group, largestMagnitude(group), kLargestFp4);
  const float wanted = largestMagnitude(group) * (how.globalScale / kLargestFp4);
  uint8_t scale = 0;
  toFp8({&wanted, 1}, &scale);
  const float multiplier = std::min(how.globalScale / fromFp8(scale), FLT_MAX);
  for (float& value : group) value = scale != 0 ? value * multiplier : 0.0F;
  return scale;
}

}  // namespace

int64_t Quantizing::codeBytes(int64_t hidden) const {
  return quantize == epcclQuantizeNvfp4 ? (hidden + 1) / 2 : hidden;
}

int64_t Quantizing::scaleCount(int64_t hidden) const {
  if (quantize == epcclQuantizeNone) return 0;
  const int64_t groups = groupCount(hidden, quantize);
  return scaleFormat == epcclScalePackedUe8m0 ? (groups + 3) / 4 : groups;
}

int Quantizing::scaleBytes() const {
  return hasByteScales(quantize) && scaleFormat != epcclScalePackedUe8m0 ? 1 : 4;
}

void quantizeRow(const void* row, ncclDataType_t type, int64_t hidden, const Quantizing& how, uint8_t* codes,
                 void* scales) {
  std::vector<float> values(hidden);
  toFloats(row, type, values);
  auto* scaleBytes = static_cast<uint8_t*>(scales);
  std::fill_n(scaleBytes, how.scaleCount(hidden) * how.scaleBytes(), 0);
  const bool isFp4 = how.quantize == epcclQuantizeNvfp4;
  const int64_t size = groupSize(hidden, how.quantize);
  const int bytesEach = hasByteScales(how.quantize) || how.scaleFormat == epcclScalePackedUe8m0 ? 1 : 4;
  for (int64_t index = 0; index < groupCount(hidden, how.quantize); ++index) {
    const auto group = std::span(values).subspan(index * size, std::min(size, hidden - index * size));
    const uint32_t scale = isFp4 ? scaleForFp4(group, how) : scaleForFp8(group, how);
    std::memcpy(scaleBytes + index * bytesEach, &scale, bytesEach);
  }
  (isFp4 ? toFp4 : toFp8)(values, codes);
}

int64_t swizzledBytes(int64_t rows, int64_t scaleCount) {
  return (rows + 127) / 128 * ((scaleCount + 3) / 4) * 512;
}

int64_t swizzledOffset(int64_t row, int64_t scale, int64_t scaleCount) {
  const int64_t block = row / 128 * ((scaleCount + 3) / 4) + scale / 4;
  return block * 512 + row % 32 * 16 + row % 128 / 32 * 4 + scale % 4;
}

}  // namespace epccl::reference
