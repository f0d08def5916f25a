#include "cpu/rows/counter_watch.h"

#include <utility>

namespace epccl::cpu {

bool CounterWatch::hasRows(int64_t pair) {
  const PlanView& plan = call_.plan;
  if (call_.in.counters == nullptr || pair < 0 || pair >= plan.maxRecvTokens) return true;
  for (const int32_t row : std::span(plan.recvRows + pair * plan.topk, plan.topk)) {
    if (row < 0) continue;
    const std::atomic_ref counter(const_cast<int32_t&>(call_.in.counters[counters_.indexOf(row)]));
    if (counter.load(std::memory_order_acquire) >= call_.in.counterTarget) continue;
    if (!missing_) missing_ = row;
    return false;
  }
  return true;
}

void CounterWatch::endRound() {
  const std::optional<int32_t> row = std::exchange(missing_, std::nullopt);
  const std::optional<uint32_t> counter = row ? std::optional(counters_.indexOf(*row)) : std::nullopt;
  if (std::exchange(awaited_, counter) != counter) {
    since_ = Clock::now();
    return tellHost(0);
  }
  if (!row) return;
  const auto waited = static_cast<uint64_t>(std::chrono::nanoseconds(Clock::now() - since_).count());
  if (waited <= Waits::kLeastNs) return;
  tellHost(counters_.describe(*row).word());
  // With masking too, since no eviction could end this wait.
  if (waited > std::atomic_ref(step_.peers().status->timeoutNs).load())
    step_.faults().giveUp(FaultKind::kTimeout, -1, static_cast<int64_t>(waited));
}

void CounterWatch::tellHost(uint64_t lateCounter) const {
  std::atomic_ref(step_.peers().status->lateCounter).store(lateCounter);
}

}  // namespace epccl::cpu
