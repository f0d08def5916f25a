#include "memory/registered_buffer.h"

#include <optional>

namespace epccl::memory {

RegisteredBuffer::RegisteredBuffer(bootstrap::Bootstrap& bootstrap, const Topology& topology,
                                   Allocator& allocator, size_t bytes)
    : RegisteredBuffer(bootstrap.roster().members[bootstrap.rank()], bootstrap.roster().ranks) {
  std::optional<bootstrap::IpcSocket> socket;
  ShareableMemory own;
  bootstrap.together([&] {
    socket.emplace();
    if (bytes == 0) return;
    if (allocator.sharing() == Sharing::kHost) {  // the caller wants GPU memory, which no peer can read
      own.block = allocator.allocate(bytes);
    } else {
      own = allocator.allocateShareable(bytes);
      peerAddresses_ = allocator.allocate(blocks_.size() * sizeof(uint64_t));
    }
  });
  blocks_[rank_] = std::move(own.block);
  std::vector socketAddresses = bootstrap.gather(socket->address());
  HandleExchange exchange(bootstrap, std::move(*socket), std::move(socketAddresses));
  share(exchange, topology, allocator, peerAddresses_ ? &own.handle : nullptr);
}

void RegisteredBuffer::shareAgain(HandleExchange& exchange, const Topology& topology, Allocator& allocator) {
  ShareableHandle own;
  exchange.bootstrap().together([&] {
    if (peerAddresses_) own = allocator.shareAgain(*ownBlock());
  });
  share(exchange, topology, allocator, peerAddresses_ ? &own : nullptr);
}

void RegisteredBuffer::share(HandleExchange& exchange, const Topology& topology, Allocator& allocator,
                             const ShareableHandle* own) {
  const std::vector<int>& members = exchange.bootstrap().roster().members;
  Blocks mapped = mapBlocks(exchange, topology, allocator, own);
  mapped[rank_] = std::move(blocks_[rank_]);
  blocks_ = std::move(mapped);

  std::vector<uint64_t> theirsHere;
  for (const int member : members)
    theirsHere.push_back(blocks_[member] ? reinterpret_cast<uint64_t>(blocks_[member]->data()) : 0);
  const std::vector<uint64_t> oursThere = exchange.exchangeWords(allocator.sharing(), theirsHere);
  std::vector<uint64_t> table(blocks_.size());
  for (size_t place = 0; place < members.size(); ++place) table[members[place]] = oursThere[place];
  exchange.bootstrap().together([&] {
    if (peerAddresses_) allocator.copy(peerAddresses_->data(), table.data(), std::span(table).size_bytes());
  });
}

void RegisteredBuffer::unmap(int owner) {
  blocks_[owner].reset();
  if (owner == rank_) peerAddresses_.reset();
}

}  // namespace epccl::memory
