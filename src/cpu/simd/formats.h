// The element types that rows are computed in. Conversions round to nearest even and have no branches,
// so that loops over them vectorise.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace epccl::cpu {

inline constexpr uint32_t kFloatSign = 0x80000000;
inline constexpr uint32_t kFloatInfinity = 0x7f800000;  // also the mask of the exponent
inline constexpr int kFloatMantissaBits = 23;
inline constexpr int kFloatBias = 127;

// Rounds the bits of a finite magnitude to a format with fewer mantissa and exponent bits.
template <int kMantissaBits, int kBias>
uint32_t narrowMagnitude(uint32_t magnitude) {
  constexpr uint32_t kDroppedBits = kFloatMantissaBits - kMantissaBits;
  constexpr uint32_t kLeastNormal = (kFloatBias + 1 - kBias) << kFloatMantissaBits;
  // Adding a number whose last place is the format's makes the hardware round, subnormals included.
  const uint32_t exponent = std::max(magnitude & kFloatInfinity, kLeastNormal);
  const uint32_t magic = exponent + (kDroppedBits << kFloatMantissaBits);
  const auto sum = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + std::bit_cast<float>(magic));
  return sum - magic + ((exponent - kLeastNormal) >> kDroppedBits);
}

struct Float32 {
  using Bits = uint32_t;
  static constexpr Bits kInfinity = kFloatInfinity;

  static float widen(Bits bits) { return std::bit_cast<float>(bits); }
  static Bits narrow(float value) { return std::bit_cast<Bits>(value); }
};

struct Bfloat16 {
  using Bits = uint16_t;
  static constexpr Bits kInfinity = 0x7f80;
  static constexpr Bits kNan = 0x7fff;

  static float widen(Bits bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }
  static Bits narrow(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return static_cast<Bits>((bits & ~kFloatSign) > kFloatInfinity ? kNan : rounded);
  }
};

struct Float16 {
  using Bits = uint16_t;
  static constexpr Bits kInfinity = 0x7c00;
  static constexpr Bits kNan = 0x7fff;

  static float widen(Bits bits) {
    constexpr uint32_t kRebias = (kFloatBias - 15) << kFloatMantissaBits;
    const uint32_t magnitude = bits & 0x7fffU;
    const auto subnormal =
        std::bit_cast<uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
    const uint32_t normal = (magnitude << 13) + (magnitude >= kInfinity ? 2 * kRebias : kRebias);
    return std::bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000U) << 16);
  }
  static Bits narrow(float value) {
    constexpr auto kOverflows = std::bit_cast<uint32_t>(65536.0F);  // narrows to infinity
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = bits & ~kFloatSign;
    const uint32_t rounded = narrowMagnitude<10, 15>(std::min(magnitude, kOverflows)) | (bits >> 16 & 0x8000);
    return static_cast<Bits>(magnitude > kFloatInfinity ? kNan : rounded);
  }
};

// e4m3, which has no infinity: larger values saturate.
struct Fp8 {
  static constexpr int kMantissaBits = 3;
  static constexpr int kBias = 7;
  static constexpr auto kLargest = std::bit_cast<uint32_t>(448.0F);
  static constexpr uint8_t kNan = 0x7f;

  static uint8_t narrow(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = bits & ~kFloatSign;
    const uint32_t rounded = narrowMagnitude<kMantissaBits, kBias>(std::min(magnitude, kLargest));
    return static_cast<uint8_t>(magnitude > kFloatInfinity ? kNan : rounded | (bits >> 24 & 0x80));
  }
  static float widen(uint32_t code) {
    const uint32_t magnitude = code & kNan;
    const auto subnormal = std::bit_cast<uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-9F);
    const uint32_t normal = (magnitude << 20) + ((kFloatBias - kBias) << kFloatMantissaBits);
    const uint32_t bits = magnitude == kNan ? ~kFloatSign : magnitude < 8 ? subnormal : normal;
    return std::bit_cast<float>(bits | (code & 0x80) << 24);
  }
};

// e2m1, which has no NaN either.
struct Fp4 {
  static uint8_t narrow(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t rounded =
        narrowMagnitude<1, 1>(std::min(bits & ~kFloatSign, std::bit_cast<uint32_t>(6.0F)));
    return static_cast<uint8_t>(rounded | (bits >> 28 & 8));
  }
};

}  // namespace epccl::cpu
