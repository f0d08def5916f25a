// The one-shot algorithms, as the host sees them. They take batches that fit the rings.
#pragma once

#include "gpu/launch/device_comm.h"
#include "gpu/launch/kernel_table.h"

namespace epccl::gpu {

void preloadOneShotDispatch(uint32_t sharedBytes);
void preloadOneShotCombine(uint32_t sharedBytes);

void launchOneShot(KernelId kernel, const DeviceComm& comm, const DispatchCall& call, const Launch& where);
void launchOneShot(KernelId kernel, const DeviceComm& comm, const CombineCall& call, const Launch& where);

}  // namespace epccl::gpu
