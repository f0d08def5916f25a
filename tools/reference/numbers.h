// Number formats. Every conversion rounds to nearest even.
#pragma once

#include <nccl.h>

#include <cstdint>
#include <span>

namespace epccl::reference {

int elementBytes(ncclDataType_t type);
bool isSummable(ncclDataType_t type);  // BF16, FP16 or FP32

// Between float32 and a summable type, at any alignment.
void toFloats(const void* elements, ncclDataType_t type, std::span<float> values);
void fromFloats(std::span<const float> values, ncclDataType_t type, void* elements);

// FP8 e4m3 saturates at 448, and NaN becomes 0x7f.
void toFp8(std::span<const float> values, uint8_t* codes);
float fromFp8(uint8_t code);

// FP4 e2m1 saturates at 6 and has no NaN. Two codes share a byte, the earlier in its low half.
void toFp4(std::span<const float> values, uint8_t* codes);

struct Difference {
  int64_t count = 0;
  int64_t first = -1;
};

// Bit for bit, except that in a summable type any NaN equals any other.
Difference compare(const void* expected, const void* found, ncclDataType_t type, int64_t count);

}  // namespace epccl::reference
