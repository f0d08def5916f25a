// Step numbers and tags come round again, so a rank goes through its signals (protocol/signal.h) and the tags
// in its inbox (protocol/inbox.h), and clears the old ones. The swaps lose to a peer that writes at the same
// time.
#pragma once

#include "gpu/step/signals.cuh"

namespace epccl::gpu {

// One step does the work of so many, which keeps this code and its cache misses out of the others.
inline constexpr uint32_t kStepsPerScrub = 16;

inline __device__ __noinline__ void scrubForAll(const StepContext step) {
  static_assert(kScrubbedPerStep == kLanes && kInboxScrubSteps % kStepsPerScrub == 0);
  const uint32_t number = step.number();
#pragma unroll 1
  for (uint32_t turn = blockIdx.x; turn < kStepsPerScrub; turn += gridDim.x) {
    const uint32_t round = ((number + turn) & INT32_MAX) % step.params().scrubRounds;
    uint64_t* word = ownSignal(step, WorkspaceMap::signal(round * kLanes + laneId()));
    const uint64_t seen = loadRelaxed(word);
    if (isAncient(seen, number)) swapIfEqual(word, seen, expiredWord(number));
  }
  const InboxMap& inbox = step.map().inbox;
  const uint32_t each = inbox.tags() / kInboxScrubSteps + 1;
  const uint32_t first = number % kInboxScrubSteps * each;
#pragma unroll 1
  for (uint32_t index = first + (gridDim.x - 1 - blockIdx.x) * kLanes + laneId();
       index < min(first + kStepsPerScrub * each, inbox.tags()); index += gridDim.x * kLanes) {
    auto* tag = reinterpret_cast<uint32_t*>(step.own() + inbox.offset + inbox.tagAt(index));
    const uint32_t seen = loadRelaxed(tag);
    if (isSpent(seen, number)) swapIfEqual(tag, seen, 0U);
  }
}

// One warp of every block, in each step.
__device__ __forceinline__ void scrub(const StepContext& step) {
  if (step.number() % kStepsPerScrub == 0) scrubForAll(step);
}

}  // namespace epccl::gpu
