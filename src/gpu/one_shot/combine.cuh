// Combine without the pipeline, for a rank whose sending does not wait for its own reading: its batch fits
// the rings, or peers read its rows in place. It speaks the same protocol, so ranks may differ in which they
// run.
//
// First all warps stage sums, and one fence announces them all. Then the warps add up our tokens' sums. In
// either phase a warp takes a part of a tile from the loads to the stores, with no queue in between. Our own
// experts' sums skip the ring, which is too large for the L2 as it is: they wait in the output.
#pragma once

#include "gpu/channel/cursors.cuh"
#include "gpu/one_shot/roles.cuh"
#include "gpu/one_shot/warp_sum.cuh"
#include "gpu/rows/combine_rows.cuh"

namespace epccl::gpu {

struct PhasedCombineParams {
  BlockParams block;
  CombineCall call;
  CombineTables tables;
  Divisor blocks;
  uint32_t tilePieces;
  bool credits;  // senders may need them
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

  // All threads, while the block enters: the first lines of the plan are all that a few tokens need.
  __device__ __forceinline__ void prefetch() const {
    const uint32_t slot = threadIdx.x;
    if (slot < static_cast<uint32_t>(call_.plan.maxTokens) * rows_.topk())
      prefetchLine(call_.plan.routes + slot);
    if (slot >= static_cast<uint32_t>(call_.plan.maxRecvTokens) * rows_.topk()) return;
    prefetchLine(call_.plan.recvRows + slot);
    prefetchLine(call_.plan.recvWeights + slot);
  }

  // All threads. A block's items are cut into parts for its warps.
  __device__ __forceinline__ bool send() const {
    const uint32_t staged = ourShare(
        isWindowed(call_) ? 0 : rows_.firstPairOf(block_.ranks()) * tiling_.tiles - ownItems(), blockIdx.x);
    const bool sumsOwn = call_.common.half != Half::kFirst && !rows_.isReadInPlaceBy(block_.rank());
    const uint32_t places = staged + (sumsOwn ? collected() : 0);
    // A source with a larger batch than ours may need an item before it makes room for the next. All
    // ranks serve their sources in one order, so that they cannot wait for each other in a circle.
    const bool isCrowded = ballot(laneId() < block_.ranks() && laneId() != block_.rank() &&
                                  rows_.pairsFrom(laneId()) * tiling_.tiles > tiling_.depth) != 0;
    const uint32_t together = isCrowded ? 1 : places;
    const Parts parts = partsFor(together);
#pragma unroll 1
    for (uint32_t first = 0; first < places; first += together) {
#pragma unroll 1
      for (uint32_t unit = warpId(); unit < together << parts.shift; unit += kBlockWarps) {
        const uint32_t place = first + (unit >> parts.shift);
        const Sum sum = place < staged ? forRing(place) : forOutput(place - staged);
        if (sum.source >= 0) sumPair(sum, parts.offsetOf(unit), parts.bytes);
      }
      const uint32_t end = min(first + together, staged);
      const bool signals = warpId() == kPhaseSignalWarp && first < end;
      Post post{};
      if (signals) post = postFor(first + laneId(), end);
      if (block_.hasGivenUp()) return false;
      if (signals) announce(post, first, end);
    }
    return true;
  }

  // All threads. The last warp may still be at its fence, so the others check the headers.
  __device__ __forceinline__ void read() const {
    const Parts parts = params_.credits ? Parts{0, kMaxTileBytes} : partsFor(collected());
    SlotRoute next = routeFor(warpId() >> parts.shift);
    if (warpId() != kPhaseSignalWarp) rows_.learnWhoIsInPlace(Readers{warpId(), kPhaseReaders});
    if (block_.hasGivenUp()) return;
    uint32_t peerRows = 0;
#pragma unroll 1
    for (uint32_t unit = warpId(); unit < collected() << parts.shift; unit += kBlockWarps) {
      const SlotRoute route = next;
      next = routeFor((unit + kBlockWarps) >> parts.shift);
      if (!collect(tokenItemAt(unit >> parts.shift), parts.offsetOf(unit), parts.bytes, route, peerRows))
        break;
    }
    countRows(block_, peerRows);
  }

 private:
  static constexpr int kWarpShift = 4;
  static_assert(1 << kWarpShift == kBlockWarps);

  // Each item is cut into 1 << shift.
  struct Parts {
    int shift;
    uint32_t bytes;

    __device__ uint32_t offsetOf(uint32_t unit) const { return (unit & ((1U << shift) - 1)) * bytes; }
  };

  // Of our rows for one tile of a pair.
  struct Sum {
    int source;  // -1: there is nothing to do
    uint32_t pair;
    uint32_t tile;
    std::byte* to;
  };

  __device__ Parts partsFor(uint32_t items) const {
    const int shift = max(0, kWarpShift - (items > 1 ? lastLane(items - 1) + 1 : 0));
    return {shift, (((params_.tilePieces - 1) >> shift) + 1) * kPieceBytes};
  }

  // The other sources' items are dealt to the blocks from the first on, and our tokens' from the last down.
  __device__ uint32_t ourShare(uint32_t items, uint32_t turn) const {
    return items > turn ? (items - turn - 1) / params_.blocks + 1 : 0;
  }
  __device__ static uint32_t tokenItemAt(uint32_t place) { return (place + 1) * gridDim.x - 1 - blockIdx.x; }
  __device__ uint32_t collected() const {
    return ourShare(block_.state().plan.tokens * tiling_.tiles, tokenItemAt(0));
  }
  __device__ uint32_t ownItems() const { return rows_.pairsFrom(block_.rank()) * tiling_.tiles; }
  // Numbered over all sources.
  __device__ uint32_t itemAt(uint32_t place) const {
    const uint32_t number = place * gridDim.x + blockIdx.x;
    return number < rows_.firstPairOf(block_.rank()) * tiling_.tiles ? number : number + ownItems();
  }
  __device__ uint32_t bytesOf(uint32_t tile) const {
    return shareOf(call_.rowBytes, tiling_.tileBytes, tile);
  }

  __device__ SlotRoute routeFor(uint32_t place) const {
    const uint32_t token = tokenItemAt(place) / block_.byTiles();
    if (laneId() >= rows_.topk() || token >= static_cast<uint32_t>(block_.state().plan.tokens))
      return {kUnrouted, 0, 0, 0};
    return call_.plan.routes[token * rows_.topk() + laneId()];
  }

  __device__ bool isStaged(uint32_t item) const {
    return isStagedNow(call_.common, rows_.stagedAtOnce(tiling_.depth), item);
  }

  __device__ std::byte* outputOf(uint32_t item) const {
    return static_cast<std::byte*>(call_.out.rows) +
           rows_.offsetOf(item / block_.byTiles(), item % block_.byTiles());
  }

  __device__ __forceinline__ void add(uint32_t lanes, const std::byte* from, float weight, std::byte* to,
                                      uint32_t bytes) const {
    if (lanes == 0) {
      lanes = 1;
      from = rows_.zeros();
      weight = 1.0F;
    }
    withFloats(call_.in.type, [&]<class Row>(Row) { sumRows<Row>(lanes, from, weight, to, bytes); });
  }

  __device__ __forceinline__ Sum forRing(uint32_t place) const {
    const uint32_t number = itemAt(place);
    const uint32_t pair = number / block_.byTiles();
    const int source = sourceOf(block_, params_.tables.rankOffsets.get(), pair);
    const uint32_t item = number - rows_.firstPairOf(source) * tiling_.tiles;
    const auto hasRoom = [&] { return rings_.hasRoom(source, item); };
    if (!isStaged(item) || (item >= tiling_.depth && !await(block_, true, source, hasRoom))) return {-1};
    return {source, pair, number % block_.byTiles(), rings_.record(source, item) + tiling_.dataOffset};
  }

  __device__ __forceinline__ Sum forOutput(uint32_t place) const {
    const SlotRoute route = routeFor(place);
    const uint32_t own = ballot(rankOf(route.target) == block_.rank());
    if (own == 0) return {-1};
    const uint32_t pair = rows_.firstPairOf(block_.rank()) + fromLane(route.pairIndex, firstLane(own));
    return {block_.rank(), pair, tokenItemAt(place) % block_.byTiles(), outputOf(tokenItemAt(place))};
  }

  __device__ __forceinline__ void sumPair(const Sum& sum, uint32_t offset, uint32_t partBytes) const {
    CombineRows::Slot slot = rows_.slotOf(sum.pair, laneId());
    if (offset >= bytesOf(sum.tile)) return;
    if (rows_.hasFlag(EPCCL_TOKEN_WEIGHTS) && !rows_.awaitWeight(sum.source, sum.pair, laneId(), slot))
      return;
    uint32_t lanes = ballot(slot.row >= 0);
    if (call_.plan.layout == epcclRankMajor) lanes &= -lanes;  // one row stands for all its slots
    add(lanes, static_cast<const std::byte*>(call_.in.rows) + rows_.offsetOf(slot.row, sum.tile) + offset,
        slot.weight, sum.to + offset, min(bytesOf(sum.tile) - offset, partBytes));
  }

  __device__ __forceinline__ Post postFor(uint32_t place, uint32_t end) const {
    if (place >= end) return Post::none();
    int source = 0;
#pragma unroll 1
    while (rows_.firstPairOf(source + 1) * tiling_.tiles <= itemAt(place)) ++source;
    const uint32_t item = itemAt(place) - rows_.firstPairOf(source) * tiling_.tiles;
    return isStaged(item) ? rings_.announcement(source, item) : Post::none();
  }

  // Each lane has its first `post` ready, so that nothing stands between the fence and the signal.
  __device__ __forceinline__ void announce(Post post, uint32_t first, uint32_t end) const {
    fenceSystem();  // orders the block's stores to our rings, seen through the barrier, before the posts
#pragma unroll 1
    for (uint32_t place = first + laneId(); place < end; post = postFor(place += kLanes, end)) {
      if (post.to.exists()) block_.post(post.to, post.value);
    }
  }

  __device__ __forceinline__ bool collect(uint32_t tokenItem, uint32_t offset, uint32_t partBytes,
                                          const SlotRoute& route, uint32_t& peerRows) const {
    const uint32_t tile = tokenItem % block_.byTiles();
    const uint32_t bytes = min(max(bytesOf(tile), offset) - offset, partBytes);
    if (bytes == 0 && offset != 0) return true;
    const int peer = rankOf(route.target);
    const uint32_t item = route.pairIndex * tiling_.tiles + tile;
    const bool isInPlace = route.isLast != 0 && rows_.isInPlaceAt(peer);
    const bool staged = route.isLast != 0 && !isInPlace && peer != block_.rank();
    const std::byte* from = outputOf(tokenItem);
    if (isInPlace) from = rows_.inPlaceTile(route, tile);
    if (staged) from = rings_.recordFrom(peer, item) + tiling_.dataOffset;
    peerRows += route.isLast != 0 && from != nullptr && peer != block_.rank() && tile == 0 && offset == 0;
    if (from == nullptr) from = rows_.zeros();

    if (!await(block_, staged, peer, [&] { return rings_.hasArrived(peer, item); })) return false;
    add(ballot(route.isLast != 0), from + offset, 1.0F, outputOf(tokenItem) + offset, bytes);
    __syncwarp();  // every lane has stored what it loaded, so nothing that the peer writes next can change it
    if (staged && params_.credits) block_.post(rings_.creditFor(peer, item), item);
    return true;
  }

  const Block& block_;
  const PhasedCombineParams& params_;
  const CombineCall& call_;
  const Tiling& tiling_;
  const CombineRows& rows_;
  const PairRings rings_;
};

__global__ void __launch_bounds__(kBlockThreads, 1)
    combineInPhasesKernel(const __grid_constant__ PhasedCombineParams params) {
  const CombineCall& call = params.call;
  awaitEarlierKernels();
  Block block(params.block, call.common, Variant::kLean);
  const CombineRows rows(block, call, params.tables);
  const PhasedCombiner combiner(block, params, rows);
  const auto prepare = [&] {
    combiner.prefetch();
    rows.readOffsets();
  };
  if (block.enter(call.plan.state, prepare) && planIsUsable(block, call.plan, true, call.out.tokens)) {
    rows.greet();
    if (combiner.send() && call.common.half != Half::kFirst) combiner.read();
    if (warpId() == kPhaseSignalWarp && blockIdx.x == 0) block.scrubSignals();
    rows.finish();
  }
  block.leave();
}

}  // namespace epccl::gpu
