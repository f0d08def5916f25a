// The checks that route, dispatch and combine have in common.
#pragma once

#include "api/arguments.h"
#include "api/entry.h"

namespace epccl::api {

// The plan, if it and its communicator can take a new call.
comm::Plan& readyPlan(epcclPlan_t plan);

// Plan::describeCall(), once `sms` has been checked.
CallCommon describeCall(const comm::Plan& plan, Operation operation, unsigned flags, int sms);

// Throws unless buffers for `tokens` hold the plan's routing, as far as the host can tell.
void checkHoldsRouting(const comm::Plan& plan, int64_t tokens, const char* name);

void checkPlanMemory(const comm::Plan& plan, const Buffers& buffers);

void checkItems(int64_t tokens, const Tiling& tiling);

}  // namespace epccl::api
