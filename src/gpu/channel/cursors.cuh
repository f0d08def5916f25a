// One warp's share of the items that pass between this rank and every peer. Each lane follows one peer,
// so the warp polls them all at once and never waits for one while another could be served; that is what
// lets ranks with different numbers of blocks work together without deadlock.
#pragma once

#include "gpu/step/timeout.cuh"

namespace epccl::gpu {

// For PeerCursors::drain().
struct FromTheStart {
  __device__ uint32_t operator()(int /*peer*/) const { return 0; }
};
struct BlamesThePeer {
  __device__ int operator()(int peer) const { return peer; }
};

// A peer's items are dealt to the workers one by one, or a whole row at a time.
struct PeerCursors {
  Worker worker;
  uint32_t* next;  // this warp's [perWarp(max(R, reach))], in shared memory
  bool wholeRows;
  // The items that the warp follows at once, unless there are more peers; a multiple of kLanes. Each may be
  // served before the others. Only a kernel with kCounters can have more than one a lane.
  int reach = kLanes;

  EPCCL_HD static int perWarp(int ranks) { return roundUp<uint32_t>(ranks, kLanes); }

  // A peer's items are those from `first(peer)` to `end(peer)`, and `isDue(peer, item)` is whether one can be
  // served. The whole warp then calls `serve(lanes, peer, item)`, with the lanes whose item it is. The items
  // of an evicted peer are dropped, which spoils the call's output if they are `needed`. After each
  // isDue() that is false, `blame(peer)` says who is awaited.
  template <class First, class End, class IsDue, class Serve, class Blame = BlamesThePeer>
  __device__ __forceinline__ void drain(const StepContext& step, bool needed, First first, End end,
                                        IsDue isDue, Serve serve, Blame blame = {}) const {
    const Divisor& ranks = step.byRanks();
    const uint32_t lanesPerPeer = max(1U, reach / ranks);
    // With no more peers than lanes the loops over cursors vanish, and a lane's stays in a register.
    const bool hasPasses = step.has(kWide) || step.has(kCounters);
    const uint32_t passes = hasPasses ? perWarp(max(step.ranks(), reach)) / kLanes : 1;
    uint32_t only = 0;
    const uint32_t run = wholeRows ? step.byTiles().value() : 1;
#pragma unroll 1
    for (uint32_t pass = 0; pass < passes; ++pass) {
      const uint32_t cursor = pass * kLanes + laneId();
      // Each peer's first items go to different blocks, and to a different warp of them.
      const uint32_t peer = cursor % ranks;
      const uint32_t shift = peer * worker.warps / ranks * gridDim.x + peer * gridDim.x / ranks;
      const uint32_t unit =
          worker.index - shift + (cursor / ranks + (worker.index < shift ? 1 : 0)) * worker.count;
      only = cursor / ranks < lanesPerPeer ? first(peer) + unit * run : ~0U;
      if (hasPasses) next[cursor] = only;
    }
    const uint32_t skipped = (worker.count * lanesPerPeer - 1) * run;
    for (SpinTimeout timeout;;) {
      int awaited = -1;
      bool served = false;
#pragma unroll 1
      for (uint32_t pass = 0; pass < passes; ++pass) {
        const uint32_t cursor = pass * kLanes + laneId();
        const int peer = cursor % ranks;
        const uint32_t item = hasPasses ? next[cursor] : only;
        uint32_t items = end(peer);
        if (item < items && isEvicted(step, peer)) {
          if (needed) noteLoss(step, peer);
          items = 0;
        }
        const bool due = item < items && isDue(peer, item);
        const bool endsRun = !wholeRows || (item + 1) % step.byTiles() == 0;
        const uint32_t following = !due ? item : item + 1 + (endsRun ? skipped : 0);
        if (following < items) awaited = blame(peer);
        const uint32_t lanes = ballot(due);
        if (lanes == 0) continue;
        only = following;
        if (hasPasses) next[cursor] = following;
        served = true;
        __syncwarp();  // what one lane acquired now holds for all
        serve(lanes, peer, item);
      }
      const uint32_t late = ballot(awaited >= 0);
      if (late == 0) return;
      if (served) {
        timeout.renew();
      } else if (timeout.runsOut(step, late, awaited)) {
        return;
      }
    }
  }
};

}  // namespace epccl::gpu
