// Who has joined a call, and when. One warp of block 0 finds out, if the caller wants waiting times or
// masking is on. It watches all peers at once, or a late one would make those after it look late too.
#pragma once

#include "gpu/step/timeout.cuh"

namespace epccl::gpu {

// Where every block reads whether `peer` takes part in this step. Its value is 0 if not.
__device__ __forceinline__ uint32_t verdictOn(const StepContext& step, int peer) {
  return step.map().header(step.number(), peer, kFieldVerdict);
}

// The whole warp.
__device__ __forceinline__ bool awaitVerdicts(const StepContext& step) {
  for (int first = 0; masksRanks(step) && first < step.ranks(); first += kLanes) {
    const int peer = first + laneId();
    const auto isGiven = [&] { return isCurrent(step, loadAcquire(ownSignal(step, verdictOn(step, peer)))); };
    if (!await(step, peer < step.ranks(), -1, isGiven)) return false;
  }
  return true;
}

// After awaitVerdicts().
__device__ __forceinline__ bool isAbsent(const StepContext& step, int peer) {
  return masksRanks(step) && valueOf(loadRelaxed(ownSignal(step, verdictOn(step, peer)))) == 0;
}

// One warp of block 0. `isLeftOut(peer)` is asked by lane peer % kLanes.
template <class Channel, class IsLeftOut>
__device__ __forceinline__ bool giveVerdicts(const Channel& channel, IsLeftOut isLeftOut,
                                             bool fences = true) {
  const StepContext& step = channel.step();
  // A rank that slept through its own eviction finds everyone absent, and must evict nobody.
  if (ballot(laneId() == 0 && failIfEvicted(step)) != 0) return false;
  bool leavesOut = false;
  for (int peer = laneId(); peer < step.ranks(); peer += kLanes) {
    if (!isLeftOut(peer)) continue;
    leavesOut = true;
    storeRelaxed<int32_t>(maskOf(step, peer), kMaskEvicted);
    channel.evict(peer);
  }
  __syncwarp();
  if (ballot(leavesOut && fences) != 0)
    fenceSystem();  // the evicted can tell before we reuse anything that they may read
  for (int peer = laneId(); peer < step.ranks(); peer += kLanes)
    postToSelf(step, verdictOn(step, peer), isLeftOut(peer) ? 0 : 1);
  return true;
}

template <class Channel>
class Membership {
 public:
  struct Attendance {
    bool mayGoOn;
    uint32_t absent;  // bit i: peer i * kLanes + lane

    __device__ bool lacks(int peer) const { return (absent >> (peer / kLanes) & 1) != 0; }
  };

  // Until every peer has joined or is left out, adding to the caller's waiting times. `counts` follow each
  // header.
  __device__ __noinline__ static Attendance watch(const StepContext step, uint32_t counts) {
    return Membership(step, counts).run();
  }

  // With masking, every block goes by the verdicts that this leaves.
  __device__ __noinline__ static bool decide(const StepContext step, uint32_t counts) {
    const Attendance found = watch(step, counts);
    return found.mayGoOn &&
           (!masksRanks(step) || giveVerdicts(Channel(step), [&](int peer) { return found.lacks(peer); }));
  }

 private:
  __device__ Membership(const StepContext& step, uint32_t counts)
      : step_(step), channel_(step), counts_(counts) {}

  __device__ Attendance run() const {
    const uint64_t start = nanoseconds();
    const bool masks = masksRanks(step_);
    uint32_t pending = 0;  // bit i: peer i * kLanes + lane
    uint32_t absent = 0;
    for (int peer = laneId(); peer < step_.ranks(); peer += kLanes) pending |= 1U << (peer / kLanes);
    bool isFirstLook = true;
    for (SpinTimeout timeout;; isFirstLook = false) {
      const uint64_t now = nanoseconds();
      const uint64_t waited = now > start ? now - start : 0;
      for (uint32_t left = pending; left != 0; left &= left - 1) {
        const uint32_t bit = 1U << firstLane(left);
        const int peer = firstLane(left) * kLanes + laneId();
        const bool isMasked = masks && loadRelaxed(maskOf(step_, peer)) != kMaskClear;
        if (!isMasked && !hasJoined(peer)) continue;
        if (isMasked) absent |= bit;
        if (step_.call().waitNanoseconds != nullptr && peer != step_.rank() && !(isMasked && isFirstLook))
          step_.call().waitNanoseconds[peer] += static_cast<int64_t>(waited);
        pending &= ~bit;
      }
      const uint32_t late = ballot(pending != 0);
      if (late == 0) return {true, absent};
      if (timeout.runsOut(step_, late, firstLane(pending) * kLanes + laneId())) return {false, 0};
    }
  }

  // With masking, a peer that died halfway through its header must not count as present.
  __device__ bool hasJoined(int peer) const {
    const WorkspaceMap& map = step_.map();
    const uint32_t number = step_.number();
    const uint64_t operation = channel_.peek(map.header(number, peer, kFieldOperation));
    if (stepOf(operation) != number || !masksRanks(step_)) return stepOf(operation) == number;
    uint32_t stale = 0;
#pragma unroll
    for (int field = 0; field < kHeaderFields; ++field)
      stale |= stepOf(channel_.peek(map.header(number, peer, field))) ^ number;
    if (stale != 0) return false;
    const uint32_t* ours = step_.state().fields;
    const bool sendsOurCounts =
        valueOf(operation) == ours[kFieldOperation] &&
        valueOf(channel_.peek(map.header(number, peer, kFieldExperts))) == ours[kFieldExperts];
    // Many loads are in flight, each of only the half that holds the step.
    constexpr uint32_t kBatch = 32;
#pragma unroll 1
    for (uint32_t first = 0; first < (sendsOurCounts ? counts_ : 0); first += kBatch) {
#pragma unroll
      for (uint32_t i = 0; i < kBatch; ++i) {
        const uint64_t* count = ownSignal(step_, map.count(number, peer, min(first + i, counts_ - 1)));
        stale |= loadRelaxed(reinterpret_cast<const uint32_t*>(count) + 1) ^ number;
      }
    }
    return stale == 0;
  }

  const StepContext& step_;
  const Channel channel_;
  uint32_t counts_;
};

}  // namespace epccl::gpu
