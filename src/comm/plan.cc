#include "comm/plan.h"

#include <atomic>

#include "base/random.h"

namespace epccl::comm {
namespace {

// No two plans of a process share one, and leftovers in the caller's memory match only by chance.
uint64_t newCookie() {
  static std::atomic<uint64_t> next = randomValue<uint64_t>() | 1;
  return next.fetch_add(2, std::memory_order_relaxed);
}

}  // namespace

size_t Plan::bytesFor(PlanView shape, const WorkspaceMap& map) {
  return shape.layOut(map.ranks, map.spansNodes(), nullptr);
}

Plan::Plan(std::shared_ptr<Communicator> communicator, const PlanView& shape)
    : communicator_(std::move(communicator)),
      memory_(communicator_->engine().allocator().allocate(bytesFor(shape, communicator_->map()))),
      view_(shape) {
  placeIn(memory_->data());
}

Plan::Plan(std::shared_ptr<Communicator> communicator, const PlanView& shape, std::byte* memory,
           bool unmapped)
    : communicator_(std::move(communicator)), wasUnmapped_(unmapped), view_(shape) {
  placeIn(memory);
}

void Plan::placeIn(std::byte* memory) {
  const WorkspaceMap& map = communicator_->map();
  view_.cookie = newCookie();
  view_.layOut(map.ranks, map.spansNodes(), memory);
}

void Plan::checkNoSplitCall() const {
  if (hasSplitCall()) fail(ncclInvalidUsage, "the plan's split call awaits epcclComplete");
}

void Plan::checkReady() const {
  communicator_->status().check();
  checkNoSplitCall();
  communicator_->inFlightCalls().checkRoom();
}

void Plan::checkDestroyable() const {
  communicator_->checkProcess();
  if (!communicator_->status().failed()) checkNoSplitCall();
}

CallCommon Plan::describeCall(Operation operation, unsigned flags, int sms) const {
  CallCommon common{.half = (flags & EPCCL_SPLIT) != 0 ? Half::kFirst : Half::kWhole, .sms = sms};
  common.fields[kFieldOperation] = static_cast<uint32_t>(operation);
  common.fields[kFieldFlags] = flags & ~(EPCCL_DROP_OVERFLOW | EPCCL_HOST_COUNTS | EPCCL_SWIZZLE_SCALES);
  common.fields[kFieldExperts] = view_.experts | view_.localExperts << 16;
  common.fields[kFieldTopk] = view_.topk;
  common.fields[kFieldLayout] = view_.layout | static_cast<uint32_t>(view_.path) << 8;
  return common;
}

Tiling Plan::tilingWithoutRows() const {
  return tileDispatch(communicator_->map(), {.topk = view_.topk}, false, view_.path);
}

template <class Call>
void Plan::noteInFlight(const Call& call, Half half) {
  InFlightCalls& inFlight = communicator_->inFlightCalls();
  if (half == Half::kWhole) {
    inFlight.start();
    return;
  }
  splitPlace_ = inFlight.start([this](cudaStream_t stream) { runSecondHalf(stream); });
  split_ = call;
  splitLife_ = inFlight.life();
}

void Plan::dispatch(DispatchCall& call, cudaStream_t stream) {
  HostCounts& counts = communicator_->hostCounts();
  if ((call.in.flags & EPCCL_HOST_COUNTS) != 0) {
    if (communicator_->engine().isCapturing(stream))
      fail(ncclInvalidUsage, "in->flags: EPCCL_HOST_COUNTS cannot be used under stream capture");
    call.countsTicket = HostCounts::ticket(counts.next());
    call.hostCounts = counts.wordsOf(counts.next());
  }
  const bool captured = communicator_->launch(call, stream);
  noteInFlight(call, call.common.half);

  if (call.hostCounts != nullptr) {
    countsRequest_ = counts.next();
    counts.issue();
  }
  content_.note(call, captured);
  communicator_->finishCall();
}

// A relayed combine has no ring from a token's rank to its experts, and the CPU engine no launch to save.
bool Plan::takesTwoSteps(const CombineCall& call) const {
  return (call.in.flags & EPCCL_TOKEN_WEIGHTS) != 0 &&
         (communicator_->isSynchronous() || communicator_->map().hasRelays(view_.path));
}

Plan::WeightsThenCombine Plan::inTwoSteps(CombineCall combine) const {
  constexpr unsigned kFlags = EPCCL_REUSE_ROUTING | EPCCL_WEIGHTED | kWeightsOnly;
  DispatchCall weights{.common = describeCall(Operation::kDispatch, kFlags, combine.in.sms),
                       .plan = view_,
                       .in = EPCCL_DISPATCH_IN_INITIALIZER,
                       .out = EPCCL_DISPATCH_OUT_INITIALIZER};
  weights.in.flags = kFlags;
  weights.in.tokens = combine.out.tokens;
  weights.in.weights = combine.in.tokenWeights;
  weights.common.tiling = tilingWithoutRows();
  weights.common.waitNanoseconds = combine.common.waitNanoseconds;

  combine.in.flags = (combine.in.flags & EPCCL_WEIGHT_GRADS) | EPCCL_WEIGHTED;
  combine.common.half = Half::kWhole;
  return {weights, combine};
}

void Plan::runBoth(const WeightsThenCombine& calls, cudaStream_t stream) {
  communicator_->inFlightCalls().finishEarly(stream);
  communicator_->launch(calls.weights, stream);
  communicator_->launch(calls.combine, stream);
}

CombineCall Plan::forSecondHalf(CombineCall call) const {
  if (call.in.counters != nullptr && call.common.half == Half::kFirst)
    call.widenForSecondHalf(communicator_->engine().defaultSms());
  return call;
}

void Plan::combine(const CombineCall& call, cudaStream_t stream) {
  if (takesTwoSteps(call)) {
    const WeightsThenCombine calls = inTwoSteps(forSecondHalf(call));
    if (call.common.half == Half::kWhole) runBoth(calls, stream);
    noteInFlight(calls, call.common.half);
  } else {
    communicator_->launch(call, stream);
    noteInFlight(forSecondHalf(call), call.common.half);
  }
  content_.note(call);
  communicator_->finishCall();
}

template <class Call>
bool Plan::runSecondHalfOf(cudaStream_t stream) {
  const auto* first = std::get_if<Call>(&split_);
  if (first == nullptr) return false;
  Call second = *first;
  second.common.half = Half::kSecond;
  communicator_->launch(second, stream);
  split_ = FinishedEarly{};
  return true;
}

bool Plan::runSecondHalf(cudaStream_t stream) {
  return runSecondHalfOf<DispatchCall>(stream) || runSecondHalfOf<CombineCall>(stream);
}

bool Plan::splitCallOwesCounts() const {
  const auto* call = std::get_if<DispatchCall>(&split_);
  return hasSplitCall() && call != nullptr && call->hostCounts != nullptr;
}

void Plan::complete(cudaStream_t stream) {
  communicator_->status().check();
  if (!hasSplitCall()) fail(ncclInvalidUsage, "the plan has no split call (EPCCL_SPLIT) to complete");
  if (splitCallOwesCounts() && communicator_->engine().isCapturing(stream)) {
    fail(ncclInvalidUsage, "a call with EPCCL_HOST_COUNTS cannot be completed under stream capture");
  }
  if (const auto* calls = std::get_if<WeightsThenCombine>(&split_)) {
    runBoth(*calls, stream);
  } else if (!runSecondHalf(stream)) {
    communicator_->engine().follow(stream);
  }
  split_ = std::monostate{};
  communicator_->inFlightCalls().complete(splitPlace_);
  communicator_->finishCall();
}

void Plan::waitCounts(int64_t* demand, int64_t* recvTokens, int32_t* expertCounts) const {
  communicator_->status().check();
  if (countsRequest_ == 0) fail(ncclInvalidUsage, "no call on this plan had EPCCL_HOST_COUNTS");
  if (splitCallOwesCounts()) fail(ncclInvalidUsage, "a split call's counts come only after epcclComplete");
  const auto word = [&](int index) {
    return communicator_->hostCounts().await(countsRequest_, index, communicator_->status());
  };
  const int64_t rows = int64_t{word(kCountsDemandHigh)} << 32 | word(kCountsDemandLow);
  if (demand != nullptr) *demand = rows;
  if (recvTokens != nullptr) *recvTokens = word(kCountsTokens);
  for (int expert = 0; expertCounts != nullptr && expert < view_.localExperts; ++expert) {
    expertCounts[expert] = static_cast<int32_t>(word(kCountsExperts + expert));
  }
}

}  // namespace epccl::comm
