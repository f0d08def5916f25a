// How a block enters and leaves its step. The step's number comes from the workspace and not from the host,
// so that a graph replay is an ordinary call.
#pragma once

#include "gpu/step/timeout.cuh"

namespace epccl::gpu {

// The shares of a launch's blocks add up to 1 << kLaunchShift.
__device__ __forceinline__ uint64_t launchShare() {
  return blockIdx.x == 0 ? (1U << kLaunchShift) - (gridDim.x - 1) : 1;
}

// One thread.
__device__ __forceinline__ void takeNumber(StepContext& step, const PlanState* plan) {
  const CallCommon& call = step.call();
  RankState& rank = step.rankState();
  const uint64_t started = addTo(rank.started, launchShare());
  const uint64_t finished = loadRelaxed(&rank.finished);
  const uint32_t completions = loadRelaxed(&rank.completions);
  const uint32_t failed = loadRelaxed(&rank.failed);
  StepState& state = step.state();
  const PlanState found = plan != nullptr ? *plan : PlanState{};
  state.plan = found;
  state.launch = static_cast<uint32_t>(started >> kLaunchShift);
  step.setNumber(state.number = call.half == Half::kSecond ? found.splitStep : state.launch - completions);
  const bool routes = plan == nullptr && call.operation() != Operation::kAllToAllv;
  state.fields[kFieldRouting] = routes ? step.number() : found.routingStep;
  state.fields[kFieldPlacement] = found.placement;
  state.gaveUp = failed;
  if (blockIdx.x == 0 && call.incomplete != nullptr) *call.incomplete = 0;
  const bool overlaps = started >> kLaunchShift != finished >> kLaunchShift;
  state.mayStart = failed == 0 && !overlaps;
  if (overlaps) failStep(step, FaultKind::kOverlap, -1);
}

// All threads. `plan` is the routing that the call builds on, if any. The last warps do the work, so
// that its round trips overlap those of `meanwhile()`. False if the communicator has failed.
template <class Meanwhile>
__device__ __forceinline__ bool enterStep(StepContext& step, const PlanState* plan, Meanwhile meanwhile) {
  const StepParams& params = step.params();
  const int thread = kBlockThreads - 1 - static_cast<int>(threadIdx.x);
  if (thread == 0) takeNumber(step, plan);
  if (thread >= kLanes) {
    if (thread - kLanes < kHostFields)
      step.state().fields[thread - kLanes] = step.call().fields[thread - kLanes];
#pragma unroll 1
    for (int peer = thread - kLanes; peer < step.ranks(); peer += kBlockThreads - kLanes) {
      params.workspaces[peer] = params.comm.workspaces[peer];
      if (step.has(kNetwork) && step.map().spansNodes()) params.links[peer] = params.comm.links[peer];
    }
  }
  meanwhile();
  __syncthreads();
  step.setNumber(step.state().number);
  return step.state().mayStart;
}

__device__ __forceinline__ bool holdsRouting(const PlanState& found, const PlanView& plan,
                                             bool needsDispatch) {
  return found.routedCookie == plan.cookie && (!needsDispatch || found.dispatchedCookie == plan.cookie);
}

// All threads, after enterStep(): whether the plan holds what the call builds on. All get the same answer.
__device__ __forceinline__ bool planIsUsable(const StepContext& step, const PlanView& plan,
                                             bool needsDispatch, int64_t tokens) {
  const PlanState& found = step.state().plan;
  const bool ready = holdsRouting(found, plan, needsDispatch);
  if (ready && found.tokens <= tokens) return true;
  if (threadIdx.x == 0) {
    failStep(step, ready ? FaultKind::kPlanTokens : FaultKind::kPlanNotReady, -1, found.tokens, tokens);
  }
  return false;
}

// All threads of all blocks: each then sees what the others wrote before. False if the call must stop.
__device__ __forceinline__ bool meetAllBlocks(const StepContext& step) {
  __syncthreads();
  if (warpId() == 0) {
    uint32_t* met = &step.rankState().met;
    fenceSystem();  // orders the block's writes, seen through the barrier, before its arrival
    const uint32_t before = laneId() == 0 ? atomicAdd(met, static_cast<uint32_t>(launchShare())) : 0;
    await(step, laneId() == 0, -1, [&] { return (loadAcquire(met) ^ before) >> kLaunchShift != 0; });
  }
  return !blockGaveUp(step);
}

// Last. Thread 0 must know by now whether the block gave up.
__device__ __forceinline__ void leaveStep(const StepContext& step, bool mayHaveReadPeers = true) {
  if (threadIdx.x != 0) return;
  launchDependents();
  // A peer evicts us before it overwrites anything that we may have read. No fence: our loads have landed.
  if (mayHaveReadPeers) failIfEvicted(step);
  if (gaveUp(step) && step.call().incomplete != nullptr) *step.call().incomplete = 1;
  if (step.call().half == Half::kSecond && blockIdx.x == 0) atomicAdd(&step.rankState().completions, 1U);
  addTo(step.rankState().finished, launchShare());
}

// The items that this half of a call stages, out of `items`, if the first `free` of them need not wait.
__device__ __forceinline__ uint32_t firstStaged(Half half, uint32_t free) {
  return half == Half::kSecond ? free : 0;
}
__device__ __forceinline__ uint32_t endStaged(Half half, uint32_t free, uint32_t items) {
  return half == Half::kFirst ? min(items, free) : items;
}
__device__ __forceinline__ bool isStagedNow(Half half, uint32_t free, uint32_t item) {
  return half == Half::kWhole || (half == Half::kFirst) == (item < free);
}

}  // namespace epccl::gpu
