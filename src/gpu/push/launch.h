// The algorithms that push, as the host sees them. They take batches that fit the inboxes.
#pragma once

#include "gpu/launch/device_comm.h"
#include "gpu/launch/kernel_table.h"

namespace epccl::gpu {

void preloadPushDispatch(uint32_t sharedBytes);
void preloadPushCombine(uint32_t sharedBytes);

void launchPush(KernelId kernel, const DeviceComm& comm, const DispatchCall& call, const Launch& where);
void launchPush(KernelId kernel, const DeviceComm& comm, const CombineCall& call, const Launch& where);

}  // namespace epccl::gpu
