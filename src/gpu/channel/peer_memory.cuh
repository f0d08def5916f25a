// The channels to the ranks of this node, which read our rings where they lie.
#pragma once

#include "gpu/channel/peers.cuh"

namespace epccl::gpu {

__device__ __forceinline__ std::byte* ownBank(const StepContext& step) {
  return step.own() + step.map().ring(step.number());
}
__device__ __forceinline__ const std::byte* bankOf(const StepContext& step, int peer) {
  return step.workspaceOf(peer) + step.map().ring(step.number());
}

// Combine and all-to-all keep a ring for each reader.
class PairRings {
 public:
  __device__ explicit PairRings(const StepContext& step) : step_(step) {}

  __device__ uint32_t depth() const { return step_.tiling().depth; }
  __device__ uint32_t cellFor(uint32_t item) const { return item % step_.byDepth(); }

  __device__ bool reserve(int reader, uint32_t item) const {
    return item < depth() ||
           isCredited(Wire::acquire(step_, step_.map().credit(step_.number(), reader, cellFor(item))),
                      step_.number(), item - depth());
  }
  __device__ std::byte* outbound(int reader, uint32_t item) const {
    return ownBank(step_) + step_.tiling().pairCell(reader, cellFor(item));
  }
  __device__ PendingSignal commit(int reader, uint32_t item) const {
    return {SignalAddress::of(reader, step_.map().ready(step_.number(), step_.rank(), cellFor(item))),
            readyValue(item, cellFor(item))};
  }

  __device__ Arrival poll(int sender, uint32_t item) const {
    return {isReady(Wire::acquire(step_, step_.map().ready(step_.number(), sender, cellFor(item))),
                    step_.number(), item)};
  }
  __device__ const std::byte* inbound(int sender, uint32_t item, Arrival /*arrival*/) const {
    return bankOf(step_, sender) + step_.tiling().pairCell(step_.rank(), cellFor(item));
  }
  __device__ SignalAddress release(int sender, uint32_t item) const {
    return SignalAddress::of(sender, step_.map().credit(step_.number(), step_.rank(), cellFor(item)));
  }

 protected:
  const StepContext& step_;
};

// Dispatch keeps one ring that all ranks read, so that a tile is staged once. A ready signal names the cell.
// Making room in it takes the routing: see DispatchOutbound.
class SharedRing {
 public:
  __device__ explicit SharedRing(const StepContext& step) : step_(step) {}

  __device__ uint32_t itemFor(const SlotRoute& route, uint32_t tile) const {
    return route.pairIndex * step_.tiling().tiles + tile;
  }

  __device__ std::byte* outbound(uint32_t cell) const {
    return ownBank(step_) + uint64_t{cell} * step_.tiling().recordBytes;
  }
  // For one of a token's slots. Only the last for each rank tells it.
  __device__ PendingSignal commit(const SlotRoute& route, uint32_t tile, uint32_t cell) const {
    const uint32_t entry = step_.map().ready(step_.number(), step_.rank(), itemFor(route, tile));
    return {route.isLast != 0 ? SignalAddress::of(rankOf(route.target), entry) : PendingSignal::none().to,
            readyValue(itemFor(route, tile), cell)};
  }

  __device__ Arrival poll(int source, uint32_t item) const {
    const uint64_t ready = Wire::acquire(step_, step_.map().ready(step_.number(), source, item));
    return {isReady(ready, step_.number(), item), true, cellOf(ready)};
  }
  __device__ const std::byte* inbound(int source, uint32_t /*item*/, Arrival arrival) const {
    return bankOf(step_, source) + uint64_t{arrival.cell} * step_.tiling().recordBytes;
  }
  __device__ SignalAddress release(int source, uint32_t item) const {
    return SignalAddress::of(source, step_.map().credit(step_.number(), step_.rank(), item));
  }

 private:
  const StepContext& step_;
};

}  // namespace epccl::gpu
