#include "cpu/output_layout.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "cpu/headers.h"

namespace epccl::cpu {
namespace {

int32_t saturate(int64_t count) {
  return static_cast<int32_t>(min<int64_t>(count, std::numeric_limits<int32_t>::max()));
}

}  // namespace

OutputLayout::OutputLayout(const Step& step, const DispatchCall& call)
    : call_(call),
      experts_(call.plan.localExperts),
      room_(call.common.operation() == Operation::kRoute ? std::numeric_limits<int64_t>::max()
                                                         : call.out.capacity),
      rankOffsets_(step.ranks() + 1),
      earlier_(static_cast<size_t>(step.ranks()) * experts_),
      slots_(experts_),
      starts_(experts_ + 1) {
  for (int source = 0; source < step.ranks(); ++source) {
    rankOffsets_[source + 1] = rankOffsets_[source] + headerOf(step, source).count;
    for (int expert = 0; expert < experts_; ++expert) {
      earlier_[source * experts_ + expert] = slots_[expert];
      slots_[expert] += countOf(step, source, expert);
    }
  }

  const epcclLayout_t layout = call.plan.layout;
  const int64_t alignment = layout == epcclExpertMajor ? call.plan.alignment : 1;
  for (int expert = 0; expert < experts_; ++expert) {
    const int64_t extent = layout == epcclMasked ? call.out.capacity : roundUp(slots_[expert], alignment);
    starts_[expert + 1] = starts_[expert] + extent;
  }
  switch (layout) {
    case epcclRankMajor: demand_ = pairs(); break;
    case epcclExpertMajor: demand_ = starts_.back(); break;
    case epcclMasked: demand_ = *std::max_element(slots_.begin(), slots_.end()); break;
  }
}

int64_t OutputLayout::keptRows() const {
  if (call_.plan.layout != epcclMasked) return min(demand_, room_);
  return min(std::accumulate(slots_.begin(), slots_.end(), int64_t{0}), starts_.back());
}

int32_t OutputLayout::rowOf(int source, int64_t pair, const RecordSlot& slot) const {
  if (call_.plan.layout == epcclRankMajor) return pair < room_ ? static_cast<int32_t>(pair) : kDropped;
  const int expert = localExpertOf(slot.target);
  const int64_t index = earlier_[source * experts_ + expert] + slot.expertIndex;
  const int64_t row = starts_[expert] + index;
  return (call_.plan.layout == epcclMasked ? index : row) < room_ ? static_cast<int32_t>(row) : kDropped;
}

void OutputLayout::writeCounts() const {
  const epcclDispatchOut_t& out = call_.out;
  if (out.demand != nullptr) *out.demand = demand_;
  if (out.rankOffsets != nullptr) {
    std::transform(rankOffsets_.begin(), rankOffsets_.end(), out.rankOffsets, saturate);
  }
  writeExpertCounts();
  if (out.expertLoad != nullptr && call_.common.operation() == Operation::kDispatch) {
    for (int expert = 0; expert < experts_; ++expert) out.expertLoad[expert] += slots_[expert];
  }
  if (call_.hostCounts != nullptr) answerHost();
}

void OutputLayout::writeExpertCounts() const {
  const epcclDispatchOut_t& out = call_.out;
  const epcclLayout_t layout = call_.plan.layout;
  for (int expert = 0; out.expertCounts != nullptr && expert < experts_; ++expert) {
    int64_t count = slots_[expert];
    if (layout == epcclExpertMajor) count = end(expert) - start(expert);
    if (layout == epcclMasked) count = min(count, room_);
    out.expertCounts[expert] = saturate(count);
  }
  for (int expert = 0; out.expertOffsets != nullptr && expert <= experts_; ++expert) {
    out.expertOffsets[expert] = saturate(layout == epcclExpertMajor ? start(expert) : starts_[expert]);
  }
}

void OutputLayout::answerHost() const {
  const auto answer = [&](int index, int64_t value) {
    std::atomic_ref(call_.hostCounts[index])
        .store(signalWord(call_.countsTicket, static_cast<uint32_t>(value)));
  };
  answer(kCountsDemandLow, demand_);
  answer(kCountsDemandHigh, demand_ >> 32);
  answer(kCountsTokens, pairs());
  for (int expert = 0; expert < experts_; ++expert) answer(kCountsExperts + expert, saturate(slots_[expert]));
}

}  // namespace epccl::cpu
