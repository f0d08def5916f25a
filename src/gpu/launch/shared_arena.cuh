// Hands out a block's shared memory from the front, on the host.
#pragma once

#include "gpu/device/block.cuh"
#include "gpu/runtime/check.h"
#include "protocol/portable.h"

namespace epccl::gpu {

class SharedArena {
 public:
  static constexpr uint32_t kStageAlignment = 128;
  static constexpr uint32_t kStateBytes = 128;  // at the very front, for the StepState

  explicit SharedArena(uint32_t bytes) : bytes_(bytes) {}

  template <class T>
  void place(SharedArray<T>& array, size_t count, uint32_t alignment = 16) {
    array.offset = roundUp(used_, alignment);
    used_ = array.offset + static_cast<uint32_t>(count * sizeof(T));
  }

  // How many more things of this size fit; at least one must.
  uint32_t room(uint32_t thingBytes) const {
    if (used_ + thingBytes > bytes_) {
      check(cudaErrorLaunchOutOfResources, "fitting this many ranks and experts into shared memory");
    }
    return (bytes_ - used_) / thingBytes;
  }

  // Up to `most` stages for TMA to fill, out of what is left. Says how many.
  uint32_t placeStages(SharedArray<std::byte>& stages, uint32_t stageBytes, uint32_t most) {
    place(stages, 0, kStageAlignment);
    const uint32_t count = min(most, room(stageBytes));
    place(stages, size_t{count} * stageBytes, kStageAlignment);
    return count;
  }

  uint32_t used() const { return used_; }

 private:
  uint32_t bytes_;
  uint32_t used_ = kStateBytes;
};

}  // namespace epccl::gpu
