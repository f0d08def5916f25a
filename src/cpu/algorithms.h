// The collective operations, each run within a step.
#pragma once

#include "cpu/step/step.h"
#include "protocol/calls.h"

namespace epccl::cpu {

void runDispatch(Step& step, const DispatchCall& call);  // and route
void runCombine(Step& step, const CombineCall& call);
void runAllToAll(Step& step, const AllToAllCall& call);

}  // namespace epccl::cpu
