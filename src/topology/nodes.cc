#include "topology/nodes.h"

#include <algorithm>

#include "base/log.h"
#include "base/rank_list.h"
#include "base/settings.h"
#include "base/text.h"
#include "net/interface/sysfs.h"
#include "topology/nvlink.h"
#include "topology/peer_rules.h"

namespace epccl::topology {
namespace {

// One attempt of a group of ranks to share memory of one kind.
struct Trial {
  std::vector<int> reached;  // by our handle, in rising order, with this rank
  std::vector<int> unreached;
  std::vector<uint16_t> proved;
  std::string obstacle;     // the first that a rank of the group met
  std::string anyObstacle;  // in any group
};

// What a rank keeps in its own word of its sample. Each peer reads it there, and copies it to the word that
// has the peer's number.
uint64_t stampOf(int rank) { return 0x9e3779b97f4a7c15 * (rank + 1); }

class NodeFinder {
 public:
  NodeFinder(memory::HandleExchange& exchange, Allocator& allocator, const std::string& hostId,
             const std::string& gpu)
      : exchange_(exchange),
        bootstrap_(exchange.bootstrap()),
        allocator_(allocator),
        rank_(bootstrap_.rank()),
        hostIds_(bootstrap_.gatherBytes(hostId)),
        gpus_(bootstrap_.gatherBytes(gpu)) {}

  Nodes find(int64_t fabricWanted) {
    Trial direct = attempt([&](int peer) { return isHostmate(peer); });
    std::optional<Trial> chosen = overFabric(direct, fabricWanted);
    if (!chosen) warnOfNamespaces(direct);
    if (!chosen && !direct.anyObstacle.empty()) chosen = throughHost(direct);
    return {Topology(partition(bootstrap_.gatherLists(chosen.value_or(direct).proved))),
            std::move(direct.reached)};
  }

 private:
  using Group = std::function<bool(int peer)>;

  [[nodiscard]] bool isHostmate(int peer) const { return hostIds_[peer] == hostIds_[rank_]; }
  [[nodiscard]] bool onGpu() const { return !gpus_[rank_].empty(); }

  std::optional<Trial> overFabric(const Trial& direct, int64_t wanted) {
    const bool asks =
        onGpu() && !rules_.forbidAll() && (wanted == 1 || (wanted == 2 && !direct.unreached.empty()));
    const std::vector<Clique> cliques = bootstrap_.gather(asks ? cliqueOf(gpus_[rank_]) : Clique{});
    if (std::ranges::count(cliques, Clique{}) != 0) return std::nullopt;
    const Group clique = [&](int peer) { return isHostmate(peer) && cliques[peer] == cliques[rank_]; };
    const bool helps = wanted == 1 || std::ranges::any_of(direct.unreached, clique);
    if (std::ranges::count(bootstrap_.gather(uint8_t{helps}), 1) == 0) return std::nullopt;

    allocator_.setSharing(Sharing::kFabric);
    Trial trial = attempt(clique);
    if (trial.anyObstacle.empty()) return trial;
    allocator_.setSharing(Sharing::kMachine);
    if (rank_ == 0) {
      logWarnOnce(
          fmt::format("NVLink joins these machines, but rows between them will use the network ({}); check "
                      "/dev/nvidia-caps-imex-channels and `nvidia-imex-ctl -N`, or set EPCCL_MNNVL_ENABLE=0",
                      trial.anyObstacle));
    }
    return std::nullopt;
  }

  // Groups that have met no obstacle only go through the rounds.
  std::optional<Trial> throughHost(const Trial& direct) {
    const bool tries = !direct.obstacle.empty() && allocator_.setSharing(Sharing::kHost);
    Trial trial = attempt([&](int peer) { return tries && isHostmate(peer); });
    const bool works = tries && trial.obstacle.empty();
    if (!direct.obstacle.empty() &&
        rank_ == *std::ranges::find_if(direct.reached, [&](int peer) { return isHostmate(peer); })) {
      logWarnOnce(fmt::format(
          "rows between the ranks of rank {}'s machine will pass through {}, which is slower: {}{}", rank_,
          works ? "host memory" : "the network", direct.obstacle,
          trial.obstacle.empty() ? "" : "; and " + trial.obstacle));
    }
    if (works) return trial;
    allocator_.setSharing(Sharing::kMachine);
    return std::nullopt;
  }

  void warnOfNamespaces(const Trial& direct) {
    // Containers share their kernel's boot id.
    const std::vector<std::string> bootIds =
        bootstrap_.gatherBytes(net::firstLineOf("/proc/sys/kernel/random/boot_id"));
    std::vector<int> walledOff = direct.unreached;
    std::erase_if(walledOff, [&](int peer) {
      return bootIds[peer].empty() || bootIds[peer] != bootIds[rank_] || !isHostmate(peer);
    });
    if (walledOff.empty() || rank_ != direct.reached.front() || rank_ > walledOff.front()) return;
    logWarn(
        "{} and {} are on one machine but in separate network namespaces, so they cannot share memory and "
        "will use the network; run them in one container or pod, or with the host's network",
        listRanks(direct.reached), listRanks(walledOff));
  }

  // Collective. The group is those within reach for which `isMate` holds, and must be the same on all of
  // them.
  Trial attempt(const Group& isMate) {
    Trial trial{.reached = {rank_}};
    std::string obstacle;
    const ShareableMemory sample = makeSample(obstacle);
    std::vector<std::unique_ptr<Memory>> views;
    std::vector<WordCopy> echoes;
    const auto map = [&](int peer, const ShareableHandle* handle) {
      trial.reached.push_back(peer);
      if (!isMate(peer) || handle == nullptr || !sample.block) return;
      try {
        if (onGpu() && allocator_.sharing() == Sharing::kMachine && !rules_.allow(gpus_[rank_], gpus_[peer]))
          fail(ncclInvalidUsage, "{} forbids peer access", rules_.setting());
        auto* words = reinterpret_cast<uint64_t*>(views.emplace_back(allocator_.map(*handle))->data());
        if (needsEcho(peer)) echoes.push_back({&words[rank_], &words[peer]});
        trial.proved.push_back(static_cast<uint16_t>(peer));
      } catch (const Error& error) {
        obstacle = error.what();
      }
    };
    trial.unreached =
        exchange_.exchangeHandles(allocator_.sharing(), sample.block ? &sample.handle : nullptr, map);
    std::ranges::sort(trial.reached);
    std::ranges::sort(trial.proved);
    if (!echoes.empty()) allocator_.copyWords(echoes);
    bootstrap_.barrier();
    if (!echoes.empty()) dropSilentPeers(*sample.block, trial.proved, obstacle);

    const std::vector<std::string> obstacles = bootstrap_.gatherBytes(obstacle);
    for (int peer = bootstrap_.ranks() - 1; peer >= 0; --peer) {
      if (obstacles[peer].empty()) continue;
      trial.anyObstacle = fmt::format("on rank {}, {}", peer, obstacles[peer]);
      if (isMate(peer) && std::ranges::binary_search(trial.reached, peer)) trial.obstacle = trial.anyObstacle;
    }
    return trial;
  }

  // A word for each rank. Only the engine's own kind of memory must be there to have.
  ShareableMemory makeSample(std::string& obstacle) try {
    std::vector<uint64_t> words(bootstrap_.ranks());
    words[rank_] = stampOf(rank_);
    ShareableMemory sample = allocator_.allocateShareable(std::span(words).size_bytes());
    allocator_.copy(sample.block->data(), words.data(), std::span(words).size_bytes());
    return sample;
  } catch (const Error& error) {
    if (allocator_.sharing() == Sharing::kMachine) throw;
    obstacle = error.what();
    return {};
  }

  // Between two GPUs a mapping may be granted and yet carry nothing.
  [[nodiscard]] bool needsEcho(int peer) const {
    return allocator_.sharing() != Sharing::kMachine || gpus_[peer] != gpus_[rank_];
  }

  void dropSilentPeers(const Memory& sample, std::vector<uint16_t>& peers, std::string& obstacle) {
    std::vector<uint64_t> words(bootstrap_.ranks());
    allocator_.copy(words.data(), sample.data(), std::span(words).size_bytes());
    std::vector<int> silent;
    std::erase_if(peers, [&](int peer) {
      const bool isSilent = needsEcho(peer) && words[peer] != stampOf(rank_);
      if (isSilent) silent.push_back(peer);
      return isSilent;
    });
    if (!silent.empty() && obstacle.empty())
      obstacle = fmt::format("a test word did not come back from {}; check PCIe ACS and the IOMMU",
                             listRanks(silent));
  }

  memory::HandleExchange& exchange_;
  bootstrap::Bootstrap& bootstrap_;
  Allocator& allocator_;
  int rank_;
  std::vector<std::string> hostIds_;
  std::vector<std::string> gpus_;
  PeerRules rules_;
};

}  // namespace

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

Nodes findNodes(memory::HandleExchange& exchange, Allocator& allocator, const std::string& hostId,
                const std::string& gpu, std::optional<Sharing> settled) {
  const bool isAlone = exchange.bootstrap().ranks() == 1;
  allocator.setSharing(isAlone ? settled.value_or(Sharing::kMachine) : Sharing::kMachine);
  if (isAlone) return {Topology({0}), {0}};
  return NodeFinder(exchange, allocator, hostId, gpu)
      .find(settled ? int64_t{settled == Sharing::kFabric} : settings::integer("EPCCL_MNNVL_ENABLE"));
}

}  // namespace epccl::topology
