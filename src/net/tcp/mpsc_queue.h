#pragma once

#include <atomic>
#include <mutex>
#include <thread>
#include <vector>

namespace epccl::net::tcp {

// Things on their way from one thread to another. Nobody sleeps here, since waking takes far longer than the
// lock is held.
template <class T>
class Tray {
 public:
  void add(T thing) {
    const auto lock = spinLock();
    things_.push_back(std::move(thing));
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
      taken_.swap(things_);
      isEmpty_ = true;
    }
    for (T& thing : taken_) take(thing);
    return true;
  }

 private:
  std::unique_lock<std::mutex> spinLock() {
    std::unique_lock lock(mutex_, std::defer_lock);
    while (!lock.try_lock()) std::this_thread::yield();
    return lock;
  }

  std::mutex mutex_;
  std::vector<T> things_;
  std::vector<T> taken_;
  std::atomic<bool> isEmpty_ = true;
};

}  // namespace epccl::net::tcp
