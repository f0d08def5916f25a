// The zero-copy dispatch, as the host sees it.
#pragma once

#include "gpu/launch/device_comm.h"
#include "gpu/launch/kernel_table.h"

namespace epccl::gpu {

void preloadZeroCopyDispatch(uint32_t sharedBytes);
void launchZeroCopy(KernelId kernel, const DeviceComm& comm, const DispatchCall& call, const Launch& where);

}  // namespace epccl::gpu
