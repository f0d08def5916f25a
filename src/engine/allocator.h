// An engine's kinds of memory, and how other processes come to map it. Failures throw Error.
#pragma once

#include <cstddef>
#include <memory>
#include <variant>

#include "base/descriptor.h"

namespace epccl {

// A block of memory, or a view of a peer's; released with its owner.
class Memory {
 public:
  virtual ~Memory() = default;
  virtual std::byte* data() const = 0;
  virtual size_t bytes() const = 0;
};

// What lets another process map a block. Only the allocators look at the key, and memory/handle_exchange.cc,
// which knows how each kind of key travels.
struct ShareableHandle {
  std::variant<Descriptor> key;
  size_t bytes = 0;
};

// The memory lives until its last mapping and its last handle are gone.
struct ShareableMemory {
  std::unique_ptr<Memory> block;
  ShareableHandle handle;
};

// GPU memory that a NIC may read and write.
struct NicMemory {
  std::unique_ptr<Memory> block;  // null if the allocator has none
  Descriptor dmaBuf;              // without one, the NIC may still get there through the peer-memory module
  bool needsFlush = false;        // a kernel may see a flag from the host before what the NIC wrote earlier
};

// Any thread may use an allocator, and its blocks may outlive it.
class Allocator {
 public:
  virtual ~Allocator() = default;

  virtual std::unique_ptr<Memory> allocate(size_t bytes) = 0;
  virtual std::unique_ptr<Memory> allocateHost(size_t bytes) = 0;  // zeroed; one address for host and engine
  virtual ShareableMemory allocateShareable(size_t bytes) = 0;
  virtual NicMemory allocateForNic(size_t /*bytes*/) { return {}; }
  virtual std::unique_ptr<Memory> map(const ShareableHandle& handle) = 0;  // from an allocator of this kind
  // Between host memory and this kind, either way. Waits for nothing but the copy.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
};

}  // namespace epccl
