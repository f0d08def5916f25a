#pragma once

#include <cstdint>
#include <deque>

namespace epccl::net {

// Counts an endpoint's unfinished requests between each two marks, for Rma::drainedUpTo().
class Marks {
 public:
  // Gives the count to decrement once the request is done or dropped.
  uint32_t* addRequest() { return &++counts_.back(); }

  uint64_t mark() {
    counts_.push_back(0);
    const uint64_t made = first_ + counts_.size() - 2;
    for (; counts_.size() > 1 && counts_.front() == 0; ++first_) counts_.pop_front();
    return made;
  }

  [[nodiscard]] bool isPassed(uint64_t mark) const {
    for (uint64_t each = first_; each <= mark; ++each) {
      if (counts_[each - first_] != 0) return false;
    }
    return true;
  }

 private:
  std::deque<uint32_t> counts_{0};
  uint64_t first_ = 0;  // The mark that ends the first count.
};

}  // namespace epccl::net
