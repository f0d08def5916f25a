#include "reference/numbers.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "reference/vectorized.h"

namespace epccl::reference {
namespace {

constexpr uint32_t kSign = 0x80000000U;
constexpr uint32_t kInfinity = 0x7f800000U;

constexpr uint32_t bitsOf(float value) { return std::bit_cast<uint32_t>(value); }
constexpr float floatOf(uint32_t bits) { return std::bit_cast<float>(bits); }

// The code of a magnitude in a format of that mantissa width and exponent bias; it may overflow the format.
template <uint32_t kMantissa, uint32_t kBias>
inline uint32_t narrow(uint32_t magnitude) {
  constexpr uint32_t kDropped = 23 - kMantissa;
  constexpr uint32_t kSmallestNormal = (128 - kBias) << 23;
  // A float whose last place is the format's smallest subnormal, so adding to it rounds.
  constexpr uint32_t kAnchor = kSmallestNormal + (kDropped << 23);
  const uint32_t subnormal = bitsOf(floatOf(magnitude) + floatOf(kAnchor)) - kAnchor;
  const uint32_t rebased = magnitude - ((127 - kBias) << 23);
  const uint32_t normal = (rebased + (1U << (kDropped - 1)) - 1 + (rebased >> kDropped & 1)) >> kDropped;
  return magnitude < kSmallestNormal ? subnormal : normal;
}

inline uint16_t toBfloat16(float value) {
  const uint32_t bits = bitsOf(value);
  return (bits & ~kSign) > kInfinity ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline uint16_t toFloat16(float value) {
  const uint32_t magnitude = bitsOf(value) & ~kSign;
  const uint32_t code = std::min(narrow<10, 15>(magnitude), 0x7c00U);
  return magnitude > kInfinity ? 0x7fff : (bitsOf(value) & kSign) >> 16 | code;
}

inline float fromFloat16(uint32_t code) {
  const uint32_t magnitude = code & 0x7fff;
  const uint32_t subnormal = bitsOf(static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24F);
  const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224U << 23 : 112U << 23);
  return floatOf((code & 0x8000) << 16 | (magnitude < 0x400 ? subnormal : normal));
}

inline uint32_t load16(const void* elements, size_t index) {
  uint16_t code = 0;
  std::memcpy(&code, static_cast<const char*>(elements) + 2 * index, 2);
  return code;
}

inline void store16(void* elements, size_t index, uint16_t code) {
  std::memcpy(static_cast<char*>(elements) + 2 * index, &code, 2);
}

bool isNan(const void* element, ncclDataType_t type) {
  if (!isSummable(type)) return false;
  float value = 0;
  toFloats(element, type, {&value, 1});
  return std::isnan(value);
}

}  // namespace

int elementBytes(ncclDataType_t type) {
  switch (type) {
    case ncclFloat16:
    case ncclBfloat16: return 2;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32: return 4;
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64: return 8;
    default: return 1;
  }
}

bool isSummable(ncclDataType_t type) {
  return type == ncclBfloat16 || type == ncclFloat16 || type == ncclFloat32;
}

EPCCL_VECTORIZED void toFloats(const void* elements, ncclDataType_t type, std::span<float> values) {
  if (type == ncclBfloat16) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = floatOf(load16(elements, i) << 16);
  } else if (type == ncclFloat16) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = fromFloat16(load16(elements, i));
  } else if (!values.empty()) {
    std::memcpy(values.data(), elements, values.size_bytes());
  }
}

EPCCL_VECTORIZED void fromFloats(std::span<const float> values, ncclDataType_t type, void* elements) {
  if (type == ncclBfloat16) {
    for (size_t i = 0; i < values.size(); ++i) store16(elements, i, toBfloat16(values[i]));
  } else if (type == ncclFloat16) {
    for (size_t i = 0; i < values.size(); ++i) store16(elements, i, toFloat16(values[i]));
  } else if (!values.empty()) {
    std::memcpy(elements, values.data(), values.size_bytes());
  }
}

EPCCL_VECTORIZED void toFp8(std::span<const float> values, uint8_t* codes) {
  for (size_t i = 0; i < values.size(); ++i) {
    const uint32_t magnitude = bitsOf(values[i]) & ~kSign;
    const uint32_t code = std::min(narrow<3, 7>(magnitude), 0x7eU);
    codes[i] = magnitude > kInfinity ? 0x7f : (bitsOf(values[i]) & kSign) >> 24 | code;
  }
}

float fromFp8(uint8_t code) {
  if ((code & 0x7f) == 0x7f) return std::numeric_limits<float>::quiet_NaN();
  const int exponent = code >> 3 & 15;
  const auto mantissa = static_cast<float>(code & 7);
  const float magnitude = exponent == 0 ? std::ldexp(mantissa, -9) : std::ldexp(8 + mantissa, exponent - 10);
  return (code & 0x80) != 0 ? -magnitude : magnitude;
}

void toFp4(std::span<const float> values, uint8_t* codes) {
  for (size_t i = 0; i < values.size(); ++i) {
    const uint32_t bits = bitsOf(values[i]);
    const uint32_t code = (bits & kSign) >> 28 | std::min(narrow<1, 1>(bits & ~kSign), 7U);
    codes[i / 2] = i % 2 == 0 ? code : codes[i / 2] | code << 4;
  }
}

Difference compare(const void* expected, const void* found, ncclDataType_t type, int64_t count) {
  const size_t bytes = elementBytes(type);
  Difference difference;
  if (count == 0 || std::memcmp(expected, found, count * bytes) == 0) return difference;
  for (int64_t i = 0; i < count; ++i) {
    const char* left = static_cast<const char*>(expected) + i * bytes;
    const char* right = static_cast<const char*>(found) + i * bytes;
    if (std::memcmp(left, right, bytes) == 0 || (isNan(left, type) && isNan(right, type))) continue;
    if (difference.count++ == 0) difference.first = i;
  }
  return difference;
}

}  // namespace epccl::reference
