// A pushed combine at the experts: our rows, or their sums, go to the inboxes of their tokens' ranks.
#pragma once

#include "gpu/device/tma.cuh"
#include "gpu/push/combine_params.cuh"

namespace epccl::gpu {

// Up to this batch, the further rows cost a link less time than the weights' trip would.
inline constexpr uint32_t kMaxUnsummedTokens = 8;

class CombinePusher {
 public:
  __device__ CombinePusher(const StepContext& step, const PushCombineParams& params, const CombineRows& rows)
      : step_(step), params_(params), call_(params.staged.call), rows_(rows) {}

  // One warp, while the block enters: what fits the inboxes. Nothing does if the plan is of no use.
  __device__ __forceinline__ void choose() const {
    const PlanState plan = *call_.plan.state;
    uint32_t mostRows = 0;
    const uint32_t mostPairs = mostOfPeers(step_, [&](int source) {
      const int32_t first = call_.plan.rankOffsets[source];
      const uint32_t pairs = call_.plan.rankOffsets[source + 1] - first;
      const uint32_t slots = call_.plan.recvSlotCounts[source];
      const uint32_t rows = call_.plan.layout == epcclRankMajor ? pairs : slots;
      // The plan holds garbage for some pairs of a rank that was lost during the dispatch.
      params_.held[source] = isEvicted(step_, source) ? HeldTokens{} : HeldTokens{first, pairs, rows};
      mostRows = max(mostRows, rows);
      return pairs;
    });
    mostRows = __reduce_max_sync(kAllLanes, mostRows);
    const bool pushesRows =
        rows_.takesTokenWeights() && !hasCounters(step_, call_) && plan.pushedTokens != 0 &&
        mostRows <= params_.cells.count &&
        (call_.common.half != Half::kWhole || plan.pushedTokens - 1 <= kMaxUnsummedTokens);
    const bool pushes = holdsRouting(plan, call_.plan, true) && plan.tokens <= call_.out.tokens &&
                        mostPairs <= params_.cells.count;
    params_.choice[0] = {!pushes      ? Pushed::kNothing
                         : pushesRows ? Pushed::kRows
                                      : Pushed::kSums,
                         (pushesRows ? mostRows : mostPairs) * step_.ranks() * params_.cells.strips};
  }

  // Some warps, meanwhile. Each asks for one of the plan's arrays, so that a turn finds it in the L1.
  __device__ __forceinline__ void prefetch(int warp) const {
    constexpr uint32_t kLineBytes = 128;
    const PlanView& plan = call_.plan;
    const uint32_t own = min<int64_t>(call_.out.tokens, plan.maxTokens) * rows_.topk() * sizeof(float);
    const uint32_t held = params_.likelySlots * sizeof(float);
    const void* array = plan.routes;
    uint32_t bytes = warp == 0 ? own * (sizeof(SlotRoute) / sizeof(float)) : 0;
    const auto select = [&](int which, bool isUsed, const void* theirs, uint32_t theirBytes) {
      if (warp == which && isUsed) array = theirs, bytes = theirBytes;
    };
    select(1, true, plan.recvRows, held);
    select(2, rows_.hasFlag(EPCCL_WEIGHTED), plan.recvWeights, held);
    select(3, rows_.takesTokenWeights(), call_.in.tokenWeights, own);
    select(4, rows_.takesTokenWeights(), plan.slotIndices,
           min<uint32_t>(own, kMaxSmallBatchSlots * sizeof(int32_t)));
    select(5, rows_.takesTokenWeights(), plan.recvSlotRows, held);
#pragma unroll 1
    for (uint32_t offset = laneId() * kLineBytes; offset < bytes; offset += kLanes * kLineBytes)
      prefetchLine(static_cast<const std::byte*>(array) + offset);
  }

  // All threads of all blocks. A pair's weights go to the cell of its number.
  __device__ __forceinline__ void pushWeights() const {
    const uint32_t slots = step_.state().plan.tokens * rows_.topk();
#pragma unroll 1
    for (uint32_t slot = (gridDim.x - 1 - blockIdx.x) * kBlockThreads + threadIdx.x; slot < slots;
         slot += gridDim.x * kBlockThreads) {
      const SlotRoute route = call_.plan.routes[slot];
      const float weight = call_.in.tokenWeights[slot];
      if (route.target == kUnrouted || static_cast<uint32_t>(route.pairIndex) >= params_.cells.count)
        continue;
      InboxCell::at(step_, params_.cells, rankOf(route.target), route.pairIndex)
          .pushExtraWord(slot % rows_.byTopk(), __float_as_uint(weight));
    }
  }

  // All threads.
  __device__ __forceinline__ void push(int warp, PushChoice choice) const {
    const Worker worker = workerFor(warp, choice.turns);
#pragma unroll 1
    for (uint32_t number = worker.index; number < choice.turns; number += worker.count) {
      const Turn turn = Turn::at(step_, number, params_.strips);
      const HeldTokens held = params_.held[turn.peer];
      if (turn.cell >= (choice.pushed == Pushed::kRows ? held.rows : held.pairs)) continue;
      const int32_t pair = held.firstPair + turn.cell;
      Strip<> strip;
      if (choice.pushed == Pushed::kRows) {
        const int32_t row = call_.plan.layout == epcclRankMajor
                                ? pair
                                : call_.plan.recvSlotRows[held.firstPair * rows_.topk() + turn.cell];
        strip = copy(row, turn.strip);
      } else {
        CombineRows::Slot slot = rows_.slotOf(pair, laneId());
        const Wait wait = rows_.takesTokenWeights() ? awaitWeight(turn, slot) : Wait::kCame;
        if (wait == Wait::kStop) return;
        if (wait == Wait::kLost) continue;
        const uint32_t lanes = rows_.termsOf(slot);
        const bool isOneRow = call_.plan.layout == epcclRankMajor && !rows_.weightsPairs() && lanes != 0;
        strip = isOneRow ? copy(pair, turn.strip) : sum(lanes, slot, turn.strip);
      }
      pushStrip(turn, turn.strip, strip);
    }
  }

  // All threads, in a first half with counters. It waits for no peer: if any weights have not come by the
  // time that the rows are written, the second half pushes all sums again.
  //
  // A Turn's `strip` is here a run. Each lane watches up to 32 of the warp's turns, with a bit for each.
  __device__ __forceinline__ void pushAsWritten(int warp, PushChoice choice) const {
    const Worker worker = Worker::of(warp, kBlockWarps);
    const uint32_t turns = choice.turns / params_.strips * params_.runs.value();
    const uint32_t stride = kLanes * worker.count;
    CounterWatch watch(step_, call_);
#pragma unroll 1
    for (uint32_t start = worker.index; start < turns; start += 32 * stride) {
      const uint32_t first = start + laneId() * worker.count;
      const uint32_t count = first < turns ? min(ceilDiv(turns - first, stride), 32U) : 0;
      auto pending = static_cast<uint32_t>((uint64_t{1} << count) - 1);
      for (SpinTimeout timeout;;) {
        bool lacksRows = false;
#pragma unroll 1
        for (uint32_t bits = __reduce_or_sync(kAllLanes, pending); bits != 0; bits &= bits - 1) {
          const uint32_t bit = bits & -bits;
          const uint32_t number = first + firstLane(bit) * stride;
          const Turn turn = Turn::at(step_, number, params_.runs);
          const HeldTokens held = params_.held[turn.peer];
          if (turn.cell >= held.pairs) pending &= ~bit;
          const bool isDue = (pending & bit) != 0 && watch.hasRows(held.firstPair + turn.cell);
          lacksRows |= (pending & bit) != 0 && !isDue;
          __syncwarp();  // what one lane acquired now holds for all
          forEachLane(ballot(isDue), [&](int lane) {
            if (!pushRun(Turn::at(step_, fromLane(number, lane), params_.runs))) return;
            if (laneId() == lane) pending &= ~bit;
            timeout.renew();
          });
        }
        const uint32_t late = ballot(lacksRows);
        if (late == 0) break;
        if (timeout.runsOut(step_, late, step_.rank())) return;
      }
      if (pending != 0) storeRelaxed(&call_.plan.state->unpushedStep, step_.number());
    }
  }

 private:
  __device__ __forceinline__ void pushStrip(Turn turn, uint32_t index, const Strip<>& strip) const {
    InboxCell::at(step_, params_.cells, turn.peer, turn.cell)
        .push(turn.peer, {index}, tagged(strip, tagOf(step_.number())));
  }

  // False if its weights have not come.
  __device__ __forceinline__ bool pushRun(Turn turn) const {
    CombineRows::Slot slot = rows_.slotOf(params_.held[turn.peer].firstPair + turn.cell, laneId());
    const uint32_t first = turn.strip * params_.cells.strips / params_.runs;
    const uint32_t end = (turn.strip + 1) * params_.cells.strips / params_.runs;
    // A warp's own loads are too few to wait for memory once for each strip.
    if (step_.usesTma() && slot.row >= 0) {
      tmaPrefetch(rowAt(slot.row) + first * kStripBytes,
                  min(end * kStripBytes, params_.cells.rowBytes) - first * kStripBytes, rowPolicy());
    }
    if (rows_.takesTokenWeights() && ballot(!peekWeight(turn, slot)) != 0) return false;
    const uint32_t lanes = rows_.termsOf(slot);
#pragma unroll 1
    for (uint32_t index = first; index < end; ++index) pushStrip(turn, index, sum(lanes, slot, index));
    return true;
  }

  __device__ __forceinline__ bool peekWeight(Turn turn, CombineRows::Slot& slot) const {
    const InboxCell weights = InboxCell::from(step_, params_.cells, turn.peer, turn.cell);
    const uint32_t tag = tagOf(step_.number());
    const uint2 word = slot.row >= 0 ? weights.peekExtraWord(laneId()) : make_uint2(0, tag);
    slot.weight = __uint_as_float(word.x);
    return hasTag(word.y, tag);
  }

  __device__ __forceinline__ Wait awaitWeight(Turn turn, CombineRows::Slot& slot) const {
    return awaitPushed(step_, turn.peer, [&] { return peekWeight(turn, slot); });
  }

  __device__ const std::byte* rowAt(int32_t row) const {
    return static_cast<const std::byte*>(call_.in.rows) + rows_.offsetOf(row, 0);
  }

  __device__ __forceinline__ Strip<> copy(int32_t row, uint32_t index) const {
    return loadStrip(rowAt(row), params_.cells.rowBytes, {index});
  }

  __device__ __forceinline__ Strip<> sum(uint32_t lanes, CombineRows::Slot slot, uint32_t index) const {
    constexpr int kBatch = 4;  // terms in flight
    const uint32_t bytes = params_.cells.rowBytes;
    Strip<> strip{};
    if (lanes != 0) {
      withFloats(call_.in.type, [&]<class Row>(Row) {
        PieceSum<Row, kStripRounds, kBatch> sum(rowAt(slot.row), slot.weight, index * kStripBytes, bytes);
        sum.add(lanes);
#pragma unroll
        for (int round = 0; round < kStripRounds; ++round) strip.of[round] = sum.rounded(round);
      });
    }
    return strip;
  }

  const StepContext& step_;
  const PushCombineParams& params_;
  const CombineCall& call_;
  const CombineRows& rows_;
};

}  // namespace epccl::gpu
