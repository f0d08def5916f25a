// The GPU engine's kinds of memory. Releasing a block waits for no kernel, so its users must have finished.
#pragma once

#include <memory>
#include <utility>

#include "engine/allocator.h"
#include "gpu/runtime/device.h"

namespace epccl::gpu {

class DeviceAllocator final : public Allocator {
 public:
  explicit DeviceAllocator(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  std::unique_ptr<Memory> allocate(size_t bytes) override;
  std::unique_ptr<Memory> allocateHost(size_t bytes) override;
  ShareableMemory allocateShareable(size_t bytes) override;
  NicMemory allocateForNic(size_t bytes) override;
  std::unique_ptr<Memory> map(const ShareableHandle& handle) override;
  void copy(void* to, const void* from, size_t bytes) override { device_->copy(to, from, bytes); }

 private:
  std::shared_ptr<Device> device_;
};

// Throws ncclInvalidArgument, naming the argument, unless kernels on that GPU can use memory at `pointer`.
void checkReachable(int ordinal, const void* pointer, const char* name);

}  // namespace epccl::gpu
