// The destination's side of a dispatch: stores records to the caller's output and notes them in the plan.
#pragma once

#include "cpu/rows/output_layout.h"
#include "cpu/simd/row_kernels.h"
#include "protocol/scale_layout.h"

namespace epccl::cpu {

inline bool movesRows(const DispatchCall& call) { return (call.in.flags & kWeightsOnly) == 0; }
inline bool startsRow(const DispatchCall& call, uint32_t item) {
  return movesRows(call) && item % call.common.tiling.tiles == 0;
}

class Delivery {
 public:
  Delivery(int rank, const DispatchCall& call, const OutputLayout& layout);

  // `item` counts within the pair of ranks, and a row's tiles come in order. `data` is the tile itself,
  // which for this rank's own tokens need not lie in the record.
  void deliver(int source, uint32_t item, const std::byte* record, const std::byte* data) const;

  // For a pair from another node: its token's number on the link, by which combine returns it.
  void noteLinkIndex(int source, int32_t pairIndex, int32_t linkIndex) const;

  // Alignment gaps and the ids of unused rows.
  void fillUnused() const;

 private:
  struct Tile {
    uint32_t index;
    int64_t offset;  // in an output row
    uint32_t bytes;
    const std::byte* data;
    const std::byte* scales;
  };

  bool isLocal(const RecordSlot& slot) const { return rankOf(slot.target) == rank_; }
  void noteInPlan(int source, int32_t pair, const RecordSlot* slots) const;
  void deliverPair(int source, int32_t row, const RecordSlot* slots, const Tile& tile) const;
  void deliverSlot(int source, int32_t row, const RecordSlot& slot, const Tile& tile) const;
  void storeTile(int32_t row, int expert, const Tile& tile, float weight) const;
  float dotWithExpertRow(int64_t row, const Tile& tile) const;
  void labelRow(int64_t row, int source, int32_t token) const;
  void labelSlot(int64_t index, int id, float weight) const;
  std::byte* scaleAt(int32_t row, int expert, int64_t element) const;
  void zeroRow(int32_t row, int expert) const;

  const int rank_;
  const DispatchCall& call_;
  const epcclDispatchOut_t& out_;
  const OutputLayout& layout_;
  const RowKernels& kernels_;
  const OutputRules rules_;
  const ScaleLayout scales_;
  const OutputStores stores_;
};

}  // namespace epccl::cpu
