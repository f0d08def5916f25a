// Where received rows go, worked out from the counts that every rank has sent.
#pragma once

#include <vector>

#include "cpu/step.h"

namespace epccl::cpu {

class OutputLayout {
 public:
  static constexpr int32_t kDropped = -1;

  // The headers must have arrived.
  OutputLayout(const Step& step, const DispatchCall& call);

  int64_t pairs() const { return rankOffsets_.back(); }
  int64_t firstPair(int source) const { return rankOffsets_[source]; }
  int64_t demand() const { return demand_; }
  int64_t keptRows() const;  // an upper bound on the rows that are written

  // The output row of a slot that has come here as part of `pair`, or kDropped.
  int32_t rowOf(int source, int64_t pair, const RecordSlot& slot) const;

  // Expert-major: each expert's rows and the alignment gap that follows them, as far as they fit.
  int64_t start(int expert) const { return min(starts_[expert], room_); }
  int64_t end(int expert) const { return min(starts_[expert] + slots_[expert], room_); }

  // To the call's output, and to the host if it asked.
  void writeCounts() const;

 private:
  void writeExpertCounts() const;
  void answerHost() const;

  const DispatchCall& call_;
  int experts_;
  int64_t room_;  // the capacity; unlimited for a route
  int64_t demand_ = 0;
  std::vector<int64_t> rankOffsets_;  // [R + 1]
  std::vector<int64_t> earlier_;      // [R, L] slots from lower ranks
  std::vector<int64_t> slots_;        // [L]
  std::vector<int64_t> starts_;       // [L + 1] if everything fitted
};

}  // namespace epccl::cpu
