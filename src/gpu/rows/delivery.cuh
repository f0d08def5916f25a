// Dispatch at the destination: a record in shared memory is stored to every row that wants it.
#pragma once

#include "gpu/rows/output_layout.cuh"
#include "gpu/rows/records.cuh"

namespace epccl::gpu {

class Delivery {
 public:
  __device__ Delivery(const DispatchChannel& channel, const DispatchCall& call, const OutputLayout& layout)
      : step_(channel.step()), channel_(channel), call_(call), tiling_(call.common.tiling), layout_(layout) {}

  // The bytes of a record that hold anything.
  __device__ uint32_t recordBytes(uint32_t item) const {
    return tiling_.dataOffset + dataBytes(item % step_.byTiles());
  }
  // A dot product adds its tiles in order only if one warp delivers them all, in order.
  __device__ bool needsRowsTogether() const {
    return scalesRows() && call_.out.weightGrads != nullptr && tiling_.tiles > 1;
  }

  // One warp delivers a whole record, while the others go on to the next ones.
  __device__ __forceinline__ void deliver(int source, uint32_t item, const std::byte* record) const {
    const uint32_t tile = item % step_.byTiles();
    // A source that has been masked since the rows came would shift the numbers of this call.
    const int32_t firstPair =
        isWeightsOnly(step_, call_) ? call_.plan.rankOffsets[source] : layout_.firstPairOf(source);
    const int32_t pair = channel_.pairOf(source, item, record, firstPair);
    const auto* slots = reinterpret_cast<const RecordSlot*>(record);
    const Tile data{record + tiling_.dataOffset, dataBytes(tile), tile};
    const bool rankMajor = layout_.isRankMajor();
    float dot = 0.0F;

#pragma unroll 1
    for (int first = 0; first < (step_.has(kWide) ? topk() : 1); first += kLanes) {
      const int slot = first + laneId();
      const RecordSlot mine = slot < topk() ? slots[slot] : RecordSlot{kUnrouted, 0, 0.0F, 0};
      const int expert = localExpertOf(mine.target);
      const bool isOurs = channel_.isOurs(mine);
      const int32_t slotRow = isOurs ? layout_.rowOf(source, pair, mine) : kDropped;
      // A rank-major row belongs to all its slots, and slot 0 writes it.
      const int32_t row = rankMajor ? layout_.pairRow(pair) : slotRow;
      const bool writes = row >= 0 && (!rankMajor || slot == 0);
      const uint32_t writers = ballot(writes);
      const int64_t offset =
          int64_t{row} * static_cast<int32_t>(call_.outRowBytes) + tile * tiling_.outTileBytes;
      if (scalesRows()) {
        if (first == 0 || !rankMajor)
          dot = scale(data, writers, offset, rankMajor ? ourWeight(slots) : mine.weight);
        if (rankMajor) dot = fromLane(dot, 0);
      } else {
        copy(data, writers, offset);
      }
      if (call_.scaleCount != 0) copyScales(record, tile, writers, scales().firstOf(row, expert));
      if (slot >= topk()) continue;

      if (tile == 0) layout_.noteSlot(source, pair, slot, mine, slotRow, row);
      if (float* grads = call_.out.weightGrads; scalesRows() && grads != nullptr && row >= 0) {
        const int64_t element = layout_.elementOf(pair, slot, row);
        grads[element] = !isOurs ? 0.0F : tile == 0 ? dot : grads[element] + dot;
      }
    }
    if (step_.usesTma()) awaitTmaReads();  // before the stage is given back
  }

 private:
  struct Tile {
    const std::byte* data;
    uint32_t bytes;
    uint32_t index;
  };

  __device__ int topk() const { return call_.plan.topk; }
  __device__ bool scalesRows() const {
    return step_.has(kRowOptions) && (call_.in.flags & EPCCL_SCALE_ROWS) != 0;
  }
  __device__ ScaleLayout scales() const { return scaleLayoutOf(step_, call_); }
  __device__ bool isAligned() const { return !step_.has(kUnaligned) || call_.hasAlignedOutput(); }
  __device__ uint32_t dataBytes(uint32_t tile) const {
    return shareOf(call_.outRowBytes, tiling_.outTileBytes, tile);
  }

  __device__ float ourWeight(const RecordSlot* slots) const {
    float sum = -0.0F;
    for (int slot = 0; slot < topk(); ++slot) {
      if (rankOf(slots[slot].target) == step_.rank()) sum += slots[slot].weight;
    }
    return sum;
  }

  // Each of these stores to the rows of `lanes`, which lie at `offset` in the output.
  __device__ __forceinline__ void copy(const Tile& tile, uint32_t lanes, int64_t offset) const {
    auto* rows = static_cast<std::byte*>(call_.out.rows);
    if (step_.usesTma() && isAligned()) [[likely]] {
      if ((lanes >> laneId() & 1) != 0 && tile.bytes != 0)
        tmaStore(rows + offset, tile.data, tile.bytes, rowPolicy());
    } else {
      forEachLane(lanes, [&](int lane) {
        std::byte* to = rows + fromLane(offset, lane);
        isAligned() ? copyByVectors<true>(tile, to) : copyByVectors<false>(tile, to);
      });
    }
  }

  // Gives each of the lanes its dot product.
  __device__ __forceinline__ float scale(const Tile& tile, uint32_t lanes, int64_t offset,
                                         float weight) const {
    const auto* expertRows = static_cast<const std::byte*>(call_.out.expertRows);
    const bool hasProducts = call_.out.weightGrads != nullptr && tile.bytes != 0;
    // A warp's own loads are too few to wait for memory.
    if (hasProducts && step_.usesTma() && isAligned() && (lanes >> laneId() & 1) != 0)
      tmaPrefetch(expertRows + offset, tile.bytes, plainPolicy());
    float dot = 0.0F;
    forEachLane(lanes, [&](int lane) {
      const int64_t theirs = fromLane(offset, lane);
      std::byte* to = static_cast<std::byte*>(call_.out.rows) + theirs;
      const std::byte* expertRow = hasProducts ? expertRows + theirs : nullptr;
      const float theirWeight = fromLane(weight, lane);
      withFloats(call_.in.type, [&]<class Row>(Row) {
        const float product = isAligned() ? scaleTile<Row, true>(tile, to, expertRow, theirWeight)
                                          : scaleTile<Row, false>(tile, to, expertRow, theirWeight);
        if (laneId() == lane) dot = product;
      });
    });
    return dot;
  }

  __device__ __forceinline__ void copyScales(const std::byte* record, uint32_t tile, uint32_t lanes,
                                             int64_t first) const {
    const int elementBytes = scales().elementBytes();
    first += int64_t{tile} * scales().perTile() * scales().stride();
    std::byte* to = static_cast<std::byte*>(call_.out.scales) + max<int64_t>(first, 0) * elementBytes;
    const std::byte* from = record + tiling_.scalesOffset;
    // Small groups have too many scales for a warp to store them in passing.
    if (step_.has(kMicroscaling) && step_.usesTma() && scales().stride() == 1) {
      const uint32_t bytes = shareOf(scales().perRow(), scales().perTile(), tile) * elementBytes;
      const uint32_t movers = lanes & ballot(bytes != 0 && isVectorAligned(to, bytes | tiling_.scalesOffset));
      if ((movers >> laneId() & 1) != 0) tmaStore(to, from, bytes, rowPolicy());
      lanes ^= movers;
      if (lanes == 0) return;
    }
    spreadScales(step_, call_, from, tile, lanes, to);
  }

  template <bool kAligned>
  __device__ __noinline__ static void copyByVectors(const Tile tile, std::byte* to) {
    const uint64_t policy = rowPolicy();
#pragma unroll 4
    for (uint32_t offset = laneId() * kVectorBytes; offset < tile.bytes; offset += kLanes * kVectorBytes)
      storeAt<kAligned>(to, tile.bytes, offset, loadSharedIf(true, tile.data + offset), policy);
  }

  // Backward of a weighted combine. Each lane adds its products in the order of their columns.
  template <class Row, bool kAligned>
  __device__ __noinline__ static float scaleTile(const Tile tile, std::byte* to, const std::byte* expertRow,
                                                 float weight) {
    constexpr int kBatch = kAligned ? 7 : 2;  // loads in flight
    constexpr uint32_t kStride = kLanes * kVectorBytes;
    const uint64_t policy = rowPolicy();
    float dot = 0.0F;
#pragma unroll 1
    for (uint32_t first = laneId() * kVectorBytes; first < tile.bytes; first += kBatch * kStride) {
      uint4 expert[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t offset = first + i * kStride;
        if (expertRow != nullptr && offset < tile.bytes)
          expert[i] = loadAt<kAligned>(expertRow, tile.bytes, offset, policy);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t offset = first + i * kStride;
        if (offset >= tile.bytes) break;
        // The sender padded the last vector with zeros.
        Row row = Row::unpack(loadSharedIf(true, tile.data + offset));
        const Row other = Row::unpack(expert[i]);
#pragma unroll
        for (int element = 0; element < Row::kCount; ++element) {
          dot = __fmaf_rn(row.values[element], other.values[element], dot);
          row.values[element] *= weight;
        }
        storeAt<kAligned>(to, tile.bytes, offset, row.pack(), policy);
      }
    }
    return reduce(dot, [](float a, float b) { return a + b; });
  }

  const StepContext& step_;
  const DispatchChannel& channel_;
  const DispatchCall& call_;
  const Tiling& tiling_;
  const OutputLayout& layout_;
};

}  // namespace epccl::gpu
