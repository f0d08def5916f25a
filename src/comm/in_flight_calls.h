#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>

#include "base/error.h"
#include "epccl.h"

namespace epccl::comm {

// Keeps the rule on which the reuse of banks rests: step n starts only once step n - EPCCL_SPLIT_DEPTH is
// over.
class InFlightCalls {
 public:
  // Runs what remains of a split call. It may be called again, and then does nothing.
  using Finish = std::function<void(cudaStream_t)>;

  void checkRoom() const {
    if (open_[next_]) {
      fail(
          ncclInvalidUsage,
          "a split call may be followed by at most {} other call (EPCCL_SPLIT_DEPTH - 1); call epcclComplete",
          EPCCL_SPLIT_DEPTH - 1);
    }
  }

  // Counts a call, which is split if it has a `finish`. Returns what complete() takes.
  size_t start(Finish finish = nullptr) {
    const size_t place = next_;
    open_[place] = std::move(finish);
    next_ = (place + 1) % open_.size();
    return place;
  }
  void complete(size_t place) { open_[place] = nullptr; }

  [[nodiscard]] bool any() const {
    return std::ranges::any_of(open_, [](const Finish& open) { return !!open; });
  }
  // A rank that is admitted again begins a new life, in which the calls of its last cannot be completed.
  void abandon() {
    open_ = {};
    ++life_;
  }
  [[nodiscard]] uint64_t life() const { return life_; }

  // Makes room for a call of several steps. The split calls stay open to their callers.
  void finishEarly(cudaStream_t stream) const {
    for (size_t age = 0; age < open_.size(); ++age) {
      if (const Finish& finish = open_[(next_ + age) % open_.size()]) finish(stream);
    }
  }

 private:
  std::array<Finish, EPCCL_SPLIT_DEPTH> open_{};
  size_t next_ = 0;
  uint64_t life_ = 0;
};

}  // namespace epccl::comm
