// Combine without the pipeline, for a rank whose sending does not wait for its own reading: its batch fits
// the rings, or peers read its rows in place. It speaks the same protocol, so ranks may differ in which they
// run.
//
// First all warps stage sums, and one fence announces them all. Then the warps add up our tokens' sums. In
// either phase a warp takes a part of a tile from the loads to the stores, with no queue in between.
#pragma once

#include "cuda/kernels/combine_rows.cuh"
#include "cuda/kernels/phases.cuh"
#include "cuda/kernels/streams.cuh"
#include "cuda/kernels/warp_sum.cuh"

namespace epccl::gpu {

struct PhasedCombineParams {
  BlockParams block;
  CombineCall call;
  CombineTables tables;
  SharedArray<CombineRows::Slot> firstSlots;  // [kBlockWarps, kLanes] of a block's first items
  Divisor blocks;
  uint32_t tilePieces;
  Divisor readParts;  // of a tile; 1 if senders may need its credit
  uint32_t readPartBytes;
};

class PhasedCombiner {
 public:
  __device__ PhasedCombiner(const Block& block, const PhasedCombineParams& params, const CombineRows& rows)
      : block_(block),
        params_(params),
        call_(params.call),
        tiling_(call_.common.tiling),
        rows_(rows),
        rings_(block) {}

  // Neither depends on the step, so these are read while the block enters.
  __device__ __forceinline__ void prefetch() {
    route_ = routeFor(reader().index);
    params_.firstSlots[threadIdx.x] = slotFor(warpId());
  }

  // All threads. The items of all sources are dealt to the blocks, and cut into parts for a block's warps.
  __device__ __forceinline__ bool send() const {
    const uint32_t items = isWindowed(call_) ? 0 : rows_.firstPairOf(block_.ranks()) * tiling_.tiles;
    const uint32_t ours = items > blockIdx.x ? (items - blockIdx.x - 1) / params_.blocks + 1 : 0;
    // A source with a larger batch than ours may need an item before it makes room for the next. All
    // ranks serve their sources in one order, so that they cannot wait for each other in a circle.
    const bool isCrowded =
        ballot(laneId() < block_.ranks() && rows_.pairsFrom(laneId()) * tiling_.tiles > tiling_.depth) != 0;
    const uint32_t together = isCrowded ? 1 : ours;
    const int partShift = greater(0, kWarpShift - (together > 1 ? lastLane(together - 1) + 1 : 0));
    const uint32_t partBytes = (((params_.tilePieces - 1) >> partShift) + 1) * kPieceBytes;
#pragma unroll 1
    for (uint32_t first = 0; first < ours; first += together) {
#pragma unroll 1
      for (uint32_t unit = warpId(); unit < together << partShift; unit += kBlockWarps) {
        stage(first + (unit >> partShift), (unit & ((1U << partShift) - 1)) * partBytes, partBytes);
      }
      if (block_.hasGivenUp()) return false;
      if (warpId() == kPhaseSignalWarp) announce(first, together);
    }
    return true;
  }

  // Each reader warp.
  __device__ __forceinline__ void read() {
    if (!rows_.learnWhoIsInPlace(Readers{warpId(), kPhaseReaders})) return;
    const uint32_t units = block_.state().plan.tokens * tiling_.tiles * params_.readParts.value();
    uint32_t peerRows = 0;
#pragma unroll 1
    for (uint32_t unit = reader().index; unit < units; unit += reader().count) {
      const SlotRoute route = route_;
      route_ = routeFor(unit + reader().count);
      if (!collect(unit, route, peerRows)) break;
    }
    countRows(block_, peerRows);
  }

 private:
  static constexpr int kWarpShift = 4;
  static_assert(1 << kWarpShift == kBlockWarps);

  __device__ static Worker reader() { return Worker::of(warpId(), kPhaseReaders); }
  __device__ static uint32_t itemAt(uint32_t place) { return place * gridDim.x + blockIdx.x; }
  __device__ uint32_t bytesOf(uint32_t tile) const {
    return shareOf(call_.rowBytes, tiling_.tileBytes, tile);
  }

  __device__ CombineRows::Slot slotFor(uint32_t place) const {
    return rows_.slotOf(itemAt(place) / block_.byTiles(), laneId());
  }
  __device__ SlotRoute routeFor(uint32_t unit) const {
    const uint32_t token = unit / params_.readParts / block_.byTiles();
    if (laneId() >= rows_.topk() || token >= static_cast<uint32_t>(call_.plan.maxTokens))
      return {kUnrouted, 0, 0, 0};
    return call_.plan.routes[token * rows_.topk() + laneId()];
  }

  __device__ bool isStaged(int source, uint32_t item) const {
    return !rows_.isReadInPlaceBy(source) &&
           isStagedNow(call_.common, rows_.stagedAtOnce(tiling_.depth), item);
  }

  __device__ __forceinline__ void sum(uint32_t lanes, const std::byte* from, float weight, std::byte* to,
                                      uint32_t bytes, uint64_t policy) const {
    if (lanes == 0) {
      lanes = 1;
      from = rows_.zeros();
      weight = 1.0F;
    }
    withFloats(call_.in.type, [&]<class Row>(Row) { sumRows<Row>(lanes, from, weight, to, bytes, policy); });
  }

  __device__ __forceinline__ void stage(uint32_t place, uint32_t offset, uint32_t partBytes) const {
    CombineRows::Slot slot =
        place < kBlockWarps ? params_.firstSlots[place * kLanes + laneId()] : slotFor(place);
    const uint32_t number = itemAt(place);
    const uint32_t pair = number / block_.byTiles();
    const uint32_t tile = number % block_.byTiles();
    const int source = sourceOf(block_, params_.tables.rankOffsets.get(), pair);
    const uint32_t item = number - rows_.firstPairOf(source) * tiling_.tiles;
    if (offset >= bytesOf(tile) || !isStaged(source, item)) return;
    if (item >= tiling_.depth && !await(block_, true, source, [&] { return rings_.hasRoom(source, item); }))
      return;
    if (rows_.hasFlag(EPCCL_TOKEN_WEIGHTS) && !rows_.awaitWeight(source, pair, laneId(), slot)) return;
    uint32_t lanes = ballot(slot.row >= 0);
    if (call_.plan.layout == epcclRankMajor) lanes &= -lanes;  // one row stands for all its slots

    sum(lanes, static_cast<const std::byte*>(call_.in.rows) + rows_.offsetOf(slot.row, tile) + offset,
        slot.weight, rings_.record(source, item) + tiling_.dataOffset + offset,
        lesser(bytesOf(tile) - offset, partBytes), ringPolicy());
  }

  __device__ __forceinline__ void announce(uint32_t first, uint32_t count) const {
    fenceSystem();  // orders the block's stores to our rings, seen through the barrier, before the posts
#pragma unroll 1
    for (uint32_t place = first + laneId(); place < first + count; place += kLanes) {
      int source = 0;
#pragma unroll 1
      while (rows_.firstPairOf(source + 1) * tiling_.tiles <= itemAt(place)) ++source;
      const uint32_t item = itemAt(place) - rows_.firstPairOf(source) * tiling_.tiles;
      const Post post = rings_.announcement(source, item);
      if (isStaged(source, item)) block_.post(post.to, post.value);
    }
  }

  __device__ __forceinline__ bool collect(uint32_t unit, const SlotRoute& route, uint32_t& peerRows) const {
    const uint32_t token = unit / params_.readParts / block_.byTiles();
    const uint32_t tile = unit / params_.readParts % block_.byTiles();
    const uint32_t part = unit % params_.readParts;
    const uint32_t offset = part * params_.readPartBytes;
    const bool takesTiles = params_.readParts.value() == 1;
    const int peer = rankOf(route.target);
    const uint32_t item = route.pairIndex * tiling_.tiles + tile;
    const bool staged = route.isLast != 0 && !rows_.isInPlaceAt(peer);
    const std::byte* from = nullptr;
    if (route.isLast != 0)
      from = staged ? rings_.recordFrom(peer, item) + tiling_.dataOffset : rows_.inPlaceTile(route, tile);
    peerRows += from != nullptr && peer != block_.rank() && tile == 0 && offset == 0;
    std::byte* to = static_cast<std::byte*>(call_.out.rows) + rows_.offsetOf(token, tile) + offset;
    const uint32_t bytes = shareOf(bytesOf(tile), params_.readPartBytes, part);

    if (!await(block_, staged, peer, [&] { return rings_.hasArrived(peer, item); })) return false;
    sum(ballot(route.isLast != 0), (from != nullptr ? from : rows_.zeros()) + offset, 1.0F, to, bytes,
        rowPolicy());
    __syncwarp();  // every lane has stored what it loaded, so nothing that the peer writes next can change it
    if (staged && takesTiles) block_.post(rings_.creditFor(peer, item), item);
    return true;
  }

  const Block& block_;
  const PhasedCombineParams& params_;
  const CombineCall& call_;
  const Tiling& tiling_;
  const CombineRows& rows_;
  const PairRings rings_;
  SlotRoute route_{};  // of this reader's next unit
};

__global__ void __launch_bounds__(kBlockThreads, 1)
    combineInPhasesKernel(const __grid_constant__ PhasedCombineParams params) {
  const CombineCall& call = params.call;
  Block block(params.block, call.common, Variant::kLean);
  const CombineRows rows(block, call, params.tables);
  PhasedCombiner combiner(block, params, rows);
  const auto prepare = [&] {
    rows.readOffsets();
    combiner.prefetch();
  };
  if (block.enter(call.plan.state, prepare) && planIsUsable(block, call.plan, true, call.out.tokens)) {
    rows.greet();
    if (combiner.send()) {
      if (warpId() == kPhaseSignalWarp) {
        if (blockIdx.x == 0) block.scrubSignals();
      } else if (call.common.half != Half::kFirst) {
        combiner.read();
      }
    }
    rows.finish();
  }
  block.leave();
}

}  // namespace epccl::gpu
