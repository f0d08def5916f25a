// A combine's wait for rows that another thread is still writing (protocol/row_counters.h).
#pragma once

#include <chrono>
#include <optional>

#include "cpu/step/step.h"
#include "protocol/row_counters.h"

namespace epccl::cpu {

// Nothing here blocks. Whoever lacks a row awaits its own rank, and looks again in the next round.
class CounterWatch {
 public:
  CounterWatch(Step& step, const CombineCall& call)
      : step_(step), call_(call), counters_(call, call.plan.state->capacity) {}

  // Whether all of this rank's rows for `pair` may be read. A negative pair has none.
  bool hasRows(int64_t pair);

  // After each round: tells the host of a counter that is late, and gives up on one that is overdue.
  void endRound();

 private:
  using Clock = std::chrono::steady_clock;

  void tellHost(uint64_t lateCounter) const;

  Step& step_;
  const CombineCall& call_;
  const RowCounters counters_;
  std::optional<int32_t> missing_;   // the first row that this round has lacked
  std::optional<uint32_t> awaited_;  // the counter of the last round's
  Clock::time_point since_;
};

}  // namespace epccl::cpu
