#pragma once

#include <cstdint>
#include <memory>

#include "memory/sharing.h"

namespace epccl::memory {

// What one epcclMemAlloc made, as this rank sees it: its own block, its views of the blocks of its node, and
// the address at which each peer has mapped its own. A rank that asked for no bytes has no block.
class RegisteredBuffer {
 public:
  // Collective. A failure on one rank throws on all, and the bootstrap goes on.
  RegisteredBuffer(bootstrap::Bootstrap& bootstrap, const Topology& topology, Allocator& allocator,
                   size_t bytes);
  RegisteredBuffer(int rank, int ranks)
      : rank_(rank), blocks_(ranks) {}  // one that was made without this rank

  // Collective, when ranks have joined: maps the blocks anew. This rank's stays, and so does peerAddresses().
  void shareAgain(HandleExchange& exchange, const Topology& topology, Allocator& allocator);

  // Null if this rank has none, or has freed it.
  [[nodiscard]] const Memory* ownBlock() const { return blocks_[rank_].get(); }
  // While there is an own block: [R] in the engine's memory, its address for each rank, or 0 on another node.
  // Null without peer access.
  [[nodiscard]] const uint64_t* peerAddresses() const {
    return peerAddresses_ ? reinterpret_cast<const uint64_t*>(peerAddresses_->data()) : nullptr;
  }

  // Gives up this rank's view of a rank's block, which may be its own.
  void unmap(int owner);

 private:
  void share(HandleExchange& exchange, const Topology& topology, Allocator& allocator,
             const ShareableHandle* own);

  int rank_;
  Blocks blocks_;
  std::unique_ptr<Memory> peerAddresses_;
};

}  // namespace epccl::memory
