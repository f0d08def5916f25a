// The kernel that moves weights to replicas and gradients back, as the host sees it.
#pragma once

#include "gpu/launch/device_comm.h"
#include "gpu/launch/kernel_table.h"
#include "protocol/balancing/calls.h"

namespace epccl::gpu {

void preloadReplicaTransfer(uint32_t sharedBytes);
void launchReplicaTransfer(KernelId kernel, const DeviceComm& comm, const ReplicaTransferCall& call,
                           const Launch& where);

}  // namespace epccl::gpu
