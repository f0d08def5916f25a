#pragma once

#include <atomic>
#include <mutex>
#include <thread>
#include <vector>

namespace epccl::net::tcp {

// Values on their way from any threads to one. Nobody sleeps here, since waking takes far longer than the
// lock is held.
template <class T>
class MpscQueue {
 public:
  void add(T value) {
    const auto lock = spinLock();
    values_.push_back(std::move(value));
    isEmpty_ = false;
  }

  [[nodiscard]] bool isEmpty() const { return isEmpty_; }

  // For one thread at a time. Says whether there was anything.
  template <class Take>
  bool takeAll(Take take) {
    if (isEmpty_) return false;
    {
      const auto lock = spinLock();
      taken_.clear();
      taken_.swap(values_);
      isEmpty_ = true;
    }
    for (T& value : taken_) take(value);
    return true;
  }

 private:
  std::unique_lock<std::mutex> spinLock() {
    std::unique_lock lock(mutex_, std::defer_lock);
    while (!lock.try_lock()) std::this_thread::yield();
    return lock;
  }

  std::mutex mutex_;
  std::vector<T> values_;
  std::vector<T> taken_;
  std::atomic<bool> isEmpty_ = true;
};

}  // namespace epccl::net::tcp
