#pragma once

#include <span>

#include "support/step.h"

namespace epccl::soak {

// Every token goes to every rank and comes back. Unlike a Step, it can be checked without knowing at which
// point of it each rank has lost another.
class Echo {
 public:
  explicit Echo(test::Rank& rank);

  void load(uint64_t seed);
  void run();
  // With the masks of the verdicts before and after. What is not flagged must be right, and have or lack a
  // rank that went meanwhile as a whole. Says whether it was flagged.
  bool check(std::span<const int32_t> before, std::span<const int32_t> after);

 private:
  [[nodiscard]] float valueOf(int source, int64_t index) const;

  test::Rank& rank_;
  test::Plan plan_;
  test::Block block_;
  test::Buffer &ids_, &sent_, &received_, &offsets_, &sums_, &flags_;
  uint64_t seed_ = 0;
};

}  // namespace epccl::soak
