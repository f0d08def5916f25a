#include "memory/registry.h"

#include <algorithm>
#include <iterator>

namespace epccl::memory {

void BufferRegistry::unmapFreedBlocks(bootstrap::Bootstrap& bootstrap) {
  std::string held;
  {
    const std::lock_guard lock(mutex_);
    for (const RegisteredBuffer& buffer : buffers_) held += buffer.ownBlock() != nullptr ? '1' : '0';
  }
  const std::vector<std::string> heldBy = bootstrap.gatherBytes(held);

  const std::lock_guard lock(mutex_);
  auto buffer = buffers_.begin();
  for (size_t index = 0; index < held.size(); ++index) {
    bool anyHeld = false;
    for (int owner = 0; owner < bootstrap.ranks(); ++owner) {
      if (heldBy[owner].at(index) == '1') {
        anyHeld = true;
      } else {
        buffer->unmap(bootstrap.roster().members[owner]);
      }
    }
    buffer = anyHeld ? std::next(buffer) : buffers_.erase(buffer);
  }
}

void* BufferRegistry::allocate(bootstrap::Bootstrap& bootstrap, const Topology& topology,
                               Allocator& allocator, size_t bytes) {
  unmapFreedBlocks(bootstrap);
  RegisteredBuffer made(bootstrap, topology, allocator, bytes);

  const std::lock_guard lock(mutex_);
  RegisteredBuffer& buffer = buffers_.emplace_back(std::move(made));
  const Memory* block = buffer.ownBlock();
  if (block == nullptr) return nullptr;
  byAddress_.emplace(reinterpret_cast<uintptr_t>(block->data()), &buffer);
  return block->data();
}

// A rank's blocks have nothing to do with those of its peers but their place in the list.
void BufferRegistry::shareAgain(HandleExchange& exchange, const Topology& topology, Allocator& allocator) {
  bootstrap::Bootstrap& bootstrap = exchange.bootstrap();
  const std::lock_guard lock(mutex_);
  const size_t most = std::ranges::max(bootstrap.gather(buffers_.size()));
  while (buffers_.size() < most) buffers_.emplace_back(rank_, bootstrap.roster().ranks);
  for (RegisteredBuffer& buffer : buffers_) buffer.shareAgain(exchange, topology, allocator);
}

void BufferRegistry::free(const void* pointer) {
  const std::lock_guard lock(mutex_);
  const auto found = byAddress_.extract(reinterpret_cast<uintptr_t>(pointer));
  if (!found) {
    fail(ncclInvalidArgument, "pointer {} is not a live block from this communicator's epcclMemAlloc",
         pointer);
  }
  found.mapped()->unmap(rank_);
}

void BufferRegistry::clear() {
  const std::lock_guard lock(mutex_);
  byAddress_.clear();
  buffers_.clear();
}

RegisteredPointer BufferRegistry::find(const void* pointer, uint64_t bytes) const {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  const std::lock_guard lock(mutex_);
  const auto above = byAddress_.upper_bound(address);
  if (above == byAddress_.begin()) return {};
  const auto& [start, buffer] = *std::prev(above);
  const uint64_t size = buffer->ownBlock()->bytes();
  if (address - start >= size || bytes > size - (address - start)) return {};
  return {buffer->peerAddresses(), address - start};
}

}  // namespace epccl::memory
