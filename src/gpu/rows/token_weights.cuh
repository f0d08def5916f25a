// EPCCL_TOKEN_WEIGHTS in a staged combine: how the weights reach the experts before these add anything.
//
// A few travel as signals, where a dispatch has its counts. More, and those for other nodes, lead the ring
// that carries their rank's sums to the same peer, which copies them into its plan. A source's header says
// how many. So the items of a ring are its `lead`, and then the sums.
#pragma once

#include "gpu/channel/cursors.cuh"
#include "gpu/rows/combine_rows.cuh"
#include "gpu/step/step.cuh"

namespace epccl::gpu {

class TokenWeights {
 public:
  // The block's last warps send the leads, and the very last read them and the headers.
  static constexpr int kLeadSenders = 3;
  static constexpr int kLeadReaders = 4;
  static constexpr int kFirstWarp = kBlockWarps - kLeadSenders - kLeadReaders;

  __device__ TokenWeights(const CombineChannel& channel, const CombineCall& call, const CombineRows& rows)
      : step_(channel.step()), channel_(channel), call_(call), rows_(rows) {}

  enum class Outcome : uint8_t { kStop, kGoOn, kHasHeaders };

  // All threads. `half` is what remains to be done. Where the headers are needed first,
  // `learnHeaders(readers)` gives each one's count to CombineRows::takeLead(). `cursorsOf(worker)` gives a
  // warp's PeerCursors.
  template <class LearnHeaders, class CursorsOf>
  __device__ __forceinline__ Outcome exchange(Half half, LearnHeaders learnHeaders,
                                              CursorsOf cursorsOf) const {
    if (!rows_.takesTokenWeights()) return Outcome::kGoOn;
    if (half != Half::kSecond) postSignals();
    // With masking, a wait for weights could not end before the headers have shown who is absent.
    const auto usesRing = [&](int peer) {
      return rows_.leadTokensTo(peer) != 0 || !rows_.fitSignals(rows_.pairsFrom(peer));
    };
    if (!masksRanks(step_) && !spansNodes(step_) && mostOfPeers(step_, usesRing) == 0) return Outcome::kGoOn;

    const int warp = warpId() - kFirstWarp;
    if (warp >= 0 && warp < kLeadSenders) {
      sendLeads(half, cursorsOf(Worker::of(warp, kLeadSenders)));
    } else if (warp >= 0 && half != Half::kFirst) {
      const Readers readers{warp - kLeadSenders, kLeadReaders};
      if (learnHeaders(readers)) readLeads(cursorsOf(Worker::of(readers.warp, kLeadReaders)));
    }
    if (blockGaveUp(step_)) return Outcome::kStop;
    const bool readsLeads = mostOfPeers(step_, [&](int source) { return rows_.leadSlotsFrom(source); }) != 0;
    return !readsLeads || meetAllBlocks(step_) ? Outcome::kHasHeaders : Outcome::kStop;
  }

 private:
  // One for each of the source's slots.
  struct alignas(8) Entry {
    int32_t index;  // among the source's slots in the reader's plan; -1 if the slot goes elsewhere
    float weight;
  };
  static_assert(sizeof(Entry) == CombineRows::kLeadEntryBytes);

  __device__ uint32_t slots() const { return step_.state().plan.tokens * rows_.topk(); }
  __device__ uint32_t recordEntries() const { return step_.tiling().recordBytes / uint32_t{sizeof(Entry)}; }
  __device__ int32_t indexOf(uint32_t slot, const SlotRoute& route) const {
    return route.pairIndex * rows_.topk() + slot % rows_.byTopk();
  }

  __device__ __forceinline__ void postSignals() const {
#pragma unroll 1
    for (uint32_t slot = (gridDim.x - 1 - blockIdx.x) * kBlockThreads + threadIdx.x; slot < slots();
         slot += gridDim.x * kBlockThreads) {
      const SlotRoute route = call_.plan.routes[slot];
      const float weight = call_.in.tokenWeights[slot];
      if (route.target == kUnrouted || rows_.leadTokensTo(rankOf(route.target)) != 0) continue;
      channel_.postCount(rankOf(route.target), indexOf(slot, route), __float_as_uint(weight));
    }
  }

  __device__ __forceinline__ void sendLeads(Half half, const PeerCursors& cursors) const {
    cursors.drain(
        step_, false, [&](int peer) { return firstStaged(half, channel_.depth(peer)); },
        [&](int peer) { return endStaged(half, channel_.depth(peer), rows_.leadTo(peer)); },
        [&](int peer, uint32_t item) { return channel_.reserve(peer, item); },
        [&](uint32_t lanes, int peer, uint32_t item) {
          forEachLane(lanes, [&](int lane) { fill(fromLane(peer, lane), fromLane(item, lane)); });
          __syncwarp();
          fenceSystem();  // orders the warp's stores to the rings before the signals
          if ((lanes >> laneId() & 1) != 0) channel_.post(channel_.commit(peer, item));
        });
  }

  __device__ __forceinline__ void fill(int peer, uint32_t item) const {
    auto* entries = reinterpret_cast<Entry*>(channel_.outbound(peer, item));
    const uint32_t first = item * recordEntries();
#pragma unroll 4
    for (uint32_t entry = laneId(); entry < min(recordEntries(), slots() - first); entry += kLanes) {
      const SlotRoute route = call_.plan.routes[first + entry];
      entries[entry] = {rankOf(route.target) == peer ? indexOf(first + entry, route) : -1,
                        call_.in.tokenWeights[first + entry]};
    }
  }

  __device__ __forceinline__ void readLeads(const PeerCursors& cursors) const {
    cursors.drain(
        step_, true, FromTheStart{}, [&](int source) { return rows_.leadFrom(source); },
        [&](int source, uint32_t item) { return channel_.poll(source, item); },
        [&](uint32_t lanes, int source, uint32_t item) {
          Wire::Load load;
          load.start(true);
          forEachLane(lanes, [&](int lane) { keep(fromLane(source, lane), fromLane(item, lane)); });
          load.finish();
          __syncwarp();  // every lane has stored what it loaded, so the peer can no longer change it
          if ((lanes >> laneId() & 1) != 0) channel_.post(channel_.release(source, item), item);
        });
  }

  // A rank that has been evicted, and does not know yet, may find anything in a ring.
  __device__ __forceinline__ void keep(int source, uint32_t item) const {
    const auto* entries = reinterpret_cast<const Entry*>(channel_.inbound(source, item));
    const uint32_t count = min(recordEntries(), rows_.leadSlotsFrom(source) - item * recordEntries());
    const int32_t first = min(rows_.firstPairOf(source), call_.plan.maxRecvTokens);
    const uint32_t room =
        (min(rows_.firstPairOf(source + 1), call_.plan.maxRecvTokens) - first) * rows_.topk();
    float* weights = call_.plan.recvWeights + first * rows_.topk();
#pragma unroll 4
    for (uint32_t entry = laneId(); entry < count; entry += kLanes) {
      const Entry found = entries[entry];
      if (static_cast<uint32_t>(found.index) < room) weights[found.index] = found.weight;
    }
  }

  const StepContext& step_;
  const CombineChannel& channel_;
  const CombineCall& call_;
  const CombineRows& rows_;
};

}  // namespace epccl::gpu
