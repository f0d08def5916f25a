// Hands checked calls to the engine, whole or in halves.
#include "api/plan.h"

namespace epccl::api {
namespace {

template <class Call>
bool runSecondHalf(epcclPlan& plan, cudaStream_t stream) {
  const auto* first = std::get_if<Call>(&plan.split);
  if (first == nullptr) return false;
  Call second = *first;
  second.common.half = Half::kSecond;
  runOnEngine(*plan.communicator, second, stream);
  plan.split = FinishedEarly{};
  return true;
}

bool runSecondHalf(epcclPlan& plan, cudaStream_t stream) {
  return runSecondHalf<DispatchCall>(plan, stream) || runSecondHalf<CombineCall>(plan, stream);
}

void runBoth(comm::Communicator& communicator, const WeightsThenCombine& calls, cudaStream_t stream) {
  communicator.inFlightCalls().finishEarly(stream);
  runOnEngine(communicator, calls.weights, stream);
  runOnEngine(communicator, calls.combine, stream);
}

template <class Call>
void count(epcclPlan& plan, const Call& call, bool split) {
  comm::InFlightCalls& inFlight = plan.communicator->inFlightCalls();
  if (!split) {
    inFlight.start();
    return;
  }
  plan.splitPlace = inFlight.start([&plan](cudaStream_t stream) { runSecondHalf(plan, stream); });
  plan.split = call;
}

}  // namespace

bool launch(epcclPlan& plan, const DispatchCall& call, cudaStream_t stream) {
  const bool captured = runOnEngine(*plan.communicator, call, stream);
  count(plan, call, call.common.half == Half::kFirst);
  return captured;
}

void launch(epcclPlan& plan, const CombineCall& call, cudaStream_t stream) {
  runOnEngine(*plan.communicator, call, stream);
  count(plan, call, call.common.half == Half::kFirst);
}

void launch(epcclPlan& plan, const WeightsThenCombine& calls, bool split, cudaStream_t stream) {
  if (!split) runBoth(*plan.communicator, calls, stream);
  count(plan, calls, split);
}

void completeSplit(epcclPlan& plan, cudaStream_t stream) {
  comm::Communicator& communicator = *plan.communicator;
  if (const auto* calls = std::get_if<WeightsThenCombine>(&plan.split)) {
    runBoth(communicator, *calls, stream);
  } else if (!runSecondHalf(plan, stream)) {
    communicator.engine().follow(stream);
  }
  plan.split = {};
  communicator.inFlightCalls().complete(plan.splitPlace);
}

}  // namespace epccl::api
