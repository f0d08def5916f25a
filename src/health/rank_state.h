#pragma once

#include <atomic>

#include "engine/engine.h"

namespace epccl::health {

// A glance at a rank whose calls may be running, so the fields need not belong to one moment.
inline RankState readRankState(Engine& engine, std::byte* workspace) {
  RankState copy{};
  if (engine.cudaDevice() >= 0) {
    engine.allocator().copy(&copy, workspace, sizeof copy);
    return copy;
  }
  auto& live = *reinterpret_cast<RankState*>(workspace);
  copy.finished = std::atomic_ref(live.finished);
  copy.started = std::atomic_ref(live.started);
  copy.completions = std::atomic_ref(live.completions);
  copy.failed = std::atomic_ref(live.failed);
  copy.peerRows = std::atomic_ref(live.peerRows);
  copy.netRows = std::atomic_ref(live.netRows);
  return copy;
}

// The step of the first call that the rank has not finished, unless that is a second half.
inline uint32_t nextStep(const RankState& state) {
  return static_cast<uint32_t>(state.finished >> kLaunchShift) - state.completions;
}

}  // namespace epccl::health
