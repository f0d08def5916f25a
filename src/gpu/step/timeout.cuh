// Waiting for other ranks, with an end.
#pragma once

#include "gpu/step/eviction.cuh"
#include "gpu/step/signals.cuh"

namespace epccl::gpu {

// Bounds one warp's wait for other ranks or blocks.
class SpinTimeout {
 public:
  // The whole warp, after a fruitless poll; `late` are the lanes still waiting, each for its `peer`.
  __device__ bool runsOut(const StepContext& step, uint32_t late, int peer) {
    relax();
    if (++polls_ % kPollsPerCheck != 0) [[likely]]
      return false;
    since_ = check(step, late, peer, since_);
    return since_ == 0;
  }

  __device__ void renew() { since_ = 0; }

 private:
  static constexpr uint32_t kPollsPerCheck = 512;  // a check reads host memory

  // Returns when the wait began, or 0 to stop.
  __device__ __noinline__ static uint64_t check(const StepContext step, uint32_t late, int peer,
                                                uint64_t since) {
    const uint64_t now = fromLane(nanoseconds(), 0) | 1;
    if (since == 0 || since > now) return now;  // the driver may set the clock back
    return ballot(laneId() == firstLane(late) && mustStop(step, peer, now - since)) != 0 ? 0 : since;
  }

  // One thread.
  __device__ static bool mustStop(const StepContext& step, int peer, uint64_t waited) {
    StatusBlock* status = step.comm().status;
    if (const uint64_t request = loadRelaxed(&status->request); request != 0) serveHost(step, request);
    // With masking, the first time-out decides who takes part in the call.
    const uint64_t timeout = loadRelaxed(&status->timeoutNs);
    const bool isOverdue = (masksRanks(step) ? waited / 2 : waited) > timeout;
    if (failIfEvicted(step)) return true;
    if (loadRelaxed(&step.rankState().failed) != 0) {
      giveUp(step);
    } else if (loadRelaxed(&status->aborted) != 0) {
      failStep(step, FaultKind::kAborted, step.rank());
    } else if (isOverdue) {
      failStep(step, FaultKind::kTimeout, peer < 0 ? peer : firstAbsentOr(step, peer),
               static_cast<int64_t>(waited));
    }
    return gaveUp(step);
  }

  // CUDA may hold the watchdog's copies up behind this kernel, which then reads and writes for it.
  __device__ static void serveHost(const StepContext& step, uint64_t packed) {
    HostRequest request;
    memcpy(&request, &packed, sizeof request);
    auto* word = reinterpret_cast<uint32_t*>(step.workspaceOf(request.rank) + request.offset);
    if (request.evicts != 0) storeRelaxed(word, uint32_t{kMaskEvicted});
    storeRelaxed(&step.comm().status->answer, signalWord(request.ticket, loadRelaxed(word)));
  }

  // A peer that never joined the call holds up innocent ones too, so it takes the blame.
  __device__ static int firstAbsentOr(const StepContext& step, int awaited) {
#pragma unroll 1
    for (int peer = 0; peer < step.ranks(); ++peer) {
      const uint64_t* word = ownSignal(step, step.map().header(step.number(), peer, kFieldOperation));
      if (!isCurrent(step, loadRelaxed(word)) && !isEvicted(step, peer)) return peer;
    }
    return awaited;
  }

  uint64_t since_ = 0;
  uint32_t polls_ = 0;
};

// Until `arrived()` has held on every lane that `waits`, or its peer has been evicted; false if the call
// must stop instead. What any lane acquired is then ordered before what all lanes do next.
template <class Arrived>
__device__ __forceinline__ bool await(const StepContext& step, bool waits, int peer, Arrived arrived) {
  for (SpinTimeout timeout;;) {
    waits = waits && !arrived() && !isEvicted(step, peer);
    const uint32_t late = ballot(waits);
    if (late == 0) break;
    if (timeout.runsOut(step, late, peer)) return false;
  }
  __syncwarp();
  return true;
}

}  // namespace epccl::gpu
