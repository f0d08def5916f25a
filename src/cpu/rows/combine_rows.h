// The experts' side of a combine: the sum of this rank's rows for each (token, rank) pair.
#pragma once

#include "cpu/rows/terms.h"

namespace epccl::cpu {

class PairSums {
 public:
  explicit PairSums(const CombineCall& call)
      : call_(call), plan_(call.plan), kernels_(rowKernels(call.in.type)) {}

  uint32_t items(int reader) const {
    return (plan_.rankOffsets[reader + 1] - plan_.rankOffsets[reader]) * call_.common.tiling.tiles;
  }

  void fill(int reader, uint32_t item, std::byte* record) const;
  // The same for an item of the link from `source`. False if this rank has no part in that token.
  bool fillForRelay(int source, uint32_t linkItem, std::byte* record) const;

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
  const RowKernels& kernels_;
};

}  // namespace epccl::cpu
