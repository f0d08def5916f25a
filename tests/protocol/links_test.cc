// Who carries whose rows between nodes, and where that lies in a workspace and a proxy channel.
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <map>

#include "protocol/proxy_channel.h"
#include "protocol/regions.h"
#include "protocol/tiling.h"
#include "reference/workload.h"

namespace epccl {
namespace {

using reference::Random;

constexpr NetPath kBothPaths[] = {NetPath::kRelay, NetPath::kDirect};

Topology nodesOfSizes(const std::vector<int>& sizes) {
  std::vector<int> nodeOfRank;
  for (int node = 0; node < std::ssize(sizes); ++node) nodeOfRank.insert(nodeOfRank.end(), sizes[node], node);
  return Topology(nodeOfRank);
}

// At least two nodes, of equal or mixed sizes, whose ranks may be interleaved.
Topology randomTopology(Random& random) {
  std::vector<int> nodeOfRank;
  const int usual = random.pick({1, 2, 3, 8});
  const bool even = random.chance(0.4);
  const auto nodes = static_cast<int>(random.between(2, random.pick({2, 5, 9})));
  for (int node = 0; node < nodes; ++node) {
    nodeOfRank.insert(nodeOfRank.end(), even ? usual : random.between(1, 9), node);
  }
  for (int64_t rank = random.chance(0.5) ? std::ssize(nodeOfRank) - 1 : 0; rank > 0; --rank) {
    std::swap(nodeOfRank[rank], nodeOfRank[random.between(0, rank)]);
  }
  return Topology(nodeOfRank);
}

WorkspaceMap mapOf(const Topology& topology, Random& random) {
  return WorkspaceMap::make({.ranks = topology.ranks(),
                             .ringBytes = random.pick<uint64_t>({1, 1 << 20}),
                             .splitTokens = random.pick({0, 128}),
                             .splitRowBytes = random.pick({16, 14336}),
                             .topology = &topology,
                             .linkRingBytes = random.pick<uint64_t>({0, 1, (3 << 20) + 1, uint64_t{5} << 30}),
                             .masking = random.chance(0.5)});
}

void forTopologies(int randomOnes, const std::vector<Topology>& fixed,
                   const std::function<void(const Topology&, const WorkspaceMap&, Random&)>& check) {
  for (int seed = 0; seed < randomOnes + std::ssize(fixed) && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Topology topology = seed < randomOnes ? randomTopology(random) : fixed[seed - randomOnes];
    check(topology, mapOf(topology, random), random);
  }
}

std::vector<Topology> largestTopologies() {
  return {nodesOfSizes(std::vector(EPCCL_MAX_RANKS, 1)), nodesOfSizes(std::vector(EPCCL_MAX_RANKS / 8, 8)),
          nodesOfSizes({kMaxGroupRanks, EPCCL_MAX_RANKS - kMaxGroupRanks})};
}

TEST(Topology, PairsTheRanksOfARail) {
  const Topology topology = nodesOfSizes({4, 4, 4});
  EXPECT_EQ(topology.nodes(), 3);
  EXPECT_FALSE(topology.link(5, 7, NetPath::kRelay).isRemote());
  EXPECT_EQ(topology.link(6, 8, NetPath::kRelay).via, 10);
  EXPECT_EQ(topology.link(6, 8, NetPath::kRelay).relay, 4);
  EXPECT_EQ(topology.link(6, 8, NetPath::kDirect).via, 8);
  EXPECT_EQ(topology.link(6, 8, NetPath::kDirect).relay, 6);
}

TEST(Topology, ReachesTooLargeANodeDirectly) {
  const Topology topology = nodesOfSizes({kMaxGroupRanks, kMaxGroupRanks + 1});
  EXPECT_EQ(std::ssize(topology.groupOf(0, NetPath::kRelay)), kMaxGroupRanks);
  EXPECT_EQ(topology.link(0, 100, NetPath::kRelay).via, 100);
  EXPECT_FALSE(topology.link(99, 100, NetPath::kRelay).isRemote());
}

// Notes who uses each share of a ring, or each of a relay's mailboxes. Nobody else may.
class Claims {
 public:
  bool claim(int index, int user) { return users_.try_emplace(index, user).first->second == user; }

 private:
  std::map<int, int> users_;
};

void checkLinksOf(const Topology& topology, const WorkspaceMap& map, int rank, NetPath path) {
  const std::span group = topology.groupOf(rank, path);
  const auto members = static_cast<int>(group.size());
  ASSERT_TRUE(std::ranges::is_sorted(group));
  ASSERT_EQ(group[topology.memberIndex(rank, path)], rank);
  Claims viaShares;
  Claims relayShares;
  Claims pairs;
  for (int peer = 0; peer < topology.ranks(); ++peer) {
    const Link link = topology.link(rank, peer, path);
    ASSERT_EQ(link.isRemote(), topology.nodeOf(rank) != topology.nodeOf(peer));
    if (!link.isRemote()) continue;
    const Link back = topology.link(peer, rank, path);
    ASSERT_EQ(link.via, back.relay);
    ASSERT_EQ(topology.groupOf(link.via, path).data(), topology.groupOf(peer, path).data());
    const Link firstMembers = topology.link(group.front(), peer, path);
    ASSERT_TRUE(link.relay == firstMembers.relay && link.relayShare == firstMembers.relayShare);
    ASSERT_EQ(link.viaShare, topology.link(rank, link.via, path).viaShare);
    ASSERT_GE(std::min(link.viaShare, link.relayShare), 0);
    ASSERT_LT(std::max(link.viaShare, link.relayShare), topology.shares(path));
    ASSERT_TRUE(viaShares.claim(link.viaShare, link.via));
    if (link.relay != rank) continue;
    ASSERT_TRUE(relayShares.claim(link.relayShare, peer));
    for (int member = 0; members > 1 && member < members; ++member) {
      ASSERT_LT(relayPair(link, members, member), static_cast<int>(map.relayPairs));
      ASSERT_TRUE(pairs.claim(relayPair(link, members, member), peer * members + member));
    }
  }
}

TEST(Topology, BothEndsOfALinkAgreeAndNoShareHasTwoUsers) {
  forTopologies(80, {nodesOfSizes({kMaxGroupRanks, 2, kMaxGroupRanks + 1})},
                [](const Topology& topology, const WorkspaceMap& map, Random&) {
                  for (int rank = 0; rank < topology.ranks(); ++rank) {
                    for (const NetPath path : kBothPaths) checkLinksOf(topology, map, rank, path);
                  }
                });
}

TEST(Topology, RelaysShareTheWorkEvenly) {
  forTopologies(80, {}, [](const Topology& topology, const WorkspaceMap&, Random& random) {
    const auto rank = static_cast<int>(random.between(0, topology.ranks() - 1));
    std::map<int, int> sources;
    for (const int member : topology.groupOf(rank, NetPath::kRelay)) sources[member] = 0;
    for (int peer = 0; peer < topology.ranks(); ++peer) {
      if (const Link link = topology.link(rank, peer, NetPath::kRelay); link.isRemote())
        ++sources.at(link.relay);
    }
    const auto [fewest, most] = std::ranges::minmax_element(sources, {}, &std::pair<const int, int>::second);
    EXPECT_LE(most->second - fewest->second, 1);
  });
}

TEST(Workspace, RelaysHaveRegionsOfTheirOwn) {
  forTopologies(200, largestTopologies(), [](const Topology&, const WorkspaceMap& map, Random&) {
    Regions regions;
    const uint32_t lastEntry = map.mailboxDepth - 1;
    for (uint32_t step = 0; step < kBanks; ++step) {
      ASSERT_TRUE(regions.addSignals(map.header(step, 0, 0), map.credit(step, map.ranks - 1, lastEntry)));
      for (int pair = 0; pair < static_cast<int>(map.relayPairs); ++pair) {
        ASSERT_TRUE(regions.addSignals(map.relayed(step, pair, 0), map.relayed(step, pair, lastEntry)));
      }
    }
    ASSERT_LE(regions.end(), map.signal(map.signalCount())) << "scrubbing would miss a signal";
    ASSERT_TRUE(regions.add(map.maskOffset, map.maskOffset + map.ranks * sizeof(Mask)));
    ASSERT_TRUE(regions.add(map.zerosOffset, map.zerosOffset + kMaxTileBytes));
    ASSERT_TRUE(regions.add(map.scratchOffset, map.ring(kBanks - 1) + map.bankBytes));
    for (uint32_t step = 0; map.relayPairs != 0 && step < kBanks; ++step) {
      ASSERT_TRUE(regions.add(map.relayRing(step), map.relayRing(step) + map.linkBankBytes));
      ASSERT_EQ(map.relayRing(step) % kTileGranule, 0U);
    }
    ASSERT_LE(regions.end(), map.bytes);
  });
}

void checkProxyBank(const ProxyMap& proxy, uint32_t step, Regions& regions) {
  const WorkspaceMap& map = proxy.map;
  ASSERT_TRUE(regions.addSignals(proxy.call(step, 0), proxy.call(step, kCallWords - 1)));
  ASSERT_TRUE(regions.addSignals(proxy.flushed(step), proxy.flushed(step)));
  ASSERT_TRUE(regions.addSignals(proxy.arrived(step, 0), proxy.arrived(step, map.ranks - 1)));
  ASSERT_TRUE(regions.addSignals(proxy.credited(step, 0), proxy.credited(step, map.ranks - 1)));
  for (int box = 0; box < map.ranks + static_cast<int>(map.relayPairs); ++box) {
    ASSERT_TRUE(regions.addSignals(proxy.header(step, box, 0), proxy.header(step, box, kHeaderFields - 1)));
    ASSERT_TRUE(regions.addSignals(proxy.count(step, box, 0),
                                   proxy.count(step, box, EPCCL_MAX_EXPERT_PLACES / map.ranks - 1)));
  }
}

TEST(ProxyChannel, RegionsNeverOverlap) {
  forTopologies(200, largestTopologies(), [](const Topology&, const WorkspaceMap& map, Random&) {
    const ProxyMap proxy{map};
    Regions mailboxes;
    ASSERT_TRUE(mailboxes.add(0, map.signal(map.signalCount())));  // the outbox
    for (uint32_t step = 0; step < kBanks; ++step)
      ASSERT_NO_FATAL_FAILURE(checkProxyBank(proxy, step, mailboxes));
    ASSERT_TRUE(mailboxes.addSignals(proxy.evict(0), proxy.evict(map.ranks - 1)));
    ASSERT_LE(mailboxes.end(), proxy.bytes());

    Regions rings;
    for (const auto bank : {&ProxyMap::outbound, &ProxyMap::inbound}) {
      for (uint32_t step = -kBanks; step != 0; ++step) {
        ASSERT_TRUE(rings.add((proxy.*bank)(step), (proxy.*bank)(step) + map.linkBankBytes));
      }
    }
    ASSERT_LE(rings.end(), proxy.ringBytes());
  });
}

void checkLinkRings(const Tiling& tiling, const Topology& topology, const WorkspaceMap& map) {
  ASSERT_LE(tiling.recordBytes, kMaxRecordBytes);
  ASSERT_GE(tiling.linkDepth, 1U);
  ASSERT_LE(tiling.linkDepth, map.mailboxDepth);
  ASSERT_LE(tiling.linkCell(topology.shares(tiling.path) - 1, tiling.linkDepth - 1) + tiling.recordBytes,
            map.linkBankBytes);
}

TEST(Tiling, EveryLinksRingFitsTheBank) {
  forTopologies(
      1000, largestTopologies(), [](const Topology& topology, const WorkspaceMap& map, Random& random) {
        checkLinkRings(tileAllToAll(map), topology, map);
        for (const NetPath path : kBothPaths) {
          const int64_t bytes = random.pick<int64_t>({0, kMaxTileBytes, random.between(1, 100'000)});
          const int topk = random.pick({1, 7, EPCCL_MAX_TOPK});
          const DispatchRow row{
              .topk = topk, .bytes = bytes, .scaleCount = random.pick({0, 512, 9999}), .scaleBytes = 4};
          const Tiling dispatch = tileDispatch(map, row, random.chance(0.5), path);
          ASSERT_GE(dispatch.scalesOffset, topk * (sizeof(RecordSlot) + sizeof(int32_t)));
          checkLinkRings(dispatch, topology, map);
          checkLinkRings(tileCombine(map, bytes, topk, random.chance(0.5), path), topology, map);
        }
      });
}

}  // namespace
}  // namespace epccl
