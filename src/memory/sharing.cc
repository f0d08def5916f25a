#include "memory/sharing.h"

#include <algorithm>

#include "base/rank_list.h"

namespace epccl::memory {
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

Blocks mapBlocks(HandleExchange& exchange, const Topology& topology, Allocator& allocator,
                 const ShareableHandle* own) {
  bootstrap::Bootstrap& bootstrap = exchange.bootstrap();
  const Roster& roster = bootstrap.roster();
  Blocks blocks(roster.ranks);
  std::vector<int> unmapped;
  std::string reason = "another machine or network namespace";
  const auto isLocal = [&](int peer) { return topology.nodeOf(peer) == topology.nodeOf(bootstrap.rank()); };
  const auto map = [&](int peer, const ShareableHandle* handle) {
    try {
      if (handle == nullptr || !isLocal(peer)) return;
      blocks[roster.members[peer]] = allocator.map(*handle);
    } catch (const Error& error) {
      unmapped.push_back(peer);
      reason = error.what();
    }
  };
  for (const int peer : exchange.exchangeHandles(allocator.sharing(), own, map)) {
    if (isLocal(peer)) unmapped.push_back(peer);
  }
  std::ranges::sort(unmapped);
  requireAllMapped(bootstrap.gatherBytes(
      unmapped.empty()
          ? ""
          : fmt::format("rank {} cannot map {} ({})", bootstrap.rank(), listRanks(unmapped), reason)));
  return blocks;
}

Blocks shareBlocks(HandleExchange& exchange, const Topology& topology, Allocator& allocator,
                   ShareableMemory own) {
  const bootstrap::Bootstrap& bootstrap = exchange.bootstrap();
  Blocks blocks = mapBlocks(exchange, topology, allocator, own.block ? &own.handle : nullptr);
  blocks[bootstrap.roster().members[bootstrap.rank()]] = std::move(own.block);
  return blocks;
}

}  // namespace epccl::memory
