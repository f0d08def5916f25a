// Where received rows go, worked out from the counts that every rank has sent.
#pragma once

#include <vector>

#include "cpu/step/step.h"
#include "protocol/output_layout.h"

namespace epccl::cpu {

class OutputLayout {
 public:
  // The headers must have arrived.
  OutputLayout(const Step& step, const DispatchCall& call);

  int32_t pairs() const { return rankOffsets_.back(); }
  int32_t firstPair(int source) const { return rankOffsets_[source]; }
  int64_t demand() const { return demand_; }
  int64_t keptRows() const;  // an upper bound on the rows that are written

  int32_t rowOf(int source, int32_t pair, const RecordSlot& slot) const {
    return rules_.rowOf(source, pair, slot, earlier_.data(), starts_.data());
  }

  // Expert-major: each expert's rows, as far as they fit. Its alignment gap lasts until the next one's start.
  int32_t start(int expert) const { return rules_.expertOffset(expert, starts_.data()); }
  int32_t end(int expert) const { return start(expert) + count(expert); }

  // To the call's output, and to the host if it asked.
  void publish() const;

 private:
  int32_t count(int expert) const { return rules_.expertCount(expert, totals_[expert], starts_.data()); }
  void tellHost() const;

  const DispatchCall& call_;
  const OutputRules rules_;
  const int experts_;
  int64_t demand_ = 0;
  std::vector<int32_t> rankOffsets_;  // [R + 1]
  // The tables of protocol/output_layout.h.
  std::vector<int32_t> earlier_;
  std::vector<int32_t> totals_;
  std::vector<int64_t> starts_;
};

}  // namespace epccl::cpu
