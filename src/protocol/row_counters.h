// Which of a combine's counters stands for a row, while another kernel or thread is still writing the rows.
#pragma once

#include <cstdint>

#include "protocol/calls.h"
#include "protocol/fault.h"

namespace epccl {

class RowCounters {
 public:
  // `capacity` is PlanState's.
  EPCCL_HD RowCounters(const CombineCall& call, int32_t capacity) : call_(call), capacity_(capacity) {}

  // These take a row that the plan's latest dispatch has filled.
  EPCCL_HD uint32_t indexOf(uint32_t row) const {
    const auto blockRows = static_cast<uint32_t>(call_.in.counterRows);
    if (blockRows == 0) return expertOf(row);
    if (call_.plan.layout != epcclMasked) return row / blockRows;
    return row / capacity_ * ceilDiv(capacity_, blockRows) + row % capacity_ / blockRows;
  }
  EPCCL_HD LateCounter describe(uint32_t row) const {
    return {indexOf(row) + 1, call_.plan.layout != epcclRankMajor ? static_cast<int32_t>(expertOf(row)) : -1};
  }

 private:
  // An expert without rows starts where the next one does, so this finds the last that starts by `row`.
  EPCCL_HD uint32_t expertOf(uint32_t row) const {
    if (call_.plan.layout == epcclMasked) return row / capacity_;
    uint32_t low = 0;
    for (uint32_t end = call_.plan.localExperts; end - low > 1;) {
      const uint32_t middle = (low + end) / 2;
      (static_cast<uint32_t>(call_.plan.expertStarts[middle]) <= row ? low : end) = middle;
    }
    return low;
  }

  const CombineCall& call_;
  uint32_t capacity_;
};

}  // namespace epccl
