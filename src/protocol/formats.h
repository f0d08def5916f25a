// The formats that rows can be quantised to. A new one is a row here and a codec in each engine.
#pragma once

#include <cstdint>
#include <type_traits>

#include "epccl.h"
#include "protocol/portable.h"

namespace epccl {

inline constexpr uint32_t kQuantizeInputBytes = 2;  // an element of BF16 or FP16

// All zeros stands for rows that travel as they are.
struct QuantFormat {
  uint32_t elementBits;
  uint32_t groupElements;   // that share a scale; 0: the whole row
  uint32_t scaleBytes;      // of an element of the array of scales
  uint32_t groupsPerScale;  // packed into such an element
  uint32_t tileElements;    // a tile holds a multiple of this, so that no packed scales straddle two tiles

  EPCCL_HD constexpr bool quantizes() const { return elementBits != 0; }

  // The rest is only for a format that quantises.
  EPCCL_HD constexpr uint32_t groupInputBytes() const { return groupElements * kQuantizeInputBytes; }
  EPCCL_HD constexpr uint32_t elementsPerScale() const { return groupElements * groupsPerScale; }
  EPCCL_HD constexpr bool hasByteScales() const { return scaleBytes == groupsPerScale; }  // packed or not
  EPCCL_HD constexpr int64_t bytesOf(int64_t elements) const {
    return ceilDiv<int64_t>(elements * elementBits, 8);
  }
  // Where an offset in the input, at a whole byte of the output, ends up.
  EPCCL_HD constexpr uint32_t outputOffset(uint32_t inputOffset) const {
    return inputOffset / (8 * kQuantizeInputBytes / elementBits);
  }
  // Python brings an `Int` that may be symbolic.
  template <class Int = int64_t>
  EPCCL_HD constexpr Int scaleCount(std::type_identity_t<Int> elements) const {
    return groupElements != 0 ? ceilDiv<Int>(elements, elementsPerScale()) : 1;
  }
};

// A kernel calls this with constants.
EPCCL_HD constexpr QuantFormat quantFormat(epcclQuantize_t quantize,
                                           epcclScaleFormat_t scales = epcclScaleFloat32) {
  const uint32_t packed = scales == epcclScalePackedUe8m0 ? 4 : 1;
  switch (quantize) {
    case epcclQuantizeFp8Per128: return {8, 128, 4, packed, 512};
    case epcclQuantizeFp8PerToken: return {8, 0, 4, packed, 512};
    case epcclQuantizeMxfp8: return {8, 32, packed, packed, 512};
    case epcclQuantizeNvfp4: return {4, 16, packed, packed, 512};
    case epcclQuantizeNone: break;
  }
  return {};
}

EPCCL_HD constexpr bool isMicroscaled(epcclQuantize_t quantize) {
  return quantize == epcclQuantizeMxfp8 || quantize == epcclQuantizeNvfp4;
}

// Scales travel in whole words of this size, padded with zeros.
inline constexpr uint32_t kScaleWordBytes = 4;

// EPCCL_SWIZZLE_SCALES lays one-byte scales out in blocks of this many rows by one word.
inline constexpr uint32_t kSwizzleRows = 128;

// The size of one swizzled matrix, whose rows have `rowBytes` of scales each.
template <class Int = int64_t>
EPCCL_HD constexpr Int swizzledBytes(std::type_identity_t<Int> rows, std::type_identity_t<Int> rowBytes) {
  return roundUp<Int>(rows, int64_t{kSwizzleRows}) * roundUp<Int>(rowBytes, int64_t{kScaleWordBytes});
}

}  // namespace epccl
