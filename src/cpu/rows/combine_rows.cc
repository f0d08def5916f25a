#include "cpu/rows/combine_rows.h"

#include <algorithm>

namespace epccl::cpu {

void PairSums::fill(int reader, uint32_t item, std::byte* record) const {
  const CombineTile tile(call_, item);
  const int64_t pair = plan_.rankOffsets[reader] + tile.row;
  if (carriesGrads(call_, tile)) {
    for (int slot = 0; slot < plan_.topk; ++slot) reinterpret_cast<float*>(record)[slot] = gradOf(pair, slot);
  }

  Terms terms;
  if (plan_.layout == epcclRankMajor) {
    addPairRow(pair, tile, terms);
  } else {
    addSlotRows(pair, tile, terms);
  }
  const Sum sum = terms.sum();
  std::byte* data = record + call_.common.tiling.dataOffset;
  if (sum.terms.size() == 1 && !weighted()) {
    copyBytes(data, sum.terms[0].data, tile.bytes, Store::kCached);
  } else {
    kernels_.sum(data, sum, tile.bytes, Store::kCached);
  }
}

bool PairSums::fillForRelay(int source, uint32_t linkItem, std::byte* record) const {
  const uint32_t tiles = call_.common.tiling.tiles;
  const auto linkIndex = static_cast<int32_t>(linkItem / tiles);
  const int32_t* first = plan_.recvLinkIndices + min(plan_.rankOffsets[source], plan_.maxRecvTokens);
  const int32_t* end = plan_.recvLinkIndices + min(plan_.rankOffsets[source + 1], plan_.maxRecvTokens);
  const int32_t* found = std::lower_bound(first, end, linkIndex);
  if (found == end || *found != linkIndex) return false;
  fill(source, static_cast<uint32_t>(found - first) * tiles + linkItem % tiles, record);
  return true;
}

float PairSums::gradOf(int64_t pair, int slot) const {
  const int64_t row = rowOf(pair, slot);
  if (row < 0) return 0.0F;
  return call_.in.weightGrads[plan_.layout == epcclRankMajor ? row * plan_.topk + slot : row];
}

void PairSums::addPairRow(int64_t pair, const CombineTile& tile, Terms& terms) const {
  if (pair >= plan_.state->keptTokens) return;
  float weight = -0.0F;
  for (int slot = 0; slot < plan_.topk; ++slot) {
    if (rowOf(pair, slot) >= 0) weight += weightOf(pair, slot);
  }
  terms.add(tile.in(call_.in.rows, pair), weighted() ? weight : 1.0F);
}

void PairSums::addSlotRows(int64_t pair, const CombineTile& tile, Terms& terms) const {
  for (int slot = 0; slot < plan_.topk; ++slot) {
    const int64_t row = rowOf(pair, slot);
    if (row >= 0) terms.add(tile.in(call_.in.rows, row), weightOf(pair, slot));
  }
}

}  // namespace epccl::cpu
