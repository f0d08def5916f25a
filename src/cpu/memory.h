#pragma once

#include <cstring>

#include "engine/allocator.h"

namespace epccl::cpu {

// Page-aligned, zeroed host memory, none of which a forked child keeps alive.
class HostAllocator final : public Allocator {
 public:
  std::unique_ptr<Memory> allocate(size_t bytes) override;
  std::unique_ptr<Memory> allocateHost(size_t bytes) override { return allocate(bytes); }
  // Every page is reserved here, so that a shortage is an error now and not a bus error later.
  ShareableMemory allocateShareable(size_t bytes) override;
  std::unique_ptr<Memory> map(const ShareableHandle& handle) override;
  ShareableHandle shareAgain(const Memory& shareable) override;
  void vacate(Memory& block, size_t stubBytes = 0) override;
  void refill(Memory& block) override;
  void copy(void* to, const void* from, size_t bytes) override;
  void clear(void* memory, size_t bytes) override { std::memset(memory, 0, bytes); }
};

}  // namespace epccl::cpu
