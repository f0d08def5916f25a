// Which kernel serves a call. These are pure functions. All kernels of an operation speak one protocol, so
// ranks need not choose alike.
#pragma once

#include "gpu/launch/device_comm.h"
#include "gpu/launch/kernel_table.h"

namespace epccl::gpu {

KernelId chooseKernel(const DeviceComm& comm, const DispatchCall& call);
KernelId chooseKernel(const DeviceComm& comm, const CombineCall& call);
KernelId chooseKernel(const DeviceComm& comm, const AllToAllCall& call);

// Whether this rank's own tokens need no credit.
bool fitsRing(const CombineCall& call);

}  // namespace epccl::gpu
