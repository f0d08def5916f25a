#include "memory/handle_exchange.h"

#include "bootstrap/client.h"

namespace epccl::comm {

std::vector<int> exchangeHandles(Bootstrap& rendezvous, const IpcSocket& mailbox,
                                 std::span<const IpcSocket::Address> addresses, const ShareableHandle* own,
                                 const std::function<void(int peer, const ShareableHandle*)>& receive) {
  const std::vector<uint64_t> sizes(rendezvous.ranks(), own != nullptr ? own->bytes : 0);
  const int descriptor = own != nullptr ? std::get<Descriptor>(own->key).get() : -1;
  return mailbox.exchange(rendezvous, addresses, sizes, descriptor, [&](IpcSocket::Letter letter) {
    if (!letter.descriptor) return receive(letter.sender, nullptr);
    const ShareableHandle theirs{std::move(letter.descriptor), letter.value};
    receive(letter.sender, &theirs);
  });
}

}  // namespace epccl::comm
