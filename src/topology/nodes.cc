#include "topology/nodes.h"

#include <algorithm>

#include "base/log.h"
#include "base/rank_list.h"
#include "base/settings.h"
#include "base/text.h"
#include "net/interface/sysfs.h"

namespace epccl::topology {

std::string hostIdOf(int rank, int ranks) {
  const std::string setting = settings::text("EPCCL_HOSTID");
  const std::vector<std::string_view> names = split(setting, ',');
  if (names.size() > 1 && std::ssize(names) != ranks) {
    fail(ncclInvalidArgument, "{} lists {} names for {} ranks; give one name, or one for each rank",
         settings::describe("EPCCL_HOSTID"), names.size(), ranks);
  }
  return names.empty() ? "" : std::string(names[names.size() > 1 ? rank : 0]);
}

std::vector<int> partition(const std::vector<std::vector<uint16_t>>& mapped) {
  std::vector<std::vector<int>> nodes;
  std::vector<int> nodeOfRank;
  for (int rank = 0; rank < std::ssize(mapped); ++rank) {
    const auto shares = [&](int other) {
      return std::ranges::binary_search(mapped[rank], other) &&
             std::ranges::binary_search(mapped[other], rank);
    };
    auto node = std::ranges::find_if(
        nodes, [&](const auto& members) { return std::ranges::all_of(members, shares); });
    if (node == nodes.end()) node = nodes.emplace(node);
    node->push_back(rank);
    nodeOfRank.push_back(static_cast<int>(node - nodes.begin()));
  }
  return nodeOfRank;
}

Nodes findNodes(memory::HandleExchange& exchange, Allocator& allocator, const std::string& hostId) {
  bootstrap::Bootstrap& bootstrap = exchange.bootstrap();
  const int rank = bootstrap.rank();
  if (bootstrap.ranks() == 1) return {Topology({0}), {rank}};
  const ShareableMemory sample = allocator.allocateShareable(1);
  // Containers share their kernel's boot id.
  const std::string bootId = net::firstLineOf("/proc/sys/kernel/random/boot_id");
  const std::vector<std::string> hostIds = bootstrap.gatherBytes(hostId);
  const std::vector<std::string> bootIds = bootstrap.gatherBytes(bootId);

  std::vector<int> machine{rank};
  std::vector<uint16_t> mapped;
  std::vector<int> refused;
  std::string reason;
  std::vector<int> walledOff =
      exchange.exchangeHandles(&sample.handle, [&](int peer, const ShareableHandle* handle) {
        machine.push_back(peer);
        try {
          if (handle == nullptr || hostIds[peer] != hostId) return;
          allocator.map(*handle);
          mapped.push_back(static_cast<uint16_t>(peer));
        } catch (const Error& error) {
          refused.push_back(peer);
          reason = error.what();
        }
      });
  std::ranges::sort(machine);
  std::ranges::sort(refused);
  if (!refused.empty()) {
    logWarn("rank {} will reach {} of its own machine through the network: {}", rank, listRanks(refused),
            reason);
  }
  std::erase_if(walledOff, [&](int peer) {
    return bootId.empty() || bootIds[peer] != bootId || hostIds[peer] != hostId;
  });
  if (!walledOff.empty() && rank == machine.front() && rank < walledOff.front()) {
    logWarn(
        "{} and {} are on one machine but in separate network namespaces, so they cannot share memory and "
        "will "
        "use the network; run them in one container or pod, or with the host's network",
        listRanks(machine), listRanks(walledOff));
  }
  std::ranges::sort(mapped);
  return {Topology(partition(bootstrap.gatherLists(mapped))), std::move(machine)};
}

}  // namespace epccl::topology
