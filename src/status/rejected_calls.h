#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>

namespace epccl::status {

// Remembers a collective call that was rejected on the host, until the caller makes one that is not. Peers
// may be waiting for it, and the watchdog releases them if it never comes.
class RejectedCalls {
 public:
  struct Rejection {
    uint64_t number;
    uint64_t eagerLaunches;  // that went before it
    std::string message;
  };

  // On the thread that makes the calls.
  [[nodiscard]] uint64_t launches() const { return launches_; }
  void countLaunch(bool captured) {
    ++launches_;
    if (!captured) ++eagerLaunches_;
    answer();
  }
  void answer() { unanswered_.store(0, std::memory_order_relaxed); }
  void note(const char* message) noexcept;
  void restart();  // with a new workspace, while no other thread looks at the launches

  // On any thread.
  [[nodiscard]] std::optional<Rejection> unanswered() const;
  // Equal on ranks that have had as many calls rejected, at the same point.
  [[nodiscard]] uint64_t mark() const { return mark_; }
  void dismiss(uint64_t number) { unanswered_.compare_exchange_strong(number, 0); }

 private:
  uint64_t launches_ = 0;
  uint64_t eagerLaunches_ = 0;
  std::atomic<uint64_t> unanswered_ = 0;  // the number of latest_, or 0
  std::atomic<uint64_t> mark_ = 0;
  mutable std::mutex mutex_;
  Rejection latest_{};
};

}  // namespace epccl::status
