// The work of a one-shot combine (combine.cu), to which one that has pushed may also fall back.
#pragma once

#include "gpu/device/warp_fp8_sum.cuh"
#include "gpu/launch/choice.h"
#include "gpu/one_shot/roles.cuh"
#include "gpu/rows/in_place.cuh"
#include "gpu/rows/token_weights.cuh"

namespace epccl::gpu {

struct OneShotCombineParams {
  StepParams step;
  CombineCall call;
  CombineRows::Tables rows;
  InPlaceRows::Tables inPlace;
  WarpCursors cursors;
  Divisor blocks;
  uint32_t tilePieces;
  bool credits;  // senders may need them

  static OneShotCombineParams make(const DeviceComm& comm, const CombineCall& call, int blocks,
                                   SharedArena& arena) {
    OneShotCombineParams params{.step = StepParams::make(comm, call.common.tiling, arena),
                                .call = call,
                                .blocks = Divisor(blocks),
                                .tilePieces = ceilDiv(call.common.tiling.tileBytes, kPieceBytes),
                                .credits = !fitsRings(call)};
    params.rows.place(comm.map, call.plan, arena);
    params.inPlace.place(comm.map, arena);
    params.cursors.place(comm.map, arena);
    return params;
  }
};

class OneShotCombiner {
 public:
  // `half` is what remains to be done.
  __device__ OneShotCombiner(const CombineChannel& channel, const OneShotCombineParams& params,
                             const CombineRows& rows, const InPlaceRows& inPlace, Half half)
      : step_(channel.step()),
        channel_(channel),
        params_(params),
        call_(params.call),
        tiling_(call_.common.tiling),
        rows_(rows),
        inPlace_(inPlace),
        half_(half),
        hasHeaders_(inPlace.hasPushed()) {}

  // All threads, once our header is sent. After a push they have all the headers.
  __device__ __forceinline__ void run() {
    const TokenWeights::Outcome weights =
        TokenWeights(channel_, call_, rows_)
            .exchange(
                half_, [&](Readers readers) { return learnHeaders(readers); },
                [&](Worker worker) { return params_.cursors.of(step_, worker); });
    if (weights == TokenWeights::Outcome::kStop || (rows_.takesTokenWeights() && half_ == Half::kFirst))
      return;
    hasHeaders_ |= weights == TokenWeights::Outcome::kHasHeaders;
    const auto exceedsRing = [&](int source) {
      return (source != step_.rank() || stagesOwn()) && itemsFor(source) > channel_.depth(source);
    };
    if (mostOfPeers(step_, exceedsRing) != 0) [[unlikely]]
      return sendWhileReading();
    if (!sendAll() || half_ == Half::kFirst) return;
    // The last warp may still be at its fence, so the others check the headers.
    if (!isSignalWarp()) learnHeaders({warpId(), kReaderWarps});
    if (!blockGaveUp(step_)) read(kBlockWarps, true);
  }

 private:
  __device__ __forceinline__ bool learnHeaders(Readers readers) const {
    return hasHeaders_ || inPlace_.learnOffers(readers);
  }

  // A quantised sum could not wait in the output, where its scales would lie under another warp's part.
  __device__ bool stagesOwn() const { return rows_.quantizes(); }

  __device__ uint32_t itemsFor(int source) const {
    return inPlace_.areReadBy(source) ? 0 : rows_.pairsFrom(source) * tiling_.tiles;
  }

  // All threads, if no source has to read anything before we have sent it all. A block's items are cut into
  // parts for its warps. Unless stagesOwn(), our own experts' sums skip the ring, which is too large for the
  // L2 as it is: they wait in the output.
  __device__ __forceinline__ bool sendAll() const {
    const bool stages = !inPlace_.areOffered() || spansNodes(step_);
    const uint32_t staged =
        ourShare(stages ? rows_.firstPairOf(step_.ranks()) * tiling_.tiles - ownItems() : 0, blockIdx.x);
    const bool sumsOwn = half_ != Half::kFirst && !inPlace_.areReadBy(step_.rank()) && !stagesOwn();
    const uint32_t places = staged + (sumsOwn ? collected() : 0);
    const Parts parts = partsFor(places);
#pragma unroll 1
    for (uint32_t unit = warpId(); unit < places << parts.shift; unit += kBlockWarps) {
      const uint32_t place = unit >> parts.shift;
      const Sum sum = place < staged ? forRing(place) : forOutput(place - staged);
      if (sum.source >= 0) sumPair(sum, parts.offsetOf(unit), parts.bytes);
    }
    const bool announces = isSignalWarp() && staged != 0;
    PendingSignal signal{};
    if (announces) signal = signalFor(laneId(), staged);
    if (blockGaveUp(step_)) return false;
    if (announces) announce(signal, staged);
    return true;
  }

  // All threads, for a source whose batch exceeds its ring. It may be waiting for us to read, so some warps
  // do. The others watch all sources at once, and each announces its own sums.
  __device__ __forceinline__ void sendWhileReading() const {
    const int readers = collected() != 0 ? kBlockWarps / 2 : 2;
    if (warpId() < readers) {
      if (half_ != Half::kFirst && learnHeaders({warpId(), readers})) read(readers, false);
      return;
    }
    const auto atOnce = [&](int source) { return rows_.stagedAtOnce(channel_.depth(source)); };
    params_.cursors.of(step_, Worker::of(warpId() - readers, kBlockWarps - readers))
        .drain(
            step_, false, [&](int source) { return firstStaged(half_, atOnce(source)); },
            [&](int source) { return endStaged(half_, atOnce(source), itemsFor(source)); },
            [&](int source, uint32_t item) { return channel_.reserve(source, rows_.leadTo(source) + item); },
            [&](uint32_t lanes, int source, uint32_t item) {
              forEachLane(lanes, [&](int lane) {
                sumPair(inRing(fromLane(source, lane), fromLane(item, lane)), 0, kMaxTileBytes);
                __syncwarp();
                if (hasCounters(step_, call_) && ballot(gaveUp(step_)) != 0) return;  // there is no sum
                fenceSystem();  // orders the warp's stores to the ring before the signal
                if (laneId() == lane) channel_.post(channel_.commit(source, rows_.leadTo(source) + item));
              });
            });
  }

  // The block's first `warps`, after the headers.
  __device__ __forceinline__ void read(uint32_t warps, bool ownSumsWait) const {
    const bool credits = params_.credits || !ownSumsWait;
    const Parts parts = credits ? Parts{0, kMaxTileBytes} : partsFor(collected());
    SlotRoute next = routeFor(warpId() >> parts.shift);
    RowCounts counts;
#pragma unroll 1
    for (uint32_t unit = warpId(); unit < collected() << parts.shift; unit += warps) {
      const SlotRoute route = next;
      next = routeFor((unit + warps) >> parts.shift);
      const Part part{tokenItemAt(unit >> parts.shift), parts.offsetOf(unit), parts.bytes};
      if (!collect(part, route, ownSumsWait, credits, counts)) break;
    }
    channel_.publish(counts);
  }

  static constexpr int kWarpShift = 4;
  static_assert(1 << kWarpShift == kBlockWarps);

  // Each item is cut into 1 << shift.
  struct Parts {
    int shift;
    uint32_t bytes;

    __device__ uint32_t offsetOf(uint32_t unit) const { return (unit & ((1U << shift) - 1)) * bytes; }
  };

  // Of one tile of one of our tokens.
  struct Part {
    uint32_t item;
    uint32_t offset;
    uint32_t bytes;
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
  __device__ uint32_t ownItems() const {
    return stagesOwn() ? 0 : rows_.pairsFrom(step_.rank()) * tiling_.tiles;
  }
  // Numbered over all sources.
  __device__ uint32_t itemAt(uint32_t place) const {
    const uint32_t number = place * gridDim.x + blockIdx.x;
    return number < rows_.firstPairOf(step_.rank()) * tiling_.tiles ? number : number + ownItems();
  }

  __device__ SlotRoute routeFor(uint32_t place) const {
    return rows_.routeOf(tokenItemAt(place) / step_.byTiles());
  }

  // The source of an item from itemAt(), and its number among that source's.
  struct SourceItem {
    int source;
    uint32_t item;
  };
  __device__ __forceinline__ SourceItem find(uint32_t number, bool isWholeWarp) const {
    const auto pair = static_cast<int32_t>(number / step_.byTiles());
    const bool byLanes = isWholeWarp && !step_.has(kWide);
    int source =
        byLanes ? __popc(ballot(laneId() < step_.ranks() && rows_.firstPairOf(laneId() + 1) <= pair)) : 0;
#pragma unroll 1
    for (int stride = byLanes ? 0 : 1 << lastLane(step_.ranks()); stride != 0; stride /= 2) {
      if (source + stride < step_.ranks() && rows_.firstPairOf(source + stride) <= pair) source += stride;
    }
    return {source, number - rows_.firstPairOf(source) * tiling_.tiles};
  }

  __device__ bool isStaged(SourceItem found) const {
    return isStagedNow(half_, rows_.stagedAtOnce(channel_.depth(found.source)), found.item) &&
           !(spansNodes(step_) && inPlace_.areReadBy(found.source)) && !rows_.wasEvicted(found.source);
  }

  __device__ std::byte* outputOf(uint32_t item) const {
    return static_cast<std::byte*>(call_.out.rows) +
           rows_.offsetOf(item / step_.byTiles(), item % step_.byTiles());
  }

  enum class Into : bool { kSum, kOutput };

  // The part at `offset` of the tiles that the `lanes` point to.
  __device__ __forceinline__ void add(Into into, uint32_t lanes, const std::byte* from, float weight,
                                      std::byte* to, uint32_t offset, uint32_t bytes) const {
    if (lanes == 0) {
      lanes = 1;
      from = rows_.zeros();
      weight = 1.0F;
    }
    if (rows_.quantizes()) {
      const Fp8Part part{offset, offset + bytes, rows_.codesOffset()};
      return withHalves(call_.in.type, [&]<class Row>(Row) {
        into == Into::kSum ? sumRowsToFp8<Row>(lanes, from, weight, to, part)
                           : sumRowsFromFp8<Row>(lanes, from, to, part);
      });
    }
    withFloats(call_.in.type,
               [&]<class Row>(Row) { sumRows<Row>(lanes, from + offset, weight, to + offset, bytes); });
  }

  __device__ __forceinline__ Sum inRing(int source, uint32_t item) const {
    return {source, rows_.firstPairOf(source) + item / step_.byTiles(), item % step_.byTiles(),
            channel_.outbound(source, rows_.leadTo(source) + item) + tiling_.scalesOffset};
  }

  // Only the weights that lead a ring can be in the way.
  __device__ __forceinline__ Sum forRing(uint32_t place) const {
    const SourceItem found = find(itemAt(place), true);
    const uint32_t lead = rows_.leadTo(found.source);
    const auto hasRoom = [&] { return channel_.reserve(found.source, lead + found.item); };
    if (!isStaged(found) || (lead != 0 && !await(step_, true, found.source, hasRoom))) return {-1};
    return inRing(found.source, found.item);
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
    if (!CounterWatch::await(step_, call_, slot.row)) return;
    const uint32_t lanes = rows_.termsOf(slot);
    add(Into::kSum, lanes, static_cast<const std::byte*>(call_.in.rows) + rows_.offsetOf(slot.row, sum.tile),
        slot.weight, sum.to, offset, min(rows_.bytesOf(sum.tile) - offset, partBytes));
  }

  __device__ __forceinline__ PendingSignal signalFor(uint32_t place, uint32_t end) const {
    if (place >= end) return PendingSignal::none();
    const SourceItem found = find(itemAt(place), false);
    return isStaged(found) ? channel_.commit(found.source, rows_.leadTo(found.source) + found.item)
                           : PendingSignal::none();
  }

  // Each lane has its first `signal` ready, so that nothing stands between the fence and the signal.
  __device__ __forceinline__ void announce(PendingSignal signal, uint32_t end) const {
    fenceSystem();  // orders the block's stores to our rings, seen through the barrier, before the signals
#pragma unroll 1
    for (uint32_t place = laneId(); place < end; signal = signalFor(place += kLanes, end))
      channel_.post(signal);
  }

  __device__ __forceinline__ bool collect(Part part, const SlotRoute& route, bool ownSumsWait, bool credits,
                                          RowCounts& counts) const {
    const uint32_t tile = part.item % step_.byTiles();
    const uint32_t bytes = min(max(rows_.bytesOf(tile), part.offset) - part.offset, part.bytes);
    if (bytes == 0 && part.offset != 0) return true;
    const int peer = rankOf(route.target);
    const bool isLast = route.isLast != 0;
    const uint32_t item = (isLast ? rows_.leadFrom(peer) : 0) + route.pairIndex * tiling_.tiles + tile;
    const bool isInPlace = isLast && inPlace_.areOfferedBy(peer);
    bool staged = isLast && !isInPlace && (peer != step_.rank() || !ownSumsWait || stagesOwn());
    const std::byte* from = outputOf(part.item);
    if (isInPlace) from = inPlace_.tileOf(route, tile);
    if (staged) from = channel_.inbound(peer, item) + tiling_.scalesOffset;

    // A sum that has come from a rank that was still in is sound, so the mask need not be read after the
    // signal.
    const bool wasOut = isLast && isEvicted(step_, peer);
    bool hasCome = !staged;
    if (!await(step_, staged, peer, [&] { return hasCome = channel_.poll(peer, item); })) return false;
    if ((wasOut || !hasCome) && channel_.goesWithout(peer)) {
      from = nullptr;
      staged = false;
    }
    channel_.count(counts, peer, isLast && from != nullptr && tile == 0 && part.offset == 0);
    Wire::Load load;
    load.start(step_, peer, isLast && from != nullptr ? bytes : 0);
    if (from == nullptr) from = rows_.zeros();
    add(Into::kOutput, ballot(isLast), from, 1.0F, outputOf(part.item), part.offset, bytes);
    load.finish();
    __syncwarp();  // every lane has stored what it loaded, so nothing that the peer writes next can change it
    if (staged && credits) channel_.post(channel_.release(peer, item), item);
    return true;
  }

  const StepContext& step_;
  const CombineChannel& channel_;
  const OneShotCombineParams& params_;
  const CombineCall& call_;
  const Tiling& tiling_;
  const CombineRows& rows_;
  const InPlaceRows& inPlace_;
  const Half half_;
  bool hasHeaders_;
};

}  // namespace epccl::gpu
