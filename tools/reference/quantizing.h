// The narrow formats, as the header defines them.
#pragma once

#include <cstdint>
#include <span>

#include "epccl.h"

namespace epccl::reference {

struct Quantizing {
  epcclQuantize_t quantize = epcclQuantizeNone;
  epcclScaleFormat_t scaleFormat = epcclScaleFloat32;
  float globalScale = 1;

  [[nodiscard]] int64_t codeBytes(int64_t hidden) const;
  [[nodiscard]] int64_t scaleCount(int64_t hidden) const;  // 0 without a format
  [[nodiscard]] int scaleBytes() const;
};

void quantizeRow(const void* row, ncclDataType_t type, int64_t hidden, const Quantizing& how, uint8_t* codes,
                 void* scales);

// EPCCL_SWIZZLE_SCALES, for one matrix of `scaleCount` one-byte scales a row.
int64_t swizzledBytes(int64_t rows, int64_t scaleCount);
int64_t swizzledOffset(int64_t row, int64_t scale, int64_t scaleCount);

}  // namespace epccl::reference
