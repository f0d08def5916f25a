// Where signals lie (protocol/signal.h), and those that the blocks of one rank give each other. Signals
// between ranks go through a channel.
#pragma once

#include "gpu/step/context.cuh"

namespace epccl::gpu {

// One signal of one rank, in a word.
struct SignalAddress {
  static constexpr uint32_t kPeerShift = 21;
  static constexpr uint32_t kNobody = ~0U;

  __device__ static SignalAddress of(int peer, uint32_t offset) {
    return {static_cast<uint32_t>(peer) << kPeerShift | offset / uint32_t{sizeof(uint64_t)}};
  }
  __device__ int peer() const { return static_cast<int>(bits >> kPeerShift); }
  __device__ uint32_t offset() const {
    return (bits & ((1U << kPeerShift) - 1)) * uint32_t{sizeof(uint64_t)};
  }
  __device__ bool exists() const { return bits != kNobody; }

  uint32_t bits;
};

// A ready signal that waits for its data.
struct PendingSignal {
  __device__ static PendingSignal none() { return {{SignalAddress::kNobody}, 0}; }

  SignalAddress to;
  uint32_t value;
};

__device__ __forceinline__ uint64_t* ownSignal(const StepContext& step, uint32_t offset) {
  return reinterpret_cast<uint64_t*>(step.own() + offset);
}

__device__ __forceinline__ bool isCurrent(const StepContext& step, uint64_t word) {
  return stepOf(word) == step.number();
}

// Relaxed: whoever posts about data fences first.
__device__ __forceinline__ void postToSelf(const StepContext& step, uint32_t offset, uint32_t value) {
  storeRelaxed(ownSignal(step, offset), signalWord(step.number(), value));
}

}  // namespace epccl::gpu
