// The zero-copy kernels, as the host sees them.
#pragma once

#include "gpu/launch/device_comm.h"
#include "gpu/launch/kernel_table.h"

namespace epccl::gpu {

void preloadZeroCopyDispatch(uint32_t sharedBytes);
void preloadZeroCopyCombine(uint32_t sharedBytes);
void launchZeroCopy(KernelId kernel, const DeviceComm& comm, const CombineCall& call, const Launch& where);
void launchZeroCopy(KernelId kernel, const DeviceComm& comm, const DispatchCall& call, const Launch& where);

}  // namespace epccl::gpu
