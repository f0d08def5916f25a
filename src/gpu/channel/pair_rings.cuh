// The rings that combine and all-to-all keep for each reader. The ring for a reader on another node is a
// link's, unless a relay reads it on that rank's behalf.
#pragma once

#include "gpu/pipelined/pipeline.cuh"

namespace epccl::gpu {

class PairRings {
 public:
  __device__ explicit PairRings(const Block& block)
      : block_(block), tiling_(block.call().tiling), links_(block) {}

  // The sending end.
  __device__ bool goesByRelay(int reader) const { return block_.isRelayed() && block_.isRemote(reader); }
  __device__ uint32_t depthFor(int reader) const {
    return goesByLink(reader) ? links_.depth() : tiling_.depth;
  }
  __device__ bool hasRoom(int reader, uint32_t item) const {
    if (goesByLink(reader)) return links_.hasRoom(reader, item);
    return item < tiling_.depth ||
           isCredited(block_.acquire(block_.map().credit(block_.step(), reader, slotFor(item))),
                      block_.step(), item - tiling_.depth);
  }
  __device__ std::byte* record(int reader, uint32_t item) const {
    if (goesByLink(reader)) return links_.outbound(block_.link(reader).relayShare, item);
    return block_.ownRing() + tiling_.pairCell(reader, slotFor(item));
  }
  // A relay is told of every item of its link, and of whether we have a term for it.
  __device__ Post announcement(int reader, uint32_t item, bool hasTerm = true) const {
    if (goesByRelay(reader)) return {links_.atRelay(reader, slotFor(item)), readyValue(item, hasTerm)};
    const uint32_t slot = goesByLink(reader) ? links_.slotFor(item) : slotFor(item);
    return {block_.readyAt(reader, slot), readyValue(item, slot)};
  }

  // The reading end.
  __device__ bool hasArrived(int sender, uint32_t item) const {
    if (block_.isRemote(sender)) return links_.hasArrived(sender, item);
    return isReady(block_.acquire(block_.map().ready(block_.step(), sender, slotFor(item))), block_.step(),
                   item);
  }
  __device__ const std::byte* recordFrom(int sender, uint32_t item) const {
    if (block_.isRemote(sender)) return links_.inbound(block_.link(sender).viaShare, item);
    return block_.ringOf(sender) + tiling_.pairCell(block_.rank(), slotFor(item));
  }
  __device__ SignalAddress creditFor(int sender, uint32_t item) const {
    return block_.creditAt(sender, block_.isRemote(sender) ? links_.slotFor(item) : slotFor(item));
  }

  __device__ uint32_t slotFor(uint32_t item) const { return item % block_.byDepth(); }

 private:
  __device__ bool goesByLink(int reader) const { return !block_.isRelayed() && block_.isRemote(reader); }

  const Block& block_;
  const Tiling& tiling_;
  const Links links_;
};

}  // namespace epccl::gpu
