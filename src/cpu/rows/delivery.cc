#include "cpu/rows/delivery.h"

#include <cstring>

namespace epccl::cpu {

Delivery::Delivery(int rank, const DispatchCall& call, const OutputLayout& layout)
    : rank_(rank),
      call_(call),
      out_(call.out),
      layout_(layout),
      kernels_(rowKernels(call.in.type)),
      rules_(call),
      scales_(call),
      stores_(layout.keptRows(), call.outRowBytes) {}

void Delivery::deliver(int source, uint32_t item, const std::byte* record, const std::byte* data) const {
  const Tiling& tiling = call_.common.tiling;
  // Weights follow the numbering of the dispatch that moved the rows, whose ranks may since have been masked.
  const int32_t firstPair = movesRows(call_) ? layout_.firstPair(source) : call_.plan.rankOffsets[source];
  const auto pair = static_cast<int32_t>(firstPair + item / tiling.tiles);
  const uint32_t index = item % tiling.tiles;
  const Tile tile{index, min(int64_t{index} * tiling.outTileBytes, call_.outRowBytes),
                  Tiling::share(call_.outRowBytes, tiling.outTileBytes, index), data,
                  record + tiling.scalesOffset};
  const auto* slots = reinterpret_cast<const RecordSlot*>(record);
  if (index == 0 && pair < call_.plan.maxRecvTokens) noteInPlan(source, pair, slots);
  if (!movesRows(call_)) return;

  if (call_.plan.layout == epcclRankMajor) {
    const int32_t row = rules_.pairRow(pair);
    if (row != kDropped) deliverPair(source, row, slots, tile);
    return;
  }
  for (int slot = 0; slot < call_.plan.topk; ++slot) {
    if (!isLocal(slots[slot])) continue;
    const int32_t row = layout_.rowOf(source, pair, slots[slot]);
    if (row != kDropped) deliverSlot(source, row, slots[slot], tile);
  }
}

void Delivery::noteInPlan(int source, int32_t pair, const RecordSlot* slots) const {
  const PlanView& plan = call_.plan;
  for (int slot = 0; slot < plan.topk; ++slot) {
    const bool local = isLocal(slots[slot]);
    const int64_t entry = int64_t{pair} * plan.topk + slot;
    if (call_.in.flags & EPCCL_WEIGHTED) plan.recvWeights[entry] = local ? slots[slot].weight : 0.0F;
    if (!movesRows(call_)) continue;
    plan.recvRows[entry] = local ? layout_.rowOf(source, pair, slots[slot]) : kDropped;
  }
}

void Delivery::noteLinkIndex(int source, int32_t pairIndex, int32_t linkIndex) const {
  const int32_t pair = layout_.firstPair(source) + pairIndex;
  if (pair < call_.plan.maxRecvTokens) call_.plan.recvLinkIndices[pair] = linkIndex;
}

void Delivery::deliverPair(int source, int32_t row, const RecordSlot* slots, const Tile& tile) const {
  const int topk = call_.plan.topk;
  const float dot = out_.weightGrads != nullptr ? dotWithExpertRow(row, tile) : 0.0F;
  float weight = -0.0F;
  for (int slot = 0; slot < topk; ++slot) {
    const bool local = isLocal(slots[slot]);
    const int64_t index = int64_t{row} * topk + slot;
    if (tile.index == 0) {
      labelSlot(index, local ? localExpertOf(slots[slot].target) : kUnrouted,
                local ? slots[slot].weight : 0.0F);
    }
    if (!local) continue;
    weight += slots[slot].weight;
    if (out_.weightGrads != nullptr) out_.weightGrads[index] += dot;
  }
  if (tile.index == 0) labelRow(row, source, slots[0].token);
  storeTile(row, 0, tile, weight);
}

void Delivery::deliverSlot(int source, int32_t row, const RecordSlot& slot, const Tile& tile) const {
  if (tile.index == 0) {
    labelRow(row, source, slot.token);
    labelSlot(row, localExpertOf(slot.target), slot.weight);
  }
  if (out_.weightGrads != nullptr) out_.weightGrads[row] += dotWithExpertRow(row, tile);
  storeTile(row, localExpertOf(slot.target), tile, slot.weight);
}

void Delivery::storeTile(int32_t row, int expert, const Tile& tile, float weight) const {
  std::byte* to = static_cast<std::byte*>(out_.rows) + row * call_.outRowBytes + tile.offset;
  if (call_.in.flags & EPCCL_SCALE_ROWS) {
    const Term term{tile.data, weight};
    kernels_.sum(to, {{&term, 1}, -0.0F}, tile.bytes, stores_.kind());
  } else {
    copyBytes(to, tile.data, tile.bytes, stores_.kind());
  }

  const uint32_t elements = Tiling::share(scales_.perRow(), scales_.perTile(), tile.index);
  if (elements == 0) return;
  copyStrided(scaleAt(row, expert, int64_t{tile.index} * scales_.perTile()), scales_.stride(), tile.scales, 1,
              elements, scales_.elementBytes());
}

float Delivery::dotWithExpertRow(int64_t row, const Tile& tile) const {
  const auto* expertRow = static_cast<const std::byte*>(out_.expertRows) + row * call_.outRowBytes;
  return kernels_.dot(tile.data, expertRow + tile.offset, tile.bytes);
}

void Delivery::labelRow(int64_t row, int source, int32_t token) const {
  if (out_.sourceRanks != nullptr) out_.sourceRanks[row] = source;
  if (out_.sourceTokens != nullptr) out_.sourceTokens[row] = token;
}

void Delivery::labelSlot(int64_t index, int id, float weight) const {
  if (out_.ids != nullptr) rules_.storeId(index, id);
  if (out_.weights != nullptr) out_.weights[index] = weight;
  if (out_.weightGrads != nullptr) out_.weightGrads[index] = 0.0F;
}

std::byte* Delivery::scaleAt(int32_t row, int expert, int64_t element) const {
  const int64_t index = scales_.firstOf(row, expert) + element * scales_.stride();
  return static_cast<std::byte*>(out_.scales) + index * scales_.elementBytes();
}

void Delivery::zeroRow(int32_t row, int expert) const {
  labelRow(row, kUnrouted, kUnrouted);
  labelSlot(row, kUnrouted, 0.0F);
  if (call_.outRowBytes > 0) {
    std::memset(static_cast<std::byte*>(out_.rows) + row * call_.outRowBytes, 0, call_.outRowBytes);
  }
  if (call_.scaleCount > 0) {
    constexpr std::byte kZero[sizeof(float)] = {};
    copyStrided(scaleAt(row, expert, 0), scales_.stride(), kZero, 0, scales_.perRow(),
                scales_.elementBytes());
  }
}

void Delivery::fillUnused() const {
  const PlanView& plan = call_.plan;
  if (plan.layout == epcclMasked) return;
  for (int expert = 0; plan.layout == epcclExpertMajor && expert < plan.localExperts; ++expert) {
    for (int32_t row = layout_.end(expert); row < layout_.start(expert + 1); ++row) zeroRow(row, expert);
  }
  if (out_.ids == nullptr) return;
  const int64_t idsPerRow = rules_.slotsPerRow();
  for (int64_t index = layout_.keptRows() * idsPerRow; index < out_.capacity * idsPerRow; ++index) {
    rules_.storeId(index, kUnrouted);
  }
}

}  // namespace epccl::cpu
