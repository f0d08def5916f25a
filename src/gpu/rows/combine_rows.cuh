// What every combine knows of its call: where the experts' rows lie, and their weights.
#pragma once

#include "gpu/channel/pair_channel.cuh"
#include "gpu/device/vectors.cuh"
#include "gpu/rows/counter_watch.cuh"

namespace epccl::gpu {

class CombineRows {
 public:
  struct Tables {
    Divisor topk;
    SharedArray<int32_t> rankOffsets;  // [R + 1], the plan's
    // [R] with EPCCL_TOKEN_WEIGHTS: the tokens whose weights lead the rings to and from each peer.
    SharedArray<uint32_t> leadsTo;
    SharedArray<uint32_t> leadsFrom;
    SharedArray<bool> wereEvicted;  // [R] with masking

    void place(const WorkspaceMap& map, const PlanView& plan, SharedArena& arena) {
      topk = Divisor(plan.topk);
      arena.place(rankOffsets, map.ranks + 1);
      arena.place(leadsTo, map.ranks);
      arena.place(leadsFrom, map.ranks);
      arena.place(wereEvicted, map.ranks);
    }
  };

  static constexpr uint32_t kLeadEntryBytes = 8;  // a slot

  // One slot of a pair that we hold.
  struct Slot {
    int32_t row;  // -1: not ours
    float weight;
  };

  __device__ CombineRows(const CombineChannel& channel, const CombineCall& call, const Tables& tables)
      : step_(channel.step()), channel_(channel), call_(call), tables_(tables) {}

  __device__ int topk() const { return call_.plan.topk; }
  __device__ bool hasFlag(unsigned flags) const { return (call_.in.flags & flags) != 0; }
  __device__ bool carriesGrads() const { return step_.has(kRowOptions) && hasFlag(EPCCL_WEIGHT_GRADS); }
  __device__ bool takesTokenWeights() const {
    return step_.has(kRareWeights) && hasFlag(EPCCL_TOKEN_WEIGHTS);
  }
  __device__ bool weightsPairs() const {
    return step_.has(kRareWeights) && call_.plan.layout == epcclRankMajor &&
           hasFlag(EPCCL_WEIGHTED | EPCCL_TOKEN_WEIGHTS);
  }
  __device__ bool quantizes() const { return step_.has(kFp8Sums) && call_.in.quantize != epcclQuantizeNone; }
  // Of a quantised sum: how far its codes lie behind its scales.
  __device__ uint32_t codesOffset() const { return step_.tiling().dataOffset - step_.tiling().scalesOffset; }
  __device__ const Divisor& byTopk() const { return tables_.topk; }
  __device__ const std::byte* zeros() const { return step_.own() + step_.map().zerosOffset; }
  __device__ int32_t firstPairOf(int source) const { return tables_.rankOffsets[source]; }
  __device__ uint32_t pairsFrom(int source) const { return firstPairOf(source + 1) - firstPairOf(source); }

  // Before this call. If that was during the dispatch, the plan holds garbage for some of its pairs.
  __device__ bool wasEvicted(int source) const { return masksRanks(step_) && tables_.wereEvicted[source]; }

  // Rows are under 2 GiB, so one wide multiplication does it.
  __device__ uint64_t offsetOf(uint32_t row, uint32_t tile) const {
    return uint64_t{row} * static_cast<uint32_t>(call_.rowBytes) + tile * step_.tiling().tileBytes;
  }
  __device__ uint32_t bytesOf(uint32_t tile) const {
    return shareOf(call_.rowBytes, step_.tiling().tileBytes, tile);
  }

  // That the same tile has as a sum in a record.
  __device__ uint32_t sumBytesOf(uint32_t tile) const {
    return quantizes() ? codesOffset() + bytesOf(tile) / kQuantizeInputBytes : bytesOf(tile);
  }

  __device__ __forceinline__ Slot slotOf(uint32_t pair, int slot) const {
    if (slot >= topk() || pair >= static_cast<uint32_t>(call_.plan.maxRecvTokens)) return {-1, 1.0F};
    const uint32_t entry = pair * topk() + slot;
    return {call_.plan.recvRows[entry], hasFlag(EPCCL_WEIGHTED) ? call_.plan.recvWeights[entry] : 1.0F};
  }

  // The whole warp, for up to kLanes slots: the lanes that give a term to their pair's sum. A rank-major row
  // stands for all its slots, so one lane does, and its weight becomes the sum of theirs.
  __device__ __forceinline__ uint32_t termsOf(Slot& slot) const {
    const uint32_t lanes = ballot(slot.row >= 0);
    if (call_.plan.layout != epcclRankMajor) return lanes;
    if (weightsPairs()) slot.weight = sumOfLanes(lanes, slot.weight);
    return lanes & -lanes;
  }
  __device__ __forceinline__ static float sumOfLanes(uint32_t lanes, float weight) {
    float sum = -0.0F;
    forEachLane(lanes, [&](int lane) { sum += fromLane(weight, lane); });
    return sum;
  }

  // Of the sums for a ring this deep, those that the first half of a split call can stage.
  __device__ uint32_t stagedAtOnce(uint32_t depth) const { return takesTokenWeights() ? 0 : depth; }

  // All threads, while the block enters: the first lines of the plan are all that a few tokens need.
  __device__ __forceinline__ void prefetchPlan() const {
    const uint32_t slot = threadIdx.x;
    if (slot < static_cast<uint32_t>(call_.plan.maxTokens) * topk()) prefetchLine(call_.plan.routes + slot);
    if (slot >= static_cast<uint32_t>(call_.plan.maxRecvTokens) * topk()) return;
    prefetchLine(call_.plan.recvRows + slot);
    prefetchLine(call_.plan.recvWeights + slot);
  }

  // One lane's slot of one of our tokens.
  __device__ SlotRoute routeOf(uint32_t token) const {
    if (laneId() >= topk() || token >= static_cast<uint32_t>(step_.state().plan.tokens))
      return {kUnrouted, 0, 0, 0};
    return call_.plan.routes[token * topk() + laneId()];
  }

  // All threads, before enterStep()'s __syncthreads().
  __device__ __forceinline__ void readOffsets() const {
#pragma unroll 1
    for (int peer = threadIdx.x; peer <= step_.ranks(); peer += kBlockThreads) {
      tables_.rankOffsets[peer] = call_.plan.rankOffsets[peer];
      if (masksRanks(step_) && peer != step_.ranks()) tables_.wereEvicted[peer] = isEvicted(step_, peer);
      if (!takesTokenWeights() || peer == step_.ranks()) continue;
      const bool isFar = spansNodes(step_) && step_.comm().links[peer].isRemote();
      tables_.leadsTo[peer] = findLeadTokens(peer, call_.plan.state->tokens, isFar);
      tables_.leadsFrom[peer] = 0;
    }
  }

  // ---- With EPCCL_TOKEN_WEIGHTS (token_weights.cuh). A ring's lead is 0 without it.

  __device__ bool fitSignals(int64_t pairs) const { return pairs * topk() <= step_.map().countsStride; }
  __device__ uint32_t findLeadTokens(int peer, int32_t tokens, bool isFar) const {
    if (!takesTokenWeights() || (!isFar && fitSignals(tokens))) return 0;
    const int32_t pairs = call_.plan.sentCounts[step_.ranks() * call_.plan.localExperts + peer];
    return pairs != 0 && (isFar || !fitSignals(pairs)) ? tokens : 0;
  }
  __device__ uint32_t leadTokensTo(int peer) const { return takesTokenWeights() ? tables_.leadsTo[peer] : 0; }
  __device__ void takeLead(int source, uint32_t tokens) const { tables_.leadsFrom[source] = tokens; }
  __device__ uint32_t leadSlotsFrom(int source) const {
    return takesTokenWeights() ? tables_.leadsFrom[source] * topk() : 0;
  }
  __device__ uint32_t leadTo(int peer) const { return itemsOf(leadTokensTo(peer) * topk()); }
  __device__ uint32_t leadFrom(int source) const { return itemsOf(leadSlotsFrom(source)); }

  // The whole warp. Sources post the signals before they wait for anything.
  __device__ __forceinline__ bool awaitWeight(int source, uint32_t pair, int slot, Slot& ours) const {
    if (leadSlotsFrom(source) != 0) {
      if (ours.row >= 0) ours.weight = call_.plan.recvWeights[pair * topk() + slot];
      return true;
    }
    const uint32_t entry = min((pair - firstPairOf(source)) * topk() + slot, step_.map().countsStride - 1);
    return await(step_, ours.row >= 0, source, [&] {
      const uint64_t word = channel_.peek(step_.map().count(step_.number(), source, entry));
      ours.weight = __uint_as_float(valueOf(word));
      return isCurrent(step_, word);
    });
  }

 private:
  __device__ uint32_t itemsOf(uint32_t leadSlots) const {
    return leadSlots != 0 ? ceilDiv(leadSlots, step_.tiling().recordBytes / kLeadEntryBytes) : 0;
  }

  const StepContext& step_;
  const CombineChannel& channel_;
  const CombineCall& call_;
  const Tables& tables_;
};

}  // namespace epccl::gpu
