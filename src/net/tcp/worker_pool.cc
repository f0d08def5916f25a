#include "net/tcp/worker_pool.h"

#include <pthread.h>

namespace epccl::net::tcp {
namespace {

// Longer than a layer of a model takes to decode, since waking a thread costs as much as it then saves.
constexpr std::chrono::milliseconds kEngagement{10};

}  // namespace

WorkerPool::WorkerPool(int threads, std::function<bool()> work) : work_(std::move(work)) {
  try {
    while (std::ssize(threads_) < threads) threads_.emplace_back(&WorkerPool::run, this);
  } catch (...) {
    stop();
    throw;
  }
}

WorkerPool::~WorkerPool() { stop(); }

void WorkerPool::stop() {
  stopping_ = true;
  wake();
  for (std::thread& thread : threads_) thread.join();
}

void WorkerPool::wake() {
  ++wakeUps_;
  wakeUps_.notify_all();
}

void WorkerPool::engage() {
  if (threads_.empty()) return;
  engagedUntil_ = Clock::now() + kEngagement;
  wake();
}

void WorkerPool::dismiss() {
  engagedUntil_ = Clock::time_point{};
  while (atWork_ != 0) std::this_thread::yield();
}

void WorkerPool::run() {
  pthread_setname_np(pthread_self(), "epccl-socket");
  for (uint32_t seen = wakeUps_; !stopping_; seen = wakeUps_) {
    ++atWork_;  // first, so that either dismiss() sees it or this sees the dismissal
    const bool isEngaged = Clock::now() < engagedUntil_.load();
    const bool worked = isEngaged && work_();
    --atWork_;
    if (!isEngaged) {
      wakeUps_.wait(seen);
    } else if (!worked) {
      std::this_thread::yield();
    }
  }
}

}  // namespace epccl::net::tcp
