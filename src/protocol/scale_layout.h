// Where a dispatch puts the scales of its output's rows: row-major, column-major or swizzled.
#pragma once

#include <cstdint>

#include "protocol/calls.h"

namespace epccl {

// It counts in elements, each of which is one store: a scale, or with DispatchCall::storesScaleWords a word
// of them. A record holds a tile's elements side by side.
class ScaleLayout {
 public:
  // A kernel says with a constant how much it serves, and then holds no code for the rest.
  enum class Serves { kFourBytes, kAnySize, kWordsAndSwizzle };

  EPCCL_HD explicit ScaleLayout(const DispatchCall& call, Serves serves = Serves::kWordsAndSwizzle)
      : call_(call), serves_(serves) {}

  EPCCL_HD int elementBytes() const {
    return serves_ == Serves::kFourBytes || storesWords() ? int{kScaleWordBytes} : call_.scaleBytes;
  }
  EPCCL_HD uint32_t perRow() const { return elementsOf(static_cast<uint32_t>(call_.scaleCount)); }
  EPCCL_HD uint32_t perTile() const { return elementsOf(call_.common.tiling.tileScales); }

  EPCCL_HD bool isSwizzled() const {
    return serves_ == Serves::kWordsAndSwizzle && (call_.in.flags & EPCCL_SWIZZLE_SCALES) != 0;
  }

  // Where the first element of `row` goes. Only the masked layout asks which expert has the row.
  EPCCL_HD int64_t firstOf(int32_t row, int expert) const {
    const int64_t pitch = call_.out.scalePitch;
    const bool isMasked = call_.plan.layout == epcclMasked;
    if (isSwizzled()) {
      if (row < 0) return 0;
      const auto capacity = static_cast<uint32_t>(call_.out.capacity);
      const uint32_t matrix = isMasked ? expert : 0;
      const uint32_t inner = row - matrix * capacity;
      const uint32_t band = matrix * ceilDiv(capacity, kSwizzleRows) + inner / kSwizzleRows;
      return int64_t{band} * perRow() * kSwizzleRows + (inner % 32 * 4 + inner % kSwizzleRows / 32);
    }
    if (pitch == 0) return int64_t{row} * perRow();
    return isMasked ? row + expert * (perRow() * pitch - call_.out.capacity) : row;
  }
  // Between the elements of a row.
  EPCCL_HD int64_t stride() const {
    return isSwizzled() ? kSwizzleRows : max<int64_t>(call_.out.scalePitch, 1);
  }

 private:
  EPCCL_HD bool storesWords() const { return serves_ == Serves::kWordsAndSwizzle && call_.storesScaleWords; }
  EPCCL_HD uint32_t elementsOf(uint32_t scales) const {
    return storesWords() ? ceilDiv(scales * call_.scaleBytes, kScaleWordBytes) : scales;
  }

  const DispatchCall& call_;
  Serves serves_;
};

}  // namespace epccl
