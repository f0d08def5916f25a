// Waiting for other ranks, with an end.
#pragma once

#include "gpu/step/step.cuh"

namespace epccl::gpu {

// Bounds one warp's wait for other ranks or blocks.
class Patience {
 public:
  // The whole warp, after a fruitless poll; `late` are the lanes still waiting, each for its `peer`.
  __device__ bool runsOut(const Block& block, uint32_t late, int peer) {
    relax();
    if (++polls_ % kPollsPerCheck != 0) [[likely]]
      return false;
    since_ = check(block, late, peer, since_);
    return since_ == 0;
  }

  __device__ void renew() { since_ = 0; }

 private:
  static constexpr uint32_t kPollsPerCheck = 512;  // a check reads host memory

  // Returns when the wait began, or 0 to stop. It takes a copy, since a Block whose address escapes could
  // no longer read its parameters as constants.
  __device__ __noinline__ static uint64_t check(const Block block, uint32_t late, int peer, uint64_t since) {
    const uint64_t now = fromLane(nanoseconds(), 0) | 1;
    if (since == 0 || since > now) return now;  // the driver may set the clock back
    return ballot(laneId() == firstLane(late) && block.mustStop(peer, now - since)) != 0 ? 0 : since;
  }

  uint64_t since_ = 0;
  uint32_t polls_ = 0;
};

// Until `arrived()` has held on every lane that `waits`, or its peer has been evicted; false if the call
// must stop instead. What any lane acquired is then ordered before what all lanes do next.
template <class Arrived>
__device__ __forceinline__ bool await(const Block& block, bool waits, int peer, Arrived arrived) {
  for (Patience patience;;) {
    waits = waits && !arrived() && !block.isEvicted(peer);
    const uint32_t late = ballot(waits);
    if (late == 0) break;
    if (patience.runsOut(block, late, peer)) return false;
  }
  __syncwarp();
  return true;
}

}  // namespace epccl::gpu
