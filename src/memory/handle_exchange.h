#pragma once

#include <functional>
#include <span>
#include <vector>

#include "bootstrap/ipc_socket.h"
#include "engine/allocator.h"

namespace epccl::memory {

// Collective: offers the peers `own`, which may be null, and calls `receive` for each peer that can be
// reached, with null if it offers nothing. Returns the others. A round of the bootstrap must lie between two
// exchanges.
std::vector<int> exchangeHandles(bootstrap::Bootstrap& bootstrap, const bootstrap::IpcSocket& ipcSocket,
                                 std::span<const bootstrap::IpcSocket::Address> addresses,
                                 const ShareableHandle* own,
                                 const std::function<void(int peer, const ShareableHandle*)>& receive);

}  // namespace epccl::memory
