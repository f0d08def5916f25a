// A combine's wait for rows that another kernel is still writing (protocol/row_counters.h).
#pragma once

#include "gpu/step/timeout.cuh"
#include "protocol/row_counters.h"

namespace epccl::gpu {

__device__ __forceinline__ bool hasCounters(const StepContext& step, const CombineCall& call) {
  return step.has(kCounters) && call.in.counters != nullptr;
}

// One lane's. Whoever lacks a row awaits its own rank, so that no peer takes the blame.
class CounterWatch {
 public:
  __device__ CounterWatch(const StepContext& step, const CombineCall& call) : step_(step), call_(call) {}
  CounterWatch(const CounterWatch&) = delete;
  __device__ ~CounterWatch() {
    if (step_.has(kCounters) && !gaveUp(step_)) renew();
  }

  // Whether this lane may now read all our rows for `pair`. A negative pair has none.
  __device__ __forceinline__ bool hasRows(int32_t pair) {
    if (pair < 0 || pair >= call_.plan.maxRecvTokens) return true;
    const int32_t* rows = call_.plan.recvRows + pair * call_.plan.topk;
    // Rows are mostly written in order, so going down from the last settles most polls with one look.
#pragma unroll 1
    for (int32_t above = INT32_MAX;;) {
      int32_t row = -1;
#pragma unroll 8
      for (int slot = 0; slot < call_.plan.topk; ++slot) row = max(row, rows[slot] < above ? rows[slot] : -1);
      if (row < 0) break;
      if (loadRelaxed(counterOf(row)) < call_.in.counterTarget) return note(row);
      above = row;
    }
    fenceAcquire();  // once, since each acquire drops the plan from the L1
    return note(-1);
  }

  // The whole warp, until each lane may read its `row`, if it has one. False if the call must stop.
  __device__ __forceinline__ static bool await(const StepContext& step, const CombineCall& call,
                                               int32_t row) {
    if (!hasCounters(step, call)) return true;
    CounterWatch watch(step, call);
    return gpu::await(step, row >= 0, step.rank(), [&] { return watch.note(watch.acquire(row) ? -1 : row); });
  }

 private:
  __device__ RowCounters counters() const { return {call_, step_.state().plan.capacity}; }
  __device__ bool acquire(int32_t row) const {
    return row < 0 || loadAcquire(counterOf(row)) >= call_.in.counterTarget;
  }
  __device__ const int32_t* counterOf(int32_t row) const {
    return call_.in.counters + counters().indexOf(row);
  }

  // After a poll that has found `missing`, or -1.
  __device__ __forceinline__ bool note(int32_t missing) {
    if (missing < 0) {
      renew();
      return true;
    }
    const uint64_t now = nanoseconds();
    if (since_ == 0 || since_ > now) since_ = toldAt_ = now;  // the driver may set the clock back
    if (now - toldAt_ > Waits::kLeastNs) [[unlikely]] {
      toldAt_ = now;
      tellHost(step_, counters().describe(missing), now - since_);
    }
    return false;
  }

  __device__ __forceinline__ void renew() {
    if (toldAt_ != since_) storeRelaxed(&step_.comm().status->lateCounter, uint64_t{0});
    since_ = toldAt_ = 0;
  }

  // It gives up with masking too, since no eviction could end this wait.
  __device__ __noinline__ static void tellHost(const StepContext step, LateCounter late, uint64_t waited) {
    StatusBlock* status = step.comm().status;
    storeRelaxed(&status->lateCounter, late.word());
    if (waited > loadRelaxed(&status->timeoutNs))
      failStep(step, FaultKind::kTimeout, -1, static_cast<int64_t>(waited));
  }

  const StepContext& step_;
  const CombineCall& call_;
  uint64_t since_ = 0;
  uint64_t toldAt_ = 0;
};

}  // namespace epccl::gpu
