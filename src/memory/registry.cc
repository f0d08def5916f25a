#include "memory/registry.h"

#include <algorithm>

#include "bootstrap/client.h"

namespace epccl::memory {

void BufferRegistry::unmapFreedBlocks(bootstrap::Bootstrap& bootstrap) {
  std::string held;
  {
    const std::lock_guard lock(mutex_);
    for (const RegisteredBuffer& buffer : buffers_) held += buffer.blocks[rank_] ? '1' : '0';
  }
  const std::vector<std::string> heldBy = bootstrap.gatherBytes(held);

  const std::lock_guard lock(mutex_);
  for (size_t index = held.size(); index-- > 0;) {
    bool anyHeld = false;
    for (size_t owner = 0; owner < heldBy.size(); ++owner) {
      if (heldBy[owner].at(index) == '1') {
        anyHeld = true;
      } else {
        buffers_[index].blocks[owner].reset();
      }
    }
    if (!anyHeld) buffers_.erase(buffers_.begin() + static_cast<ptrdiff_t>(index));
  }
}

void* BufferRegistry::allocate(bootstrap::Bootstrap& bootstrap, const Topology& topology,
                               Allocator& allocator, size_t bytes) {
  unmapFreedBlocks(bootstrap);

  const size_t ranks = bootstrap.ranks();
  RegisteredBuffer buffer;
  std::optional<bootstrap::IpcSocket> ipcSocket;
  ShareableMemory own;
  bootstrap.together([&] {
    ipcSocket.emplace();
    if (bytes == 0) return;
    own = allocator.allocateShareable(bytes);
    buffer.addresses = allocator.allocate(ranks * sizeof(uint64_t));
  });
  void* pointer = own.block ? own.block->data() : nullptr;
  const std::vector<bootstrap::IpcSocket::Address> ipcAddresses = bootstrap.gather(ipcSocket->address());
  buffer.blocks = shareBlocks(bootstrap, *ipcSocket, ipcAddresses, topology, allocator, std::move(own));

  std::vector<uint64_t> theirsHere;
  for (const auto& block : buffer.blocks) {
    theirsHere.push_back(block ? reinterpret_cast<uint64_t>(block->data()) : 0);
  }
  std::vector<uint64_t> oursThere(ranks);
  oursThere[rank_] = theirsHere[rank_];
  ipcSocket->exchange(
      bootstrap, ipcAddresses, theirsHere, -1,
      [&](const bootstrap::IpcSocket::Message& message) { oursThere[message.sender] = message.value; });
  bootstrap.together([&] {
    if (bytes != 0) allocator.copy(buffer.addresses->data(), oursThere.data(), ranks * sizeof(uint64_t));
  });

  const std::lock_guard lock(mutex_);
  buffers_.push_back(std::move(buffer));
  return pointer;
}

void BufferRegistry::free(const void* pointer) {
  const std::lock_guard lock(mutex_);
  const auto buffer = std::ranges::find_if(buffers_, [&](const RegisteredBuffer& candidate) {
    return candidate.blocks[rank_] && candidate.blocks[rank_]->data() == pointer;
  });
  if (buffer == buffers_.end()) {
    fail(ncclInvalidArgument, "pointer {} is not a live block from this communicator's epcclMemAlloc",
         pointer);
  }
  buffer->blocks[rank_].reset();
  buffer->addresses.reset();
}

void BufferRegistry::clear() {
  const std::lock_guard lock(mutex_);
  buffers_.clear();
}

BufferRegistry::Place BufferRegistry::find(const void* pointer) const {
  const std::lock_guard lock(mutex_);
  for (const RegisteredBuffer& buffer : buffers_) {
    const Memory* block = buffer.blocks[rank_].get();
    if (block == nullptr) continue;
    const uint64_t offset = reinterpret_cast<uint64_t>(pointer) - reinterpret_cast<uint64_t>(block->data());
    if (offset < block->bytes()) return {reinterpret_cast<const uint64_t*>(buffer.addresses->data()), offset};
  }
  return {};
}

}  // namespace epccl::memory
