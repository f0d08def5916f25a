#include "memory/sharing.h"

#include <algorithm>

#include "base/rank_list.h"
#include "bootstrap/client.h"

namespace epccl::comm {
namespace {

void requireAllMapped(const std::vector<std::string>& complaints) {
  constexpr int kMostListed = 16;
  std::string text;
  int count = 0;
  for (const std::string& complaint : complaints) {
    if (!complaint.empty() && ++count <= kMostListed) text.append("; ").append(complaint);
  }
  if (count > kMostListed) text += fmt::format("; and likewise {} more ranks", count - kMostListed);
  if (count > 0) fail(ncclSystemError, "the ranks of a node must be able to map each other's memory{}", text);
}

}  // namespace

Blocks shareBlocks(Bootstrap& rendezvous, const IpcSocket& mailbox,
                   std::span<const IpcSocket::Address> addresses, const Topology& topology, Engine& engine,
                   std::unique_ptr<Memory> own) {
  Blocks blocks(rendezvous.ranks());
  std::vector<int> unmapped;
  std::string reason = "another machine or network namespace";
  const auto isLocal = [&](int peer) { return topology.nodeOf(peer) == topology.nodeOf(rendezvous.rank()); };
  const auto map = [&](const IpcSocket::Letter& letter) {
    try {
      if (!letter.descriptor || !isLocal(letter.sender)) return;
      blocks[letter.sender] = engine.map(letter.descriptor.get(), letter.value);
    } catch (const Error& error) {
      unmapped.push_back(letter.sender);
      reason = error.what();
    }
  };
  const std::vector<uint64_t> sizes(rendezvous.ranks(), own ? own->bytes() : 0);
  for (const int peer : mailbox.exchange(rendezvous, addresses, sizes, own ? own->descriptor() : -1, map)) {
    if (isLocal(peer)) unmapped.push_back(peer);
  }
  std::ranges::sort(unmapped);
  requireAllMapped(rendezvous.gatherBytes(
      unmapped.empty()
          ? ""
          : fmt::format("rank {} cannot map {} ({})", rendezvous.rank(), listRanks(unmapped), reason)));
  blocks[rendezvous.rank()] = std::move(own);
  return blocks;
}

}  // namespace epccl::comm
