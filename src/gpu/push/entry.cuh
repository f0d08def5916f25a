// How a kernel that pushes enters its step and exchanges headers, when nothing is out of the ordinary.
//
// A step of a few tokens is a chain of some hundred dependent instructions, and each jump may miss the
// instruction cache. So warps keep to their own roles, and all that is rare lies in functions of its own.
#pragma once

#include "gpu/channel/wire.cuh"
#include "gpu/step/header_exchange.cuh"
#include "gpu/step/step.cuh"

namespace epccl::gpu {

inline constexpr int kEntryWarp = kBlockWarps - 1;

// The entry warp, in place of enterStep(). `plan` is the routing that the call builds on, if any.
__device__ __forceinline__ void prepareStep(StepContext& step, const PlanState* plan,
                                            uint32_t unchecked = 0) {
  const StepParams& params = step.params();
  std::byte* const workspace = params.comm.workspaces[min(laneId(), step.ranks() - 1)];
  if (laneId() < kHostFields) step.state().fields[laneId()] = step.call().fields[laneId()];
  if (laneId() == 0) step.state().unchecked = unchecked;
  if (laneId() == 0) takeNumber(step, plan);
  if (laneId() < step.ranks()) params.workspaces[laneId()] = workspace;
#pragma unroll 1
  for (int peer = kLanes + laneId(); step.has(kWide) && peer < step.ranks(); peer += kLanes)
    params.workspaces[peer] = params.comm.workspaces[peer];
}

// All threads, each once its role has prepared. False if the communicator has failed.
__device__ __forceinline__ bool enterTogether(StepContext& step) {
  __syncwarp();
  syncGroup(kEntryBarrier, kBlockThreads);
  step.setNumber(step.state().number);
  return step.state().mayStart;
}

// The words that ranks exchange: for each peer, a header's fields and then the counts. A thread has one at a
// time.
class HeaderWords {
 public:
  struct Params {
    Divisor each;

    explicit Params(uint32_t counts) : each(kHeaderStride + counts) {}
  };

  // With `hasCounts` false the divisions are shifts.
  __device__ HeaderWords(const StepContext& step, const Params& params, bool hasCounts)
      : step_(step), params_(params), hasCounts_(hasCounts) {}

  // All threads of block 0. `valueOf(peer, word)` gives the fields that differ among readers, and the counts.
  template <class ValueOf>
  __device__ __forceinline__ void post(ValueOf valueOf) const {
#pragma unroll 1
    for (uint32_t index = kBlockThreads - 1 - threadIdx.x; index < words(); index += kBlockThreads) {
      const Word word = wordAt(index);
      const uint32_t value =
          word.isAgreed() ? step_.state().fields[word.number] : valueOf(word.peer, word.number);
      if (word.exists()) Wire::post(step_, word.peer, offsetOf(step_.rank(), word), value);
    }
  }

  // All threads, which get the same answer: whether every rank has come soon, agrees, and has pushed as we
  // have. The words that differ among readers have then gone to `take(peer, word, value)`. If not, an
  // Agreement must be reached.
  template <class Take>
  __device__ __forceinline__ bool allSay(Pushed pushed, Take take) const {
    if (__syncthreads_or(findsOdd(pushed, take)) != 0) return false;
    if (judges()) admitAll({threadIdx.x, kBlockThreads});
    return true;
  }

  // The same without a barrier, for headers without counts: the last warps check() while the others go on,
  // and ask for the answer when they need it. prepareStep() must be told how many they are.
  enum class Answer : uint8_t { kNotYet, kYes, kNo };
  __device__ static int checkingWarps(const StepContext& step) {
    return min(ceilDiv(step.ranks() * kHeaderStride, kLanes), kBlockWarps);
  }
  __device__ __forceinline__ void check(int warp, Pushed pushed) const {
    if (warp < kBlockWarps - checkingWarps(step_)) return;
    findsOdd(pushed, [](int /*peer*/, int /*field*/, uint32_t /*value*/) {});
    __syncwarp();
    const uint32_t before = laneId() == 0 ? atomicAdd(&step_.state().unchecked, -1U) : 0;
    if (judges() && fromLane(before, 0) == 1) admitAll({static_cast<uint32_t>(laneId()), kLanes});
  }
  // The whole warp.
  __device__ static Answer answer(const StepContext& step) {
    const uint32_t left = fromLane(unchecked(step), 0);
    return left == 0 ? Answer::kYes : left >= kOdd ? Answer::kNo : Answer::kNotYet;
  }
  __device__ static bool awaitAnswer(const StepContext& step) {
    Answer found = Answer::kNotYet;
    while ((found = answer(step)) == Answer::kNotYet) relax();
    return found == Answer::kYes;
  }
  // One thread, once an Agreement has found that all have pushed alike.
  __device__ static void overrule(const StepContext& step) { step.state().unchecked = 0; }

 private:
  static constexpr uint32_t kOdd = 4 * kBlockWarps;

  __device__ static uint32_t unchecked(const StepContext& step) {
    return *static_cast<const volatile uint32_t*>(&step.state().unchecked);
  }
  __device__ bool judges() const { return masksRanks(step_) && blockIdx.x == 0; }
  __device__ __forceinline__ void admitAll(Team team) const {
#pragma unroll 1
    for (int peer = team.thread; peer < step_.ranks(); peer += team.threads)
      postToSelf(step_, verdictOn(step_, peer), 1);
  }

  template <class Take>
  __device__ __forceinline__ bool findsOdd(Pushed pushed, Take take) const {
    bool isOdd = step_.call().waitNanoseconds != nullptr;
    const uint32_t evictedBy = judges() ? loadRelaxed(&step_.rankState().evictedBy) : 0;
#pragma unroll 1
    for (uint32_t index = kBlockThreads - 1 - threadIdx.x; index < words() && !isOdd;
         index += kBlockThreads) {
      const Word word = wordAt(index);
      if (!word.exists()) continue;
      const uint32_t ours =
          word.isAgreed() ? step_.state().fields[word.number] : static_cast<uint32_t>(pushed);
      uint32_t value = 0;
      isOdd =
          !await(word, value) || ((checksField(word.number) || word.number == kFieldLow) && value != ours);
      take(word.peer, word.number, value);
    }
    isOdd |= evictedBy != 0;
    if (isOdd) atomicOr(&step_.state().unchecked, kOdd);  // so that nobody waits on for a rank that disagrees
    return isOdd;
  }

  // Some hundred microseconds, beside which it does not matter that an Agreement takes a few.
  static constexpr int kPatience = 512;

  struct Word {
    int peer;
    int number;

    __device__ bool isAgreed() const { return number < kAgreedFields; }
    __device__ bool exists() const { return number < kHeaderFields || number >= kHeaderStride; }
  };

  __device__ uint32_t words() const {
    return step_.ranks() * (hasCounts_ ? params_.each.value() : uint32_t{kHeaderStride});
  }
  __device__ Word wordAt(uint32_t index) const {
    if (!hasCounts_)
      return {static_cast<int>(index / kHeaderStride), static_cast<int>(index % kHeaderStride)};
    return {static_cast<int>(index / params_.each), static_cast<int>(index % params_.each)};
  }
  __device__ uint32_t offsetOf(int writer, Word word) const {
    return !hasCounts_ || word.number < kHeaderStride
               ? step_.map().header(step_.number(), writer, word.number)
               : step_.map().count(step_.number(), writer, word.number - kHeaderStride);
  }

  // One thread. With masking, block 0 goes by the masks and the others by its verdicts.
  __device__ __forceinline__ bool await(Word word, uint32_t& value) const {
    const uint32_t offset = offsetOf(word.peer, word);
#pragma unroll 1
    for (int polls = 0; polls < kPatience; ++polls) {
      const uint64_t found = Wire::peek(step_, offset);
      uint64_t verdict = signalWord(step_.number(), 1);
      if (judges()) verdict = signalWord(step_.number(), loadRelaxed(maskOf(step_, word.peer)) == kMaskClear);
      if (masksRanks(step_) && !judges())
        verdict = loadRelaxed(ownSignal(step_, verdictOn(step_, word.peer)));
      if (verdict == signalWord(step_.number(), 0)) return false;
      value = epccl::valueOf(found);
      if (isCurrent(step_, found) && isCurrent(step_, verdict)) return true;
      if (unchecked(step_) >= kOdd) return false;
      relax();
    }
    return false;
  }

  const StepContext& step_;
  const Params& params_;
  bool hasCounts_;
};

}  // namespace epccl::gpu
