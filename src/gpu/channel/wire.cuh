// How a signal and a load cross to a peer's memory. Every channel uses the one Wire.
#pragma once

#include <type_traits>

#include "gpu/step/signals.cuh"

namespace epccl::gpu {

// NVLink or PCIe, as they are.
struct DirectWire {
  static constexpr bool kOwnRowsAreNear = true;

  // Relaxed: whoever posts about data fences first.
  __device__ static void post(const StepContext& step, int peer, uint32_t offset, uint32_t value) {
    storeRelaxed(reinterpret_cast<uint64_t*>(step.workspaceOf(peer) + offset),
                 signalWord(step.number(), value));
  }

  // One of our own signals. peek() suits words that are their own message, and several can be in flight.
  __device__ static uint64_t peek(const StepContext& step, uint32_t offset) {
    return loadRelaxed(ownSignal(step, offset));
  }
  __device__ static uint64_t acquire(const StepContext& step, uint32_t offset) {
    return loadAcquire(ownSignal(step, offset));
  }

  // A load, from when it starts until the whole warp may use what it brought.
  struct Load {
    __device__ void start(bool /*fromPeer*/) {}
    __device__ void finish() const {}
  };
};

// For benchmarks on one GPU: every signal takes kLinkDelayNs, and every load from a peer twice that. Neither
// stalls its issuer. A signal is followed by the time before which readers pretend that it has not arrived.
struct DelayedWire {
  static constexpr bool kOwnRowsAreNear = false;

  __device__ static void post(const StepContext& step, int peer, uint32_t offset, uint32_t value) {
    storeRelaxedPair(reinterpret_cast<uint64_t*>(step.workspaceOf(peer) + offset),
                     signalWord(step.number(), value), nanoseconds() + kLinkDelayNs);
  }

  __device__ static uint64_t peek(const StepContext& step, uint32_t offset) {
    return whenDue(step, offset, DirectWire::peek(step, offset));
  }
  __device__ static uint64_t acquire(const StepContext& step, uint32_t offset) {
    return whenDue(step, offset, DirectWire::acquire(step, offset));
  }

  struct Load {
    __device__ void start(bool fromPeer) { due = fromPeer ? nanoseconds() + 2 * uint64_t{kLinkDelayNs} : 0; }
    __device__ void finish() const {
      while (nanoseconds() < due) relax();
      __syncwarp();
    }

    uint64_t due;
  };

 private:
  __device__ static uint64_t whenDue(const StepContext& step, uint32_t offset, uint64_t word) {
    const bool isEarly = isCurrent(step, word) && loadRelaxed(ownSignal(step, offset) + 1) > nanoseconds();
    return isEarly ? expiredWord(step.number()) : word;
  }
};

using Wire = std::conditional_t<kLinkDelayNs == 0, DirectWire, DelayedWire>;

}  // namespace epccl::gpu
