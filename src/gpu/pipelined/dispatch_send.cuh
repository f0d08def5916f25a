// Dispatch at the source: each tile of each token is staged once, for all the ranks of the node that want it,
// and once more for each link that takes it to others.
#pragma once

#include "gpu/channel/cursors.cuh"
#include "gpu/rows/output_layout.cuh"

namespace epccl::gpu {

// One warp copies the scales that the caller gave.
__device__ __forceinline__ void stageScales(const Block& block, const DispatchCall& call, uint32_t token,
                                            uint32_t tile, std::byte* record) {
  const Tiling& tiling = call.common.tiling;
  std::byte* to = record + tiling.scalesOffset;
  constexpr int kBatch = 2;  // loads in flight
  const epcclDispatchIn_t& in = call.in;
  const uint32_t count = shareOf(call.scaleCount, tiling.tileScales, tile);
  const int64_t start = token * in.scaleStrides[0] + int64_t{tile} * tiling.tileScales * in.scaleStrides[1];
#pragma unroll 1
  for (uint32_t first = laneId(); first < count; first += kBatch * kLanes) {
    uint32_t scales[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t index = first + i * kLanes;
      if (index < count)
        scales[i] = loadScale(in.scales, start + index * in.scaleStrides[1], scaleBytesOf(block, call));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kLanes < count)
        storeScale(to, first + i * kLanes, scaleBytesOf(block, call), scales[i]);
    }
  }
}

class DispatchSender {
 public:
  __device__ DispatchSender(const Block& block, const Pipeline& pipeline, const DispatchCall& call,
                            const SlotRoute* routes, const int32_t* linkIndices)
      : block_(block),
        pipeline_(pipeline),
        call_(call),
        tiling_(call.common.tiling),
        routes_(routes),
        linkIndices_(linkIndices),
        links_(block) {}

  // One sender warp.
  __device__ __forceinline__ void send(Worker worker, int tokens) const {
    // Each link numbers its own items, so across nodes either half looks at all of them.
    const uint32_t items = tokens * tiling_.tiles;
    const uint32_t first = block_.spansNodes() ? 0 : firstStaged(call_.common, tiling_.depth);
    const uint32_t end = block_.spansNodes() ? items : endStaged(call_.common, tiling_.depth, items);
    for (uint32_t item = first + worker.index; item < end; item += worker.count) {
      const Item mine = itemAt(item);
      float weights[kSlotRounds] = {};
      if ((call_.in.flags & EPCCL_WEIGHTED) != 0) {
        block_.forEachRound(topk(), [&](int round, int slot) {
          if (slot < topk()) weights[round] = call_.in.weights[mine.token * topk() + slot];
        });
      }
      if (block_.spansNodes() && !sendToLinks(item, mine, weights)) return;
      if (!mine.isRouted || (block_.spansNodes() && !isStagedNow(call_.common, tiling_.depth, item)))
        continue;
      if (item >= tiling_.depth && !awaitRoom(item, mine)) return;
      stage(item, mine, weights);
    }
  }

 private:
  struct Item {
    SlotRoute slots[kSlotRounds];  // isLast only for ranks of this node
    uint32_t token;
    uint32_t tile;
    bool isRouted;  // to any of those
  };

  __device__ int topk() const { return call_.plan.topk; }
  __device__ uint32_t pairItem(const Item& item, int round) const {
    return item.slots[round].pairIndex * tiling_.tiles + item.tile;
  }

  __device__ __forceinline__ Item itemAt(uint32_t index) const {
    Item item{{{kUnrouted, 0, 0, 0}, {kUnrouted, 0, 0, 0}},
              index / block_.byTiles(),
              index % block_.byTiles(),
              false};
    block_.forEachRound(topk(), [&](int round, int slot) {
      if (slot < topk()) item.slots[round] = routes_[item.token * topk() + slot];
      if (block_.spansNodes() && item.slots[round].isLast != 0 &&
          block_.isRemote(rankOf(item.slots[round].target)))
        item.slots[round].isLast = 0;
    });
    item.isRouted = ballot((item.slots[0].isLast | item.slots[1].isLast) != 0) != 0;
    return item;
  }

  // Until every rank that `item` went to has read its own item `back` places before that one.
  __device__ __forceinline__ bool awaitCredits(const Item& item, uint32_t back) const {
    bool credited = true;
    block_.forEachRound(topk(), [&](int round, int) {
      const int reader = rankOf(item.slots[round].target);
      const uint32_t read = pairItem(item, round) - back;
      const bool waits = item.slots[round].isLast != 0 && pairItem(item, round) >= back;
      credited = credited && await(block_, waits, reader, [&] {
                   return isCredited(block_.acquire(block_.map().credit(block_.step(), reader, read)),
                                     block_.step(), read);
                 });
      // A credit also shows that the item has been staged, and so that those before it in its slot have been
      // read. An evicted rank gives none, but our own ready signal shows as much.
      if (block_.masks()) {
        credited = credited && await(block_, waits && block_.isEvicted(reader), -1,
                                     [&] { return wasAnnounced(reader, read); });
      }
    });
    return credited;
  }

  // A later item may have taken over the mailbox entry by now.
  __device__ bool wasAnnounced(int reader, uint32_t item) const {
    const uint32_t entry = block_.map().ready(block_.step(), block_.rank(), item);
    const uint64_t ready = loadAcquire(reinterpret_cast<const uint64_t*>(block_.workspaceOf(reader) + entry));
    return stepOf(ready) == block_.step() && static_cast<int32_t>(valueOf(ready) - readyValue(item, 0)) >= 0;
  }

  // The mailbox entries that announce the item must be free, and so must its ring slot. Who had that slot
  // last follows from the routing, so no state passes between warps, or between the halves of a split call.
  __device__ __forceinline__ bool awaitRoom(uint32_t index, const Item& mine) const {
    Item earlier = mine;
    for (uint32_t back = block_.map().mailboxDepth;; back = 0) {  // rolled, to keep the code small
      if (!awaitCredits(earlier, back)) return false;
      if ((back == 0 && earlier.isRouted) || index < tiling_.depth) return true;
      index -= tiling_.depth;
      earlier = itemAt(index);
    }
  }

  // Fills a record up to its data, and gives the job that fills that.
  __device__ __forceinline__ Job prepare(uint32_t index, const Item& item, const float* weights,
                                         std::byte* record) const {
    auto* slots = reinterpret_cast<RecordSlot*>(record);
    block_.forEachRound(topk(), [&](int round, int slot) {
      if (slot >= topk()) return;
      const SlotRoute& route = item.slots[round];
      slots[slot] = {route.target, route.expertIndex, weights[round], static_cast<int32_t>(item.token)};
      if (block_.spansNodes()) reinterpret_cast<int32_t*>(slots + topk())[slot] = route.pairIndex;
    });
    if (call_.in.quantize == epcclQuantizeNone && call_.scaleCount != 0)
      stageScales(block_, call_, item.token, item.tile, record);

    Job job{};
    job.flags = kJobNotifies;
    job.bytes = shareOf(call_.inRowBytes, tiling_.tileBytes, item.tile);
    job.item = index;
    job.from = static_cast<const std::byte*>(call_.in.rows) +
               uint64_t{item.token} * static_cast<uint32_t>(call_.inRowBytes) + item.tile * tiling_.tileBytes;
    job.to = record + tiling_.dataOffset;
    return job;
  }

  __device__ __forceinline__ void stage(uint32_t index, const Item& item, const float* weights) const {
    const uint32_t ringSlot = index % block_.byDepth();
    Job job = prepare(index, item, weights, block_.ownRing() + uint64_t{ringSlot} * tiling_.recordBytes);
    // A relay's notices have more posts than a token has slots.
    job.notice = block_.isRelayed() ? pipeline_.reserveNotice([](int) { return Post::none(); })
                                    : pipeline_.reserveNotice();
    Post* posts = pipeline_.postsOf(job.notice);
    block_.forEachRound(topk(), [&](int round, int slot) {
      if (slot >= topk()) return;
      const SlotRoute& route = item.slots[round];
      posts[slot] = {route.isLast != 0 ? block_.readyAt(rankOf(route.target), pairItem(item, round))
                                       : SignalAddress{SignalAddress::kNobody},
                     readyValue(pairItem(item, round), ringSlot)};
    });
    pipeline_.push(1, job);
  }

  __device__ __forceinline__ bool sendToLinks(uint32_t index, const Item& item, const float* weights) const {
#pragma unroll 1
    for (int first = 0; first < topk(); first += kLanes) {
      const int slot = first + laneId();
      const int32_t linkIndex = slot < topk() ? linkIndices_[item.token * topk() + slot] : -1;
      const uint32_t myItem = linkIndex * tiling_.tiles + item.tile;
      const int myRank = rankOf(first == 0 ? item.slots[0].target : item.slots[1].target);
#pragma unroll 1
      for (uint32_t lanes = ballot(linkIndex >= 0 && isStagedNow(call_.common, links_.depth(), myItem));
           lanes != 0; lanes &= lanes - 1) {
        const Link link = block_.link(fromLane(myRank, firstLane(lanes)));
        const uint32_t linkItem = fromLane(myItem, firstLane(lanes));
        if (!await(block_, laneId() == 0, link.via, [&] { return links_.hasRoom(link.via, linkItem); }))
          return false;
        Job job = prepare(index, item, weights, links_.outbound(link.viaShare, linkItem));
        const uint32_t ringSlot = links_.slotFor(linkItem);
        job.notice = pipeline_.reserveNotice([&](int post) {
          return post == 0 ? Post{block_.readyAt(link.via, ringSlot), readyValue(linkItem, ringSlot)}
                           : Post::none();
        });
        pipeline_.push(1, job);
      }
    }
    return true;
  }

  const Block& block_;
  const Pipeline& pipeline_;
  const DispatchCall& call_;
  const Tiling& tiling_;
  const SlotRoute* routes_;
  const int32_t* linkIndices_;
  const Links links_;
};

}  // namespace epccl::gpu
