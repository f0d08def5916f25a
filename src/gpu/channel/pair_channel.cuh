// The channel of combine and all-to-all, in which each sender and reader have a ring to themselves.
#pragma once

#include "gpu/channel/channel.cuh"

namespace epccl::gpu {

// Its members are those that peers.cuh describes.
class PairChannel : public Channel {
 public:
  using Channel::Channel;

  __device__ uint32_t depth(int reader) const {
    return sending(reader, [&](const auto& rings) { return rings.depth(); });
  }
  __device__ bool reserve(int reader, uint32_t item) const {
    return sending(reader, [&](const auto& rings) { return rings.reserve(reader, item); });
  }
  __device__ std::byte* outbound(int reader, uint32_t item) const {
    return sending(reader, [&](const auto& rings) { return rings.outbound(reader, item); });
  }
  __device__ PendingSignal commit(int reader, uint32_t item) const {
    return sending(reader, [&](const auto& rings) { return rings.commit(reader, item); });
  }

  __device__ bool poll(int sender, uint32_t item) const {
    return atTokens<PairRings>(sender, [&](const auto& rings) { return rings.poll(sender, item).hasCome; });
  }
  __device__ const std::byte* inbound(int sender, uint32_t item) const {
    return atTokens<PairRings>(sender, [&](const auto& rings) { return rings.inbound(sender, item, {}); });
  }
  __device__ SignalAddress release(int sender, uint32_t item) const {
    return atTokens<PairRings>(sender, [&](const auto& rings) { return rings.release(sender, item); });
  }

 private:
  template <class Use>
  __device__ __forceinline__ auto sending(int reader, Use use) const -> decltype(use(PairRings(step_))) {
    return atExperts<PairRings, RelayedPairRings>(reader, use);
  }
};

// Combine's. The items of a link are the tokens of a whole group, and not only those of our pairs.
class CombineChannel : public PairChannel {
 public:
  // Whose sum holds one of our slots: its rank's, or its link's.
  struct Sum {
    int sender;
    int32_t index;  // among that sender's
    bool isLast;    // this slot stands for it
  };

  __device__ CombineChannel(const StepContext& step, const PlanView& plan) : PairChannel(step), plan_(plan) {}

  __device__ bool canReadInPlace(int reader) const {
    return reader == step_.rank() ? Wire::kOwnRowsAreNear : !isRemote(step_, reader);
  }

  // ---- At the experts.

  // For `source`, of whose tokens we hold `pairs`.
  __device__ uint32_t itemsFor(int source, uint32_t pairs) const {
    return isRemote(step_, source) ? linkItemsOf(source) : pairs * step_.tiling().tiles;
  }
  // What we send over our own link to `source`, which is nothing unless we are its relay.
  __device__ uint32_t relayedItems(int source) const {
    return spansNodes(step_) && RelayGroup(step_).relaysFor(source) ? linkItemsOf(source) : 0;
  }

  // Which of our pairs, from `first` to `end`, an item of `source` is. Behind a relay it may be none: -1.
  __device__ __forceinline__ int32_t pairOf(int source, uint32_t item, int32_t first, int32_t end) const {
    const auto index = static_cast<int32_t>(item / step_.byTiles());
    return hasRelays() && isRemote(step_, source) ? search(index, first, min(end, plan_.maxRecvTokens))
                                                  : first + index;
  }

  // The whole warp, for the `lanes` that have reserved an item. Leaves its pairOf() in `pair`. The lanes
  // that have none answer for it at once, and the others are returned.
  __device__ __forceinline__ uint32_t findPairs(uint32_t lanes, int source, uint32_t item, int32_t first,
                                                int32_t end, int32_t& pair) const {
    pair = static_cast<int32_t>(first + item / step_.byTiles());
    if (!hasRelays()) return lanes;
    const bool isDue = (lanes >> laneId() & 1) != 0;
    if (isDue && isRemote(step_, source)) {
      pair = pairOf(source, item, first, end);
      if (pair < 0) post(RelayedPairRings(step_).commit(source, item, false));
    }
    return ballot(isDue && pair >= 0);
  }

  // ---- At the tokens.

  // Only a link's last slot has its index, so the others look for it, if `everySlot` needs one.
  __device__ __forceinline__ Sum sumOf(const SlotRoute& route, uint32_t token, int slot,
                                       bool everySlot) const {
    const int peer = rankOf(route.target);
    if (peer < 0 || !isRemote(step_, peer)) return {peer, route.pairIndex, route.isLast != 0};
    const int via = linkTo(step_, peer).via;
    const uint32_t first = token * plan_.topk;
    int last = slot;
    while (everySlot && (plan_.linkIndices[first + last] < 0 ||
                         linkTo(step_, rankOf(plan_.routes[first + last].target)).via != via))
      ++last;
    const int32_t index = plan_.linkIndices[first + last];
    return {via, index, last == slot && index >= 0};
  }

  // Whether `sender` has been evicted, which spoils the call if it had joined.
  __device__ bool goesWithout(int sender) const {
    if (!isEvicted(step_, sender)) return false;
    if (!isAbsent(step_, sender)) noteLoss(step_, sender);
    return true;
  }

  // `owner` gave up waiting for us, and may have overwritten its rows while we read them in place.
  __device__ void loseRowsOf(int owner) const {
    masksRanks(step_) ? noteLoss(step_, owner) : failStep(step_, FaultKind::kAborted, owner);
  }

  __device__ void count(RowCounts& rows, int sender, bool startsRow) const {
    rows.peer += startsRow && sender != step_.rank();
    rows.net += startsRow && isRemote(step_, sender);
  }

 private:
  __device__ uint32_t linkItemsOf(int source) const {
    return plan_.recvLinkCounts[source] * step_.tiling().tiles;
  }

  // The pair that is this token of its link, or -1.
  __device__ int32_t search(int32_t linkIndex, int32_t low, int32_t high) const {
    while (low < high) {
      const int32_t middle = low + (high - low) / 2;
      const int32_t found = plan_.recvLinkIndices[middle];
      if (found == linkIndex) return middle;
      if (found < linkIndex) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return -1;
  }

  const PlanView& plan_;
};

}  // namespace epccl::gpu
