// The one place that knows every algorithm.
#pragma once

#include "gpu/launch/device_comm.h"
#include "gpu/launch/kernel_table.h"
#include "protocol/balancing/calls.h"

namespace epccl::gpu {

// Loads every kernel on the current device, since a lazy load can wait for a kernel that waits for it.
void preloadKernels(uint32_t sharedBytes);

// `kernel` is what chooseKernel() gave for the call.
void launch(KernelId kernel, const DeviceComm& comm, const DispatchCall& call, const Launch& where);
void launch(KernelId kernel, const DeviceComm& comm, const CombineCall& call, const Launch& where);
void launch(KernelId kernel, const DeviceComm& comm, const AllToAllCall& call, const Launch& where);
void launch(KernelId kernel, const DeviceComm& comm, const BalanceCall& call, const Launch& where);
void launch(KernelId kernel, const DeviceComm& comm, const ReplicaTransferCall& call, const Launch& where);

}  // namespace epccl::gpu
