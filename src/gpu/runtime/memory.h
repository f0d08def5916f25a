// The GPU engine's kinds of memory. Releasing a block waits for no kernel, so its users must have finished.
#pragma once

#include <memory>
#include <utility>

#include "engine/allocator.h"
#include "gpu/runtime/device.h"

namespace epccl::gpu {

class DeviceAllocator final : public Allocator {
 public:
  using WordCopier = void (*)(std::span<const WordCopy> copies, cudaStream_t stream);  // launches a kernel

  DeviceAllocator(std::shared_ptr<Device> device, WordCopier copier)
      : device_(std::move(device)), copier_(copier) {}

  std::unique_ptr<Memory> allocate(size_t bytes) override;
  std::unique_ptr<Memory> allocateHost(size_t bytes) override;
  std::unique_ptr<Memory> allocateHostPages(size_t bytes) override;
  // GPU memory of its own. What allocate() gives may keep a far larger piece of its pool in use.
  std::unique_ptr<Memory> allocatePages(size_t bytes);
  ShareableMemory allocateShareable(size_t bytes) override;
  NicMemory allocateForNic(size_t bytes) override;
  std::unique_ptr<Memory> map(const ShareableHandle& handle) override;
  ShareableHandle shareAgain(const Memory& shareable) override;
  void vacate(Memory& block, size_t stubBytes = 0) override;
  void refill(Memory& block) override;
  Descriptor dmaBufOf(const Memory& forNic, bool overPcie) override;
  void copy(void* to, const void* from, size_t bytes) override { device_->copy(to, from, bytes); }
  void clear(void* memory, size_t bytes) override { device_->clear(memory, bytes); }
  void copyWords(std::span<const WordCopy> copies) override;
  bool setSharing(Sharing sharing) override;
  Sharing sharing() const override { return sharing_; }

 private:
  std::shared_ptr<Device> device_;
  WordCopier copier_;
  Sharing sharing_ = Sharing::kMachine;
};

// Throws ncclInvalidArgument, naming the argument, unless kernels on that GPU can use memory at `pointer`.
void checkReachable(int ordinal, const void* pointer, const char* name);

}  // namespace epccl::gpu
