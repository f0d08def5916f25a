// The codecs for MXFP8 and NVFP4. A thread converts two neighbouring vectors of BF16 or FP16 at a time, which
// are a group of NVFP4, or half a group of MXFP8.
#pragma once

#include "gpu/device/fp8.cuh"

namespace epccl::gpu {

inline constexpr uint32_t kTwinBytes = 2 * kVectorBytes;

// Where a thread's vectors lie in a tile. Each even round starts such twins, and a warp's lie side by side.
__device__ __forceinline__ uint32_t twinnedOffset(uint32_t thread, int round) {
  const uint32_t twins = (thread / kLanes * (kThreadVectors / 2) + round / 2) * kLanes + thread % kLanes;
  return twins * kTwinBytes + round % 2 * kVectorBytes;
}

template <class Codes>
struct Microscaled {
  Codes codes;
  uint32_t scale;  // a byte
};

// The whole warp. An even lane and the next hold a group.
template <class Row>
__device__ __forceinline__ Microscaled<uint4> toMxfp8(uint4 first, uint4 second) {
  const ByteScale scale = mxfp8Scale(reduce(largestOfPair<Row>(first, second), Larger{}, 2));
  const uint2 low = toFp8(Row::unpack(first), scale.multiplier);
  const uint2 high = toFp8(Row::unpack(second), scale.multiplier);
  return {make_uint4(low.x, low.y, high.x, high.y), scale.code};
}

// Blackwell's instruction for this is only in targets that are tied to one family of GPUs, which ours are
// not.
//
// Up to 2, 4 and 6, a magnitude's code is the magnitude times 2, 1 and 1/2, plus 0, 2 and 4. So it is the
// least of three lines, and 7. Adding 2^23 rounds each to an integer, in the last bits, and a tie to the even
// code.
template <class Row>
__device__ __forceinline__ uint32_t toFp4(uint4 vector, float multiplier) {
  constexpr float kAnchor = 0x1p23F;
  const Row row = Row::unpack(vector);
  uint32_t codes = 0;
#pragma unroll
  for (int i = 0; i < Row::kCount; ++i) {
    const float magnitude = __fmul_rn(fabsf(row.values[i]), multiplier);
    const uint32_t low = __float_as_uint(__fmaf_rn(magnitude, 2.0F, kAnchor));
    const uint32_t middle = __float_as_uint(__fadd_rn(magnitude, kAnchor + 2));
    const uint32_t high = __float_as_uint(__fmaf_rn(magnitude, 0.5F, kAnchor + 4));
    codes += (min(min(low, middle), min(high, __float_as_uint(kAnchor + 7))) - __float_as_uint(kAnchor))
             << 4 * i;
  }
  // The signs are the top bits of the odd bytes.
  const uint32_t front = __byte_perm(vector.x, vector.y, 0x7351);
  const uint32_t back = __byte_perm(vector.z, vector.w, 0x7351);
  return codes | (__byte_perm(front, back, 0x5410) >> 4 & 0x08080808U) |
         (__byte_perm(front, back, 0x7632) & 0x80808080U);
}

struct E4m3 {
  __device__ static uint32_t narrow(float value) {
    return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
  }
  __device__ static float widen(uint32_t code) { return widenFp8(code).x; }
};

template <class Row>
__device__ __forceinline__ Microscaled<uint2> toNvfp4(uint4 first, uint4 second, const Nvfp4Scaler& scaler) {
  const ByteScale scale = scaler.scaleOf<E4m3>(largestOfPair<Row, true>(first, second));
  const uint32_t kept = scale.zeroes ? 0 : ~0U;
  return {make_uint2(toFp4<Row>(first, scale.multiplier) & kept, toFp4<Row>(second, scale.multiplier) & kept),
          scale.code};
}

}  // namespace epccl::gpu
