#pragma once

#include <mutex>
#include <vector>

#include "memory/sharing.h"

namespace epccl::memory {

// The memory from epcclMemAlloc. A rank cannot know when a peer will next ask it to read a block in place, so
// it keeps each peer's block mapped until that peer says, at a later allocation, that it has freed it.
class BufferRegistry {
 public:
  struct Place {
    const uint64_t* addresses;  // [R] in the engine's memory: where each rank has mapped the block, or 0
    uint64_t offset;
  };

  explicit BufferRegistry(int rank) : rank_(rank) {}

  void* allocate(bootstrap::Bootstrap& bootstrap, const Topology& topology, Allocator& allocator,
                 size_t bytes);  // collective
  void free(const void* pointer);
  void clear();

  // All zero unless `pointer` lies in one of this rank's blocks.
  [[nodiscard]] Place find(const void* pointer) const;

 private:
  struct RegisteredBuffer {
    Blocks blocks;
    std::unique_ptr<Memory> addresses;
  };
  void unmapFreedBlocks(bootstrap::Bootstrap& bootstrap);

  int rank_;
  mutable std::mutex mutex_;
  std::vector<RegisteredBuffer> buffers_;  // in the same order on all ranks
};

}  // namespace epccl::memory
