#pragma once

#include <memory>
#include <variant>

#include "api/arguments.h"
#include "comm/communicator.h"
#include "protocol/calls.h"

namespace epccl::api {

// What a plan's calls so far have left in its memory, or will have once they have run.
struct PlanContent {
  bool routed = false;
  bool dispatched = false;
  bool weighted = false;
};

// A combine whose weights travel to the experts in a step of their own.
struct WeightsThenCombine {
  DispatchCall weights;
  CombineCall combine;
};

struct FinishedEarly {};  // see InFlightCalls::finishEarly()

}  // namespace epccl::api

struct epcclPlan {
  std::shared_ptr<epccl::comm::Communicator> communicator;
  std::unique_ptr<epccl::Memory> memory;  // null if it is the caller's
  bool memoryUnmapped = false;            // when the plan was created, so each call checks it
  epccl::PlanView view{};

  epccl::api::PlanContent latest;
  // A captured call may be replayed at any time, so what one provides counts for good. Engines check again.
  epccl::api::PlanContent captured;
  int64_t leastTokens = 0;  // that the routing is known to have
  bool holdsRows = false;   // the latest dispatch had room for some

  epccl::comm::HostCounts::Request countsRequest = 0;

  // The split call that epcclComplete finishes.
  std::variant<std::monostate, epccl::DispatchCall, epccl::CombineCall, epccl::api::WeightsThenCombine,
               epccl::api::FinishedEarly>
      split;
  size_t splitPlace = 0;

  [[nodiscard]] bool splitPending() const { return split.index() != 0; }
  [[nodiscard]] bool has(bool epccl::api::PlanContent::*content) const {
    return latest.*content || captured.*content;
  }
};

namespace epccl::api {

// The plan, if it and its communicator can take a new call.
epcclPlan& readyPlan(epcclPlan_t plan);

// The header fields and options that route, dispatch and combine have in common.
CallCommon describeCall(const epcclPlan& plan, Operation operation, unsigned flags, int sms);

// Throws unless buffers for `tokens` hold the plan's routing, as far as the host can tell.
void checkHoldsRouting(const epcclPlan& plan, int64_t tokens, const char* name);

void checkPlanMemory(const epcclPlan& plan, const Buffers& buffers);

void checkItems(int64_t tokens, const Tiling& tiling);

// Says whether the stream captured it.
template <class Call>
bool runOnEngine(comm::Communicator& communicator, const Call& call, cudaStream_t stream) {
  const bool captured = communicator.engine().isCapturing(stream);
  communicator.engine().run(call, stream);
  communicator.status().rejectedCalls().countLaunch(captured);
  return captured;
}

// Hands a checked call to the engine. Follow it with the plan's bookkeeping, and then with finishCall().
bool launch(epcclPlan& plan, const DispatchCall& call, cudaStream_t stream);  // as runOnEngine()
void launch(epcclPlan& plan, const CombineCall& call, cudaStream_t stream);
// If split, it does nothing until epcclComplete.
void launch(epcclPlan& plan, const WeightsThenCombine& calls, bool split, cudaStream_t stream);

// Runs what remains of the plan's split call.
void completeSplit(epcclPlan& plan, cudaStream_t stream);

inline void finishCall(comm::Communicator& communicator) {
  if (communicator.isSynchronous()) communicator.status().checkFinishedCall();
}

}  // namespace epccl::api
