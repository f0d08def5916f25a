#pragma once

#include <atomic>
#include <chrono>
#include <string_view>

namespace epccl {

// When a wait must end: after some time, or as soon as another thread raises the abort flag.
class Deadline {
 public:
  using Clock = std::chrono::steady_clock;

  // Any number will do, as it may come from a peer: NaN counts as 0. `abort`, if given, must outlive the
  // deadline.
  static Deadline after(double seconds, const std::atomic<bool>* abort = nullptr);

  [[nodiscard]] bool aborted() const { return abort_ != nullptr && abort_->load(std::memory_order_relaxed); }
  [[nodiscard]] bool expired() const { return aborted() || Clock::now() >= end_; }

  // A time-out for poll(): what is left, but short enough to notice an abort. Call it in a loop.
  [[nodiscard]] int pollMilliseconds() const;

  // Once expired, throws ncclRemoteError: "timed out after 5 s while <doing>" or "aborted while <doing>".
  void check(std::string_view doing) const;

  // Waits for poll() events on a descriptor, or for its failure; false if the deadline came first.
  [[nodiscard]] bool waitFor(int fd, short events) const;

 private:
  Deadline(double seconds, const std::atomic<bool>* abort);

  double seconds_;
  Clock::time_point end_;
  const std::atomic<bool>* abort_;
};

}  // namespace epccl
