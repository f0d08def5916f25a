// The sending end of dispatch's channel. A tile is staged once for all the ranks of this node that want it,
// and once more for each link that takes it to others.
#pragma once

#include "gpu/channel/peer_memory.cuh"
#include "gpu/channel/proxy.cuh"
#include "gpu/step/step.cuh"
#include "gpu/step/timeout.cuh"

namespace epccl::gpu {

// One tile of one of our tokens, with a lane for each of its slots.
struct TokenTile {
  SlotRoute slots[kSlotRounds];  // isLast only for ranks of this node
  uint32_t token;
  uint32_t tile;
  bool isWantedHere;  // by any of those
};

// The whole warp calls each member. Items are numbered over all our tokens: token * tiles + tile.
class DispatchOutbound {
 public:
  __device__ DispatchOutbound(const StepContext& step, int topk, const SlotRoute* routes,
                              const int32_t* linkIndices)
      : step_(step), ring_(step), topk_(topk), routes_(routes), linkIndices_(linkIndices) {}

  // The items that this half of a call may have to stage. Each link numbers its own, so across nodes either
  // half looks at all of them.
  __device__ uint32_t firstItem() const {
    return spansNodes(step_) ? 0 : firstStaged(step_.call().half, depth());
  }
  __device__ uint32_t endItem(uint32_t items) const {
    return spansNodes(step_) ? items : endStaged(step_.call().half, depth(), items);
  }

  __device__ __forceinline__ TokenTile tileAt(uint32_t item) const {
    TokenTile tile{
        {{kUnrouted, 0, 0, 0}, {kUnrouted, 0, 0, 0}}, item / step_.byTiles(), item % step_.byTiles(), false};
    step_.forEachRound(topk_, [&](int round, int slot) {
      SlotRoute& route = tile.slots[round];
      if (slot < topk_) route = routes_[tile.token * topk_ + slot];
      if (spansNodes(step_) && route.isLast != 0 && isRemote(step_, rankOf(route.target))) route.isLast = 0;
    });
    tile.isWantedHere = ballot((tile.slots[0].isLast | tile.slots[1].isLast) != 0) != 0;
    return tile;
  }

  // Reserves each cell that the tile needs, and calls `stage(record, commit)` for it. `commit(round, index)`
  // gives the signals to post once it is filled, which are at most K. False if the call must stop.
  template <class Stage>
  __device__ __forceinline__ bool forEachCopy(uint32_t item, const TokenTile& tile, Stage stage) const {
    if (spansNodes(step_) && !forEachLink(tile, stage)) return false;
    if (!tile.isWantedHere || (spansNodes(step_) && !isStagedNow(step_.call().half, depth(), item)))
      return true;
    if (item >= depth() && !awaitRoom(item, tile)) return false;
    const uint32_t cell = item % step_.byDepth();
    stage(ring_.outbound(cell), [&](int round, int /*index*/) {
      return round < kSlotRounds ? ring_.commit(tile.slots[round], tile.tile, cell) : PendingSignal::none();
    });
    return true;
  }

 private:
  __device__ uint32_t depth() const { return step_.tiling().depth; }

  template <class Stage>
  __device__ __forceinline__ bool forEachLink(const TokenTile& tile, Stage stage) const {
    const LinkRings rings(step_, LinkEnd::kTokens);
#pragma unroll 1
    for (int first = 0; first < topk_; first += kLanes) {
      const int slot = first + laneId();
      const int32_t linkIndex = slot < topk_ ? linkIndices_[tile.token * topk_ + slot] : -1;
      const uint32_t myItem = linkIndex * step_.tiling().tiles + tile.tile;
      const int myRank = rankOf(first == 0 ? tile.slots[0].target : tile.slots[1].target);
#pragma unroll 1
      for (uint32_t lanes = ballot(linkIndex >= 0 && isStagedNow(step_.call().half, rings.depth(), myItem));
           lanes != 0; lanes &= lanes - 1) {
        const int peer = fromLane(myRank, firstLane(lanes));
        const int via = linkTo(step_, peer).via;
        const uint32_t item = fromLane(myItem, firstLane(lanes));
        if (!await(step_, laneId() == 0, via, [&] { return rings.reserve(via, item); })) return false;
        stage(rings.outbound(peer, item), [&](int /*round*/, int index) {
          return index == 0 ? rings.commit(via, item) : PendingSignal::none();
        });
      }
    }
    return true;
  }

  // The mailbox entries that announce the item must be free, and so must its cell. Who had that cell last
  // follows from the routing, so no state passes between warps, or between the halves of a split call.
  __device__ __forceinline__ bool awaitRoom(uint32_t item, const TokenTile& tile) const {
    TokenTile earlier = tile;
    for (uint32_t back = step_.map().mailboxDepth;; back = 0) {  // rolled, to keep the code small
      if (!awaitCredits(earlier, back)) return false;
      if ((back == 0 && earlier.isWantedHere) || item < depth()) return true;
      item -= depth();
      earlier = tileAt(item);
    }
  }

  // Until every rank that `tile` went to has read its own item `back` places before that one.
  __device__ __forceinline__ bool awaitCredits(const TokenTile& tile, uint32_t back) const {
    bool credited = true;
    step_.forEachRound(topk_, [&](int round, int) {
      const int reader = rankOf(tile.slots[round].target);
      const uint32_t theirs = ring_.itemFor(tile.slots[round], tile.tile);
      const uint32_t read = theirs - back;
      const bool waits = tile.slots[round].isLast != 0 && theirs >= back;
      credited = credited && await(step_, waits, reader, [&] {
                   return isCredited(Wire::acquire(step_, step_.map().credit(step_.number(), reader, read)),
                                     step_.number(), read);
                 });
      // A credit also shows that the item has been staged, and so that those before it in its cell have been
      // read. An evicted rank gives none, but our own ready signal shows as much.
      if (masksRanks(step_)) {
        credited = credited && await(step_, waits && isEvicted(step_, reader), -1,
                                     [&] { return wasAnnounced(reader, read); });
      }
    });
    return credited;
  }

  // A later item may have taken over the mailbox entry by now.
  __device__ bool wasAnnounced(int reader, uint32_t item) const {
    const uint32_t entry = step_.map().ready(step_.number(), step_.rank(), item);
    const uint64_t ready = loadAcquire(reinterpret_cast<const uint64_t*>(step_.workspaceOf(reader) + entry));
    return isCurrent(step_, ready) && static_cast<int32_t>(valueOf(ready) - readyValue(item, 0)) >= 0;
  }

  const StepContext& step_;
  const SharedRing ring_;
  int topk_;
  const SlotRoute* routes_;
  const int32_t* linkIndices_;
};

}  // namespace epccl::gpu
