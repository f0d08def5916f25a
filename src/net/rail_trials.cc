#include "net/rail_trials.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"

namespace epccl::net {
namespace {

constexpr double kTrialSeconds = 5;  // Far less than a NIC takes to give up.

enum CrossNic : uint8_t { kNever, kAlways, kWherePossible };  // As NCCL numbers them.

struct Introduction {
  RailMap::Nics nics;
  CrossNic crossNic;
  bool isPeerOfFirst;
  bool usesRdma;
};

uint64_t passedOverOf(const Devices& devices) {
  const std::vector<size_t> worthy = worthUsing(infosOf(devices));
  uint64_t mask = 0;
  for (size_t index = 0; index < std::min(devices.size(), RailMap::kMaskedDevices); ++index)
    mask |= uint64_t{std::ranges::count(worthy, index) == 0} << index;
  return mask;
}

// Of rank 0's peers, one on each other rail.
std::vector<int> partnersOfFirst(const std::vector<Introduction>& ranks) {
  std::set<uint16_t> rails{ranks[0].nics.own[0]};
  std::vector<int> partners;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    if (ranks[rank].isPeerOfFirst && rails.insert(ranks[rank].nics.own[0]).second) partners.push_back(rank);
  }
  return partners;
}

// Connects a few ranks for a moment, to see whether their lanes work.
struct Trial {
  enum class Outcome { kReached, kNotOpened, kNotReached };

  // Collective, with one outcome for all. A rank without `peers` only hears it.
  [[nodiscard]] Outcome run(const RailMap& map, const std::vector<int>& peers) const {
    struct alignas(4096) Pages {
      std::array<char, 8192> bytes;
    };
    const auto memory = std::make_unique<Pages>();
    std::optional<Rails> rails;
    const auto worksForAll = [&](const std::function<void()>& step) {
      try {
        step();
      } catch (const Error& error) {
        logInfo("rank {}: trying a path between two NICs: {}", rank, error.what());
        rails.reset();  // which releases the others
      }
      return std::ranges::count(gatherValues(gather, uint8_t{rails.has_value()}), 0) == 0;
    };
    const auto open = [&] {
      rails.emplace(devices, map,
                    RmaConfig{rank, ranks, peers, {memory.get(), sizeof(Pages)}, sizeof(Pages) / 2});
    };
    const auto connect = [&] {
      rails->connect(gather,
                     [end = Deadline::after(kTrialSeconds)](const std::string& doing) { end.check(doing); });
    };
    if (!worksForAll(open)) return Outcome::kNotOpened;
    return worksForAll(connect) ? Outcome::kReached : Outcome::kNotReached;
  }

  const Devices& devices;
  int rank;
  int ranks;
  const Gather& gather;
};

std::vector<RailMap::Nics> withoutSpares(std::vector<RailMap::Nics> nics) {
  for (RailMap::Nics& theirs : nics) theirs.count = 1;
  return nics;
}

// Collective.
bool railsCross(const Trial& trial, const std::vector<Introduction>& all, const RailMap& nearestOnly) {
  const std::vector<int> partners = partnersOfFirst(all);
  const auto warn = [&](const char* cause, const char* remedy) {
    if (trial.rank != 0 || partners.empty()) return;
    logWarnOnce(
        fmt::format("{}, so the direct path, all-to-all and masking will use NICs far from their GPUs, which "
                    "is slower; {}",
                    cause, remedy));
  };
  if (std::ranges::count(all, kNever, &Introduction::crossNic) != 0) {
    // A job script may have set it with only NCCL's rings in mind.
    if (settings::isSetByTwin("EPCCL_CROSS_NIC"))
      warn("NCCL_CROSS_NIC=0 keeps connections to rails",
           "EPCCL_CROSS_NIC=2 crosses them where it can, and EPCCL_CROSS_NIC=0 silences this");
    return false;
  }
  if (partners.empty() || std::ranges::count(all, kWherePossible, &Introduction::crossNic) == 0) return true;
  std::vector<int> peers;
  if (trial.rank == 0) peers = partners;
  if (std::ranges::binary_search(partners, trial.rank)) peers = {0};
  // A NIC that does not open says nothing of the rails, and connecting will report it.
  if (trial.run(nearestOnly, peers) != Trial::Outcome::kNotReached) return true;
  warn("the rails do not reach each other",
       "EPCCL_DEBUG=info says what failed, and EPCCL_CROSS_NIC=0 skips this test");
  return false;
}

// Collective. A port that no GPU takes may lack an address, or serve another network. Each rank tries the
// next peer of those to which it has most lanes.
bool sparesWork(const Trial& trial, const RailMap& map, std::span<const int> peers) {
  const auto merit = [&](int peer) {
    return std::pair(map.lanes(trial.rank, peer).size(), (trial.rank - peer + trial.ranks) % trial.ranks);
  };
  const int best = std::ranges::max(peers, {}, merit);
  const std::vector<int> picks = gatherValues(trial.gather, merit(best).first > 1 ? best : -1);
  std::vector<int> tried;
  for (const int peer : peers) {
    if (picks[trial.rank] == peer || picks[peer] == trial.rank) tried.push_back(peer);
  }
  if (trial.run(map, tried) == Trial::Outcome::kReached) return true;
  if (trial.rank == 0) {
    logWarnOnce(
        "each rank will use only its nearest NIC, because a test of the others failed; EPCCL_DEBUG=info says "
        "which, and EPCCL_IB_HCA can leave those out");
  }
  return false;
}

}  // namespace

RailMap agreeOnRails(const Devices& devices, std::span<const size_t> own, int rank,
                     std::span<const int> peers, const Gather& gather) {
  Introduction mine{
      .nics = {static_cast<uint16_t>(devices.size()), static_cast<uint16_t>(std::min(own.size(), kMostNics))},
      .crossNic = static_cast<CrossNic>(settings::integer("EPCCL_CROSS_NIC")),
      .isPeerOfFirst = !peers.empty() && peers.front() == 0,
      .usesRdma = devices[own.front()]->info().transport != Transport::kTcp};
  std::copy_n(own.begin(), mine.nics.count, mine.nics.own.begin());
  mine.nics.passedOver = passedOverOf(devices);
  const std::vector<Introduction> all = gatherValues(gather, mine);
  std::vector<RailMap::Nics> nics;
  for (const Introduction& theirs : all) nics.push_back(theirs.nics);

  // TCP's interfaces are no rails: the kernel routes.
  if (!std::ranges::all_of(all, &Introduction::usesRdma)) return {std::move(nics), true};
  const Trial trial{devices, rank, static_cast<int>(all.size()), gather};
  const bool cross = railsCross(trial, all, {withoutSpares(nics), true});
  const bool hasSpares =
      std::ranges::any_of(nics, [](const RailMap::Nics& theirs) { return theirs.count > 1; });
  if (hasSpares && !sparesWork(trial, {nics, cross}, peers)) nics = withoutSpares(std::move(nics));
  return {std::move(nics), cross};
}

}  // namespace epccl::net
