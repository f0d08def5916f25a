// Writes the records of a dispatch: a tile of a token's row, behind its routes, weights and scales.
#pragma once

#include "cpu/simd/row_kernels.h"
#include "cpu/step/step.h"

namespace epccl::cpu {

class RecordWriter {
 public:
  RecordWriter(const Step& step, const DispatchCall& call);

  void write(int64_t token, uint32_t tile, std::byte* record);

  // For a tile that only this rank needs, which is not copied unless it is quantised.
  void writeForSelf(int64_t token, uint32_t tile, std::byte* record);
  // Where this rank reads a tile that it has written either way.
  const std::byte* dataOf(int64_t token, uint32_t tile, const std::byte* record) const;

 private:
  const std::byte* inputOf(int64_t token, uint32_t tile) const;
  void writeSlots(int64_t token, std::byte* record) const;
  void copyScales(int64_t token, uint32_t tile, std::byte* scales) const;
  void quantize(int64_t token, uint32_t tile, std::byte* record);

  const DispatchCall& call_;
  const Tiling& tiling_;
  const RowKernels& kernels_;
  const QuantFormat format_;
  const Nvfp4Scaler scaler_;
  const bool spansNodes_;

  // A scale for each token spans the tiles of a row.
  int64_t measuredToken_ = -1;
  float tokenMagnitude_ = 0;
};

// Across nodes: the token's number among those that its source sends to `rank`; -1 if it is not one of them.
int32_t pairIndexOf(const std::byte* record, int topk, int rank);

}  // namespace epccl::cpu
