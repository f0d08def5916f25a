// A wait without progress, which first spins, then sleeps, and at last times out.
#pragma once

#include <chrono>

#include "cpu/step/peers.h"

namespace epccl::cpu {

class SpinTimeout {
 public:
  explicit SpinTimeout(const RunningCall& call) : call_(&call) {}

  // Pauses briefly. False, without a pause, once the wait has lasted too long for spinning.
  bool spin();
  void sleep();  // follows a spin() that was false
  void tellHost(int awaited) const {
    if (static_cast<uint64_t>(nanoseconds()) > Waits::kLeastNs) mark(awaited);
  }

  // One more round should come between the sleep() that sets this and giving up, since this thread may have
  // been the slow one.
  bool isOver() const { return isOver_; }
  int64_t nanoseconds() const { return lasted_.count(); }

 private:
  using Clock = std::chrono::steady_clock;

  void mark(int awaited) const;

  const RunningCall* call_;
  Clock::time_point began_;  // zero if it has not
  std::chrono::nanoseconds lasted_{};
  bool isOver_ = false;
};

}  // namespace epccl::cpu
