// The channel of dispatch, apart from the sending of rows (dispatch_outbound.cuh).
#pragma once

#include "gpu/channel/channel.cuh"

namespace epccl::gpu {

class DispatchChannel : public Channel {
 public:
  struct Params {
    SharedArray<int32_t> linkCounts;  // [R] across nodes: each source's tokens for our group

    void place(const WorkspaceMap& map, SharedArena& arena) {
      arena.place(linkCounts, map.spansNodes() ? map.ranks : 0);
    }
  };

  __device__ DispatchChannel(const StepContext& step, const PlanView& plan, const Params& params)
      : Channel(step), plan_(plan), params_(params) {}

  // ---- At the tokens. Routing numbers them for each link, as it does for each rank.

  __device__ bool hasLinks() const { return spansNodes(step_); }
  // The rank that takes a slot to another node, or -1.
  __device__ int linkOf(int32_t target) const {
    return target != kUnrouted ? linkTo(step_, rankOf(target)).via : Link::kLocal;
  }

  // All threads of block 0. `counts` is laid out as PlanView::sentCounts, and `linkCounts` as sentLinkCounts.
  __device__ __forceinline__ void sendCounts(const Divisor& experts, const int32_t* counts,
                                             const int32_t* linkCounts, uint32_t lowField = 0) const {
    const Team team = Team::lastWarps();
    const uint32_t places = step_.ranks() * experts.value();
    const auto fieldsFor = [&](int peer) {
      ReaderFields fields{static_cast<uint32_t>(counts[places + peer]), lowField};
      if (isRemote(step_, peer)) {
        fields.wide = linkCounts[linkTo(step_, peer).via];
        if (step_.call().operation() == Operation::kDispatch)
          fields.items = linkCounts[peer] * step_.tiling().tiles;
      }
      return fields;
    };
    sendHeaders<Channel>(*this, experts.value(), fieldsFor);
#pragma unroll 1
    for (uint32_t place = team.thread; place < places; place += team.threads)
      postCount(place / experts, place % experts, counts[place]);
    if (team.thread == 0 && step_.call().half == Half::kFirst) plan_.state->splitStep = step_.number();
  }

  // A link's items are not a pair's, so across nodes a record also says which pair each slot belongs to.
  __device__ void labelSlot(std::byte* record, int slot, const SlotRoute& route) const {
    if (hasLinks()) reinterpret_cast<int32_t*>(record + pairIndicesOffset())[slot] = route.pairIndex;
  }

  // For a batch that needs no credit and no relay, whose tiles lie in our ring in order: where a slot needs a
  // copy of its tile, if anywhere, and the signal that it posts once both are fenced.
  __device__ std::byte* linkCopyOf(const SlotRoute& route, uint32_t tile) const {
    if (!endsLink(route)) return nullptr;
    return LinkRings(step_, LinkEnd::kTokens)
        .outbound(rankOf(route.target), SharedRing(step_).itemFor(route, tile));
  }
  __device__ PendingSignal commit(const SlotRoute& route, uint32_t tile, uint32_t cell) const {
    const SharedRing ring(step_);
    return endsLink(route)
               ? LinkRings(step_, LinkEnd::kTokens).commit(rankOf(route.target), ring.itemFor(route, tile))
               : ring.commit(route, tile, cell);
  }

  // ---- At the experts.

  __device__ void takeField(int source, int field, uint32_t value) const {
    if (hasLinks() && field == kFieldLow) params_.linkCounts[source] = static_cast<int32_t>(value);
  }
  // For combine, in one block.
  __device__ void saveCounts(int source) const {
    if (hasLinks() && source < step_.ranks()) plan_.recvLinkCounts[source] = params_.linkCounts[source];
  }

  // From `source`, which has `pairs` tokens for us. Through a relay we see those of our whole group.
  __device__ uint32_t itemsFrom(int source, int32_t pairs) const {
    return (isRemote(step_, source) ? params_.linkCounts[source] : pairs) * step_.tiling().tiles;
  }
  // What comes over our own link from `source`, which is nothing unless we are its relay.
  __device__ uint32_t relayedItems(int source) const {
    return RelayGroup(step_).relaysFor(source) ? itemsFrom(source, 0) : 0;
  }

  // As peers.cuh describes them.
  __device__ Arrival poll(int source, uint32_t item) const {
    return reading(source, [&](const auto& ring) { return ring.poll(source, item); });
  }
  __device__ const std::byte* inbound(int source, uint32_t item, Arrival arrival) const {
    return reading(source, [&](const auto& ring) { return ring.inbound(source, item, arrival); });
  }
  __device__ SignalAddress release(int source, uint32_t item) const {
    return reading(source, [&](const auto& ring) { return ring.release(source, item); });
  }

  // The whole warp, for the `lanes` whose item has come. Releases those for other ranks, and gives the rest.
  __device__ __forceinline__ uint32_t keepOurs(uint32_t lanes, int source, uint32_t item,
                                               Arrival arrival) const {
    if (!hasRelays()) return lanes;
    const bool hasCome = (lanes >> laneId() & 1) != 0;
    if (hasCome && !arrival.isOurs) post(release(source, item), item);
    return ballot(hasCome && arrival.isOurs);
  }

  // The whole warp: which of our pairs a record is, if those of `source` begin at `firstPair`.
  __device__ __forceinline__ int32_t pairOf(int source, uint32_t item, const std::byte* record,
                                            int32_t firstPair) const {
    const auto index = static_cast<int32_t>(item / step_.byTiles());
    if (!isRemote(step_, source)) return firstPair + index;
    const auto* slots = reinterpret_cast<const RecordSlot*>(record);
    int32_t pairIndex = 0;
    for (int slot = laneId(); slot < plan_.topk; slot += kLanes) {
      if (rankOf(slots[slot].target) == step_.rank())
        pairIndex = reinterpret_cast<const int32_t*>(record + pairIndicesOffset())[slot];
    }
    const int32_t pair = firstPair + __reduce_max_sync(kAllLanes, pairIndex);
    if (item % step_.byTiles() == 0 && pair < plan_.maxRecvTokens && laneId() == 0)
      plan_.recvLinkIndices[pair] = index;
    return pair;
  }

  // A rank that has been evicted, and does not know yet, may find anything in a ring.
  __device__ bool isOurs(const RecordSlot& slot) const {
    const bool isSound =
        !masksRanks(step_) || (localExpertOf(slot.target) < plan_.localExperts && slot.expertIndex >= 0);
    return rankOf(slot.target) == step_.rank() && isSound;
  }

  __device__ void count(RowCounts& rows, int source, bool startsRow) const {
    rows.peer += startsRow && source != step_.rank();
    rows.net += startsRow && !hasRelays() && isRemote(step_, source);  // a relay counts its own
  }

 private:
  __device__ bool endsLink(const SlotRoute& route) const {
    return route.isLast != 0 && isRemote(step_, rankOf(route.target));
  }
  __device__ uint32_t pairIndicesOffset() const { return plan_.topk * uint32_t{sizeof(RecordSlot)}; }

  template <class Use>
  __device__ __forceinline__ auto reading(int source, Use use) const -> decltype(use(SharedRing(step_))) {
    return atExperts<SharedRing, RelayRing>(source, use);
  }

  const PlanView& plan_;
  const Params& params_;
};

}  // namespace epccl::gpu
