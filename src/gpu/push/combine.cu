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
#include "gpu/device/tma.cuh"
#include "gpu/launch/instances.cuh"
#include "gpu/one_shot/combine.cuh"
#include "gpu/push/agreement.cuh"
#include "gpu/push/entry.cuh"
#include "gpu/push/launch.h"
#include "gpu/push/token_sum.cuh"
#include "gpu/step/scrubbing.cuh"

namespace epccl::gpu {
namespace {

// Up to this batch, the further rows cost a link less time than the weights' trip would.
constexpr uint32_t kMaxUnsummedTokens = 8;

// With counters there are few blocks, and a turn starts with polls. So it takes a run of up to this many
// strips.
constexpr uint32_t kMaxRunStrips = 3;

// What we hold of one source's tokens.
struct alignas(16) Held {
  int32_t firstPair;
  uint32_t pairs;
  uint32_t rows;  // slots in an expert layout, else pairs; only if PlanState::pushedTokens
};

// Both halves of a split call, and all blocks, choose alike.
struct Choice {
  Pushed pushed;
  uint32_t turns;
};

struct CombineParams {
  OneShotCombineParams staged;
  Agreement::Params agreement;
  HeaderWords::Params words;
  InboxCells cells;
  Divisor strips;
  Divisor rounds;        // of a row
  Divisor runs;          // of a row, with counters
  uint32_t likelySlots;  // that we hold, if all ranks have a batch like ours
  bool alsoStages;
  SharedArray<Choice> choice;
  SharedArray<Held> held;        // [R]
  SharedArray<TokenTerm> terms;  // [kBlockWarps, kLanes]
};

class Pusher {
 public:
  __device__ Pusher(const StepContext& step, const CombineParams& params, const CombineRows& rows)
      : step_(step), params_(params), call_(params.staged.call), rows_(rows) {}

  // One warp, while the block enters: what fits the inboxes. Nothing does if the plan is of no use.
  __device__ __forceinline__ void choose() const {
    const PlanState plan = *call_.plan.state;
    uint32_t mostRows = 0;
    const uint32_t mostPairs = mostOfPeers(step_, [&](int source) {
      const int32_t first = call_.plan.rankOffsets[source];
      const uint32_t pairs = call_.plan.rankOffsets[source + 1] - first;
      const uint32_t slots = call_.plan.recvSlotCounts[source];
      const uint32_t rows = call_.plan.layout == epcclRankMajor ? pairs : slots;
      // The plan holds garbage for some pairs of a rank that was lost during the dispatch.
      params_.held[source] = isEvicted(step_, source) ? Held{} : Held{first, pairs, rows};
      mostRows = max(mostRows, rows);
      return pairs;
    });
    mostRows = __reduce_max_sync(kAllLanes, mostRows);
    const bool pushesRows =
        rows_.takesTokenWeights() && !hasCounters(step_, call_) && plan.pushedTokens != 0 &&
        mostRows <= params_.cells.count &&
        (call_.common.half != Half::kWhole || plan.pushedTokens - 1 <= kMaxUnsummedTokens);
    const bool pushes = holdsRouting(plan, call_.plan, true) && plan.tokens <= call_.out.tokens &&
                        mostPairs <= params_.cells.count;
    params_.choice[0] = {!pushes      ? Pushed::kNothing
                         : pushesRows ? Pushed::kRows
                                      : Pushed::kSums,
                         (pushesRows ? mostRows : mostPairs) * step_.ranks() * params_.cells.strips};
  }

  // Some warps, meanwhile. Each asks for one of the plan's arrays, so that a turn finds it in the L1.
  __device__ __forceinline__ void prefetch(int warp) const {
    constexpr uint32_t kLineBytes = 128;
    const PlanView& plan = call_.plan;
    const uint32_t own = min<int64_t>(call_.out.tokens, plan.maxTokens) * rows_.topk() * sizeof(float);
    const uint32_t held = params_.likelySlots * sizeof(float);
    const void* array = plan.routes;
    uint32_t bytes = warp == 0 ? own * (sizeof(SlotRoute) / sizeof(float)) : 0;
    const auto select = [&](int which, bool isUsed, const void* theirs, uint32_t theirBytes) {
      if (warp == which && isUsed) array = theirs, bytes = theirBytes;
    };
    select(1, true, plan.recvRows, held);
    select(2, rows_.hasFlag(EPCCL_WEIGHTED), plan.recvWeights, held);
    select(3, rows_.takesTokenWeights(), call_.in.tokenWeights, own);
    select(4, rows_.takesTokenWeights(), plan.slotIndices,
           min<uint32_t>(own, kMaxSmallBatchSlots * sizeof(int32_t)));
    select(5, rows_.takesTokenWeights(), plan.recvSlotRows, held);
#pragma unroll 1
    for (uint32_t offset = laneId() * kLineBytes; offset < bytes; offset += kLanes * kLineBytes)
      prefetchLine(static_cast<const std::byte*>(array) + offset);
  }

  // All threads of all blocks. A pair's weights go to the cell of its number.
  __device__ __forceinline__ void pushWeights() const {
    const uint32_t slots = step_.state().plan.tokens * rows_.topk();
#pragma unroll 1
    for (uint32_t slot = (gridDim.x - 1 - blockIdx.x) * kBlockThreads + threadIdx.x; slot < slots;
         slot += gridDim.x * kBlockThreads) {
      const SlotRoute route = call_.plan.routes[slot];
      const float weight = call_.in.tokenWeights[slot];
      if (route.target == kUnrouted || static_cast<uint32_t>(route.pairIndex) >= params_.cells.count)
        continue;
      InboxCell::at(step_, params_.cells, rankOf(route.target), route.pairIndex)
          .pushExtraWord(slot % rows_.byTopk(), __float_as_uint(weight));
    }
  }

  // All threads.
  __device__ __forceinline__ void push(int warp, Choice choice) const {
    const Worker worker = workerFor(warp, choice.turns);
#pragma unroll 1
    for (uint32_t number = worker.index; number < choice.turns; number += worker.count) {
      const Turn turn = Turn::at(step_, number, params_.strips);
      const Held held = params_.held[turn.peer];
      if (turn.cell >= (choice.pushed == Pushed::kRows ? held.rows : held.pairs)) continue;
      const int32_t pair = held.firstPair + turn.cell;
      Strip<> strip;
      if (choice.pushed == Pushed::kRows) {
        const int32_t row = call_.plan.layout == epcclRankMajor
                                ? pair
                                : call_.plan.recvSlotRows[held.firstPair * rows_.topk() + turn.cell];
        strip = copy(row, turn.strip);
      } else {
        CombineRows::Slot slot = rows_.slotOf(pair, laneId());
        const Wait wait = rows_.takesTokenWeights() ? awaitWeight(turn, slot) : Wait::kCame;
        if (wait == Wait::kStop) return;
        if (wait == Wait::kLost) continue;
        const uint32_t lanes = rows_.termsOf(slot);
        const bool isOneRow = call_.plan.layout == epcclRankMajor && !rows_.weightsPairs() && lanes != 0;
        strip = isOneRow ? copy(pair, turn.strip) : sum(lanes, slot, turn.strip);
      }
      pushStrip(turn, turn.strip, strip);
    }
  }

  // All threads, in a first half with counters. It waits for no peer: if any weights have not come by the
  // time that the rows are written, the second half pushes all sums again.
  //
  // A Turn's `strip` is here a run. Each lane watches up to 32 of the warp's turns, with a bit for each.
  __device__ __forceinline__ void pushAsWritten(int warp, Choice choice) const {
    const Worker worker = Worker::of(warp, kBlockWarps);
    const uint32_t turns = choice.turns / params_.strips * params_.runs.value();
    const uint32_t stride = kLanes * worker.count;
    CounterWatch watch(step_, call_);
#pragma unroll 1
    for (uint32_t start = worker.index; start < turns; start += 32 * stride) {
      const uint32_t first = start + laneId() * worker.count;
      const uint32_t count = first < turns ? min(ceilDiv(turns - first, stride), 32U) : 0;
      auto pending = static_cast<uint32_t>((uint64_t{1} << count) - 1);
      for (SpinTimeout timeout;;) {
        bool lacksRows = false;
#pragma unroll 1
        for (uint32_t bits = __reduce_or_sync(kAllLanes, pending); bits != 0; bits &= bits - 1) {
          const uint32_t bit = bits & -bits;
          const uint32_t number = first + firstLane(bit) * stride;
          const Turn turn = Turn::at(step_, number, params_.runs);
          const Held held = params_.held[turn.peer];
          if (turn.cell >= held.pairs) pending &= ~bit;
          const bool isDue = (pending & bit) != 0 && watch.hasRows(held.firstPair + turn.cell);
          lacksRows |= (pending & bit) != 0 && !isDue;
          __syncwarp();  // what one lane acquired now holds for all
          forEachLane(ballot(isDue), [&](int lane) {
            if (!pushRun(Turn::at(step_, fromLane(number, lane), params_.runs))) return;
            if (laneId() == lane) pending &= ~bit;
            timeout.renew();
          });
        }
        const uint32_t late = ballot(lacksRows);
        if (late == 0) break;
        if (timeout.runsOut(step_, late, step_.rank())) return;
      }
      if (pending != 0) storeRelaxed(&call_.plan.state->unpushedStep, step_.number());
    }
  }

 private:
  __device__ __forceinline__ void pushStrip(Turn turn, uint32_t index, const Strip<>& strip) const {
    InboxCell::at(step_, params_.cells, turn.peer, turn.cell)
        .push(turn.peer, {index}, tagged(strip, tagOf(step_.number())));
  }

  // False if its weights have not come.
  __device__ __forceinline__ bool pushRun(Turn turn) const {
    CombineRows::Slot slot = rows_.slotOf(params_.held[turn.peer].firstPair + turn.cell, laneId());
    const uint32_t first = turn.strip * params_.cells.strips / params_.runs;
    const uint32_t end = (turn.strip + 1) * params_.cells.strips / params_.runs;
    // A warp's own loads are too few to wait for memory once for each strip.
    if (step_.usesTma() && slot.row >= 0) {
      tmaPrefetch(rowAt(slot.row) + first * kStripBytes,
                  min(end * kStripBytes, params_.cells.rowBytes) - first * kStripBytes, rowPolicy());
    }
    if (rows_.takesTokenWeights() && ballot(!peekWeight(turn, slot)) != 0) return false;
    const uint32_t lanes = rows_.termsOf(slot);
#pragma unroll 1
    for (uint32_t index = first; index < end; ++index) pushStrip(turn, index, sum(lanes, slot, index));
    return true;
  }

  __device__ __forceinline__ bool peekWeight(Turn turn, CombineRows::Slot& slot) const {
    const InboxCell weights = InboxCell::from(step_, params_.cells, turn.peer, turn.cell);
    const uint32_t tag = tagOf(step_.number());
    const uint2 word = slot.row >= 0 ? weights.peekExtraWord(laneId()) : make_uint2(0, tag);
    slot.weight = __uint_as_float(word.x);
    return hasTag(word.y, tag);
  }

  __device__ __forceinline__ Wait awaitWeight(Turn turn, CombineRows::Slot& slot) const {
    return awaitPushed(step_, turn.peer, [&] { return peekWeight(turn, slot); });
  }

  __device__ const std::byte* rowAt(int32_t row) const {
    return static_cast<const std::byte*>(call_.in.rows) + rows_.offsetOf(row, 0);
  }

  __device__ __forceinline__ Strip<> copy(int32_t row, uint32_t index) const {
    return loadStrip(rowAt(row), params_.cells.rowBytes, {index});
  }

  __device__ __forceinline__ Strip<> sum(uint32_t lanes, CombineRows::Slot slot, uint32_t index) const {
    constexpr int kBatch = 4;  // terms in flight
    const uint32_t bytes = params_.cells.rowBytes;
    Strip<> strip{};
    if (lanes != 0) {
      withFloats(call_.in.type, [&]<class Row>(Row) {
        PieceSum<Row, kStripRounds, kBatch> sum(rowAt(slot.row), slot.weight, index * kStripBytes, bytes);
        sum.add(lanes);
#pragma unroll
        for (int round = 0; round < kStripRounds; ++round) strip.of[round] = sum.rounded(round);
      });
    }
    return strip;
  }

  const StepContext& step_;
  const CombineParams& params_;
  const CombineCall& call_;
  const CombineRows& rows_;
};

class Collector {
 public:
  // Without `hasAgreement`, no rank is absent.
  __device__ Collector(const CombineChannel& channel, const CombineParams& params, const CombineRows& rows,
                       bool hasAgreement)
      : step_(channel.step()),
        params_(params),
        call_(params.staged.call),
        rows_(rows),
        agreement_(channel, params.agreement),
        hasAgreement_(hasAgreement) {}

  // One warp of block 0.
  __device__ __forceinline__ void countRows() const {
    uint32_t rows = 0;
#pragma unroll 1
    for (int peer = laneId(); peer < step_.ranks(); peer += kLanes) {
      if (peer != step_.rank() && !lacks(peer))
        rows += call_.plan.sentCounts[step_.ranks() * call_.plan.localExperts + peer];
    }
    if (HeaderWords::awaitAnswer(step_) && rows != 0) addTo(step_.rankState().peerRows, rows);
  }

  // All threads. A warp takes a whole strip if there are many. Else it takes one round, and has registers for
  // more terms at once.
  __device__ __forceinline__ void collect(int warp, Pushed pushed) const {
    const uint32_t rounds = step_.state().plan.tokens * params_.rounds.value();
    const bool inRounds = pushed == Pushed::kRows || rounds <= gridDim.x * kBlockWarps;
    const Divisor& parts = inRounds ? params_.rounds : params_.strips;
    const uint32_t units = step_.state().plan.tokens * parts.value();
    // The first warps push, and the last four check the headers of up to eight ranks.
    const Worker worker = workerFor((2 * kBlockWarps - 5 - warp) % kBlockWarps, units);
#pragma unroll 1
    for (uint32_t unit = worker.index; unit < units; unit += worker.count) {
      const uint32_t token = unit / parts;
      const uint32_t part = unit % parts;
      const SlotRoute route = rows_.routeOf(token);
      const int peer = rankOf(route.target);
      bool isOut = peer >= 0 && lacks(peer);
      Wait wait = Wait::kLost;
#pragma unroll 1
      for (int late = -1; wait == Wait::kLost;) {
        const Terms terms = listTerms(pushed, token, route, isOut);
        withFloats(call_.in.type, [&]<class Row>(Row) {
          wait = inRounds ? collect<Row, 1>(token, {part / kStripRounds, part % kStripRounds}, terms, late)
                          : collect<Row, kStripRounds>(token, {part}, terms, late);
        });
        if (!masksRanks(step_) || wait != Wait::kLost) break;
        if (!HeaderWords::awaitAnswer(step_)) return;  // it may only be absent, which spoils nothing
        noteLoss(step_, late);
        isOut |= peer == late;
      }
      if (wait == Wait::kStop) break;
    }
  }

 private:
  struct Terms {
    int count;
    bool hasZeros;
  };

  __device__ bool lacks(int peer) const { return hasAgreement_ && agreement_.lacks(peer); }
  __device__ TokenTerm* warpTerms() const { return &params_.terms[warpId() * kLanes]; }

  // Each lane has one of the token's slots, whose rank may be out of the step.
  __device__ __forceinline__ Terms listTerms(Pushed pushed, uint32_t token, const SlotRoute& route,
                                             bool isOut) const {
    const int peer = rankOf(route.target);
    const bool hasSlots = pushed == Pushed::kRows && call_.plan.layout != epcclRankMajor;
    const bool isTerm = !isOut && (hasSlots ? peer >= 0 : route.isLast != 0);
    const uint32_t lanes = ballot(isTerm);
    int position = __popc(lanes & lanesBelow());
    uint32_t cell = route.pairIndex;
    float weight = 1.0F;
    if (pushed == Pushed::kRows) {
      const uint32_t slot = token * rows_.topk() + laneId();
      if (peer >= 0) weight = call_.in.tokenWeights[slot];
      if (isTerm && hasSlots) cell = call_.plan.slotIndices[slot];
      const uint32_t sameRank = __match_any_sync(kAllLanes, peer);
      if (hasSlots) {
        position = positionOf(isTerm, sameRank);
      } else {
        weight = sumOfGroup(sameRank, weight);
      }
    }
    cell = min(cell, params_.cells.count - 1);  // a rank that has more of ours does not push
    __syncwarp();                               // the last unit's terms have been read
    if (isTerm) {
      warpTerms()[position] = {InboxCell::from(step_, params_.cells, peer, cell).offsets(), weight,
                               static_cast<uint16_t>(peer), static_cast<uint16_t>(route.isLast)};
    }
    __syncwarp();
    return {__popc(lanes), lanes == 0 || (masksRanks(step_) && ballot(isOut) != 0)};
  }

  // Terms go by their rank's last slot, and then by their own.
  __device__ __forceinline__ int positionOf(bool isTerm, uint32_t sameRank) const {
    const int key = isTerm ? lastLane(sameRank) * kLanes + laneId() : INT32_MAX;
    int position = 0;
#pragma unroll 4
    for (int lane = 0; lane < rows_.topk(); ++lane) position += fromLane(key, lane) < key;
    return position;
  }

  template <class Row, int kRounds>
  __device__ __forceinline__ Wait collect(uint32_t token, StripPlace place, Terms terms, int& late) const {
    TokenSum<Row, kRounds> sum(step_, params_.cells, place, warpTerms(), terms.hasZeros);
    const Wait wait = sum.add(terms.count, late);
    if (wait != Wait::kCame) return wait;
    if (!HeaderWords::awaitAnswer(step_)) return Wait::kStop;  // a staged combine would use the output
    std::byte* to = static_cast<std::byte*>(call_.out.rows) + rows_.offsetOf(token, 0) + place.offsetOf(0);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (place.offsetOf(round) < params_.cells.rowBytes)
        storeVector(to + round * kRoundBytes, sum.rounded(round), plainPolicy());
    }
    return wait;
  }

  // Each lane adds the weights of its own `lanes`, in order.
  __device__ __forceinline__ float sumOfGroup(uint32_t lanes, float weight) const {
    float sum = -0.0F;
#pragma unroll 1
    for (int lane = 0; lane < rows_.topk(); ++lane) {
      const float theirs = fromLane(weight, lane);
      if ((lanes >> lane & 1) != 0) sum += theirs;
    }
    return sum;
  }

  const StepContext& step_;
  const CombineParams& params_;
  const CombineCall& call_;
  const CombineRows& rows_;
  const Agreement agreement_;
  bool hasAgreement_;
};

// All threads, if we have not pushed, if the headers are not simply all there and alike, or for a first half
// that alsoStages. Unless all ranks have pushed alike, it does all that remains of the call.
template <Traits kTraits>
__device__ __noinline__ Outcome agreeOrStage(const CombineParams& params, uint32_t number, Pushed pushed) {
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
__device__ __forceinline__ bool combine(StepContext& step, const CombineParams& params) {
  const CombineCall& call = params.staged.call;
  const Half half = call.common.half;
  const int warp = uniformWarpId();
  const CombineChannel channel(step, call.plan);
  const CombineRows rows(channel, call, params.staged.rows);
  const Pusher pusher(step, params, rows);
  if (warp == kEntryWarp) {
    prepareStep(step, call.plan.state, HeaderWords::checkingWarps(step));
  } else if (warp == kEntryWarp - 1) {
    pusher.choose();
  } else {
    pusher.prefetch(warp);
  }
  if (!enterTogether(step)) return false;

  const Choice choice = params.choice[0];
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
      const Collector collector(channel, params, rows, hasAgreed);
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
    pushCombine(const __grid_constant__ CombineParams params) {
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
using CombineKernels = Instances<Algorithm::kPushCombine, CombineParams, CombineCode>;

}  // namespace

void preloadPushCombine(uint32_t sharedBytes) { CombineKernels::preload(sharedBytes); }

void launchPush(KernelId kernel, const DeviceComm& comm, const CombineCall& call, const Launch& where) {
  const InboxCells cells = inboxCellsOf(comm, call);
  const Grid grid = Grid::of(comm, where, call.plan, cells.strips);
  SharedArena arena(comm.sharedBytes);
  CombineParams params{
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
