#include "cpu/rows/output_layout.h"

#include <algorithm>

#include "cpu/step/header_exchange.h"

namespace epccl::cpu {

OutputLayout::OutputLayout(const Step& step, const DispatchCall& call)
    : call_(call),
      rules_(call),
      experts_(call.plan.localExperts),
      rankOffsets_(step.ranks() + 1),
      earlier_(static_cast<size_t>(step.ranks()) * experts_),
      totals_(experts_),
      starts_(experts_ + 1) {
  for (int source = 0; source < step.ranks(); ++source) {
    rankOffsets_[source + 1] = saturate(int64_t{rankOffsets_[source]} + headerOf(step, source).count);
    for (int expert = 0; expert < experts_; ++expert) {
      earlier_[source * experts_ + expert] = totals_[expert];
      totals_[expert] = saturate(int64_t{totals_[expert]} + countOf(step, source, expert));
    }
  }
  for (int expert = 0; expert < experts_; ++expert)
    starts_[expert + 1] = starts_[expert] + rules_.extentOf(totals_[expert]);
  demand_ = rules_.demand(pairs(), std::ranges::max(totals_), starts_.data());
}

int64_t OutputLayout::keptRows() const {
  const int64_t capacity = call_.out.capacity;
  return rules_.isMasked() ? min(starts_.back(), experts_ * capacity) : min(demand_, capacity);
}

void OutputLayout::publish() const {
  const epcclDispatchOut_t& out = call_.out;
  if (out.demand != nullptr) *out.demand = demand_;
  if (out.rankOffsets != nullptr) std::ranges::copy(rankOffsets_, out.rankOffsets);
  for (int expert = 0; expert < experts_; ++expert) {
    if (out.expertCounts != nullptr) out.expertCounts[expert] = count(expert);
    if (out.expertLoad != nullptr) out.expertLoad[expert] += totals_[expert];
  }
  for (int expert = 0; out.expertOffsets != nullptr && expert <= experts_; ++expert)
    out.expertOffsets[expert] = start(expert);
  if (call_.hostCounts != nullptr) tellHost();
}

void OutputLayout::tellHost() const {
  const auto tell = [&](int index, int64_t value) {
    std::atomic_ref(call_.hostCounts[index])
        .store(signalWord(call_.countsTicket, static_cast<uint32_t>(value)));
  };
  tell(kCountsDemandLow, demand_);
  tell(kCountsDemandHigh, demand_ >> 32);
  tell(kCountsTokens, pairs());
  for (int expert = 0; expert < experts_; ++expert) tell(kCountsExperts + expert, totals_[expert]);
}

}  // namespace epccl::cpu
