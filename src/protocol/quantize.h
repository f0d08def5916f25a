// The scale of a group of values that are quantised, in each format.
#pragma once

#include <cfloat>
#include <cstdint>
#include <cstring>

#include "epccl.h"
#include "protocol/portable.h"

namespace epccl {

inline constexpr float kLargestFp8 = 448.0F;
inline constexpr float kLargestFp4 = 6.0F;

struct Fp8Scale {
  float multiplier;  // applied before rounding
  float scale;       // delivered
  uint8_t exponent;  // of a power-of-two scale, biased
};

// `largest` is the group's largest magnitude that is not NaN.
EPCCL_HD Fp8Scale fp8Scale(float largest, epcclScaleFormat_t format) {
  const float clamped = min(max(largest, 1e-4F), FLT_MAX);
  Fp8Scale result{0.0F, clamped / kLargestFp8, 0};
  if (format == epcclScaleFloat32) {
    result.multiplier = kLargestFp8 / clamped;
    return result;
  }
  uint32_t bits = 0;
  memcpy(&bits, &result.scale, sizeof bits);
  const uint32_t exponent = (bits + 0x7fffffU) >> 23;  // any mantissa rounds it up
  const uint32_t scaleBits = exponent << 23;
  const uint32_t multiplierBits = (254 - exponent) << 23;
  memcpy(&result.scale, &scaleBits, sizeof bits);
  memcpy(&result.multiplier, &multiplierBits, sizeof bits);
  result.exponent = static_cast<uint8_t>(exponent);
  return result;
}

// What travels with a group of a combine's sum. Under a finite scale, two ranks' infinities could cancel.
EPCCL_HD float sumScale(const Fp8Scale& scale, float largest) {
  return largest > FLT_MAX ? largest : scale.scale;
}

// Of MXFP8 or NVFP4.
struct ByteScale {
  float multiplier;  // applied before rounding
  uint32_t code;     // delivered
  bool zeroes;       // the group's codes are all 0, whatever the multiplier makes of them
};

// The least power of two, from 2^-127 on, that brings `largest` within `limit`. `largest` comes from BF16 or
// FP16, so it is never so close to a boundary that rounding the quotient would matter.
EPCCL_HD ByteScale powerOfTwoScale(float largest, float limit) {
  int32_t bits = 0;
  int32_t limitBits = 0;
  memcpy(&bits, &largest, sizeof bits);
  memcpy(&limitBits, &limit, sizeof bits);
  const auto exponent = static_cast<uint32_t>(max(((bits - limitBits + 0x7fffff) >> 23) + 127, 0));
  const uint32_t multiplierBits = (254 - exponent) << 23;
  ByteScale result{0.0F, exponent, false};
  memcpy(&result.multiplier, &multiplierBits, sizeof bits);
  return result;
}

// `largest` is the group's largest magnitude that is not NaN.
EPCCL_HD ByteScale mxfp8Scale(float largest) { return powerOfTwoScale(largest, kLargestFp8); }

EPCCL_HD float globalScaleOf(const epcclDispatchIn_t& in) {
  return in.globalScale != nullptr ? *in.globalScale : 1.0F;
}

class Nvfp4Scaler {
 public:
  Nvfp4Scaler() = default;
  EPCCL_HD explicit Nvfp4Scaler(const epcclDispatchIn_t& in)
      : global_(globalScaleOf(in)),
        perLargest_(global_ / kLargestFp4),
        powerOfTwo_(in.scaleFormat != epcclScaleFloat32) {}

  // `largest` is the group's largest magnitude, or a positive NaN if it holds any. `E4m3` is an engine's
  // conversion, with narrow() and widen().
  template <class E4m3>
  EPCCL_HD ByteScale scaleOf(float largest) const {
    const bool isNan = !(largest >= 0.0F);
    if (powerOfTwo_) return isNan ? ByteScale{0.0F, 0xff, true} : powerOfTwoScale(largest, kLargestFp4);
    const uint32_t code = E4m3::narrow(largest * perLargest_);
    const bool zeroes = isNan || code == 0;
    return {min(global_ / (zeroes ? 1.0F : E4m3::widen(code)), FLT_MAX), code, zeroes};
  }

 private:
  float global_;
  float perLargest_;
  bool powerOfTwo_;
};

}  // namespace epccl
