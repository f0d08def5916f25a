#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <thread>
#include <vector>

namespace epccl::net::tcp {

// Threads that help with an endpoint's work while there is much of it, and sleep otherwise. One thread
// commands them.
class WorkerPool {
 public:
  // Less than this at a time is not worth a second thread.
  static constexpr size_t kWorthwhileBytes = 64 << 10;

  // `work` says whether it found anything to do.
  WorkerPool(int threads, std::function<bool()> work);
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;
  ~WorkerPool();

  // Keeps them at work for a short while from now.
  void engage();
  // How many are kept at work now.
  [[nodiscard]] size_t engaged() const { return Clock::now() < engagedUntil_.load() ? threads_.size() : 0; }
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
