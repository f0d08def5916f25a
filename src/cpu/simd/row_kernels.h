// The loops that touch every element of a row. None needs aligned pointers.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "protocol/quantize.h"

namespace epccl::cpu {

// Streaming stores neither read their target first nor push the rings out of the cache.
enum class Store { kCached, kStreaming };

// Chooses the stores for a call's output, and at its end orders them before whatever the caller does next.
class OutputStores {
 public:
  OutputStores(int64_t rows, int64_t rowBytes);
  OutputStores(const OutputStores&) = delete;
  OutputStores& operator=(const OutputStores&) = delete;
  ~OutputStores();

  Store kind() const { return kind_; }

 private:
  Store kind_;
};

void copyBytes(std::byte* to, const std::byte* from, size_t bytes, Store store);
// Elements of 1, 2 or 4 bytes; strides are in elements.
void copyStrided(std::byte* to, int64_t toStride, const std::byte* from, int64_t fromStride, int64_t count,
                 int elementBytes);

struct Term {
  const std::byte* data;
  float weight;
  // Only for sumWithFp8: `data` holds FP8, and the weights are these, one for each 128 elements.
  const float* scales = nullptr;
};

// For each element: from `start`, a fused multiply-add of each term in turn, then one rounding.
struct Sum {
  std::span<const Term> terms;
  float start;
};

// For one element type. Every implementation gives the same bits, except for NaN payloads.
struct RowKernels {
  void (*sum)(std::byte* out, const Sum& sum, size_t bytes, Store store);
  float (*dot)(const std::byte* a, const std::byte* b, size_t bytes);
  float (*largestMagnitude)(const std::byte* values, size_t count);  // that is not NaN
  void (*toFp8)(std::byte* out, const std::byte* values, size_t count, float multiplier);
  // From the start of a group, with a scale for each.
  void (*toNvfp4)(std::byte* out, std::byte* scales, const std::byte* values, size_t count,
                  const Nvfp4Scaler& scaler);
  void (*sumWithFp8)(std::byte* out, const Sum& sum, size_t bytes);
};

// Types other than BF16 and FP16 get the kernels for float32.
const RowKernels& rowKernels(ncclDataType_t type);  // the fastest that this CPU runs
const RowKernels& portableKernels(ncclDataType_t type);
const RowKernels* avx2Kernels(ncclDataType_t type);  // null if this CPU cannot run them

}  // namespace epccl::cpu
