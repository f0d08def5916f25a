// The kernels that turn experts into places, as the host sees them.
#pragma once

#include "gpu/launch/device_comm.h"
#include "gpu/launch/kernel_table.h"
#include "protocol/balancing/calls.h"

namespace epccl::gpu {

void preloadBalance(uint32_t sharedBytes);
void launchBalance(KernelId kernel, const DeviceComm& comm, const BalanceCall& call, const Launch& where);
void launchReroute(const DeviceComm& comm, const BalanceCall& call, cudaStream_t stream);  // takes no step

}  // namespace epccl::gpu
