// Many ranks on several nodes, over TCP, with rings just large enough and guard bytes behind every region.
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstring>

#include "cpu/memory.h"
#include "cpu/ranks.h"
#include "net/interface/rma_endpoint.h"
#include "net/tcp/device.h"
#include "proxy/proxy.h"

namespace epccl {
namespace {

constexpr uint64_t kGuardBytes = 1024;
constexpr std::byte kGuardValue{0xa5};
constexpr uint64_t kShareBytes = 512;  // two of the largest records here

WorkspaceMap guardedMap(const Topology& topology) {
  WorkspaceMap map = shallowMap(topology.ranks(), &topology);
  map.ringsOffset = roundUp<uint64_t>(map.scratchOffset, kTileGranule) + kGuardBytes;
  map.bankBytes = map.linkBankBytes = map.ranks * kShareBytes + kGuardBytes;
  map.relayRingsOffset = map.ringsOffset + kBanks * map.bankBytes;
  map.bytes = map.relayRingsOffset + kBanks * map.linkBankBytes;
  return map;
}

class Guards {
 public:
  void add(const char* region, std::byte* begin, std::byte* end) {
    std::fill(begin, end, kGuardValue);
    guards_.push_back({region, {begin, end}});
  }

  // The banks follow each other, and calls use the start of each.
  void addBanks(const char* region, std::byte* first, int banks, uint64_t bankBytes, uint64_t usedBytes) {
    for (std::byte* bank = first; bank != first + banks * bankBytes; bank += bankBytes) {
      add(region, bank + usedBytes, bank + bankBytes);
    }
  }

  void check() const {
    for (const auto& [region, bytes] : guards_) {
      const std::vector intact(bytes.size(), kGuardValue);
      ASSERT_EQ(std::memcmp(bytes.data(), intact.data(), bytes.size()), 0) << "written beyond " << region;
    }
  }

 private:
  std::vector<std::pair<const char*, std::span<std::byte>>> guards_;
};

// Every rank's proxy channel and proxy.
class ProxyChannels {
 public:
  ProxyChannels(const Topology& topology, const WorkspaceMap& map, Guards& guards) {
    const ProxyMap layout{map};
    const std::shared_ptr<net::Device> device = net::tcp::openDevices().front();
    std::vector<ListenHandle> listenHandles;
    for (int rank = 0; rank < map.ranks; ++rank) {
      const uint64_t ringsOffset = roundUp<uint64_t>(layout.bytes(), kTileGranule) + kGuardBytes;
      std::byte* signals =
          memory_.emplace_back(cpu::HostAllocator().allocate(ringsOffset + layout.ringBytes()))->data();
      std::byte* rings = signals + ringsOffset;
      guards.add("the proxy channel's signals", signals + layout.bytes(), rings);
      guards.addBanks("a link ring", rings, 2 * kBanks, map.linkBankBytes, map.ranks * kShareBytes);
      channels_.push_back({&topology, signals, rings, [this, rank] { proxies_[rank]->wake(); }});

      net::RmaConfig shape{.rank = rank,
                           .ranks = map.ranks,
                           .memory = {rings, layout.ringBytes()},
                           .targetOffset = layout.inbound(0)};
      for (int peer = 0; peer < map.ranks; ++peer) {
        if (topology.nodeOf(peer) != topology.nodeOf(rank)) shape.peers.push_back(peer);
      }
      listenHandles.push_back(endpoints_.emplace_back(device->makeRmaEndpoint(shape))->listenHandle());
    }
    connect(listenHandles);
    for (int rank = 0; rank < map.ranks; ++rank) {
      const auto onFailure = [](const Error& error) { ADD_FAILURE() << error.what(); };
      proxies_.push_back(std::make_unique<proxy::Proxy>(
          proxy::Setup{rank, &topology, map, 1, channels_[rank].signals, true, true, [] {}, onFailure},
          *endpoints_[rank]));
    }
  }

  std::span<const ProxyChannel> all() const { return channels_; }

 private:
  void connect(const std::vector<ListenHandle>& listenHandles) {
    std::vector<std::jthread> threads;
    for (const auto& endpoint : endpoints_) {
      threads.emplace_back([&] { endpoint->connect(listenHandles, [](const std::string&) {}); });
    }
  }

  std::vector<std::unique_ptr<Memory>> memory_;
  std::vector<std::unique_ptr<net::RmaEndpoint>> endpoints_;
  std::vector<std::unique_ptr<proxy::Proxy>> proxies_;
  std::vector<ProxyChannel> channels_;
};

// Enough to each rank to go round its ring, ending in a partial record.
void checkAllToAll(Ranks& ranks, int rank) {
  constexpr int64_t kCount = kShareBytes / sizeof(int32_t) + 5;
  const int size = ranks.map().ranks;
  const std::vector<int64_t> counts(size, kCount);
  std::vector<int32_t> sent;
  std::vector<int32_t> expected;
  for (int peer = 0; peer < size; ++peer) {
    sent.insert(sent.end(), kCount, rank * size + peer);
    expected.insert(expected.end(), kCount, peer * size + rank);
  }
  std::vector<int32_t> received(sent.size(), -1);
  const Tiling tiling = tileAllToAll(ranks.map());
  ASSERT_EQ(tiling.linkDepth * tiling.recordBytes, kShareBytes);
  ranks.engine(rank).run(
      AllToAllCall{{.fields = {static_cast<uint32_t>(Operation::kAllToAllv)}, .tiling = tiling},
                   reinterpret_cast<const std::byte*>(sent.data()),
                   counts.data(),
                   std::ssize(sent),
                   reinterpret_cast<std::byte*>(received.data()),
                   nullptr,
                   std::ssize(received),
                   sizeof(int32_t)},
      nullptr);
  ASSERT_TRUE(received == expected) << "rank " << rank;
}

void checkGuardedNodes(int nodes, int ranksEach) {
  rlimit descriptors{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &descriptors), 0);
  descriptors.rlim_cur = descriptors.rlim_max;
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &descriptors), 0);

  std::vector<int> nodeOfRank;
  for (int node = 0; node < nodes; ++node) nodeOfRank.insert(nodeOfRank.end(), ranksEach, node);
  const Topology topology(nodeOfRank);
  const WorkspaceMap map = guardedMap(topology);
  Guards guards;
  const ProxyChannels channels(topology, map, guards);
  Ranks ranks(map, 1, channels.all());
  for (int rank = 0; rank < map.ranks; ++rank) {
    std::byte* workspace = ranks.workspace(rank);
    guards.add("the signals", workspace + map.scratchOffset, workspace + map.ringsOffset);
    guards.addBanks("a ring", workspace + map.ringsOffset, kBanks, map.bankBytes, map.ranks * kShareBytes);
    guards.addBanks("a relay ring", workspace + map.relayRingsOffset, kBanks, map.linkBankBytes,
                    ranksEach > 1 ? topology.shares(NetPath::kRelay) * kShareBytes : 0);
  }
  ranks.onEach([&](int rank) {
    for (const NetPath path : {NetPath::kRelay, NetPath::kDirect}) {
      Layer(ranks, rank, 3 * (map.ranks - 1), path).checkRoundTrip(false);
    }
    checkAllToAll(ranks, rank);
  });
  guards.check();
}

TEST(GuardedNodes, EightOfEightRanks) { checkGuardedNodes(8, 8); }
TEST(GuardedNodes, NineOfThreeRanks) { checkGuardedNodes(9, 3); }
TEST(GuardedNodes, SeventeenOfTwoRanks) { checkGuardedNodes(17, 2); }
TEST(GuardedNodes, ThirtyThreeOfOneRank) { checkGuardedNodes(33, 1); }

}  // namespace
}  // namespace epccl
