#include "memory/registered_buffer.h"

#include <optional>

namespace epccl::memory {

RegisteredBuffer::RegisteredBuffer(bootstrap::Bootstrap& bootstrap, const Topology& topology,
                                   Allocator& allocator, size_t bytes)
    : rank_(bootstrap.rank()) {
  const size_t tableBytes = bootstrap.ranks() * sizeof(uint64_t);
  std::optional<bootstrap::IpcSocket> socket;
  ShareableMemory own;
  std::unique_ptr<Memory> unshared;
  bootstrap.together([&] {
    socket.emplace();
    if (bytes == 0) return;
    if (allocator.sharing() == Sharing::kHost) {  // the caller wants GPU memory, which no peer can read
      unshared = allocator.allocate(bytes);
    } else {
      own = allocator.allocateShareable(bytes);
      peerAddresses_ = allocator.allocate(tableBytes);
    }
  });
  std::vector socketAddresses = bootstrap.gather(socket->address());
  HandleExchange exchange(bootstrap, std::move(*socket), std::move(socketAddresses));
  blocks_ = shareBlocks(exchange, topology, allocator, std::move(own));
  if (unshared) blocks_[rank_] = std::move(unshared);

  std::vector<uint64_t> theirsHere;
  for (const auto& block : blocks_)
    theirsHere.push_back(block ? reinterpret_cast<uint64_t>(block->data()) : 0);
  const std::vector<uint64_t> oursThere = exchange.exchangeWords(allocator.sharing(), theirsHere);
  bootstrap.together([&] {
    if (peerAddresses_) allocator.copy(peerAddresses_->data(), oursThere.data(), tableBytes);
  });
}

void RegisteredBuffer::unmap(int owner) {
  blocks_[owner].reset();
  if (owner == rank_) peerAddresses_.reset();
}

}  // namespace epccl::memory
