#include "memory/handle_exchange.h"

#include "bootstrap/client.h"

namespace epccl::memory {

std::vector<int> exchangeHandles(bootstrap::Bootstrap& bootstrap, const bootstrap::IpcSocket& ipcSocket,
                                 std::span<const bootstrap::IpcSocket::Address> addresses,
                                 const ShareableHandle* own,
                                 const std::function<void(int peer, const ShareableHandle*)>& receive) {
  const std::vector<uint64_t> sizes(bootstrap.ranks(), own != nullptr ? own->bytes : 0);
  const int descriptor = own != nullptr ? std::get<Descriptor>(own->key).get() : -1;
  return ipcSocket.exchange(bootstrap, addresses, sizes, descriptor,
                            [&](bootstrap::IpcSocket::Message message) {
                              if (!message.descriptor) return receive(message.sender, nullptr);
                              const ShareableHandle theirs{std::move(message.descriptor), message.value};
                              receive(message.sender, &theirs);
                            });
}

}  // namespace epccl::memory
