// What the sums of a combine are made of.
#pragma once

#include <array>

#include "cpu/simd/row_kernels.h"
#include "protocol/calls.h"

namespace epccl::cpu {

// One tile of a row.
struct CombineTile {
  CombineTile(const CombineCall& call, int64_t item)
      : row(item / call.common.tiling.tiles),
        index(static_cast<uint32_t>(item % call.common.tiling.tiles)),
        bytes(Tiling::share(call.rowBytes, call.common.tiling.tileBytes, index)),
        rowBytes_(call.rowBytes),
        offset_(min(int64_t{index} * call.common.tiling.tileBytes, call.rowBytes)) {}

  int64_t offsetIn(int64_t someRow) const { return someRow * rowBytes_ + offset_; }
  const std::byte* in(const void* rows, int64_t someRow) const {
    return static_cast<const std::byte*>(rows) + offsetIn(someRow);
  }

  int64_t row;  // the token, or the index of the pair
  uint32_t index;
  uint32_t bytes;

 private:
  int64_t rowBytes_;
  int64_t offset_;
};

inline bool carriesGrads(const CombineCall& call, const CombineTile& tile) {
  return tile.index == 0 && (call.in.flags & EPCCL_WEIGHT_GRADS) != 0;
}

// What this rank's group returns to a source on another node.
inline uint32_t linkItems(const CombineCall& call, int source) {
  return call.plan.recvLinkCounts[source] * call.common.tiling.tiles;
}

class Terms {
 public:
  void add(const std::byte* data, float weight = 1.0F) { terms_[count_++] = {data, weight}; }
  // All that adding +0 does, anywhere in a sum, is to turn a result of -0 into +0.
  void addZero() { start_ = 0.0F; }
  Sum sum() const { return {{terms_.data(), count_}, count_ == 0 ? 0.0F : start_}; }

 private:
  static constexpr int kBiases = 2;

  std::array<Term, EPCCL_MAX_TOPK + kBiases> terms_;
  size_t count_ = 0;
  float start_ = -0.0F;
};

}  // namespace epccl::cpu
