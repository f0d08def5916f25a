// One warp's share of some items, of which it follows up to kLanes at once and takes them as they become
// ready.
#pragma once

#include "gpu/step/timeout.cuh"

namespace epccl::gpu {

class ItemWindow {
 public:
  // All workers together follow about `reach` items. A sweep looks at each, so more than can be ready only
  // delay it.
  __device__ ItemWindow(Worker worker, uint32_t items, uint32_t reach)
      : stride_(min<uint32_t>(ceilDiv(reach, worker.count), kLanes) * worker.count),
        items_(items),
        item_(laneId() * worker.count < stride_ ? worker.index + laneId() * worker.count : items) {}

  // The whole warp: an item for which `awaitedPeer(item)` is -1. Once there are no more, or the call must
  // stop, it is beyond them all.
  template <class AwaitedPeer>
  __device__ __forceinline__ uint32_t next(const StepContext& step, AwaitedPeer awaitedPeer) {
    int awaited = -1;
    for (SpinTimeout timeout;;) {
      while (unseen_ != 0) {
        const int lane = firstLane(unseen_);
        unseen_ &= unseen_ - 1;
        const uint32_t item = fromLane(item_, lane);
        const int peer = awaitedPeer(item);
        if (laneId() == lane) awaited = peer;
        if (peer >= 0) continue;
        if (laneId() == lane) item_ += stride_;
        return item;
      }
      const uint32_t late = ballot(awaited >= 0);
      unseen_ = ballot(item_ < items_);
      if (unseen_ == 0 || (late != 0 && timeout.runsOut(step, late, awaited))) return items_;
    }
  }

 private:
  uint32_t stride_;
  uint32_t items_;
  uint32_t item_;        // this lane's
  uint32_t unseen_ = 0;  // the lanes that this sweep has yet to look at
};

}  // namespace epccl::gpu
