#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <mutex>

#include "memory/registered_buffer.h"
#include "protocol/calls.h"

namespace epccl::memory {

// A communicator's registered buffers. A rank cannot know when a peer will next point it into one, so it
// keeps each peer's block mapped until that peer says, at a later allocation, that it has freed it.
class BufferRegistry {
 public:
  explicit BufferRegistry(int rank) : rank_(rank) {}

  // Collective. Null for no bytes.
  void* allocate(bootstrap::Bootstrap& bootstrap, const Topology& topology, Allocator& allocator,
                 size_t bytes);
  // Collective, when ranks have come or gone: each maps the blocks of those that are now there.
  void shareAgain(HandleExchange& exchange, const Topology& topology, Allocator& allocator);
  void free(const void* pointer);
  void clear();

  // Empty unless `pointer`, and the `bytes` from there on, lie in one of this rank's blocks.
  [[nodiscard]] RegisteredPointer find(const void* pointer, uint64_t bytes = 1) const;

 private:
  void unmapFreedBlocks(bootstrap::Bootstrap& bootstrap);

  int rank_;
  mutable std::mutex mutex_;
  std::list<RegisteredBuffer> buffers_;               // in the same order on all ranks
  std::map<uintptr_t, RegisteredBuffer*> byAddress_;  // those with an own block, by its first byte
};

}  // namespace epccl::memory
