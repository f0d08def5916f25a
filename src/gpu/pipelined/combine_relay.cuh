// A relay's role in combine: it adds its group's sums for each token of another node, and sends one row.
#pragma once

#include "gpu/pipelined/terms.cuh"
#include "gpu/rows/combine_rows.cuh"

namespace epccl::gpu {

class CombineRelay {
 public:
  __device__ CombineRelay(const CombineChannel& channel, const Pipeline& pipeline, const CombineRows& rows)
      : step_(channel.step()),
        channel_(channel),
        pipeline_(pipeline),
        rows_(rows),
        group_(step_),
        rings_(step_),
        links_(step_, LinkEnd::kExperts) {}

  // One relay warp.
  __device__ __forceinline__ void run(Worker worker) const {
    pipeline_.cursors(worker).drain(
        step_, false, FromTheStart{}, [&](int source) { return channel_.relayedItems(source); },
        [&](int source, uint32_t item) {
          for (int member = 0; member < group_.members(); ++member) {
            if (!rings_.poll(member, source, item).hasCome) return false;
          }
          return links_.reserve(source, item);
        },
        [&](uint32_t lanes, int source, uint32_t item) {
          forEachLane(lanes, [&](int lane) { sumGroup(fromLane(source, lane), fromLane(item, lane)); });
        });
  }

 private:
  // Queues the sum of our group's sums for one of the items of `source`.
  __device__ __forceinline__ void sumGroup(int source, uint32_t item) const {
    const uint32_t tile = item % step_.byTiles();
    const uint32_t sumOffset = step_.tiling().scalesOffset;
    const bool hasGrads = rows_.carriesGrads() && tile == 0;
    std::byte* record = links_.outbound(source, item);
    Terms terms(rows_.sumBytesOf(tile));
    uint32_t grads[kSlotRounds] = {};  // one member has a slot's, and the others +0
#pragma unroll
    for (int round = 0; round < Terms::kRounds; ++round) {
      const int member = round * kLanes + laneId();
      const bool exists = member < group_.members();
      const bool hasTerm = exists && rings_.poll(member, source, item).isOurs;
      const int peer = exists ? group_.memberRank(member) : step_.rank();
      const std::byte* theirs = rings_.inbound(peer, source, item);
      const SignalAddress credit = rings_.release(peer, source, item);
      if (exists && !hasTerm) channel_.post(credit, item);
      terms.add(round, hasTerm, {theirs + sumOffset, 1.0F, credit, item});
      if (!hasGrads) continue;
      forEachLane(ballot(hasTerm), [&](int lane) {
        const auto* prefix = reinterpret_cast<const uint32_t*>(fromLane(theirs, lane));
        step_.forEachRound(rows_.topk(), [&](int slotRound, int slot) {
          if (slot < rows_.topk()) grads[slotRound] |= loadRelaxed(prefix + slot);
        });
      });
    }
    step_.forEachRound(rows_.topk(), [&](int round, int slot) {
      if (hasGrads && slot < rows_.topk()) reinterpret_cast<uint32_t*>(record)[slot] = grads[round];
    });
    terms.pushForRing(pipeline_, blankJob(0, rows_.bytesOf(tile), rows_.zeros(), record + sumOffset),
                      links_.commit(source, item));
  }

  const StepContext& step_;
  const CombineChannel& channel_;
  const Pipeline& pipeline_;
  const CombineRows& rows_;
  const RelayGroup group_;
  const RelayedPairRings rings_;
  const LinkRings links_;
};

}  // namespace epccl::gpu
