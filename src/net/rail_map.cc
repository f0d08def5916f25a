#include "net/rail_map.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "net/interface/rma_endpoint.h"

namespace epccl::net {
namespace {

constexpr double kTrialSeconds = 5;  // Far less than a NIC takes to give up.

enum CrossNic : uint8_t { kNever, kAlways, kWherePossible };  // As NCCL numbers them.

struct Introduction {
  RailMap::Nics nics;
  CrossNic crossNic;
  bool isPeerOfFirst;
  bool usesVerbs;
};

// Of rank 0's peers, one on each other rail.
std::vector<int> partnersOfFirst(const std::vector<Introduction>& ranks) {
  std::set<uint16_t> rails{ranks[0].nics.own[0]};
  std::vector<int> partners;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    if (ranks[rank].isPeerOfFirst && rails.insert(ranks[rank].nics.own[0]).second) partners.push_back(rank);
  }
  return partners;
}

// Collective: connects rank 0 and its partners for a moment.
bool railsReachEachOther(Device& device, int rank, int ranks, const std::vector<int>& partners,
                         const Gather& gather) {
  struct alignas(4096) Pages {
    std::array<char, 8192> bytes;
  };
  struct Offer {
    ListenHandle listenHandle;
    bool failed;
  };
  const auto memory = std::make_unique<Pages>();
  std::unique_ptr<RmaEndpoint> endpoint;
  const auto attempt = [&](const std::function<void()>& step) {
    try {
      step();
      return true;
    } catch (const Error& error) {
      logInfo("rank {}: trying a path between two rails: {}", rank, error.what());
      endpoint.reset();  // which releases the others
      return false;
    }
  };

  const bool opened = attempt([&] {
    if (rank != 0 && !std::ranges::binary_search(partners, rank)) return;
    endpoint = device.makeRmaEndpoint({rank,
                                       ranks,
                                       rank == 0 ? partners : std::vector{0},
                                       {memory.get(), sizeof(Pages)},
                                       sizeof(Pages) / 2});
  });
  std::vector<ListenHandle> listenHandles;
  for (const Offer& offer :
       gatherValues(gather, Offer{endpoint ? endpoint->listenHandle() : ListenHandle{}, !opened})) {
    if (offer.failed) return true;  // That says nothing of the rails, and connecting will report it.
    listenHandles.push_back(offer.listenHandle);
  }
  const bool reached = attempt([&] {
    if (!endpoint) return;
    endpoint->connect(listenHandles,
                      [end = Deadline::after(kTrialSeconds)](const std::string& doing) { end.check(doing); });
  });
  return std::ranges::count(gatherValues(gather, uint8_t{reached}), 0) == 0;
}

}  // namespace

RailMap RailMap::agree(const Devices& devices, std::span<const size_t> own, int rank,
                       std::span<const int> peers, const Gather& gather) {
  Device& nearest = *devices[own.front()];
  Introduction mine{
      .nics = {static_cast<uint16_t>(devices.size()), static_cast<uint16_t>(std::min(own.size(), kMostNics))},
      .crossNic = static_cast<CrossNic>(settings::integer("EPCCL_CROSS_NIC")),
      .isPeerOfFirst = !peers.empty() && peers.front() == 0,
      .usesVerbs = nearest.info().transport == Transport::kVerbs};
  std::copy_n(own.begin(), mine.nics.count, mine.nics.own.begin());
  const std::vector<Introduction> all = gatherValues(gather, mine);
  std::vector<Nics> nics;
  for (const Introduction& theirs : all) nics.push_back(theirs.nics);

  // TCP's interfaces are no rails: the kernel routes.
  if (!std::ranges::all_of(all, &Introduction::usesVerbs)) return {std::move(nics), true};
  if (std::ranges::count(all, kNever, &Introduction::crossNic) != 0) return {std::move(nics), false};
  const std::vector<int> partners = partnersOfFirst(all);
  const bool cross = partners.empty() ||
                     std::ranges::count(all, kWherePossible, &Introduction::crossNic) == 0 ||
                     railsReachEachOther(nearest, rank, static_cast<int>(all.size()), partners, gather);
  if (!cross && rank == 0) {
    logWarnOnce(
        "the rails do not reach each other, so the direct path, all-to-all and masking will use NICs far "
        "from their GPUs, which is slower; EPCCL_DEBUG=info says what failed, and EPCCL_CROSS_NIC=0 skips "
        "this test");
  }
  return {std::move(nics), cross};
}

std::vector<RailMap::Lane> RailMap::lanes(int rank, int peer) const {
  const Nics& ours = nicsOfRank_[rank];
  const Nics& theirs = nicsOfRank_[peer];
  const Nics& lower = rank < peer ? ours : theirs;
  const Nics& higher = rank < peer ? theirs : ours;
  std::vector<Lane> found;
  if (cross_) {
    for (size_t index = 0; index < std::min(ours.count, theirs.count); ++index)
      found.push_back({ours.own[index], theirs.own[index]});
    return found;
  }
  for (const uint16_t rail : std::span(lower.own).first(lower.count)) {
    if (std::count(higher.own.begin(), higher.own.begin() + higher.count, rail) != 0)
      found.push_back({rail, rail});
  }
  if (!found.empty()) return found;
  // Each rank leaves its own rail for half of such peers.
  const bool isLowers = (rank + peer) % 2 == 0;
  for (const uint16_t rail : {(isLowers ? lower : higher).own[0], (isLowers ? higher : lower).own[0]}) {
    if (rail < std::min(ours.devices, theirs.devices)) return {{rail, rail}};
  }
  fail(ncclInternalError, "ranks {} and {} have no rail in common", rank, peer);
}

}  // namespace epccl::net
