// An algorithm's way to all its peers. It picks for each peer the channel that reaches it: peer memory, the
// proxy or a relay. This part, which every operation has, carries signals and headers.
#pragma once

#include "gpu/channel/header_forwarding.cuh"
#include "gpu/step/header_exchange.cuh"

namespace epccl::gpu {

// Rows that a lane has read from other ranks, and of those the ones that came over the network.
struct RowCounts {
  uint32_t peer = 0;
  uint32_t net = 0;
};

class Channel {
 public:
  __device__ explicit Channel(const StepContext& step) : step_(step) {}

  __device__ const StepContext& step() const { return step_; }
  __device__ bool hasRelays() const { return isRelayed(step_); }

  // As those of the Wire.
  __device__ void post(SignalAddress to, uint32_t value) const {
    Wire::post(step_, to.peer(), to.offset(), value);
  }
  __device__ void post(PendingSignal signal) const {
    if (signal.to.exists()) post(signal.to, signal.value);
  }
  __device__ uint64_t peek(uint32_t offset) const { return Wire::peek(step_, offset); }
  __device__ uint64_t acquire(uint32_t offset) const { return Wire::acquire(step_, offset); }

  // ---- For gpu/step/header_exchange.cuh.

  // All threads of one block.
  __device__ void open(uint32_t counts) const {
    if (spansNodes(step_) && threadIdx.x == 0) ProxyWords(step_).describeCall(counts);
  }
  __device__ bool carriesField(int peer, int field) const {
    return field < kHeaderFields || isRemote(step_, peer);
  }
  __device__ uint32_t valueOfField(const ReaderFields& fields, int field) const {
    if (spansNodes(step_) && field == kLinkItems) return fields.items;
    if (spansNodes(step_) && field == kLinkLastBytes)
      return fields.lastBytes != 0 ? fields.lastBytes : step_.tiling().recordBytes;
    return field == kFieldCount ? fields.count
                                : static_cast<uint32_t>(fields.wide >> (field == kFieldHigh ? 32 : 0));
  }
  __device__ void postHeader(int peer, int field, uint32_t value) const {
    Wire::post(step_, peer, step_.map().header(step_.number(), boxAt(peer), field), value);
  }
  __device__ void postCount(int peer, uint32_t index, uint32_t value) const {
    Wire::post(step_, peer, step_.map().count(step_.number(), boxAt(peer), index), value);
  }
  __device__ void forwardHeaders(Worker worker, uint32_t counts) const {
    if (spansNodes(step_)) HeaderForwarder::run(step_, worker, counts);
  }
  // Tells `peer` that this rank goes on without it.
  __device__ void evict(int peer) const {
    const ProxyWords proxy(step_);
    if (isRemote(step_, peer)) return proxy.tell(proxy.map().evict(peer), 1);
    storeRelaxed<uint32_t>(&step_.rankStateOf(peer).evictedBy, step_.rank() + 1);
  }

  // All threads, once the block's work is done. False if it gave up.
  __device__ __forceinline__ bool close() const {
    if (blockGaveUp(step_)) return false;
    // The process may end as soon as the call has, so its records must have left.
    if (spansNodes(step_) && step_.call().half != Half::kFirst && blockIdx.x == 0 && warpId() == 0) {
      const ProxyWords proxy(step_);
      await(step_, laneId() == 0, kProxyPeer,
            [&] { return proxy.hasTold(proxy.map().flushed(step_.number())); });
    }
    return true;
  }

  // The whole warp adds its lanes' counts to the communicator's.
  __device__ __forceinline__ void publish(RowCounts rows) const {
    if (step_.has(kRowOptions) && (step_.call().fields[kFieldFlags] & kWeightsOnly) != 0) return;
    rows.peer = __reduce_add_sync(kAllLanes, rows.peer);
    if (laneId() == 0 && rows.peer != 0) addTo(step_.rankState().peerRows, rows.peer);
    if (!spansNodes(step_)) return;
    rows.net = __reduce_add_sync(kAllLanes, rows.net);
    if (laneId() == 0 && rows.net != 0) addTo(step_.rankState().netRows, rows.net);
  }

 protected:
  // Calls `use` with the channel between `peer`'s tokens and our experts.
  template <class Local, class Relayed, class Use>
  __device__ __forceinline__ auto atExperts(int peer, Use use) const {
    if (!isRemote(step_, peer)) return use(Local(step_));
    return hasRelays() ? use(Relayed(step_)) : use(LinkRings(step_, LinkEnd::kExperts));
  }

  // The same between our tokens and `peer`'s experts. A relay at the far end makes no difference here.
  template <class Local, class Use>
  __device__ __forceinline__ auto atTokens(int peer, Use use) const {
    return isRemote(step_, peer) ? use(LinkRings(step_, LinkEnd::kTokens)) : use(Local(step_));
  }

  const StepContext& step_;

 private:
  // The index under which we write to `peer`. The proxy's outbox has a box for each remote rank instead.
  __device__ int boxAt(int peer) const { return isRemote(step_, peer) ? peer : step_.rank(); }
};

}  // namespace epccl::gpu
