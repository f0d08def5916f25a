#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <thread>
#include <vector>

namespace epccl::net::tcp {

// Threads that help with a mesh's work while there is much of it, and sleep otherwise. One thread commands
// them.
class Crew {
 public:
  // `work` says whether it found anything to do.
  Crew(int threads, std::function<bool()> work);
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;
  ~Crew();

  // Keeps them at work for a short while from now.
  void engage();
  // Returns once none is at work.
  void dismiss();

 private:
  using Clock = std::chrono::steady_clock;

  void run();
  void stop();
  void wake();

  std::function<bool()> work_;
  std::atomic<Clock::time_point> engagedUntil_{};
  std::atomic<uint32_t> wakeUps_ = 0;
  std::atomic<bool> stopping_ = false;
  alignas(64) std::atomic<int> atWork_ = 0;
  std::vector<std::thread> threads_;
};

}  // namespace epccl::net::tcp
