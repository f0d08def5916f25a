// What only several nodes can show. The other suites run on several too, under EPCCL_TEST_NODES.
#include <filesystem>
#include <fstream>

#include "support/step.h"
#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_SUITE(Nodes);

// Each rank's sum is one of 256, 1 and 1 in BF16, where 256 + 1 rounds back to 256.
TEST_P(Nodes, ARelayRoundsItsNodesSumAndDirectRoutingDoesNot) {
  run({.ranks = 4, .nodes = "2x2"}, [](Rank& rank) {
    const reference::Shape shape{4, 4, 3};
    auto batches = makeBatches(shape, {1, 0, 0, 0});
    batches[0].ids = {3, 1, 2};
    const auto row = [](const reference::Target& target, int, int64_t, void* elements) {
      *static_cast<uint16_t*>(elements) = target.rank == 2 ? 0x4380 : 0x3f80;
    };
    for (const bool direct : {false, true}) {
      rank.nodes.direct = direct;
      Step step(rank, makeRouting(shape, batches), {}, {.hidden = 1, .makeRow = row});
      step.runAndCheck();
      if (rank.id == 0)
        REQUIRE_EQ(*reinterpret_cast<const uint16_t*>(step.combine.result(0)), direct ? 0x4381 : 0x4380);
    }
  });
}

// Headers then travel to other ranks than those that expect them.
TEST_P(Nodes, NodesThatDisagreeOnTheRoutingAreTold) {
  run({.ranks = 4, .nodes = "2x2"}, [](Rank& rank) {
    rank.nodes.direct = rank.id >= 2;
    Step step(rank, randomRouting({4, 8, 2}, {20}));
    rank.expectReport(ncclInvalidUsage, {"direct", "disagrees"}, [&] { step.dispatch.run(step.plan); });
    rank.barrier();
  });
}

// Every stream is many times longer than its rings, and each rank in turn holds the others up.
TEST_P(Nodes, TheSmallestLinkRingsCarryLongStreamsPastASlowRank) {
  run({.ranks = 5,
       .environment = {{"EPCCL_LINK_RING_BYTES", "1"}, {"EPCCL_RING_BYTES", "64K"}},
       .nodes = "0,1,0,1,1"},
      [](Rank& rank) {
        for (int round = 0; round < 4; ++round) {
          rank.note(join({"round ", round}));
          rank.nodes.direct = round == 3;
          const unsigned split = round % 2 == 0 ? 0 : EPCCL_SPLIT;
          Step step(rank, randomRouting({5, 10, 3, kLayouts[round % 3]}, {repeats(60, 12), 3}, round),
                    {.flags = split, .hidden = 8192}, {.flags = split | EPCCL_WEIGHT_GRADS, .hidden = 8200},
                    round);
          if (rank.id == round) rank.lag(20);
          step.runAndCheck();
        }
      });
}

// A call then returns only when its kernel has ended, so the proxy must need no help from the caller.
EPCCL_GPU_SUITE(BlockingLaunches);

World blockingWorld(int ranks, const char* nodes) {
  return {.ranks = ranks,
          .processes = true,
          .environment = {{"CUDA_LAUNCH_BLOCKING", "1"}},
          .arenaBytes = 4 << 20,
          .nodes = nodes};
}

void stepByBothRoutings(Rank& rank) {
  for (const bool direct : {false, true}) {
    rank.nodes.direct = direct;
    const unsigned flags = direct ? EPCCL_WEIGHTED | EPCCL_SPLIT : EPCCL_WEIGHTED;
    Step(rank, randomRouting({rank.ranks, 16, 4, epcclExpertMajor}, {12, 0, 5}),
         {.flags = flags, .hidden = 1024}, {.flags = flags, .hidden = 1024})
        .runAndCheck();
  }
}

TEST_P(BlockingLaunches, OnFourNodesOfOneRank) { run(blockingWorld(4, "4x1"), stepByBothRoutings); }
TEST_P(BlockingLaunches, OnTwoNodesOfFourRanks) { run(blockingWorld(8, "2x4"), stepByBothRoutings); }

// ---- For the Soft-RoCE guest. ----

using Wire = EngineTest;
EPCCL_SUITE_ON(Wire, Rdma, epcclDeviceHost);

int64_t counterAt(const std::filesystem::path& path) {
  int64_t count = -1;
  std::ifstream(path) >> count;
  REQUIRE(count >= 0);
  return count;
}

int64_t rdmaPackets() {
  int64_t packets = 0;
  for (const auto& device : std::filesystem::directory_iterator("/sys/class/infiniband")) {
    packets += counterAt(device.path() / "ports/1/hw_counters/rcvd_pkts");
  }
  return packets;
}

int64_t loopbackBytes() { return counterAt("/sys/class/net/lo/statistics/rx_bytes"); }

TEST_P(Wire, TheDevicesCountTheRowsAndTheSocketsDoNot) {
  run({.ranks = ranksOr(4)}, [](Rank& rank) {
    constexpr int64_t kHidden = 7168;
    constexpr int64_t kLargestPacketBytes = 4096;
    const RoutingPtr routing = randomRouting({rank.ranks, 16, 4}, {4});
    Step step(rank, routing, {.hidden = kHidden}, {.hidden = kHidden});
    const uint64_t rowsBefore = rank.stats().netRows;
    const int64_t packetsBefore = rdmaPackets();
    const int64_t bytesBefore = loopbackBytes();
    rank.barrier();
    step.runAndCheck();
    const int64_t rows = rank.sumOverRanks(static_cast<int64_t>(rank.stats().netRows - rowsBefore));
    REQUIRE(rows > 0 && rows == 2 * routing->netRows(rank.nodes));
    REQUIRE((rdmaPackets() - packetsBefore) * kLargestPacketBytes >= rows * 2 * kHidden);
    REQUIRE(loopbackBytes() - bytesBefore < 2 * kHidden);
    rank.barrier();
  });
}

}  // namespace
}  // namespace epccl::test
