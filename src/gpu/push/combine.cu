// Combine for a small batch, in one trip over the link and with no fence.
//
//   push      at the experts, each warp adds up our rows for a strip of a token, into the inbox of its rank
//   agree     every block waits for all headers
//   collect   at the tokens, each warp waits for all ranks' sums of a strip, and adds them up
//
// With EPCCL_TOKEN_WEIGHTS the experts lack the weights, and fetching them is a second trip. So where that
// would show, in a very small batch or in the first half of a split call, they push their rows as they are.
// The token's rank then adds and rounds each rank's as that rank would have, which gives the same bits.
//
// With counters a call comes here in halves, split or not. The first half pushes each sum as soon as its rows
// are written. The weights' trip hides behind that wait.
//
// If some rank has not pushed, or not alike, all go on as a one-shot combine does.
#include "gpu/launch/instances.cuh"
#include "gpu/push/combine_collector.cuh"
#include "gpu/push/combine_pusher.cuh"
#include "gpu/push/launch.h"
#include "gpu/step/scrubbing.cuh"

namespace epccl::gpu {
namespace {

// With counters there are few blocks, and a turn starts with polls. So it takes a run of up to this many
// strips.
constexpr uint32_t kMaxRunStrips = 3;

// All threads, if we have not pushed, if the headers are not simply all there and alike, or for a first half
// that alsoStages. Unless all ranks have pushed alike, it does all that remains of the call.
template <Traits kTraits>
__device__ __noinline__ Outcome agreeOrStage(const PushCombineParams& params, uint32_t number,
                                             Pushed pushed) {
  const CombineCall& call = params.staged.call;
  StepContext step(params.staged.step, call.common, kTraits);
  step.setNumber(number);
  const CombineChannel channel(step, call.plan);
  const CombineRows rows(channel, call, params.staged.rows);
  const InPlaceRows inPlace(channel, call, rows, params.staged.inPlace, pushed != Pushed::kNothing);
  rows.readOffsets();
  __syncthreads();
  if (inPlace.hasPushed() && call.common.half != Half::kFirst) {
    const auto takeField = [&](int peer, int field, uint32_t value) {
      return inPlace.takeField(peer, field, value);
    };
    const Outcome outcome =
        Agreement(channel, params.agreement).reach(pushed, takeField, [](uint32_t, uint32_t) {});
    if (threadIdx.x == 0 && outcome == Outcome::kAllPushed) HeaderWords::overrule(step);
    __syncthreads();
    if (outcome != Outcome::kStage) return outcome;
  }
  if (!planIsUsable(step, call.plan, true, call.out.tokens)) return Outcome::kStop;
  if (!inPlace.hasPushed()) inPlace.offer();
  const Half half = inPlace.hasPushed() && !params.alsoStages ? Half::kWhole : call.common.half;
  OneShotCombiner(channel, params.staged, rows, inPlace, half).run();
  inPlace.close();
  return Outcome::kStage;
}

// Whether it may have read a peer's memory.
template <Traits kTraits>
__device__ __forceinline__ bool combine(StepContext& step, const PushCombineParams& params) {
  const CombineCall& call = params.staged.call;
  const Half half = call.common.half;
  const int warp = uniformWarpId();
  const CombineChannel channel(step, call.plan);
  const CombineRows rows(channel, call, params.staged.rows);
  const CombinePusher pusher(step, params, rows);
  if (warp == kEntryWarp) {
    prepareStep(step, call.plan.state, HeaderWords::checkingWarps(step));
  } else if (warp == kEntryWarp - 1) {
    pusher.choose();
  } else {
    pusher.prefetch(warp);
  }
  if (!enterTogether(step)) return false;

  const PushChoice choice = params.choice[0];
  const HeaderWords words(step, params.words, false);
  const bool pushes = choice.pushed != Pushed::kNothing;
  // A first half with counters has mostly had them already.
  const bool hadWeights =
      hasCounters(step, call) && half == Half::kSecond && step.state().plan.unpushedStep != step.number();
  const bool needsWeights = choice.pushed == Pushed::kSums && rows.takesTokenWeights() && !hadWeights;
  if (pushes && half != Half::kSecond) {
    if (blockIdx.x == 0) {
      words.post([&](int peer, int field) {
        return field == kFieldCount ? rows.findLeadTokens(peer, step.state().plan.tokens, false)
               : field == kFieldLow ? static_cast<uint32_t>(choice.pushed)
                                    : 0;
      });
      if (threadIdx.x == 0 && half == Half::kFirst) call.plan.state->splitStep = step.number();
    }
    if (needsWeights) pusher.pushWeights();
    if (hasCounters(step, call)) {
      pusher.pushAsWritten(warp, choice);
      __syncthreads();  // a block that leaves lets the next kernel take SMs, which the rows' writer may need
      return false;
    }
  }
  // The work goes ahead while the headers are checked, and is done again if they first need an Agreement.
  Outcome outcome = Outcome::kAllPushed;
#pragma unroll 1
  for (bool hasAgreed = false; outcome == Outcome::kAllPushed; hasAgreed = true) {
    if (pushes) {
      const bool checks = !hasAgreed && half != Half::kFirst;
      // Sums that wait for weights come after the check, which could not end that wait otherwise. The loop
      // keeps one copy of the code.
#pragma unroll 1
      for (bool mayWait = false;; mayWait = true) {
        if (needsWeights ? mayWait : !mayWait && !hasAgreed && half != Half::kSecond)
          pusher.push(warp, choice);
        if (mayWait) break;
        if (half == Half::kFirst)
          return params.alsoStages &&
                 agreeOrStage<kTraits>(params, step.number(), choice.pushed) == Outcome::kStage;
        if (checks) words.check(warp, choice.pushed);
        if (!needsWeights) break;
      }
      const CombineCollector collector(channel, params, rows, hasAgreed);
      if (blockIdx.x == 0 && warp == kBlockWarps - 1) collector.countRows();
      collector.collect(warp, choice.pushed);
    }
    if (warp == 0 && !hasAgreed) scrub(step);
    __syncthreads();
    if (HeaderWords::answer(step) == HeaderWords::Answer::kYes) break;
    outcome = agreeOrStage<kTraits>(params, step.number(), choice.pushed);
  }
  return outcome == Outcome::kStage;
}

template <Traits kTraits>
__global__ void __launch_bounds__(kBlockThreads, 1)
    pushCombine(const __grid_constant__ PushCombineParams params) {
  static_assert((kTraits & (kNetwork | kUnaligned | kRowOptions | kFp8Sums)) == 0, "it has none of these");
  pinSharedMemory();
  gridDependencyWait();
  StepContext step(params.staged.step, params.staged.call.common, kTraits);
  const bool readPeers = combine<kTraits>(step, params);
  leaveStep(step, readPeers);
}

struct CombineCode {
  template <Traits kTraits>
  static auto kernel() {
    return pushCombine<kTraits>;
  }
};
using CombineKernels = Instances<Algorithm::kPushCombine, PushCombineParams, CombineCode>;

}  // namespace

void preloadPushCombine(uint32_t sharedBytes) { CombineKernels::preload(sharedBytes); }

void launchPush(KernelId kernel, const DeviceComm& comm, const CombineCall& call, const Launch& where) {
  const InboxCells cells = inboxCellsOf(comm, call);
  const Grid grid = Grid::of(comm, where, call.plan, cells.strips);
  SharedArena arena(comm.sharedBytes);
  PushCombineParams params{
      .staged = OneShotCombineParams::make(comm, call, grid.blocks, arena),
      .words = HeaderWords::Params(0),
      .cells = cells,
      .strips = Divisor(cells.strips),
      .rounds = Divisor(ceilDiv(cells.rowBytes, kRoundBytes)),
      .runs = Divisor(ceilDiv(cells.strips, kMaxRunStrips)),
      .likelySlots = static_cast<uint32_t>(
          call.plan.topk *
          std::min<int64_t>(
              call.plan.maxRecvTokens,
              comm.map.ranks * std::min<int64_t>(call.out.tokens, kMaxSmallBatchSlots / call.plan.topk)))};
  params.alsoStages = alsoStages(comm, call);
  params.agreement.place(comm.map, 0, arena);
  arena.place(params.choice, 1);
  arena.place(params.held, comm.map.ranks);
  arena.place(params.terms, kBlockThreads);
  CombineKernels::launch(kernel, params, arena.used(), grid, where.stream, earlyOn(comm));
}

}  // namespace epccl::gpu
