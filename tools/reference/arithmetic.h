// What the library computes on a row, bit for bit.
#pragma once

#include <cstdint>
#include <functional>

#include "epccl.h"
#include "reference/routing.h"

namespace epccl::reference {

// EPCCL_SCALE_ROWS.
void scaleRow(const void* row, ncclDataType_t type, int64_t hidden, float weight, void* scaled);

struct DotProduct {
  double value;
  double tolerance;  // what float32 sums in any order stay within
};
DotProduct dotProduct(const void* left, const void* right, ncclDataType_t type, int64_t hidden);

struct Combine {
  ncclDataType_t type = ncclBfloat16;
  int64_t hidden = 0;
  bool weighted = false;
  // The row that a target's rank passes to combine for it. It need only stay valid until the next call.
  std::function<const void*(const Target&)> expertRow;
  Nodes nodes{};
  std::span<const float> tokenWeights{};  // [tokens, K] of the source, in place of the routing's weights
  bool quantized = false;                 // sums travel as epcclQuantizeFp8Per128
};

// One token's result. The biases are that token's rows, or null.
void combineToken(const Routing& routing, const Combine& combine, int source, int64_t token, void* result,
                  const void* firstBias = nullptr, const void* secondBias = nullptr);

}  // namespace epccl::reference
