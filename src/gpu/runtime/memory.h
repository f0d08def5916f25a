// The GPU engine's kinds of memory. Releasing a block waits for no kernel, so its users must have finished.
#pragma once

#include <memory>

#include "engine/engine.h"
#include "gpu/runtime/device.h"

namespace epccl::gpu {

std::unique_ptr<Memory> allocatePrivate(std::shared_ptr<Device> device, size_t bytes);
std::unique_ptr<Memory> allocatePinned(std::shared_ptr<Device> device, size_t bytes);  // zeroed
std::unique_ptr<Memory> allocateShared(const std::shared_ptr<Device>& device, size_t bytes);
std::unique_ptr<Memory> mapShared(const std::shared_ptr<Device>& device, int descriptor, size_t bytes);
NicMemory allocateForNic(const std::shared_ptr<Device>& device, size_t bytes);

// Throws ncclInvalidArgument, naming the argument, unless kernels on that GPU can use memory at `pointer`.
void checkReachable(int ordinal, const void* pointer, const char* name);

}  // namespace epccl::gpu
