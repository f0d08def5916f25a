// The scale of a group of values that are quantised to FP8 e4m3.
#pragma once

#include <cfloat>
#include <cstdint>
#include <cstring>

#include "epccl.h"
#include "protocol/portable.h"

namespace epccl {

struct Fp8Scale {
  float multiplier;  // applied before rounding
  float scale;       // delivered
  uint8_t exponent;  // of a power-of-two scale, biased
};

// `largest` is the group's largest magnitude that is not NaN.
EPCCL_HD Fp8Scale fp8Scale(float largest, epcclScaleFormat_t format) {
  constexpr float kLargestFp8 = 448.0F;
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

}  // namespace epccl
