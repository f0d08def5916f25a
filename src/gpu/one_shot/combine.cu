// Combine without the pipeline, for a rank whose sending does not wait for its own reading: its batch fits
// the rings, or peers read its rows in place.
//
// First all warps stage sums, and one fence announces them all. Then the warps add up our tokens' sums. In
// either part a warp takes a part of a tile from the loads to the stores, with no queue in between. Our own
// experts' sums skip the ring, which is too large for the L2 as it is: they wait in the output.
#include "gpu/device/warp_sum.cuh"
#include "gpu/launch/choice.h"
#include "gpu/launch/instances.cuh"
#include "gpu/one_shot/launch.h"
#include "gpu/one_shot/roles.cuh"
#include "gpu/rows/in_place.cuh"
#include "gpu/step/step.cuh"

namespace epccl::gpu {
namespace {

struct CombineParams {
  StepParams step;
  CombineCall call;
  CombineRows::Tables rows;
  InPlaceRows::Tables inPlace;
  Divisor blocks;
  uint32_t tilePieces;
  bool credits;  // senders may need them
};

class Combiner {
 public:
  __device__ Combiner(const CombineChannel& channel, const CombineParams& params, const CombineRows& rows,
                      const InPlaceRows& inPlace)
      : step_(channel.step()),
        channel_(channel),
        params_(params),
        call_(params.call),
        tiling_(call_.common.tiling),
        rows_(rows),
        inPlace_(inPlace) {}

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
    const uint32_t staged =
        ourShare(call_.peersReadInPlace() ? 0 : rows_.firstPairOf(step_.ranks()) * tiling_.tiles - ownItems(),
                 blockIdx.x);
    const bool sumsOwn = call_.common.half != Half::kFirst && !inPlace_.areReadBy(step_.rank());
    const uint32_t places = staged + (sumsOwn ? collected() : 0);
    // A source with a larger batch than ours may need an item before it makes room for the next. All
    // ranks serve their sources in one order, so that they cannot wait for each other in a circle.
    const bool isCrowded = ballot(laneId() < step_.ranks() && laneId() != step_.rank() &&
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
      const bool announces = isSignalWarp() && first < end;
      PendingSignal signal{};
      if (announces) signal = signalFor(first + laneId(), end);
      if (blockGaveUp(step_)) return false;
      if (announces) announce(signal, first, end);
    }
    return true;
  }

  // All threads. The last warp may still be at its fence, so the others check the headers.
  __device__ __forceinline__ void read() const {
    const Parts parts = params_.credits ? Parts{0, kMaxTileBytes} : partsFor(collected());
    SlotRoute next = routeFor(warpId() >> parts.shift);
    if (!isSignalWarp()) inPlace_.learnOffers(Readers{warpId(), kReaderWarps});
    if (blockGaveUp(step_)) return;
    RowCounts counts;
#pragma unroll 1
    for (uint32_t unit = warpId(); unit < collected() << parts.shift; unit += kBlockWarps) {
      const SlotRoute route = next;
      next = routeFor((unit + kBlockWarps) >> parts.shift);
      if (!collect(tokenItemAt(unit >> parts.shift), parts.offsetOf(unit), parts.bytes, route, counts)) break;
    }
    channel_.publish(counts);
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
    return ourShare(step_.state().plan.tokens * tiling_.tiles, tokenItemAt(0));
  }
  __device__ uint32_t ownItems() const { return rows_.pairsFrom(step_.rank()) * tiling_.tiles; }
  // Numbered over all sources.
  __device__ uint32_t itemAt(uint32_t place) const {
    const uint32_t number = place * gridDim.x + blockIdx.x;
    return number < rows_.firstPairOf(step_.rank()) * tiling_.tiles ? number : number + ownItems();
  }

  __device__ SlotRoute routeFor(uint32_t place) const {
    const uint32_t token = tokenItemAt(place) / step_.byTiles();
    if (laneId() >= rows_.topk() || token >= static_cast<uint32_t>(step_.state().plan.tokens))
      return {kUnrouted, 0, 0, 0};
    return call_.plan.routes[token * rows_.topk() + laneId()];
  }

  __device__ bool isStaged(uint32_t item) const {
    return isStagedNow(call_.common, rows_.stagedAtOnce(tiling_.depth), item);
  }

  __device__ std::byte* outputOf(uint32_t item) const {
    return static_cast<std::byte*>(call_.out.rows) +
           rows_.offsetOf(item / step_.byTiles(), item % step_.byTiles());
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
    const uint32_t pair = number / step_.byTiles();
    const int source = sourceOf(step_, params_.rows.rankOffsets.get(), pair);
    const uint32_t item = number - rows_.firstPairOf(source) * tiling_.tiles;
    const auto hasRoom = [&] { return channel_.reserve(source, item); };
    if (!isStaged(item) || (item >= tiling_.depth && !await(step_, true, source, hasRoom))) return {-1};
    return {source, pair, number % step_.byTiles(), channel_.outbound(source, item) + tiling_.dataOffset};
  }

  __device__ __forceinline__ Sum forOutput(uint32_t place) const {
    const SlotRoute route = routeFor(place);
    const uint32_t own = ballot(rankOf(route.target) == step_.rank());
    if (own == 0) return {-1};
    const uint32_t pair = rows_.firstPairOf(step_.rank()) + fromLane(route.pairIndex, firstLane(own));
    return {step_.rank(), pair, tokenItemAt(place) % step_.byTiles(), outputOf(tokenItemAt(place))};
  }

  __device__ __forceinline__ void sumPair(const Sum& sum, uint32_t offset, uint32_t partBytes) const {
    CombineRows::Slot slot = rows_.slotOf(sum.pair, laneId());
    if (offset >= rows_.bytesOf(sum.tile)) return;
    if (rows_.takesTokenWeights() && !rows_.awaitWeight(sum.source, sum.pair, laneId(), slot)) return;
    uint32_t lanes = ballot(slot.row >= 0);
    if (call_.plan.layout == epcclRankMajor) lanes &= -lanes;  // one row stands for all its slots
    add(lanes, static_cast<const std::byte*>(call_.in.rows) + rows_.offsetOf(slot.row, sum.tile) + offset,
        slot.weight, sum.to + offset, min(rows_.bytesOf(sum.tile) - offset, partBytes));
  }

  __device__ __forceinline__ PendingSignal signalFor(uint32_t place, uint32_t end) const {
    if (place >= end) return PendingSignal::none();
    int source = 0;
#pragma unroll 1
    while (rows_.firstPairOf(source + 1) * tiling_.tiles <= itemAt(place)) ++source;
    const uint32_t item = itemAt(place) - rows_.firstPairOf(source) * tiling_.tiles;
    return isStaged(item) ? channel_.commit(source, item) : PendingSignal::none();
  }

  // Each lane has its first `signal` ready, so that nothing stands between the fence and the signal.
  __device__ __forceinline__ void announce(PendingSignal signal, uint32_t first, uint32_t end) const {
    fenceSystem();  // orders the block's stores to our rings, seen through the barrier, before the signals
#pragma unroll 1
    for (uint32_t place = first + laneId(); place < end; signal = signalFor(place += kLanes, end)) {
      channel_.post(signal);
    }
  }

  __device__ __forceinline__ bool collect(uint32_t tokenItem, uint32_t offset, uint32_t partBytes,
                                          const SlotRoute& route, RowCounts& counts) const {
    const uint32_t tile = tokenItem % step_.byTiles();
    const uint32_t bytes = min(max(rows_.bytesOf(tile), offset) - offset, partBytes);
    if (bytes == 0 && offset != 0) return true;
    const int peer = rankOf(route.target);
    const uint32_t item = route.pairIndex * tiling_.tiles + tile;
    const bool isInPlace = route.isLast != 0 && inPlace_.areOfferedBy(peer);
    const bool staged = route.isLast != 0 && !isInPlace && peer != step_.rank();
    const std::byte* from = outputOf(tokenItem);
    if (isInPlace) from = inPlace_.tileOf(route, tile);
    if (staged) from = channel_.inbound(peer, item) + tiling_.dataOffset;
    channel_.count(counts, peer, route.isLast != 0 && from != nullptr && tile == 0 && offset == 0);
    if (from == nullptr) from = rows_.zeros();

    if (!await(step_, staged, peer, [&] { return channel_.poll(peer, item); })) return false;
    Wire::Load load;
    load.start(true);
    add(ballot(route.isLast != 0), from + offset, 1.0F, outputOf(tokenItem) + offset, bytes);
    load.finish();
    __syncwarp();  // every lane has stored what it loaded, so nothing that the peer writes next can change it
    if (staged && params_.credits) channel_.post(channel_.release(peer, item), item);
    return true;
  }

  const StepContext& step_;
  const CombineChannel& channel_;
  const CombineParams& params_;
  const CombineCall& call_;
  const Tiling& tiling_;
  const CombineRows& rows_;
  const InPlaceRows& inPlace_;
};

template <Traits kTraits>
__global__ void __launch_bounds__(kBlockThreads, 1)
    oneShotCombine(const __grid_constant__ CombineParams params) {
  static_assert((kTraits & ~kTokenWeights) == 0, "it has no others");
  const CombineCall& call = params.call;
  gridDependencyWait();
  StepContext step(params.step, call.common, kTraits);
  const CombineChannel channel(step, call.plan);
  const CombineRows rows(channel, call, params.rows);
  const InPlaceRows inPlace(channel, call, rows, params.inPlace);
  const Combiner combiner(channel, params, rows, inPlace);
  const auto prepare = [&] {
    combiner.prefetch();
    rows.readOffsets();
  };
  if (enterStep(step, call.plan.state, prepare) && planIsUsable(step, call.plan, true, call.out.tokens)) {
    rows.sendWeights();
    inPlace.offer();
    if (combiner.send() && call.common.half != Half::kFirst) combiner.read();
    if (isSignalWarp() && blockIdx.x == 0) scrubSignals(step);
    inPlace.close();
  }
  leaveStep(step);
}

struct CombineCode {
  template <Traits kTraits>
  static auto kernel() {
    return oneShotCombine<kTraits>;
  }
};
using CombineKernels = Instances<Algorithm::kOneShotCombine, CombineParams, CombineCode>;

}  // namespace

void preloadOneShotCombine(uint32_t sharedBytes) { CombineKernels::preload(sharedBytes); }

void launchOneShot(KernelId kernel, const DeviceComm& comm, const CombineCall& call, const Launch& where) {
  const Tiling& tiling = call.common.tiling;
  const Grid grid = Grid::of(comm, where, call.plan, tiling);
  SharedArena arena(where.sharedBytes);
  CombineParams params{.step = StepParams::make(comm, tiling, arena),
                       .call = call,
                       .blocks = Divisor(grid.blocks),
                       .tilePieces = ceilDiv(tiling.tileBytes, kPieceBytes),
                       .credits = !fitsRing(call)};
  params.rows.place(comm.map, call.plan, arena);
  params.inPlace.place(comm.map, arena);
  CombineKernels::launch(kernel, params, arena.used(), grid, where.stream, Start::kEarly);
}

}  // namespace epccl::gpu
