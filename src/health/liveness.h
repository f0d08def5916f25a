#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "engine/allocator.h"

namespace epccl::health {

enum class PeerState : uint32_t { kPresent, kFailed, kAborted, kDestroyed, kDied };

// Which ranks of a node are still there. It never takes a slow or stopped rank for a dead one.
class Liveness {
 public:
  virtual ~Liveness() = default;

  // On one thread, which lives as long as the rank. All ranks enter before any calls stateOf().
  virtual void enter() {}
  virtual void leave() {}

  // Before leave(), and once at most but for an earlier kFailed, whose reason then stays. `reason` is how the
  // rank had failed, if it had.
  virtual void announce(PeerState state, std::string_view reason) = 0;

  virtual PeerState stateOf(int peer) = 0;
  [[nodiscard]] virtual std::string reasonOf(int peer) const = 0;  // once it is no longer present
};

// In host memory that the ranks of a machine share. Each rank holds a robust mutex, which the kernel marks
// when its holder ends. A forked child does not keep it.
class LivenessTable final : public Liveness {
 public:
  static size_t bytesFor(int ranks);

  // `memory` starts zeroed.
  LivenessTable(std::unique_ptr<Memory> memory, int rank) : memory_(std::move(memory)), rank_(rank) {}

  void enter() override;
  void leave() override;
  void announce(PeerState state, std::string_view reason) override;
  PeerState stateOf(int peer) override;
  [[nodiscard]] std::string reasonOf(int peer) const override;

 private:
  struct Entry;
  [[nodiscard]] Entry& entry(int rank) const;

  std::unique_ptr<Memory> memory_;
  int rank_;
};

}  // namespace epccl::health
