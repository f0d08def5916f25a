#include "memory/handle_exchange.h"

#include <algorithm>

namespace epccl::memory {
namespace {

void gatherFabricHandles(bootstrap::Bootstrap& bootstrap, const ShareableHandle* own,
                         const HandleExchange::Receiver& receive) {
  struct Offer {
    FabricKey key;
    uint64_t bytes;
  };
  const std::vector offers =
      bootstrap.gather(own != nullptr ? Offer{std::get<FabricKey>(own->key), own->bytes} : Offer{});
  for (int peer = 0; peer < bootstrap.ranks(); ++peer) {
    const ShareableHandle theirs{offers[peer].key, offers[peer].bytes};
    if (peer != bootstrap.rank()) receive(peer, theirs.bytes != 0 ? &theirs : nullptr);
  }
}

std::vector<uint64_t> gatherWords(bootstrap::Bootstrap& bootstrap, std::span<const uint64_t> words) {
  struct Entry {
    int64_t to;
    uint64_t word;
  };
  std::vector<Entry> entries;
  for (int peer = 0; peer < bootstrap.ranks(); ++peer) {
    if (words[peer] != 0) entries.push_back({peer, words[peer]});
  }
  std::vector<uint64_t> received;
  for (const std::vector<Entry>& theirs : bootstrap.gatherLists(entries)) {
    const auto ours = std::ranges::find(theirs, bootstrap.rank(), &Entry::to);
    received.push_back(ours != theirs.end() ? ours->word : 0);
  }
  return received;
}

}  // namespace

std::vector<int> HandleExchange::exchangeHandles(Sharing sharing, const ShareableHandle* own,
                                                 const Receiver& receive) {
  if (sharing == Sharing::kFabric) {
    gatherFabricHandles(bootstrap_, own, receive);
    return {};
  }
  const std::vector<uint64_t> sizes(bootstrap_.ranks(), own != nullptr ? own->bytes : 0);
  const int descriptor = own != nullptr ? std::get<Descriptor>(own->key).get() : -1;
  const auto unpack = [&](bootstrap::IpcSocket::Message message) {
    if (!message.descriptor) return receive(message.sender, nullptr);
    const ShareableHandle theirs{std::move(message.descriptor), message.value};
    receive(message.sender, &theirs);
  };
  return socket_.exchange(bootstrap_, addresses_, sizes, descriptor, unpack);
}

std::vector<uint64_t> HandleExchange::exchangeWords(Sharing sharing, std::span<const uint64_t> words) {
  if (sharing == Sharing::kFabric) return gatherWords(bootstrap_, words);
  std::vector<uint64_t> received(words.size());
  received[bootstrap_.rank()] = words[bootstrap_.rank()];
  const auto keep = [&](const bootstrap::IpcSocket::Message& message) {
    received[message.sender] = message.value;
  };
  socket_.exchange(bootstrap_, addresses_, words, -1, keep);
  return received;
}

}  // namespace epccl::memory
