// The rings through which replicas are staged. Few pairs of ranks move anything, and a ring must hold what is
// sent during a cell's round trip. So a sender divides its bank among just the readers that it has on its
// node, and names each item's cell in the ready signal, as dispatch does. A link keeps its own ring.
#pragma once

#include "gpu/channel/pair_channel.cuh"

namespace epccl::gpu {

// Its members are those that channel/peers.cuh describes.
class ReplicaRings {
 public:
  struct Params {
    uint32_t cells;                 // of our bank; at least one for each rank
    SharedArray<uint32_t> numbers;  // [R + 1] the readers below each rank

    // Where the bank has room, twice the usual ring: a reader's share is rounded down to a power of two.
    void place(const WorkspaceMap& map, const Tiling& tiling, SharedArena& arena) {
      cells = static_cast<uint32_t>(min<uint64_t>(min(2 * tiling.depth * map.ranks, kMaxMailboxDepth),
                                                  map.bankBytes / tiling.recordBytes));
      arena.place(numbers, map.ranks + 1);
    }
  };

  __device__ ReplicaRings(const PairChannel& channel, const Params& params)
      : step_(channel.step()), channel_(channel), params_(params) {}

  // All threads, first.
  template <class IsReader>
  __device__ __forceinline__ void divide(IsReader isReader) {
    if (warpId() == 0) {
#pragma unroll 1
      for (int peer = laneId(); peer < step_.ranks(); peer += kLanes)
        params_.numbers[peer + 1] = !isRemote(step_, peer) && isReader(peer) ? 1 : 0;
      sizesToOffsets(params_.numbers.get(), step_.ranks());
    }
    __syncthreads();
    // A power of two, so that items which share a mailbox entry also share a cell, and so take turns.
    const uint32_t share = params_.cells / max(params_.numbers[step_.ranks()], 1U);
    depth_ = min(1U << lastLane(share), step_.map().mailboxDepth);
  }

  __device__ bool reserve(int reader, uint32_t item) const {
    if (isRemote(step_, reader)) return channel_.reserve(reader, item);
    return item < depth_ ||
           isCredited(channel_.acquire(step_.map().credit(step_.number(), reader, item - depth_)),
                      step_.number(), item - depth_);
  }
  __device__ std::byte* outbound(int reader, uint32_t item) const {
    return isRemote(step_, reader) ? channel_.outbound(reader, item) : ring().outbound(cellFor(reader, item));
  }
  __device__ PendingSignal commit(int reader, uint32_t item) const {
    if (isRemote(step_, reader)) return channel_.commit(reader, item);
    return {SignalAddress::of(reader, step_.map().ready(step_.number(), step_.rank(), item)),
            readyValue(item, cellFor(reader, item))};
  }

  __device__ Arrival poll(int sender, uint32_t item) const {
    return isRemote(step_, sender) ? Arrival{channel_.poll(sender, item)} : ring().poll(sender, item);
  }
  __device__ const std::byte* inbound(int sender, uint32_t item, Arrival arrival) const {
    return isRemote(step_, sender) ? channel_.inbound(sender, item) : ring().inbound(sender, item, arrival);
  }
  __device__ SignalAddress release(int sender, uint32_t item) const {
    return isRemote(step_, sender) ? channel_.release(sender, item) : ring().release(sender, item);
  }

 private:
  __device__ SharedRing ring() const { return SharedRing(step_); }
  __device__ uint32_t cellFor(int reader, uint32_t item) const {
    return params_.numbers[reader] * depth_ + (item & (depth_ - 1));
  }

  const StepContext& step_;
  const PairChannel& channel_;
  const Params& params_;
  uint32_t depth_ = 0;
};

}  // namespace epccl::gpu
