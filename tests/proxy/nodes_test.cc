// Finding nodes, the health of ranks on other nodes, and the manual's table of sizes.
#include "topology/nodes.h"

#include <fmt/format.h>

#include <cmath>
#include <fstream>

#include "base/helpers.h"
#include "comm/engines.h"
#include "comm/network.h"
#include "protocol/tiling.h"
#include "proxy/progress.h"
#include "support/step.h"
#include "support/world.h"

namespace epccl::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(Partition, ANodesRanksAllMapEachOther) {
  EXPECT_THAT(topology::partition({{1}, {0}, {3}, {2}}), ElementsAre(0, 0, 1, 1));
  EXPECT_THAT(topology::partition({{2}, {3}, {0}, {1}}), ElementsAre(0, 1, 0, 1));
  EXPECT_THAT(topology::partition({{1}, {0, 2}, {1}}), ElementsAre(0, 0, 1));  // a chain
  EXPECT_THAT(topology::partition({{1}, {}}), ElementsAre(0, 1));              // one way only
}

TEST(HostId, IsOneNameOrOneForEachRank) {
  const ScopedVariable hostId("EPCCL_HOSTID", " left ");
  EXPECT_EQ(topology::hostIdOf(2, 3), "left");
  hostId.set("a, b ,c");
  EXPECT_EQ(topology::hostIdOf(1, 3), "b");
  EXPECT_THAT(errorFrom(ncclInvalidArgument, [] { topology::hostIdOf(0, 4); }),
              HasSubstr("EPCCL_HOSTID=a, b ,c lists 3 names for 4"));
}

EPCCL_SUITE(Nodes);

TEST_P(Nodes, InfoAndStatsDescribeTheNetwork) {
  run({.ranks = 3, .nodes = "0,1,0"}, [](Rank& rank) {
    epcclCommInfo_t info = EPCCL_COMM_INFO_INITIALIZER;
    REQUIRE_OK(epcclCommGetInfo(rank.comm, &info));
    REQUIRE_EQ(info.nodes, 2);
    REQUIRE_EQ(info.node, rank.id % 2);
    REQUIRE(info.linkRings != epcclLinkRingsNone && *info.nic != 0);
    REQUIRE_EQ(rank.stats().wireMessages, 0U);
    void* registered = nullptr;
    REQUIRE_OK(epcclMemAlloc(rank.comm, &registered, 1 << 20));
    Step(rank, randomRouting({3, 6, 2}, {20}), {}, {.rowsAt = registered}).runAndCheck();
    REQUIRE(rank.stats().wireMessages >= 2 && rank.stats().wireBytes > 1000);
  });
}

EPCCL_GPU_SUITE(NicMemory);

TEST_P(NicMemory, IsOrdinaryGpuMemoryToo) {
  const std::unique_ptr<epccl::Engine> engine = comm::makeEngine(epcclDeviceCuda, 0);
  const epccl::NicMemory memory = engine->allocator().allocateForNic(1 << 20);
  if (!memory.block) GTEST_SKIP() << "this GPU has no GPUDirect RDMA";
  RecordProperty("dmaBuf", static_cast<bool>(memory.dmaBuf));
  std::string text = "through the GPU";
  std::string back(text.size(), ' ');
  engine->allocator().copy(memory.block->data(), text.data(), text.size());
  engine->allocator().copy(back.data(), memory.block->data(), back.size());
  EXPECT_EQ(back, text);
  EXPECT_THAT(engine->pciBusId(), testing::MatchesRegex("[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\\.0"));
}

// The time-out is far longer than a test may take, so it explains no pass.
EPCCL_CPU_SUITE(RemoteDeparture);

void forgetTheTimeOut(Rank& rank) {
  REQUIRE_OK(epcclCommSetTimeout(rank.comm, 1e6));
  rank.barrier();
}

// Rank 0 hears from rank 3 only through rank 1.
TEST_P(RemoteDeparture, ADeathFailsEvenRanksThatOnlyItsRelayServes) {
  run({.ranks = 4, .processes = true, .nodes = "2x2"}, [](Rank& rank) {
    Step step(rank, randomRouting({4, 8, 2}, {20}));
    step.runAndCheck();
    forgetTheTimeOut(rank);
    if (rank.id == 3) std::_Exit(EXIT_SUCCESS);
    rank.expectReport(ncclRemoteError, {"rank 3 is gone", rank.id == 0 ? "ended" : "after step 2"},
                      [&] { step.dispatch.run(step.plan); });
  });
}

TEST_P(RemoteDeparture, ADisconnectReasonSaysHowAndWhen) {
  for (const bool aborts : {false, true}) {
    run({.ranks = 3, .nodes = "0,0,1"}, [&](Rank& rank) {
      Step step(rank, randomRouting({3, 6, 2}, {20}));
      step.runAndCheck();
      forgetTheTimeOut(rank);
      if (rank.id == 2) {
        REQUIRE_OK(aborts ? epcclCommAbort(rank.comm) : epcclCommDestroy(std::exchange(rank.comm, nullptr)));
      } else if (aborts) {
        ncclResult_t error = ncclSuccess;
        for (; error == ncclSuccess; rank.lag(10)) REQUIRE_OK(epcclCommGetAsyncError(rank.comm, &error));
        REQUIRE_ERROR(error, ncclRemoteError, "rank 2 aborted the communicator after step 2");
      } else {
        rank.expectReport(ncclRemoteError, {"rank 2", "destroyed its communicator after step 2"},
                          [&] { step.dispatch.run(step.plan); });
      }
    });
  }
}

// Ranks 0 and 1 exit while rank 2 has yet to read what they sent, and rank 3 to send it the rest.
TEST_P(RemoteDeparture, ARankThatExitsAfterItsLastCallFailsNobody) {
  run({.ranks = 4, .processes = true, .nodes = "4x1"}, [](Rank& rank) {
    std::vector<reference::Batch> batches = makeBatches({4, 4, 1}, {20, 20, 0, 30'000});
    std::ranges::fill(batches[3].ids, 2);
    Step step(rank, makeRouting({4, 4, 1}, batches), {.flags = EPCCL_SPLIT, .hidden = 8});
    step.dispatch.run(step.plan);
    if (rank.id < 2) step.complete();
    rank.barrier();
    if (rank.id == 0) std::_Exit(EXIT_SUCCESS);
    if (rank.id == 1) {
      REQUIRE_OK(epcclCommDestroy(std::exchange(rank.comm, nullptr)));
      return;
    }
    if (rank.id == 3) rank.lag(500);
    step.complete();
    rank.wait();
    step.dispatch.check();
  });
}

// ---- The table in docs/clusters.md

struct Load {
  double messages = 0;
  double bytes = 0;
};

// What a rank sends in one call, with uniform routing.
Load loadOf(const Topology& topology, const Tiling& tiling, int experts, int tokens, int countsInBox) {
  constexpr int kTopk = 8;
  const auto members = static_cast<int>(topology.groupOf(0, tiling.path).size());
  const int groupExperts = experts / topology.ranks() * members;
  double missed = 1;
  for (int slot = 0; slot < kTopk; ++slot)
    missed *= static_cast<double>(experts - groupExperts - slot) / (experts - slot);
  const double items = tokens * (1 - missed) * tiling.tiles;
  const double run = proxy::runItems({tiling.path, 0, tiling.recordBytes, tiling.linkDepth});
  const double puts = std::max(items / run, std::min(items, 1.0));
  const double messages = std::ceil(std::max(0.0, items - tiling.linkDepth) / run);

  std::string start;
  std::string message;
  proxy::writeControl({.kind = proxy::ControlMessage::kStart}, start);
  proxy::writeControl({.kind = proxy::ControlMessage::kCredit}, message);
  const int links =
      (topology.ranks() - static_cast<int>(topology.groupOf(0, NetPath::kRelay).size())) / members;
  const double boxBytes = 4.0 * members * (kHeaderFields + countsInBox);
  return {links * (1 + puts + messages),
          links * (start.size() + boxBytes + items * tiling.recordBytes + messages * message.size())};
}

TEST(ClustersPage, GivesTheSizesThatTheLibraryWorksOut) {
  constexpr int64_t kHidden = 7168;
  std::string table;
  for (const int ranks : {16, 64, 256, 1024}) {
    std::vector<int> nodes;
    for (int rank = 0; rank < ranks; ++rank) nodes.push_back(rank / 8);
    const Topology topology(nodes);
    const ProxyMap channel{
        WorkspaceMap::make({ranks, 14 << 20, 0, 0, &topology, comm::defaultLinkRingBytes(topology, true)})};
    table += fmt::format("| {} | {:.0f} | {:.0f} | {} ", ranks, channel.map.bytes / 1048576.0,
                         channel.ringBytes() / 1048576.0, ranks - 8);
    const int experts = std::max(256, ranks);
    for (const auto& [path, tokens] : {std::pair{NetPath::kRelay, 4096}, {NetPath::kDirect, 128}}) {
      const Tiling out = tileDispatch(
          channel.map, {8, 2 * kHidden, kHidden / 128, 4, quantFormat(epcclQuantizeFp8Per128)}, false, path);
      const Load dispatch = loadOf(topology, out, experts, tokens, experts / ranks);
      const Load combine =
          loadOf(topology, tileCombine(channel.map, 2 * kHidden, 0, false, path), experts, tokens, 0);
      const double bytes = dispatch.bytes + combine.bytes;
      table += fmt::format("| {:.0f} | {:.1f} | {:.2g} ", dispatch.messages + combine.messages, bytes / 1e6,
                           bytes * 8 / 400e6);
    }
    table += "|\n";
  }
  std::ifstream page(EPCCL_CLUSTERS_PAGE);
  EXPECT_TRUE(std::string(std::istreambuf_iterator<char>(page), {}).find(table) != std::string::npos)
      << table;
}

}  // namespace
}  // namespace epccl::test
