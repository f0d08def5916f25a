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

  // The whole warp has pushed `bytes` of a strip, which has a `stamp` for the wire's use.
  __device__ static void notePush(const StepContext& /*step*/, int /*peer*/, uint32_t /*bytes*/,
                                  void* /*stamp*/, uint32_t /*tag*/) {}
  __device__ static bool isPushDue(const void* /*stamp*/, uint32_t /*tag*/) { return true; }

  // A load, from when it starts until the whole warp may use what it brought.
  struct Load {
    __device__ void start(bool /*fromPeer*/) {}
    __device__ void start(const StepContext& /*step*/, int /*peer*/, uint32_t /*bytes*/) {}
    __device__ void finish() const {}
  };
};

// For benchmarks on one GPU: every signal takes kLinkDelayNs, and every load from a peer twice that. Neither
// stalls its issuer. A signal is followed by the time before which readers pretend that it has not arrived.
// The rows of the kernels for small batches also queue at the ports of both ranks.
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

  __device__ static void notePush(const StepContext& step, int peer, uint32_t bytes, void* stamp,
                                  uint32_t tag) {
    if (laneId() != 0) return;
    const uint64_t due = crossed(step, step.rank(), peer, bytes) + (peer != step.rank() ? kLinkDelayNs : 0);
    storeWord(stamp, make_uint2(static_cast<uint32_t>(due), tag));
  }
  __device__ static bool isPushDue(const void* stamp, uint32_t tag) {
    constexpr uint32_t kLongestQueueNs = 10'000'000;  // a time that seems further ahead has long passed
    const uint2 due = loadWord(stamp);
    return hasTag(due.y, tag) && due.x - static_cast<uint32_t>(nanoseconds()) > kLongestQueueNs;
  }

  struct Load {
    __device__ void start(bool fromPeer) { due = fromPeer ? nanoseconds() + 2 * uint64_t{kLinkDelayNs} : 0; }
    // Each lane for itself; with no bytes it loads nothing.
    __device__ void start(const StepContext& step, int peer, uint32_t bytes) {
      const bool crosses =
          bytes != 0 && peer != step.rank() && step.workspaceOf(peer) != step.comm().proxySignals;
      due = crosses ? crossed(step, peer, step.rank(), bytes) + 2 * uint64_t{kLinkDelayNs} : 0;
    }
    __device__ void finish() const {
      while (nanoseconds() < due) relax();
      __syncwarp();
    }

    uint64_t due;
  };

 private:
  static constexpr uint64_t kPortBytesPerNs = 368;  // what an H100's NVLink carries each way
  static constexpr int kTickShift = 4;              // a port's clock counts sixteenths of a nanosecond

  // Queues the bytes at both ports, and says when they will have passed.
  __device__ static uint64_t crossed(const StepContext& step, int from, int to, uint32_t bytes) {
    const uint64_t now = nanoseconds();
    if (from == to) return now;
    const uint64_t ticks = (uint64_t{bytes} << kTickShift) / kPortBytesPerNs;
    const auto queueAt = [&](uint64_t& busyUntil) {
      atomicMax(reinterpret_cast<unsigned long long*>(&busyUntil), now << kTickShift);
      return addTo(busyUntil, ticks) + ticks - (now << kTickShift);
    };
    const uint64_t sent = queueAt(step.rankStateOf(from).portsBusyUntil[0]);
    return now + (max(sent, queueAt(step.rankStateOf(to).portsBusyUntil[1])) >> kTickShift);
  }

  __device__ static uint64_t whenDue(const StepContext& step, uint32_t offset, uint64_t word) {
    const bool isEarly = isCurrent(step, word) && loadRelaxed(ownSignal(step, offset) + 1) > nanoseconds();
    return isEarly ? expiredWord(step.number()) : word;
  }
};

using Wire = std::conditional_t<kLinkDelayNs == 0, DirectWire, DelayedWire>;

}  // namespace epccl::gpu
