// How shareable handles travel between ranks. A descriptor can only cross a Unix socket, so it reaches the
// ranks of one machine. A fabric's key goes in a round of the bootstrap, and reaches all.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "bootstrap/client.h"
#include "bootstrap/ipc_socket.h"
#include "engine/allocator.h"

namespace epccl::memory {

// Both exchanges are collective, and a round of the bootstrap must lie between any two. Either all ranks name
// Sharing::kFabric, or none.
class HandleExchange {
 public:
  using Receiver = std::function<void(int peer, const ShareableHandle* handle)>;

  // `addresses` holds every rank's socket. The bootstrap must outlive this.
  HandleExchange(bootstrap::Bootstrap& bootstrap, bootstrap::IpcSocket socket,
                 std::vector<bootstrap::IpcSocket::Address> addresses)
      : bootstrap_(bootstrap), socket_(std::move(socket)), addresses_(std::move(addresses)) {}

  [[nodiscard]] bootstrap::Bootstrap& bootstrap() const { return bootstrap_; }

  // Offers the peers `own`, which may be null, and calls `receive` for each peer within reach, with null if
  // it offers nothing. Returns the others.
  std::vector<int> exchangeHandles(Sharing sharing, const ShareableHandle* own, const Receiver& receive);

  // Gives each rank its entry of `words`, and returns what each gave this one; 0 if it is out of reach.
  std::vector<uint64_t> exchangeWords(Sharing sharing, std::span<const uint64_t> words);

 private:
  bootstrap::Bootstrap& bootstrap_;
  bootstrap::IpcSocket socket_;
  std::vector<bootstrap::IpcSocket::Address> addresses_;
};

}  // namespace epccl::memory
