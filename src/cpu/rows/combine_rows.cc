#include "cpu/rows/combine_rows.h"

#include <algorithm>

namespace epccl::cpu {

void SumFormat::write(std::byte* record, const Sum& sum, uint32_t bytes) const {
  std::byte* data = record + tiling_.dataOffset;
  const bool isOneRow =
      sum.terms.size() == 1 && sum.terms[0].weight == 1.0F && sum.terms[0].scales == nullptr;
  if (isOneRow) {
    const std::byte* row = sum.terms[0].data;
    return quantizes_ ? quantize(record, row, bytes) : copyBytes(data, row, bytes, Store::kCached);
  }
  if (!quantizes_) return kernels_.sum(data, sum, bytes, Store::kCached);
  alignas(64) std::byte rounded[kMaxTileBytes];
  kernels_.sumWithFp8(rounded, sum, bytes);
  quantize(record, rounded, bytes);
}

void SumFormat::quantize(std::byte* record, const std::byte* values, uint32_t bytes) const {
  constexpr QuantFormat kFormat = quantFormat(epcclQuantizeFp8Per128);
  auto* scales = reinterpret_cast<float*>(record + tiling_.scalesOffset);
  for (uint32_t offset = 0; offset < bytes; offset += kFormat.groupInputBytes()) {
    const uint32_t count = min(kFormat.groupInputBytes(), bytes - offset) / kQuantizeInputBytes;
    const float largest = kernels_.largestMagnitude(values + offset, count);
    const Fp8Scale scale = fp8Scale(largest, epcclScaleFloat32);
    *scales++ = sumScale(scale, largest);
    kernels_.toFp8(record + tiling_.dataOffset + kFormat.outputOffset(offset), values + offset, count,
                   scale.multiplier);
  }
}

void PairSums::fill(int64_t pair, uint32_t item, std::byte* record) const {
  const CombineTile tile(call_, item);
  if (carriesGrads(call_, tile)) {
    for (int slot = 0; slot < plan_.topk; ++slot) reinterpret_cast<float*>(record)[slot] = gradOf(pair, slot);
  }

  Terms terms;
  if (plan_.layout == epcclRankMajor) {
    addPairRow(pair, tile, terms);
  } else {
    addSlotRows(pair, tile, terms);
  }
  format_.write(record, terms.sum(), tile.bytes);
}

int64_t PairSums::relayedPairOf(int source, uint32_t linkItem) const {
  const auto linkIndex = static_cast<int32_t>(linkItem / call_.common.tiling.tiles);
  const int32_t* first = plan_.recvLinkIndices + min(plan_.rankOffsets[source], plan_.maxRecvTokens);
  const int32_t* end = plan_.recvLinkIndices + min(plan_.rankOffsets[source + 1], plan_.maxRecvTokens);
  const int32_t* found = std::lower_bound(first, end, linkIndex);
  return found != end && *found == linkIndex ? found - plan_.recvLinkIndices : -1;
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
