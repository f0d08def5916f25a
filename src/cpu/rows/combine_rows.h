// The terms of a combine's sums, and the experts' side of it: the sum of this rank's rows for each (token,
// rank) pair.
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

// How a sum lies in a record: as it is, or as FP8 behind its scales.
class SumFormat {
 public:
  explicit SumFormat(const CombineCall& call)
      : tiling_(call.common.tiling),
        kernels_(rowKernels(call.in.type)),
        quantizes_(call.in.quantize != epcclQuantizeNone) {}

  Term termOf(const std::byte* record) const {
    return {record + tiling_.dataOffset, 1.0F,
            quantizes_ ? reinterpret_cast<const float*>(record + tiling_.scalesOffset) : nullptr};
  }
  // Some of the terms may be from termOf().
  void add(std::byte* out, const Sum& sum, uint32_t bytes, Store store) const {
    quantizes_ ? kernels_.sumWithFp8(out, sum, bytes) : kernels_.sum(out, sum, bytes, store);
  }
  void write(std::byte* record, const Sum& sum, uint32_t bytes) const;

 private:
  void quantize(std::byte* record, const std::byte* values, uint32_t bytes) const;

  const Tiling& tiling_;
  const RowKernels& kernels_;
  bool quantizes_;
};

class Terms {
 public:
  void add(const Term& term) { terms_[count_++] = term; }
  void add(const std::byte* data, float weight = 1.0F) { add(Term{data, weight}); }
  // All that adding +0 does, anywhere in a sum, is to turn a result of -0 into +0.
  void addZero() { start_ = 0.0F; }
  Sum sum() const { return {{terms_.data(), count_}, count_ == 0 ? 0.0F : start_}; }

 private:
  static constexpr int kBiases = 2;

  std::array<Term, EPCCL_MAX_TOPK + kBiases> terms_;
  size_t count_ = 0;
  float start_ = -0.0F;
};

class PairSums {
 public:
  explicit PairSums(const CombineCall& call) : call_(call), plan_(call.plan), format_(call) {}

  uint32_t items(int reader) const {
    return (plan_.rankOffsets[reader + 1] - plan_.rankOffsets[reader]) * call_.common.tiling.tiles;
  }

  int64_t pairOf(int reader, uint32_t item) const {
    return plan_.rankOffsets[reader] + int64_t{item / call_.common.tiling.tiles};
  }
  // The same for an item of the link from `source`: -1 if this rank has no part in that token.
  int64_t relayedPairOf(int source, uint32_t linkItem) const;

  void fill(int64_t pair, uint32_t item, std::byte* record) const;

 private:
  bool weighted() const { return (call_.in.flags & EPCCL_WEIGHTED) != 0; }
  int64_t rowOf(int64_t pair, int slot) const {
    return pair < plan_.maxRecvTokens ? plan_.recvRows[pair * plan_.topk + slot] : -1;
  }
  float weightOf(int64_t pair, int slot) const {
    return weighted() ? plan_.recvWeights[pair * plan_.topk + slot] : 1.0F;
  }
  float gradOf(int64_t pair, int slot) const;
  void addPairRow(int64_t pair, const CombineTile& tile, Terms& terms) const;
  void addSlotRows(int64_t pair, const CombineTile& tile, Terms& terms) const;

  const CombineCall& call_;
  const PlanView& plan_;
  const SumFormat format_;
};

}  // namespace epccl::cpu
