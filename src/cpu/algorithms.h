// The collective operations, each run within a step.
#pragma once

#include "cpu/step/step.h"
#include "protocol/balancing/calls.h"
#include "protocol/calls.h"

namespace epccl::cpu {

void runDispatch(Step& step, const DispatchCall& call);  // and route
void runCombine(Step& step, const CombineCall& call);
void runAllToAll(Step& step, const AllToAllCall& call);
void runBalance(Step& step, const BalanceCall& call);  // and rebalance
void runReplicaTransfer(Step& step, const ReplicaTransferCall& call);

void reroute(const Peers& peers, const BalanceCall& call);  // which is local, and takes no step

}  // namespace epccl::cpu
