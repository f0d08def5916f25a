// A wait without progress, which first spins, then sleeps, and at last times out.
#pragma once

#include <chrono>

#include "cpu/step/peers.h"

namespace epccl::cpu {

class SpinTimeout {
 public:
  // Pauses briefly. False, without a pause, once the wait has lasted too long for spinning.
  bool spin(const Peers& peers);
  // Follows a spin() that was false. The wait may last `timeOuts` times the communicator's time-out.
  void sleep(const Peers& peers, int timeOuts);

  // One more round should come between the sleep() that sets this and giving up, since this thread may have
  // been the slow one.
  bool isOver() const { return isOver_; }
  int64_t nanoseconds() const { return lasted_.count(); }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point began_;  // zero if it has not
  std::chrono::nanoseconds lasted_{};
  bool isOver_ = false;
};

}  // namespace epccl::cpu
