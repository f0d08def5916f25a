// The pipelined algorithms, as the host sees them. They take batches of any size.
#pragma once

#include "gpu/launch/device_comm.h"
#include "gpu/launch/kernel_table.h"

namespace epccl::gpu {

void preloadPipelinedDispatch(uint32_t sharedBytes);
void preloadPipelinedCombine(uint32_t sharedBytes);
void preloadPipelinedAllToAll(uint32_t sharedBytes);

void launchPipelined(KernelId kernel, const DeviceComm& comm, const DispatchCall& call, const Launch& where);
void launchPipelined(KernelId kernel, const DeviceComm& comm, const CombineCall& call, const Launch& where);
void launchPipelined(KernelId kernel, const DeviceComm& comm, const AllToAllCall& call, const Launch& where);

}  // namespace epccl::gpu
