#pragma once

#include <gtest/gtest.h>

#include "protocol/signal.h"

namespace epccl {

// Takes regions in the order in which they must lie.
class Regions {
 public:
  testing::AssertionResult add(uint64_t begin, uint64_t end) {
    if (begin < end_ || end < begin) {
      return testing::AssertionFailure()
             << "[" << begin << ", " << end << ") follows a region up to " << end_;
    }
    end_ = end;
    return testing::AssertionSuccess();
  }
  testing::AssertionResult addSignals(uint64_t first, uint64_t last) {
    return add(first, last + sizeof(Signal));
  }
  uint64_t end() const { return end_; }

 private:
  uint64_t end_ = 0;
};

}  // namespace epccl
