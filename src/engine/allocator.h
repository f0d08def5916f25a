// An engine's kinds of memory, and how other processes come to map it. Failures throw Error.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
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

// What the ranks of a node share.
enum class Sharing {
  kMachine,  // the engine's own kind of memory, within a machine
  kFabric,   // the same, across the machines that NVLink joins
  kHost,     // pinned host memory, for GPUs without peer access
};

using FabricKey = std::array<unsigned char, 64>;

// What lets another process map a block. Only the allocators look at the key, and memory/handle_exchange.cc,
// which knows how each kind of key travels.
struct ShareableHandle {
  std::variant<Descriptor, FabricKey> key;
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

struct WordCopy {
  uint64_t* to;
  const uint64_t* from;
};

// Any thread may use an allocator, and its blocks may outlive it.
class Allocator {
 public:
  virtual ~Allocator() = default;

  virtual std::unique_ptr<Memory> allocate(size_t bytes) = 0;
  virtual std::unique_ptr<Memory> allocateHost(size_t bytes) = 0;  // zeroed; one address for host and engine
  virtual std::unique_ptr<Memory> allocateHostPages(size_t bytes) {
    return allocateHost(bytes);
  }  // to vacate
  virtual ShareableMemory allocateShareable(size_t bytes) = 0;
  virtual NicMemory allocateForNic(size_t /*bytes*/) { return {}; }
  virtual std::unique_ptr<Memory> map(const ShareableHandle& handle) = 0;  // from an allocator of this kind
  virtual ShareableHandle shareAgain(const Memory& shareable) = 0;

  // Captured graphs hold addresses. So a block from allocateShareable(), allocateHostPages() or
  // allocateForNic() can give up its memory and keep its address; peers that have mapped that memory keep it.
  // The first `stubBytes` of a shareable block can then still be read, and its first page holds what is
  // written there.
  virtual void vacate(Memory& block, size_t stubBytes = 0) = 0;
  // Gives a vacant block new memory, as when it was made.
  virtual void refill(Memory& block) = 0;
  // A GPU that has a faster link to its CPU is otherwise reached through that.
  virtual Descriptor dmaBufOf(const Memory& /*forNic*/, bool /*overPcie*/) { return {}; }

  // Between host memory and this kind, either way. Waits for nothing but the copy.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  virtual void clear(void* memory, size_t bytes) = 0;  // to zeros; waits as copy() does
  // By the engine's own loads and stores. A GPU's copy() may take another way.
  virtual void copyWords(std::span<const WordCopy> copies) {
    for (const auto& [to, from] : copies) copy(to, from, sizeof *to);
  }

  // For allocateShareable() and map(). It is set while ranks find their nodes. False if there is no such
  // kind.
  virtual bool setSharing(Sharing sharing) { return sharing == Sharing::kMachine; }
  virtual Sharing sharing() const { return Sharing::kMachine; }
};

}  // namespace epccl
