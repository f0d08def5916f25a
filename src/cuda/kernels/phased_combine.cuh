// Combine without the pipeline, for a rank whose sending does not wait for its own reading: its batch fits
// the rings, or peers read its rows in place. It speaks the same protocol, so ranks may differ in which they
// run.
//
// First all warps stage sums, and one fence announces them all. Then the warps add up our tokens' sums. In
// either phase a warp takes a part of a tile from the loads to the stores, with no queue in between. Our own
// experts' sums skip the ring, which is too large for the L2 as it is: they wait in the output.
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
  Divisor blocks;
  uint32_t tilePieces;
  Divisor readParts;  // of a tile; 1 if senders may need its credit
  uint32_t readPartBytes;
  int32_t readers;  // warps; all, if there is nothing to announce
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

  // It does not depend on the step, so it is read while the block enters.
  __device__ __forceinline__ void prefetch() { route_ = routeFor(reader().index); }

  // All threads. The items of the other sources are dealt to the blocks, and cut into parts for a block's
  // warps.
  __device__ __forceinline__ bool send() const {
    const uint32_t items =
        isWindowed(call_) ? 0 : rows_.firstPairOf(block_.ranks()) * tiling_.tiles - ownItems();
    const uint32_t ours = items > blockIdx.x ? (items - blockIdx.x - 1) / params_.blocks + 1 : 0;
    // A source with a larger batch than ours may need an item before it makes room for the next. All
    // ranks serve their sources in one order, so that they cannot wait for each other in a circle.
    const bool isCrowded = ballot(laneId() < block_.ranks() && laneId() != block_.rank() &&
                                  rows_.pairsFrom(laneId()) * tiling_.tiles > tiling_.depth) != 0;
    const uint32_t together = isCrowded ? 1 : ours;
    const int partShift = greater(0, kWarpShift - (together > 1 ? lastLane(together - 1) + 1 : 0));
    const uint32_t partBytes = (((params_.tilePieces - 1) >> partShift) + 1) * kPieceBytes;
#pragma unroll 1
    for (uint32_t first = 0; first < ours; first += together) {
#pragma unroll 1
      for (uint32_t unit = warpId(); unit < together << partShift; unit += kBlockWarps) {
        stage(first + (unit >> partShift), (unit & ((1U << partShift) - 1)) * partBytes, partBytes);
      }
      const bool signals = warpId() == kPhaseSignalWarp;
      Post post{};
      if (signals) post = postFor(first + laneId(), first + together);
      if (block_.hasGivenUp()) return false;
      if (signals) announce(post, first, first + together);
    }
    return true;
  }

  // Each reader warp.
  __device__ __forceinline__ void read() {
    if (!rows_.learnWhoIsInPlace(Readers{warpId(), params_.readers})) return;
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

  __device__ Worker reader() const { return Worker::of(warpId(), params_.readers); }
  __device__ uint32_t ownItems() const { return rows_.pairsFrom(block_.rank()) * tiling_.tiles; }
  // Numbered over all sources.
  __device__ uint32_t itemAt(uint32_t place) const {
    const uint32_t number = place * gridDim.x + blockIdx.x;
    return number < rows_.firstPairOf(block_.rank()) * tiling_.tiles ? number : number + ownItems();
  }
  __device__ uint32_t bytesOf(uint32_t tile) const {
    return shareOf(call_.rowBytes, tiling_.tileBytes, tile);
  }

  __device__ SlotRoute routeFor(uint32_t unit) const {
    const uint32_t token = unit / params_.readParts / block_.byTiles();
    if (laneId() >= rows_.topk() || token >= static_cast<uint32_t>(call_.plan.maxTokens))
      return {kUnrouted, 0, 0, 0};
    return call_.plan.routes[token * rows_.topk() + laneId()];
  }

  __device__ bool isStaged(uint32_t item) const {
    return isStagedNow(call_.common, rows_.stagedAtOnce(tiling_.depth), item);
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

  // Of our rows for one of `source`'s pairs.
  __device__ __forceinline__ bool sumPair(int source, uint32_t pair, CombineRows::Slot slot, uint32_t tile,
                                          uint32_t offset, std::byte* to, uint32_t bytes) const {
    if (rows_.hasFlag(EPCCL_TOKEN_WEIGHTS) && !rows_.awaitWeight(source, pair, laneId(), slot)) return false;
    uint32_t lanes = ballot(slot.row >= 0);
    if (call_.plan.layout == epcclRankMajor) lanes &= -lanes;  // one row stands for all its slots
    sum(lanes, static_cast<const std::byte*>(call_.in.rows) + rows_.offsetOf(slot.row, tile) + offset,
        slot.weight, to, bytes, ringPolicy());
    return true;
  }

  __device__ __forceinline__ void stage(uint32_t place, uint32_t offset, uint32_t partBytes) const {
    const uint32_t number = itemAt(place);
    const uint32_t pair = number / block_.byTiles();
    const CombineRows::Slot slot = rows_.slotOf(pair, laneId());
    const uint32_t tile = number % block_.byTiles();
    const int source = sourceOf(block_, params_.tables.rankOffsets.get(), pair);
    const uint32_t item = number - rows_.firstPairOf(source) * tiling_.tiles;
    if (offset >= bytesOf(tile) || !isStaged(item)) return;
    if (item >= tiling_.depth && !await(block_, true, source, [&] { return rings_.hasRoom(source, item); }))
      return;
    sumPair(source, pair, slot, tile, offset, rings_.record(source, item) + tiling_.dataOffset + offset,
            lesser(bytesOf(tile) - offset, partBytes));
  }

  __device__ __forceinline__ Post postFor(uint32_t place, uint32_t end) const {
    if (place >= end) return {{SignalAddress::kNobody}, 0};
    int source = 0;
#pragma unroll 1
    while (rows_.firstPairOf(source + 1) * tiling_.tiles <= itemAt(place)) ++source;
    const uint32_t item = itemAt(place) - rows_.firstPairOf(source) * tiling_.tiles;
    return isStaged(item) ? rings_.announcement(source, item) : Post{{SignalAddress::kNobody}, 0};
  }

  // Each lane has its first `post` ready, so that nothing stands between the fence and the signal.
  __device__ __forceinline__ void announce(Post post, uint32_t first, uint32_t end) const {
    fenceSystem();  // orders the block's stores to our rings, seen through the barrier, before the posts
#pragma unroll 1
    for (uint32_t place = first + laneId(); place < end; post = postFor(place += kLanes, end)) {
      if (post.to.exists()) block_.post(post.to, post.value);
    }
  }

  __device__ __forceinline__ bool collect(uint32_t unit, const SlotRoute& route, uint32_t& peerRows) const {
    const uint32_t token = unit / params_.readParts / block_.byTiles();
    const uint32_t tile = unit / params_.readParts % block_.byTiles();
    const uint32_t part = unit % params_.readParts;
    const uint32_t offset = part * params_.readPartBytes;
    const uint32_t bytes = shareOf(bytesOf(tile), params_.readPartBytes, part);
    std::byte* to = static_cast<std::byte*>(call_.out.rows) + rows_.offsetOf(token, tile) + offset;

    const int peer = rankOf(route.target);
    const uint32_t item = route.pairIndex * tiling_.tiles + tile;
    const bool isSummed = route.isLast != 0 && !rows_.isInPlaceAt(peer);
    const bool staged = isSummed && peer != block_.rank();
    const std::byte* from = nullptr;
    if (route.isLast != 0 && !isSummed) from = rows_.inPlaceTile(route, tile);
    if (staged) from = rings_.recordFrom(peer, item) + tiling_.dataOffset;
    peerRows += from != nullptr && peer != block_.rank() && tile == 0 && part == 0;
    from = isSummed && !staged ? to : (from != nullptr ? from : rows_.zeros()) + offset;

    if (const uint32_t own = ballot(isSummed && !staged); own != 0) {
      const uint32_t pair = rows_.firstPairOf(block_.rank()) + fromLane(route.pairIndex, firstLane(own));
      if (!sumPair(block_.rank(), pair, rows_.slotOf(pair, laneId()), tile, offset, to, bytes)) return false;
    }
    if (!await(block_, staged, peer, [&] { return rings_.hasArrived(peer, item); })) return false;
    sum(ballot(route.isLast != 0), from, 1.0F, to, bytes, rowPolicy());
    __syncwarp();  // every lane has stored what it loaded, so nothing that the peer writes next can change it
    if (staged && params_.readParts.value() == 1) block_.post(rings_.creditFor(peer, item), item);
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
  combiner.prefetch();
  const auto prepare = [&] { rows.readOffsets(); };
  if (block.enter(call.plan.state, prepare) && planIsUsable(block, call.plan, true, call.out.tokens)) {
    rows.greet();
    if (combiner.send()) {
      if (warpId() == kPhaseSignalWarp && blockIdx.x == 0) block.scrubSignals();
      if (warpId() < params.readers && call.common.half != Half::kFirst) combiner.read();
    }
    rows.finish();
  }
  block.leave();
}

}  // namespace epccl::gpu
