#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "engine/allocator.h"

namespace epccl::health {

enum class PeerState : uint32_t { kPresent, kFailed, kAborted, kDestroyed, kDied };

// Who is still there, in host memory that the ranks of a machine share. Each rank holds a robust mutex, which
// the kernel marks when its holder ends. Unlike a socket, it is not kept open by a forked child; unlike a
// heartbeat, it never takes a slow or stopped rank for a dead one.
class LivenessTable {
 public:
  static size_t bytesFor(int ranks);

  // `memory` starts zeroed.
  LivenessTable(std::unique_ptr<Memory> memory, int rank) : memory_(std::move(memory)), rank_(rank) {}

  // On one thread, which lives as long as the rank. All ranks lock before any calls stateOf().
  void lockOwnEntry();
  void unlockOwnEntry();

  // Before unlockOwnEntry(), and once at most but for an earlier kFailed, whose reason then stays. `reason`
  // is how the rank had failed, if it had.
  void announce(PeerState state, std::string_view reason);

  PeerState stateOf(int peer);
  [[nodiscard]] std::string reasonOf(int peer) const;  // once it is no longer present

 private:
  struct Entry;
  [[nodiscard]] Entry& entry(int rank) const;

  std::unique_ptr<Memory> memory_;
  int rank_;
};

}  // namespace epccl::health
