#pragma once

#include <optional>

#include "support/random_step.h"
#include "support/step.h"

namespace epccl::soak {

// A step whose calls can be made one by one, beside another's.
class Exchange {
 public:
  Exchange(test::Rank& rank, const test::RandomStep& drawn, uint64_t seed)
      : step_(rank, drawn.shape, drawn.routing, drawn.dispatch, drawn.combine, seed) {
    if (drawn.routeFirst) route_.emplace(rank, drawn.unbounded, drawn.route);
  }

  static constexpr int kPhases = 5;
  void run(int phase) {
    if (phase == 0 && route_) route_->run(step_.plan);
    if (phase == 1) step_.dispatch.run(step_.plan);
    if (phase == 2 && (step_.dispatch.in.flags & EPCCL_SPLIT) != 0) step_.complete();
    if (phase == 3) step_.combine.run(step_.plan);
    if (phase == 4 && (step_.combine.in.flags & EPCCL_SPLIT) != 0) step_.complete();
    phasesRun_ = phase + 1;
  }

  void check() {
    if (route_) route_->check();
    if ((step_.dispatch.in.flags & EPCCL_HOST_COUNTS) != 0) step_.dispatch.checkHostCounts(step_.plan);
    step_.check();
    step_.plan.checkGuards();
  }

  // After a failure: a call that returned success, and whose output is not flagged, must be right.
  void checkUnflagged() {
    if (phasesRun_ > 2 && !step_.dispatch.flaggedIncomplete()) step_.dispatch.check();
    if (phasesRun_ > 4 && !step_.combine.flaggedIncomplete()) step_.combine.check();
    checkGuards();
  }

  void checkGuards() {
    step_.dispatch.block().checkGuards();
    step_.combine.block().checkGuards();
    step_.plan.checkGuards();
  }

 private:
  test::Step step_;
  std::optional<test::Dispatch> route_;
  int phasesRun_ = 0;
};

}  // namespace epccl::soak
