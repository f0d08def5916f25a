// Communicators in one thread and in several processes, and what they leave behind.
#include <deque>
#include <filesystem>
#include <fstream>
#include <iterator>

#include "support/all_to_all.h"
#include "support/step.h"
#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_SUITE(Lifecycle);
EPCCL_GPU_SUITE(OneThread);
EPCCL_SUITE(Processes);

TEST_P(Lifecycle, InfoDescribesTheCommunicator) {
  run({.ranks = 4, .splitTokens = 128, .splitRowBytes = 2 * 7168}, [](Rank& rank) {
    int version = 0;
    REQUIRE_OK(epcclGetVersion(&version));
    REQUIRE_EQ(version, EPCCL_VERSION_CODE);
    epcclCommInfo_t info = EPCCL_COMM_INFO_INITIALIZER;
    REQUIRE_OK(epcclCommGetInfo(rank.comm, &info));
    REQUIRE(info.rank == rank.id && info.nranks == 4 && info.nodes == rank.nodeCount() &&
            info.reusesNccl == 0);
    REQUIRE_EQ(info.device, rank.config.device);
    REQUIRE_EQ(info.cudaDevice, rank.onGpu ? gpuOf(rank.id) : -1);
    if (rank.onGpu) REQUIRE_EQ(info.sms, rank.config.sms);
    REQUIRE(info.workspaceBytes > 0 && info.workspaceBytes <= 128 << 20);
    REQUIRE(std::string(epcclGetLastError(rank.comm)).empty());
  });
}

struct Resources {
  int64_t descriptors = entriesOf("/proc/self/fd");
  int64_t threads = entriesOf("/proc/self/task");
  int64_t sharedMappings = countSharedMappings();

  static int64_t entriesOf(const char* folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
  }
  static int64_t countSharedMappings() {
    std::ifstream maps("/proc/self/maps");
    int64_t count = 0;
    for (std::string line; std::getline(maps, line);)
      count += line.find("/memfd:") != std::string::npos ? 1 : 0;
    return count;
  }
};

void liveOnce(Rank& rank, int cycle) {
  epcclConfig_t config = rank.config;
  config.timeoutSeconds *= 4;
  epcclComm_t comm = nullptr;
  REQUIRE_OK(epcclCommInitRank(&comm, rank.ranks, rank.newId(), rank.id, nullptr, &config));
  const RoutingPtr routing = randomRouting({2, 4, 2}, {4}, cycle);
  const epcclShape_t shape = planShape(*routing, rank.id);
  epcclPlan_t plan = nullptr;
  void* registered = nullptr;
  REQUIRE_OK(epcclPlanCreate(&plan, comm, &shape));
  REQUIRE_OK(epcclMemAlloc(comm, &registered, 4 << 20));
  Dispatch dispatch(rank, routing, {}, cycle);
  rank.barrier();
  dispatch.run(plan);
  rank.quietly([&] {
    // The communicator frees the registered buffer, and may go before its plan.
    if (cycle % 2 == 0) REQUIRE_OK(epcclPlanDestroy(plan));
    REQUIRE_OK(epcclCommDestroy(comm));
    if (cycle % 2 == 1) REQUIRE_OK(epcclPlanDestroy(plan));
  });
  dispatch.check();
}

TEST_P(Lifecycle, AHundredCyclesLeakNothing) {
  run({.ranks = 2}, [](Rank& rank) {
    liveOnce(rank, 0);
    const Resources before;
    const size_t freeBefore = rank.onGpu ? freeGpuBytes() : 0;
    const int cycles = repeats(100, 10);
    for (int cycle = 1; cycle <= cycles; ++cycle) liveOnce(rank, cycle);
    // A thread that has been joined may linger in /proc, and the other rank may be counting too.
    const Resources after;
    constexpr int kSlack = 4;
    REQUIRE(after.descriptors <= before.descriptors + kSlack);
    REQUIRE(after.threads <= before.threads + kSlack);
    REQUIRE_EQ(after.sharedMappings, before.sharedMappings);
    if (rank.onGpu) REQUIRE(freeGpuBytes() + (16 << 20) >= freeBefore);
    rank.barrier();
  });
}

TEST_P(Lifecycle, InitAllMakesEveryRank) {
  const epcclConfig_t config = configFor({.ranks = 2});
  const int devices[] = {0, 0};
  epcclComm_t comms[2] = {};
  REQUIRE_OK(epcclCommInitAll(comms, 2, devices, nullptr, &config));
  for (int rank = 0; rank < 2; ++rank) {
    epcclCommInfo_t info = EPCCL_COMM_INFO_INITIALIZER;
    EXPECT_EQ(epcclCommGetInfo(comms[rank], &info), ncclSuccess);
    EXPECT_EQ(info.rank, rank);
  }
  for (epcclComm_t comm : comms) EXPECT_EQ(epcclCommDestroy(comm), ncclSuccess);
}

TEST_P(OneThread, DrivesSeveralRanks) {
  constexpr int kRanks = 4;
  const epcclConfig_t config = configFor({.ranks = kRanks});
  Board board{};
  std::deque<Rank> ranks;
  for (int id = 0; id < kRanks; ++id)
    ranks.emplace_back(id, kRanks, board, cudaEngine(id, World{}.arenaBytes), config);
  const int devices[kRanks] = {gpuOf(0), gpuOf(1), gpuOf(2), gpuOf(3)};
  epcclComm_t comms[kRanks] = {};
  REQUIRE_OK(epcclCommInitAll(comms, kRanks, devices, nullptr, &config));
  std::vector<std::shared_ptr<epcclComm>> owners;
  for (Rank& rank : ranks) rank.comm = owners.emplace_back(comms[rank.id], epcclCommDestroy).get();

  for (const epcclLayout_t layout : kLayouts) {
    const RoutingPtr routing = randomRouting({kRanks, 16, 4, layout}, {50, 0, 7});
    std::deque<Step> steps;
    for (Rank& rank : ranks) steps.emplace_back(rank, routing, DispatchOptions{.flags = EPCCL_HOST_COUNTS});
    for (Step& step : steps) step.run();  // a rank's calls return although no later rank has made any
    for (Step& step : steps) step.dispatch.checkHostCounts(step.plan);
    for (Step& step : steps) step.check();
  }
}

// Without MPS, processes take turns on a GPU and a flag's round trip takes milliseconds: keep this tiny.
TEST_P(Processes, ShareMemoryAndOutliveARankThatLeavesUncleanly) {
  run({.ranks = 3, .processes = true, .arenaBytes = 4 << 20}, [](Rank& rank) {
    for (const epcclLayout_t layout : kLayouts) {
      rank.note(nameOf(layout));
      Step(rank, randomRouting({3, 12, 3, layout}, {12, 0, 5}),
           {.flags = EPCCL_WEIGHTED | EPCCL_HOST_COUNTS, .hidden = 1024},
           {.flags = EPCCL_WEIGHTED, .hidden = 1024})
          .runAndCheck();
    }
    rank.note("all-to-all");
    AllToAll exchange(rank, [](int from, int to) { return 1000 * from + to; });
    exchange.run();
    rank.wait();
    exchange.check();

    rank.note("in place");
    void* registered = nullptr;
    REQUIRE_OK(epcclMemAlloc(rank.comm, &registered, 1 << 20));
    Step(rank, randomRouting({3, 12, 3}, {12}), {}, {.rowsAt = rank.id == 0 ? nullptr : registered})
        .runAndCheck();

    rank.barrier();
    if (rank.id == 1) std::_Exit(EXIT_SUCCESS);
    rank.lag(100);
  });
}

}  // namespace
}  // namespace epccl::test
