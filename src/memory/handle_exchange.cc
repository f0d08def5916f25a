#include "memory/handle_exchange.h"

namespace epccl::memory {

std::vector<int> HandleExchange::exchangeHandles(const ShareableHandle* own, const Receiver& receive) {
  const std::vector<uint64_t> sizes(bootstrap_.ranks(), own != nullptr ? own->bytes : 0);
  const int descriptor = own != nullptr ? std::get<Descriptor>(own->key).get() : -1;
  const auto unpack = [&](bootstrap::IpcSocket::Message message) {
    if (!message.descriptor) return receive(message.sender, nullptr);
    const ShareableHandle theirs{std::move(message.descriptor), message.value};
    receive(message.sender, &theirs);
  };
  return socket_.exchange(bootstrap_, addresses_, sizes, descriptor, unpack);
}

std::vector<uint64_t> HandleExchange::exchangeWords(std::span<const uint64_t> words) {
  std::vector<uint64_t> received(words.size());
  received[bootstrap_.rank()] = words[bootstrap_.rank()];
  const auto keep = [&](const bootstrap::IpcSocket::Message& message) {
    received[message.sender] = message.value;
  };
  socket_.exchange(bootstrap_, addresses_, words, -1, keep);
  return received;
}

}  // namespace epccl::memory
