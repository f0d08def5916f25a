// Waiting for other ranks, with an end.
#pragma once

#include "gpu/step/eviction.cuh"
#include "gpu/step/signals.cuh"

namespace epccl::gpu {

// Bounds one warp's wait for other ranks or blocks. With masking the host ends it, by evicting or failing.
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
    const uint64_t waited = now - since;
    const bool leads = laneId() == firstLane(late);
    const bool isOverdue = ballot(leads && waited > loadRelaxed(&step.comm().status->timeoutNs)) != 0;
    if (waited > Waits::kLeastNs && (late >> laneId() & 1) != 0) tellHost(step, peer, isOverdue);
    return ballot(leads && mustStop(step, peer, waited, isOverdue)) != 0 ? 0 : since;
  }

  __device__ static void tellHost(const StepContext& step, int peer, bool isOverdue) {
    Waits& waits = step.comm().status->waits;
    Waits::Marks& marks = waits.of(peer == step.rank() ? -1 : peer);
    storeRelaxed(&marks.awaited, 1U);
    if (!isOverdue) return;
    storeRelaxed(&waits.call, signalWord(step.number(), static_cast<uint32_t>(step.call().named())));
    storeRelaxed(&marks.overdue, 1U);
  }

  // One thread.
  __device__ static bool mustStop(const StepContext& step, int peer, uint64_t waited, bool isOverdue) {
    StatusBlock* status = step.comm().status;
    if (const uint64_t request = loadRelaxed(&status->request); request != 0) serveHost(step, request);
    if (failIfEvicted(step)) return true;
    if (loadRelaxed(&step.rankState().failed) != 0) {
      giveUp(step);
    } else if (loadRelaxed(&status->aborted) != 0) {
      failStep(step, FaultKind::kAborted, step.rank());
    } else if (isOverdue && !masksRanks(step)) {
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
    if (request.access != HostRequest::Access::kRead) {
      storeRelaxed<uint32_t>(word,
                             request.access == HostRequest::Access::kEvict ? kMaskEvicted : step.rank() + 1);
      fenceSystem();  // the host goes on to its next request once it has the answer
    }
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
