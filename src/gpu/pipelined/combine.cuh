// The work of a pipelined combine (combine.cu), to which a zero-copy one may also fall back.
#pragma once

#include "gpu/pipelined/combine_relay.cuh"
#include "gpu/pipelined/item_window.cuh"
#include "gpu/rows/in_place.cuh"
#include "gpu/step/step.cuh"

namespace epccl::gpu {

struct CombineParams {
  StepParams step;
  Pipeline::Params pipeline;
  CombineCall call;
  CombineRows::Tables rows;
  InPlaceRows::Tables inPlace;
  SharedArray<uint32_t> farCursors;  // with counters, for each sender warp

  // The items that each sender then follows. Three blocks reach all of a decode batch.
  static constexpr int kReach = 4 * kLanes;
  EPCCL_HD static int farCursorsPerWarp(int ranks) { return PeerCursors::perWarp(max(ranks, int{kReach})); }

  // A sender queues a sum for each pair, and a reader one for each token. So one reader keeps up where a
  // token has many pairs, unless it has more to do than add what was staged.
  static int senderWarpsFor(const DeviceComm& comm, const CombineCall& call) {
    constexpr int kManyPairs = 8;
    const bool onlyAdds = !comm.map.spansNodes() && !call.peersReadInPlace() && call.in.counters == nullptr &&
                          call.out.biases[0] == nullptr && call.out.biases[1] == nullptr &&
                          call.out.weightGrads == nullptr;
    return kProducerWarps - (onlyAdds && min(comm.map.ranks, call.plan.topk) >= kManyPairs ? 1 : 2);
  }

  // Last, since the stages take what is left of the arena.
  void place(const DeviceComm& comm, const CombineCall& given, SharedArena& arena) {
    const int senderWarps = senderWarpsFor(comm, given);
    const Tiling& tiling = given.common.tiling;
    call = given;
    step = StepParams::make(comm, tiling, arena);
    pipeline.place(step.comm, senderWarps, arena);
    rows.place(comm.map, call.plan, arena);
    inPlace.place(comm.map, arena);
    if (call.in.counters != nullptr)
      arena.place(farCursors, static_cast<size_t>(senderWarps) * farCursorsPerWarp(comm.map.ranks));
    pipeline.placeStages(tiling.tileBytes, tiling.tileBytes, 1, arena);
  }
};

class Combiner {
 public:
  __device__ Combiner(const CombineChannel& channel, const Pipeline& pipeline, const CombineParams& params,
                      const CombineRows& rows, const InPlaceRows& inPlace)
      : step_(channel.step()),
        channel_(channel),
        pipeline_(pipeline),
        params_(params),
        call_(params.call),
        tiling_(call_.common.tiling),
        rows_(rows),
        inPlace_(inPlace) {}

  __device__ __forceinline__ void send(Worker worker) const {
    const Half half = call_.common.half;
    const auto atOnce = [&](int source) { return rows_.stagedAtOnce(channel_.depth(source)); };
    PeerCursors cursors = pipeline_.cursors(worker);
    if (hasCounters(step_, call_)) {
      cursors.next =
          &params_
               .farCursors[(warpId() - kFirstProducerWarp) * CombineParams::farCursorsPerWarp(step_.ranks())];
      // Nothing beyond a ring's depth can be due.
      const uint32_t cells = step_.ranks() * max(tiling_.depth, tiling_.linkDepth);
      cursors.reach =
          min<int>(CombineParams::kReach, roundUp<uint32_t>(ceilDiv(cells, worker.count), kLanes));
    }
    CounterWatch watch(step_, call_);
    bool lacksRows = false;
    cursors.drain(
        step_, false, [&](int source) { return firstStaged(half, atOnce(source)); },
        [&](int source) {
          const uint32_t items = channel_.itemsFor(source, rows_.pairsFrom(source));
          return inPlace_.areReadBy(source) ? 0 : endStaged(half, atOnce(source), items);
        },
        [&](int source, uint32_t item) {
          const bool hasRoom = channel_.reserve(source, rows_.leadTo(source) + item);
          lacksRows = hasCounters(step_, call_) && hasRoom &&
                      !watch.hasRows(channel_.pairOf(source, item, rows_.firstPairOf(source),
                                                     rows_.firstPairOf(source + 1)));
          return hasRoom && !lacksRows;
        },
        [&](uint32_t lanes, int source, uint32_t item) {
          int32_t pair = 0;
          lanes = channel_.findPairs(lanes, source, item, rows_.firstPairOf(source),
                                     rows_.firstPairOf(source + 1), pair);
          forEachLane(lanes, [&](int lane) {
            stage(fromLane(source, lane), fromLane(item, lane), fromLane(pair, lane));
          });
        },
        [&](int source) { return lacksRows ? step_.rank() : source; });
  }

  __device__ __forceinline__ void read(Readers readers, bool hasHeaders) const {
    if (!hasHeaders && !inPlace_.learnOffers(readers)) return;
    const Worker worker = pipeline_.workerOf(readers);
    if (pipeline_.isRelay(readers)) return CombineRelay(channel_, pipeline_, rows_).run(worker);
    const uint32_t items = step_.state().plan.tokens * tiling_.tiles;
    RowCounts counts;
    ItemWindow window(worker, items, tiling_.depth);
    for (uint32_t item = worker.index;; item += worker.count) {
      if (hasCounters(step_, call_))
        item = window.next(step_, [&](uint32_t which) { return awaitedSender(which); });
      if (item >= items || !collect(item / step_.byTiles(), item % step_.byTiles(), counts)) break;
    }
    channel_.publish(counts);
  }

  __device__ __forceinline__ void consume() const {
    if (rows_.quantizes())
      return withHalves(call_.in.type,
                        [&]<class Row>(Row) { addFp8Terms<Row>(pipeline_, rows_.codesOffset()); });
    withFloats(call_.in.type, [&]<class Row>(Row) {
      pipeline_.withConsumers([&](Team team) { addTerms<Row>(pipeline_, team); });
    });
  }

 private:
  // The rows that stream through the L2 push the plan out of it, and a cell would wait for memory twice.
  static constexpr uint32_t kPrefetchDistance = 96;
  __device__ __forceinline__ void prefetchFor(uint32_t pair) const {
    if (pair >= static_cast<uint32_t>(call_.plan.maxRecvTokens) || laneId() != 0) return;
    prefetchLine(call_.plan.recvRows + pair * topk());
    if (rows_.hasFlag(EPCCL_WEIGHTED)) prefetchLine(call_.plan.recvWeights + pair * topk());
    if (rows_.carriesGrads() && call_.plan.layout == epcclRankMajor && !hasCounters(step_, call_) &&
        pair < static_cast<uint32_t>(step_.state().plan.keptTokens))
      prefetchLine(call_.in.weightGrads + pair * topk());
  }

  static constexpr int kBiasRound = 0;
  static constexpr int kFirstSlotRound = 1;

  __device__ int topk() const { return call_.plan.topk; }
  __device__ uint32_t firstItemOf(const CombineChannel::Sum& sum) const {
    return (sum.sender >= 0 ? rows_.leadFrom(sum.sender) : 0) + sum.index * tiling_.tiles;
  }

  // Queues the sum of our rows for one tile of one of `source`'s tokens.
  __device__ __forceinline__ void stage(int source, uint32_t item, int32_t pair) const {
    const uint32_t tile = item % step_.byTiles();
    const uint32_t ringItem = rows_.leadTo(source) + item;
    const bool rankMajor = call_.plan.layout == epcclRankMajor;
    const bool weightsRow = rows_.weightsPairs();
    const auto* rows = static_cast<const std::byte*>(call_.in.rows);
    std::byte* record = channel_.outbound(source, ringItem);
    prefetchFor(pair + kPrefetchDistance);
    Terms terms(rows_.sumBytesOf(tile));
    bool hasRow = false;
    bool hasWeights = true;
    float rowWeight = weightsRow ? -0.0F : 1.0F;
    step_.forEachRound(topk(), [&](int round, int slot) {
      CombineRows::Slot ours = rows_.slotOf(pair, slot);
      if (rows_.takesTokenWeights()) hasWeights &= rows_.awaitWeight(source, pair, slot, ours);
      if (rows_.carriesGrads() && tile == 0 && slot < topk()) {
        reinterpret_cast<float*>(record)[slot] =
            ours.row >= 0
                ? call_.in.weightGrads[rankMajor ? static_cast<uint32_t>(pair) * topk() + slot : ours.row]
                : 0.0F;
      }
      if (!rankMajor)
        return terms.add(kFirstSlotRound + round, ours.row >= 0,
                         {rows + rows_.offsetOf(ours.row, tile), ours.weight});
      // One row stands for all its slots.
      const uint32_t lanes = ballot(ours.row >= 0);
      hasRow |= lanes != 0;
      if (weightsRow) forEachLane(lanes, [&](int lane) { rowWeight += fromLane(ours.weight, lane); });
    });
    if (!hasWeights) return;
    if (hasRow) terms.add(kFirstSlotRound, laneId() == 0, {rows + rows_.offsetOf(pair, tile), rowWeight});
    terms.pushForRing(pipeline_,
                      blankJob(0, rows_.bytesOf(tile), rows_.zeros(), record + tiling_.scalesOffset),
                      channel_.commit(source, ringItem));
  }

  __device__ SlotRoute routeOf(uint32_t token, int slot) const {
    return slot < topk() ? call_.plan.routes[token * topk() + slot] : SlotRoute{kUnrouted, 0, 0, 0};
  }

  // The whole warp: a rank whose sum collect() would have to wait for, or -1.
  __device__ __forceinline__ int awaitedSender(uint32_t item) const {
    const uint32_t token = item / step_.byTiles();
    int awaited = -1;
    step_.forEachRound(topk(), [&](int /*round*/, int slot) {
      const CombineChannel::Sum sum = channel_.sumOf(routeOf(token, slot), token, slot, false);
      if (sum.isLast && !inPlace_.areOfferedBy(sum.sender) &&
          !channel_.poll(sum.sender, firstItemOf(sum) + item % step_.byTiles()) &&
          !isEvicted(step_, sum.sender))
        awaited = sum.sender;
    });
    return __reduce_max_sync(kAllLanes, awaited);
  }

  // Queues the final sum for one tile of one of our tokens.
  __device__ __forceinline__ bool collect(uint32_t token, uint32_t tile, RowCounts& counts) const {
    if (token + kPrefetchDistance < static_cast<uint32_t>(step_.state().plan.tokens) && laneId() == 0)
      prefetchLine(call_.plan.routes + (token + kPrefetchDistance) * topk());
    const uint64_t offset = rows_.offsetOf(token, tile);
    const Job blank = blankJob(kJobReads, rows_.bytesOf(tile), rows_.zeros(),
                               static_cast<std::byte*>(call_.out.rows) + offset);
    Terms terms(rows_.sumBytesOf(tile));
    const auto* bias =
        static_cast<const std::byte*>(laneId() == 0 ? call_.out.biases[0] : call_.out.biases[1]);
    const bool addsBias = laneId() < 2 && bias != nullptr;
    if (step_.has(kRowOptions)) terms.add(kBiasRound, addsBias, {addsBias ? bias + offset : nullptr});

    CombineChannel::Sum sums[kSlotRounds] = {};
    bool arrived = true;
    step_.forEachRound(topk(), [&](int round, int slot) {
      const SlotRoute route = routeOf(token, slot);
      const CombineChannel::Sum sum = sums[round] = channel_.sumOf(route, token, slot, rows_.carriesGrads());
      const uint32_t item = firstItemOf(sum) + tile;
      const bool staged = sum.isLast && !inPlace_.areOfferedBy(sum.sender);
      arrived = arrived && await(step_, staged, sum.sender, [&] { return channel_.poll(sum.sender, item); });

      Terms::Term term{nullptr};
      const bool hasTerm = sum.isLast && !channel_.goesWithout(sum.sender);
      if (hasTerm && staged) {
        term = {channel_.inbound(sum.sender, item) + tiling_.scalesOffset, 1.0F,
                channel_.release(sum.sender, item), item};
      } else if (hasTerm) {
        term.from = inPlace_.tileOf(route, tile);
      }
      channel_.count(counts, sum.sender, term.from != nullptr && tile == 0);
      if (term.from == nullptr) term.from = rows_.zeros();
      terms.add(kFirstSlotRound + round, sum.isLast, term);
    });
    if (!arrived) return false;

    if (step_.has(kRowOptions) && call_.out.weightGrads != nullptr && tile == 0) collectGrads(token, sums);
    terms.push(pipeline_, blank, kJobLast);
    return true;
  }

  // They precede the first tile of each sum.
  __device__ __forceinline__ void collectGrads(uint32_t token, const CombineChannel::Sum* sums) const {
    step_.forEachRound(topk(), [&](int round, int slot) {
      if (slot >= topk()) return;
      const CombineChannel::Sum& sum = sums[round];
      float grad = 0.0F;
      if (sum.sender >= 0 && !channel_.goesWithout(sum.sender)) {
        const std::byte* record = channel_.inbound(sum.sender, firstItemOf(sum));
        grad = loadRelaxed(reinterpret_cast<const float*>(record) + slot);
      }
      call_.out.weightGrads[token * topk() + slot] = grad;
    });
  }

  const StepContext& step_;
  const CombineChannel& channel_;
  const Pipeline& pipeline_;
  const CombineParams& params_;
  const CombineCall& call_;
  const Tiling& tiling_;
  const CombineRows& rows_;
  const InPlaceRows& inPlace_;
};

}  // namespace epccl::gpu
