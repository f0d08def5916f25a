// Consecutive signals in a workspace or a proxy channel, as one step uses them.
#pragma once

#include <atomic>
#include <cstddef>

#include "protocol/signal.h"

namespace epccl::cpu {

// A signal releases all that its writer has written or read before, and peeking acquires that.
class Signals {
 public:
  Signals(std::byte* first, uint32_t step) : first_(reinterpret_cast<Signal*>(first)), step_(step) {}

  void post(uint32_t index, uint32_t value) const {
    std::atomic_ref(first_[index].word).store(signalWord(step_, value), std::memory_order_release);
  }
  uint64_t peek(uint32_t index) const {
    return std::atomic_ref(first_[index].word).load(std::memory_order_acquire);
  }
  uint32_t value(uint32_t index) const { return valueOf(peek(index)); }

  bool arrived(uint32_t index) const { return stepOf(peek(index)) == step_; }
  bool announces(uint32_t index, uint32_t item) const { return isReady(peek(index), step_, item); }
  bool reaches(uint32_t index, uint32_t least) const { return isCredited(peek(index), step_, least); }

 private:
  Signal* first_;
  uint32_t step_;
};

}  // namespace epccl::cpu
