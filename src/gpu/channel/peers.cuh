// Where a peer is, and what every channel to one has in common.
//
// A channel is a ring of cells for each peer, through which numbered items pass. It has these members, none
// of which waits:
//
//   sending end   depth()               the items that need no room to be made
//                 reserve(peer, item)   whether the item's cell is free
//                 outbound(peer, item)  that cell
//                 commit(peer, item)    the signal to post once the cell is filled and fenced
//   reading end   poll(peer, item)      an Arrival
//                 inbound(peer, item, arrival)
//                 release(peer, item)   where to post the item's number once its cell has been read
#pragma once

#include "gpu/channel/wire.cuh"

namespace epccl::gpu {

struct Arrival {
  bool hasCome = false;
  bool isOurs = true;  // a relay announces the records of its whole group
  uint32_t cell = 0;   // where that does not follow from the item
};

__device__ __forceinline__ bool spansNodes(const StepContext& step) {
  return step.has(kNetwork) && step.map().spansNodes();
}

__device__ __forceinline__ Link linkTo(const StepContext& step, int peer) {
  return step.params().links[peer];
}

__device__ __forceinline__ bool isRemote(const StepContext& step, int peer) {
  return spansNodes(step) && linkTo(step, peer).isRemote();
}

// Whether rows between this rank and other nodes pass through the relays of a group.
__device__ __forceinline__ bool isRelayed(const StepContext& step) {
  return spansNodes(step) && step.comm().groupRanks > 1;
}

}  // namespace epccl::gpu
