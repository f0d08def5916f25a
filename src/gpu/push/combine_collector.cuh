// A pushed combine at the tokens: what the ranks have pushed to our inbox is added up.
#pragma once

#include "gpu/push/combine_params.cuh"

namespace epccl::gpu {

class CombineCollector {
 public:
  // Without `hasAgreement`, no rank is absent.
  __device__ CombineCollector(const CombineChannel& channel, const PushCombineParams& params,
                              const CombineRows& rows, bool hasAgreement)
      : step_(channel.step()),
        params_(params),
        call_(params.staged.call),
        rows_(rows),
        agreement_(channel, params.agreement),
        hasAgreement_(hasAgreement) {}

  // One warp of block 0.
  __device__ __forceinline__ void countRows() const {
    uint32_t rows = 0;
#pragma unroll 1
    for (int peer = laneId(); peer < step_.ranks(); peer += kLanes) {
      if (peer != step_.rank() && !lacks(peer))
        rows += call_.plan.sentCounts[step_.ranks() * call_.plan.localExperts + peer];
    }
    if (HeaderWords::awaitAnswer(step_) && rows != 0) addTo(step_.rankState().peerRows, rows);
  }

  // All threads. A warp takes a whole strip if there are many. Else it takes one round, and has registers for
  // more terms at once.
  __device__ __forceinline__ void collect(int warp, Pushed pushed) const {
    const uint32_t rounds = step_.state().plan.tokens * params_.rounds.value();
    const bool inRounds = pushed == Pushed::kRows || rounds <= gridDim.x * kBlockWarps;
    const Divisor& parts = inRounds ? params_.rounds : params_.strips;
    const uint32_t units = step_.state().plan.tokens * parts.value();
    // The first warps push, and the last four check the headers of up to eight ranks.
    const Worker worker = workerFor((2 * kBlockWarps - 5 - warp) % kBlockWarps, units);
#pragma unroll 1
    for (uint32_t unit = worker.index; unit < units; unit += worker.count) {
      const uint32_t token = unit / parts;
      const uint32_t part = unit % parts;
      const SlotRoute route = rows_.routeOf(token);
      const int peer = rankOf(route.target);
      bool isOut = peer >= 0 && lacks(peer);
      Wait wait = Wait::kLost;
#pragma unroll 1
      for (int late = -1; wait == Wait::kLost;) {
        const Terms terms = listTerms(pushed, token, route, isOut);
        withFloats(call_.in.type, [&]<class Row>(Row) {
          wait = inRounds ? collect<Row, 1>(token, {part / kStripRounds, part % kStripRounds}, terms, late)
                          : collect<Row, kStripRounds>(token, {part}, terms, late);
        });
        if (!masksRanks(step_) || wait != Wait::kLost) break;
        if (!HeaderWords::awaitAnswer(step_)) return;  // it may only be absent, which spoils nothing
        noteLoss(step_, late);
        isOut |= peer == late;
      }
      if (wait == Wait::kStop) break;
    }
  }

 private:
  struct Terms {
    int count;
    bool hasZeros;
  };

  __device__ bool lacks(int peer) const { return hasAgreement_ && agreement_.lacks(peer); }
  __device__ TokenTerm* warpTerms() const { return &params_.terms[warpId() * kLanes]; }

  // Each lane has one of the token's slots, whose rank may be out of the step.
  __device__ __forceinline__ Terms listTerms(Pushed pushed, uint32_t token, const SlotRoute& route,
                                             bool isOut) const {
    const int peer = rankOf(route.target);
    const bool hasSlots = pushed == Pushed::kRows && call_.plan.layout != epcclRankMajor;
    const bool isTerm = !isOut && (hasSlots ? peer >= 0 : route.isLast != 0);
    const uint32_t lanes = ballot(isTerm);
    int position = __popc(lanes & lanesBelow());
    uint32_t cell = route.pairIndex;
    float weight = 1.0F;
    if (pushed == Pushed::kRows) {
      const uint32_t slot = token * rows_.topk() + laneId();
      if (peer >= 0) weight = call_.in.tokenWeights[slot];
      if (isTerm && hasSlots) cell = call_.plan.slotIndices[slot];
      const uint32_t sameRank = __match_any_sync(kAllLanes, peer);
      if (hasSlots) {
        position = positionOf(isTerm, sameRank);
      } else {
        weight = sumOfGroup(sameRank, weight);
      }
    }
    cell = min(cell, params_.cells.count - 1);  // a rank that has more of ours does not push
    __syncwarp();                               // the last unit's terms have been read
    if (isTerm) {
      warpTerms()[position] = {InboxCell::from(step_, params_.cells, peer, cell).offsets(), weight,
                               static_cast<uint16_t>(peer), static_cast<uint16_t>(route.isLast)};
    }
    __syncwarp();
    return {__popc(lanes), lanes == 0 || (masksRanks(step_) && ballot(isOut) != 0)};
  }

  // Terms go by their rank's last slot, and then by their own.
  __device__ __forceinline__ int positionOf(bool isTerm, uint32_t sameRank) const {
    const int key = isTerm ? lastLane(sameRank) * kLanes + laneId() : INT32_MAX;
    int position = 0;
#pragma unroll 4
    for (int lane = 0; lane < rows_.topk(); ++lane) position += fromLane(key, lane) < key;
    return position;
  }

  template <class Row, int kRounds>
  __device__ __forceinline__ Wait collect(uint32_t token, StripPlace place, Terms terms, int& late) const {
    TokenSum<Row, kRounds> sum(step_, params_.cells, place, warpTerms(), terms.hasZeros);
    const Wait wait = sum.add(terms.count, late);
    if (wait != Wait::kCame) return wait;
    if (!HeaderWords::awaitAnswer(step_)) return Wait::kStop;  // a staged combine would use the output
    std::byte* to = static_cast<std::byte*>(call_.out.rows) + rows_.offsetOf(token, 0) + place.offsetOf(0);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (place.offsetOf(round) < params_.cells.rowBytes)
        storeVector(to + round * kRoundBytes, sum.rounded(round), plainPolicy());
    }
    return wait;
  }

  // Each lane adds the weights of its own `lanes`, in order.
  __device__ __forceinline__ float sumOfGroup(uint32_t lanes, float weight) const {
    float sum = -0.0F;
#pragma unroll 1
    for (int lane = 0; lane < rows_.topk(); ++lane) {
      const float theirs = fromLane(weight, lane);
      if ((lanes >> lane & 1) != 0) sum += theirs;
    }
    return sum;
  }

  const StepContext& step_;
  const PushCombineParams& params_;
  const CombineCall& call_;
  const CombineRows& rows_;
  const Agreement agreement_;
  bool hasAgreement_;
};

}  // namespace epccl::gpu
