// The boundary between C callers and the library's exceptions.
#pragma once

#include <memory>

#include "comm/communicator.h"
#include "comm/plan.h"
#include "epccl.h"

// Plans share the communicator, so that they can be destroyed after it.
struct epcclComm {
  std::shared_ptr<epccl::comm::Communicator> communicator;
};

struct epcclPlan final : epccl::comm::Plan {
  using Plan::Plan;
};

namespace epccl::api {

// These throw for null, and in a forked child.
comm::Communicator& communicatorOf(epcclComm_t comm);
comm::Communicator& communicatorOf(epcclPlan_t plan);
inline comm::Communicator& uncheckedCommunicatorOf(epcclComm& comm) { return *comm.communicator; }
inline comm::Communicator& uncheckedCommunicatorOf(epcclPlan& plan) { return plan.communicator(); }

// Keeps the message for epcclGetLastError, logs it, and returns the code. `function` may be null.
ncclResult_t report(const char* function, ncclResult_t code, const char* message) noexcept;
ncclResult_t reportCurrentException(const char* function) noexcept;

void pushRange(const char* name) noexcept;
void popRange() noexcept;

// Runs the body of a public function in an NVTX range of that name.
template <class Body>
ncclResult_t enter(const char* function, Body&& body) noexcept {
  ncclResult_t result = ncclSuccess;
  pushRange(function);
  try {
    body();
  } catch (...) {
    result = reportCurrentException(function);
  }
  popRange();
  return result;
}

// The same for a call that peers wait for. `owner` is its plan or communicator, and may be null.
template <class Owner, class Body>
ncclResult_t enterCollective(const char* function, Owner* owner, Body&& body) noexcept {
  if (owner == nullptr) return enter(function, body);
  if (uncheckedCommunicatorOf(*owner).isInForkedChild())
    return enter(function, [&] { communicatorOf(owner); });
  status::RejectedCalls& rejectedCalls = uncheckedCommunicatorOf(*owner).status().rejectedCalls();
  const uint64_t launches = rejectedCalls.launches();
  const ncclResult_t result = enter(function, body);
  if (result != ncclSuccess && rejectedCalls.launches() == launches) {
    rejectedCalls.note(epcclGetLastError(nullptr));
  } else {
    rejectedCalls.answer();
  }
  return result;
}

}  // namespace epccl::api
