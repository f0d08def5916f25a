// Communicators of one rank a node, on NICs and fabrics that are odd or broken. Rank i gets NIC i.
#include <sys/resource.h>

#include <algorithm>

#include "base/helpers.h"
#include "base/log.h"
#include "net/devices.h"
#include "net/fake_verbs.h"
#include "net/verbs/device.h"
#include "support/all_to_all.h"
#include "support/masking.h"
#include "support/step.h"
#include "support/world.h"

namespace epccl::test {
namespace {

using namespace std::chrono_literals;
using fake_verbs::Fabric;
using testing::HasSubstr;

constexpr double kNever = 1e6;

World worldOn(const Fabric& fabric) {
  fake_verbs::install(fabric);
  const auto ranks = static_cast<int>(fabric.nics.size());
  return {.ranks = ranks,
          .environment = {{"EPCCL_TRANSPORT", "verbs"}, {"EPCCL_LINK_RING_BYTES", "256K"}},
          .nodes = join({ranks, "x1"})};
}

// Its rows are longer than any packet.
void stepAcross(Rank& rank) {
  Step(rank, randomRouting({rank.ranks, 6, 2}, {6}), {.hidden = 2560}, {.hidden = 2560}).runAndCheck();
}

void changeOnce(Rank& rank, const std::function<void(Fabric&)>& edit) {
  rank.quietly([&] {
    if (rank.id == 0) fake_verbs::change(edit);
  });
}

ncclResult_t createAgain(Rank& rank) {
  rank.quietly([&] { REQUIRE_OK(epcclCommDestroy(std::exchange(rank.comm, nullptr))); });
  return epcclCommInitRank(&rank.comm, rank.ranks, rank.newId(), rank.id, nullptr, &rank.config);
}

// All that is logged during a call.
std::string logOf(const std::function<void()>& call) {
  static std::mutex mutex;
  static std::string log;
  setLogSink([](LogLevel /*level*/, const char* message) {
    const std::lock_guard lock(mutex);
    log.append(message).push_back('\n');
  });
  call();
  setLogSink(nullptr);
  return std::exchange(log, {});
}

EPCCL_CPU_SUITE(Nics);

TEST_P(Nics, EachRankPicksAndLogsARoutableGidPastUnreadableOnes) {
  const Fabric fabric{{{{{0, "fe80::1"}, {2, fake_verbs::kUnreadable}, {5, "fd00::5"}}},
                       {{{0, "fe80::2"}, {7, "fd00::7"}, {9, fake_verbs::kUnreadable}}}}};
  EXPECT_THAT(logOf([&] { run(worldOn(fabric), stepAcross); }),
              AllOf(HasSubstr("rank 0: fake0 uses GID 5 (fd00::5, RoCE v2)"),
                    HasSubstr("rank 1: fake1 uses GID 7 (fd00::7, RoCE v2)")));
}

TEST_P(Nics, AMovedGidFailsAllAndTheNextCommunicatorFindsIt) {
  run(worldOn(Fabric::of(2)), [](Rank& rank) {
    REQUIRE_OK(epcclCommSetTimeout(rank.comm, kNever));
    changeOnce(rank, [](Fabric& fabric) { fabric.nics[1].gids = {{3, "::ffff:10.0.0.9"}}; });
    {
      Step step(rank, randomRouting({2, 6, 2}, {6}));
      rank.expectReport(ncclRemoteError, {join({"rank ", 1 - rank.id}), "fake"},
                        [&] { step.dispatch.run(step.plan); });
    }
    REQUIRE_OK(createAgain(rank));
    stepAcross(rank);
  });
}

TEST_P(Nics, TheSmallerMtuIsUsedAndASwitchThatDropsItFailsCreation) {
  Fabric uneven = Fabric::of(2);
  uneven.nics[0].mtu = IBV_MTU_1024;
  run(worldOn(uneven), [](Rank& rank) {
    stepAcross(rank);
    changeOnce(rank, [](Fabric& fabric) { fabric.largestPacket = 1023; });
    REQUIRE_ERROR(createAgain(rank), ncclRemoteError, "cannot reach rank", "MTU");
  });
}

TEST_P(Nics, OneRanksLockedMemoryLimitFailsAllWithTheRemedy) {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  limit.rlim_cur = std::min<rlim_t>(limit.rlim_max, 8 << 20);
  ASSERT_EQ(setrlimit(RLIMIT_MEMLOCK, &limit), 0);
  run(worldOn(Fabric::of(3)), [&](Rank& rank) {
    changeOnce(rank, [](Fabric& fabric) { fabric.nics[1].largestRegion = 1 << 20; });
    REQUIRE_ERROR(createAgain(rank), rank.id == 1 ? ncclSystemError : ncclRemoteError, "fake1",
                  join({"limited to ", limit.rlim_cur, " bytes"}), "ulimit -l");
  });
}

// As when a peer is stopped in a debugger with its receive queue full.
TEST_P(Nics, ASilentLinkIsJudgedByTheCommunicatorsTimeOutAlone) {
  Fabric slow = Fabric::of(2);
  slow.delays[{0, 1}] = 0ms;
  World world = worldOn(slow);
  world.environment["EPCCL_TIMEOUT"] = "50ms";
  run(world, [](Rank& rank) {
    changeOnce(rank, [](Fabric& fabric) { fabric.delays[{0, 1}] = 400ms; });
    stepAcross(rank);
    changeOnce(rank, [](Fabric& fabric) { fabric.delays[{0, 1}] = 1h; });
    REQUIRE_OK(epcclCommSetTimeout(rank.comm, rank.id == 0 ? 0.1 : kNever));
    Step step(rank, randomRouting({2, 6, 2}, {6}));
    rank.expectReport(ncclRemoteError, {"timed out", "rank 0"}, [&] { step.dispatch.run(step.plan); });
  });
}

void everyPath(Rank& rank) {
  stepAcross(rank);
  rank.nodes.direct = true;
  stepAcross(rank);
  AllToAll exchange(rank, [](int from, int to) { return 30'000 * from + to; });
  exchange.run();
  rank.wait();
  exchange.check();
}

TEST_P(Nics, RailsThatCannotReachEachOtherCarryEveryPath) {
  Fabric fabric = Fabric::of(4);
  for (int nic = 0; nic < 4; ++nic) fabric.nics[nic].rail = nic;
  World world = worldOn(fabric);
  world.nodes = "2x2";
  for (const std::string crossNic : {"0", "2"}) {
    world.environment["NCCL_CROSS_NIC"] = crossNic;
    const std::string log = logOf([&] { run(world, everyPath); });
    EXPECT_EQ(testing::Value(log, HasSubstr("the rails do not reach each other")), crossNic == "2") << log;
    EXPECT_EQ(testing::Value(log, HasSubstr("keeps connections to rails")), crossNic == "0") << log;
  }
  run(world, [](Rank& rank) {
    rank.quietly([&] {
      if (rank.id == 0) setenv("NCCL_CROSS_NIC", "1", 1);
    });
    REQUIRE_ERROR(createAgain(rank), ncclRemoteError, "cannot reach rank");
  });
}

// Rank 0 has NICs 0 and 2, and rank 1 has 1 and 3.
World twoRanksOn(const Fabric& fabric) {
  World world = worldOn(fabric);
  world.ranks = 2;
  world.nodes = "2x1";
  return world;
}

TEST_P(Nics, ARankSpreadsItsRowsOverItsNicsHoweverTheirDelaysDiffer) {
  Fabric fabric = Fabric::of(4);
  fabric.delays = {{{0, 1}, 2ms}, {{3, 2}, 2ms}};
  run(twoRanksOn(fabric), [](Rank& rank) {
    epcclCommInfo_t info = EPCCL_COMM_INFO_INITIALIZER;
    REQUIRE_OK(epcclCommGetInfo(rank.comm, &info));
    REQUIRE(std::string_view(info.nic) == (rank.id == 0 ? "fake0,fake2" : "fake1,fake3"));
    Step(rank, randomRouting({2, 6, 2}, {600}), {.hidden = 2560}, {.hidden = 2560}).runAndCheck();
  });
  const std::map<int, size_t> bytes = fake_verbs::takeCounts().bytesOfNic;
  for (int nic = 0; nic < 4; ++nic) EXPECT_GT(4 * bytes.at(nic), bytes.at(nic ^ 2)) << nic;
}

TEST_P(Nics, ASpareThatCannotBeUsedIsLeftOutWithAWarning) {
  const std::function<void(fake_verbs::Nic&)> faults[] = {
      [](fake_verbs::Nic& nic) { nic.rail = 1; }, [](fake_verbs::Nic& nic) { nic.largestRegion = 1; }};
  const std::string log = logOf([&] {
    for (const auto& spoil : faults) {
      for (const auto& [spare, nodes] : {std::pair{4, "4x1"}, {7, "0,1,0,1"}, {5, "3+1"}}) {
        Fabric fabric = Fabric::of(8);
        spoil(fabric.nics[spare]);
        World world = worldOn(fabric);
        world.ranks = 4;
        world.nodes = nodes;
        run(world, [](Rank& rank) {
          epcclCommInfo_t info = EPCCL_COMM_INFO_INITIALIZER;
          REQUIRE_OK(epcclCommGetInfo(rank.comm, &info));
          REQUIRE(std::string_view(info.nic).find(',') == std::string_view::npos);
          stepAcross(rank);
        });
      }
    }
  });
  EXPECT_THAT(log, HasSubstr("each rank will use only its nearest NIC"));
}

TEST_P(Nics, TheLossOfOneOfAPeersLanesEndsTheCall) {
  run(twoRanksOn(Fabric::of(4)), [](Rank& rank) {
    REQUIRE_OK(epcclCommSetTimeout(rank.comm, kNever));
    changeOnce(rank, [](Fabric& fabric) { fabric.nics[3].rail = 1; });
    Step step(rank, randomRouting({2, 6, 2}, {600}), {.hidden = 2560});
    rank.expectReport(ncclRemoteError, {join({"rank ", 1 - rank.id})}, [&] { step.dispatch.run(step.plan); });
  });
}

// Rank 1 has sent its whole part, so no engine waits for it.
TEST_P(Nics, WithMaskingAPeerThatStopsAcknowledgingIsEvictedAndTheSurvivorGoesOn) {
  Fabric fabric = Fabric::of(2);
  fabric.ackDelays[{0, 1}] = 0ms;
  World world = worldOn(fabric);
  world.masking = true;
  run(world, [](Rank& rank) {
    const RoutingPtr routing = randomRouting({2, 6, 2}, {6});
    Step step(rank, routing);
    REQUIRE_OK(epcclCommSetTimeout(rank.comm, 1));
    changeOnce(rank, [](Fabric& now) { now.ackDelays[{0, 1}] = 1h; });
    step.dispatch.run(step.plan);
    if (rank.id == 1) return;
    rank.wait();
    step.dispatch.check();
    Step(rank, without(*routing, 1)).runAndCheck();
  });
}

// As on AWS, where EFA is a verbs device of another kind.
TEST_P(Nics, HardwareThatCannotBeUsedGetsOneWarningUnlessTcpIsAskedFor) {
  Fabric fabric = Fabric::of(2);
  for (fake_verbs::Nic& nic : fabric.nics) nic.transport = IBV_TRANSPORT_UNSPECIFIED;
  World world = worldOn(fabric);
  for (const std::string transport : {"tcp", "auto"}) {
    world.environment["EPCCL_TRANSPORT"] = transport;
    const std::string log = logOf([&] { run(world, stepAcross); });
    const std::string warning = "has RDMA hardware: fake0 is neither InfiniBand nor RoCE";
    EXPECT_EQ(log.find(warning) != std::string::npos, transport == "auto") << log;
    EXPECT_EQ(log.find(warning), log.rfind(warning));
  }
}

EPCCL_SUITE(Links);

// Whichever of two ranks is late, their waits for each other add up to the link's round trip. A busy machine
// blurs single steps, so the slow link must show in most of them, and each of the others must look healthy in
// some.
TEST_P(Links, WaitingTimesSingleOutOneThatIsFiveMillisecondsSlower) {
  Fabric fabric = Fabric::of(3);
  fabric.delays = {{{0, 2}, 5ms}, {{2, 0}, 5ms}};
  run(worldOn(fabric), [](Rank& rank) {
    const RoutingPtr routing = randomRouting({3, 6, 2}, {1});
    Step step(rank, routing, {.routeOnly = true, .sms = 1});
    std::array<int, 3> quick{};  // steps, for the link that rank i is not on
    for (int steps = 0; std::min(quick[0], quick[2]) < 5 || 2 * quick[1] >= steps; ++steps) {
      REQUIRE(steps < 1000);
      step.dispatch.load(routing, steps);
      rank.barrier();
      step.dispatch.run(step.plan);
      rank.wait();
      step.dispatch.check();
      for (int apart = 0; apart < 3; ++apart) {
        const int64_t waited = rank.id == apart ? 0 : step.dispatch.waitedFor(3 - apart - rank.id);
        if (rank.sumOverRanks(waited) < 5'000'000) ++quick[apart];
      }
    }
  });
}

// The emulated GPU exports no DMA-BUF.
EPCCL_GPU_SUITE(GpuDirect);

TEST_P(GpuDirect, RingsLieOnTheGpuOnlyWhereTheNicReachesIt) {
  for (const auto& [peerMemory, dmaBufError] : {std::pair{true, 0}, {false, 0}, {false, EOPNOTSUPP}}) {
    Fabric fabric = Fabric::of(2);
    fabric.peerMemory = peerMemory;
    for (fake_verbs::Nic& nic : fabric.nics) nic.dmaBufError = dmaBufError;
    const std::string log = logOf([&] {
      run(worldOn(fabric), [&](Rank& rank) {
        epcclCommInfo_t info = EPCCL_COMM_INFO_INITIALIZER;
        REQUIRE_OK(epcclCommGetInfo(rank.comm, &info));
        REQUIRE_EQ(info.linkRings, fabric.peerMemory ? epcclLinkRingsGpu : epcclLinkRingsHost);
        stepAcross(rank);
      });
    });
    EXPECT_EQ(testing::Value(log, HasSubstr("load nvidia-peermem")), !peerMemory) << log;
  }
}

TEST(GpuMemory, IsRegisteredByDmaBufThenByAddressOrElseExplained) {
  const struct {
    int dmaBufError;
    bool peerMemory;
    const char* attempts;
    std::string complaint;
  } cases[] = {{0, true, "D"},
               {0, false, "D"},
               {EINVAL, true, "DA"},
               {EOPNOTSUPP, true, "A"},
               {EINVAL, false, "D", errnoText(EINVAL)},
               {EOPNOTSUPP, false, "", "load nvidia-peermem, or use DMA-BUF"}};
  const ScopedVariable transport("EPCCL_TRANSPORT", "verbs");
  for (const auto& each : cases) {
    SCOPED_TRACE(&each - cases);
    Fabric fabric = Fabric::of(1);
    fabric.nics[0].dmaBufError = each.dmaBufError;
    fabric.peerMemory = each.peerMemory;
    fake_verbs::install(fabric);
    const auto device = std::dynamic_pointer_cast<net::verbs::VerbsDevice>(net::openDevices().front());
    EXPECT_EQ(device->info().gpuByDmaBuf, each.dmaBufError != EOPNOTSUPP);
    EXPECT_EQ(device->info().gpuByPeerMemory, each.peerMemory);
    fake_verbs::takeRegistrations();
    std::vector<char> memory(8192);
    const auto pin = [&] {
      device->port().adapter->registerMemory({memory.data(), memory.size(), true, STDIN_FILENO});
    };
    if (each.complaint.empty()) {
      pin();
    } else {
      EXPECT_THAT(errorFrom(ncclSystemError, pin), HasSubstr(each.complaint));
    }
    EXPECT_EQ(fake_verbs::takeRegistrations(), each.attempts);
  }
}

}  // namespace
}  // namespace epccl::test
