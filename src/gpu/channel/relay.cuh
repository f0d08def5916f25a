// The channels between a rank on another node and the members of our group, through our relay for that rank.
// The relay keeps no routing: every member hears of every item on the link, and answers for each.
#pragma once

#include "gpu/channel/peer_memory.cuh"
#include "gpu/channel/proxy.cuh"

namespace epccl::gpu {

class RelayGroup {
 public:
  __device__ explicit RelayGroup(const StepContext& step) : step_(step) {}

  __device__ int members() const { return step_.comm().groupRanks; }
  __device__ int memberRank(int member) const {
    return members() == 1 ? step_.rank() : step_.comm().group[member];
  }
  __device__ bool relaysFor(int source) const { return linkTo(step_, source).relay == step_.rank(); }

  // Where the relay for `source` hears from `member`.
  __device__ uint32_t answerOf(int member, int source, uint32_t cell) const {
    return step_.map().relayed(step_.number(), relayPair(linkTo(step_, source), members(), member), cell);
  }
  __device__ SignalAddress ourAnswer(int source, uint32_t cell) const {
    return SignalAddress::of(linkTo(step_, source).relay, answerOf(step_.comm().member, source, cell));
  }

 private:
  const StepContext& step_;
};

// In dispatch the relay stages a link's records again, in a ring that its group reads.
class RelayRing {
 public:
  __device__ explicit RelayRing(const StepContext& step) : step_(step), group_(step) {}

  // The relay's end.
  __device__ bool reserve(int source, uint32_t item) const {
    for (int member = 0; item >= depth() && member < group_.members(); ++member) {
      const uint64_t credit = Wire::acquire(step_, group_.answerOf(member, source, cellFor(item)));
      if (!isCredited(credit, step_.number(), item - depth())) return false;
    }
    return true;
  }
  __device__ std::byte* outbound(int source, uint32_t item) const {
    const Link link = linkTo(step_, source);
    return step_.workspaceOf(link.relay) + step_.map().relayRing(step_.number()) +
           step_.tiling().linkCell(link.relayShare, cellFor(item));
  }
  __device__ PendingSignal commit(int reader, int source, uint32_t item, bool isTheirs) const {
    return {SignalAddress::of(reader, step_.map().ready(step_.number(), source, cellFor(item))),
            readyValue(item, isTheirs)};
  }

  // A member's end.
  __device__ Arrival poll(int source, uint32_t item) const {
    const uint64_t ready = Wire::acquire(step_, step_.map().ready(step_.number(), source, cellFor(item)));
    return {isReady(ready, step_.number(), item), cellOf(ready) != 0};
  }
  __device__ const std::byte* inbound(int source, uint32_t item, Arrival /*arrival*/) const {
    return outbound(source, item);
  }
  __device__ SignalAddress release(int source, uint32_t item) const {
    return group_.ourAnswer(source, cellFor(item));
  }

 private:
  __device__ uint32_t depth() const { return step_.tiling().linkDepth; }
  __device__ uint32_t cellFor(uint32_t item) const { return item % depth(); }

  const StepContext& step_;
  const RelayGroup group_;
};

// In combine each member stages its sums in its own ring for the source, which the relay reads instead.
class RelayedPairRings : public PairRings {
 public:
  __device__ explicit RelayedPairRings(const StepContext& step) : PairRings(step), group_(step) {}

  // A member's end.
  __device__ PendingSignal commit(int source, uint32_t item, bool hasSum = true) const {
    return {group_.ourAnswer(source, cellFor(item)), readyValue(item, hasSum)};
  }

  // The relay's end.
  __device__ Arrival poll(int member, int source, uint32_t item) const {
    const uint64_t ready = Wire::acquire(step_, group_.answerOf(member, source, cellFor(item)));
    return {isReady(ready, step_.number(), item), cellOf(ready) != 0};
  }
  __device__ const std::byte* inbound(int memberRank, int source, uint32_t item) const {
    return bankOf(step_, memberRank) + step_.tiling().pairCell(source, cellFor(item));
  }
  __device__ SignalAddress release(int memberRank, int source, uint32_t item) const {
    return SignalAddress::of(memberRank, step_.map().credit(step_.number(), source, cellFor(item)));
  }

 private:
  const RelayGroup group_;
};

}  // namespace epccl::gpu
