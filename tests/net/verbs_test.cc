// The verbs transport on the stand-in, which shows what it asks of a NIC.
#include <cstring>

#include "net/ends.h"
#include "net/fake_verbs.h"
#include "net/interface/sysfs.h"
#include "net/rails.h"
#include "net/verbs/device.h"
#include "plugin/devices.h"
#include "plugin/harness.h"

namespace epccl::net {
namespace {

using namespace std::chrono_literals;
using fake_verbs::Fabric;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr size_t kHalf = 1 << 20;

// Two endpoints, of which the second flushes.
struct TwoEnds : Ends {
  explicit TwoEnds(const Fabric& fabric) : Ends((fake_verbs::install(fabric), Topology({0, 1})), 2 * kHalf) {
    std::ranges::copy(pattern(kHalf, 1), at(0).memory.begin());
    std::ranges::copy(pattern(kHalf, 2), at(1).memory.begin());
    for (End& end : *this) end.land = [this](int, uint32_t) { ++landed; };
    fake_verbs::takeCounts();
  }
  bool put(int from, size_t offset, uint32_t bytes) {
    return at(from).endpoint->put(1 - from, {offset, kHalf + offset, bytes});
  }
  bool hasFirst(int reader, size_t bytes) {
    return std::memcmp(&at(reader).memory[kHalf], at(1 - reader).memory.data(), bytes) == 0;
  }

  int landed = 0;
};

TEST(VerbsEndpoint, APutIsOneRequestAndARoundsPutsShareADoorbellAndACompletion) {
  TwoEnds ends(Fabric::of(2));
  for (int put = 0; put < 20; ++put) ASSERT_TRUE(ends.put(1, put * 1000, 1000));
  ends.runUntil([&] { return ends.landed == 20; });
  const fake_verbs::Counts counts = fake_verbs::takeCounts();
  EXPECT_EQ(counts.requests, 20U);
  EXPECT_EQ(counts.doorbells, 1U);
  EXPECT_EQ(counts.signalled, 1U);
  EXPECT_TRUE(ends.hasFirst(0, 20'000));
}

TEST(VerbsEndpoint, AFullQueueRefusesPutsButHoldsUpNoControlMessage) {
  Fabric fabric = Fabric::of(2);
  fabric.writeDelay = 0ms;
  TwoEnds ends(fabric);
  fake_verbs::change([](Fabric& now) { now.writeDelay = 1h; });
  int accepted = 0;
  while (ends.put(0, 0, 1000)) ASSERT_LT(++accepted, 1000);
  bool heard = false;
  ends[1].hear = [&](int, std::string_view) { heard = true; };
  ends[0].endpoint->sendControl(1, "credit");
  ends.runUntil([&] { return heard; });
  EXPECT_EQ(ends.landed, 0);
  EXPECT_FALSE(ends[0].endpoint->drainedFor(1));
  fake_verbs::change([](Fabric& now) { now.writeDelay = 0ms; });
  ends.runUntil([&] { return ends.landed == accepted && ends[0].endpoint->drained(); });
}

TEST(VerbsEndpoint, AReceiverThatLooksAwayHoldsUpItsSenderAndLosesNothing) {
  constexpr int kPuts = 1000;
  TwoEnds ends(Fabric::of(2));
  int sent = 0;
  const auto sendWhatFits = [&] {
    while (sent < kPuts && ends.put(1, sent * 100, 100)) ++sent;
  };
  do sendWhatFits();
  while (ends[1].endpoint->progress(ends[1]));
  EXPECT_LT(sent, kPuts);
  ends.runUntil([&] { return sendWhatFits(), ends.landed == kPuts; });
  EXPECT_TRUE(ends.hasFirst(0, kPuts * 100));
}

TEST(VerbsEndpoint, BytesInFlightAreCappedButOnePutAlwaysGoes) {
  const ScopedVariable cap("EPCCL_IB_BYTES_IN_FLIGHT", "10K");
  TwoEnds ends(Fabric::of(2));
  EXPECT_TRUE(ends.put(0, 0, 6 << 10) && ends.put(0, 0, 4 << 10));
  EXPECT_FALSE(ends.put(0, 0, 1));
  ends.runUntil([&] { return ends[0].endpoint->drained(); });
  EXPECT_TRUE(ends.put(0, 0, kHalf));
  EXPECT_FALSE(ends.put(0, 0, 1));
}

TEST(VerbsEndpoint, ASilentPeerThatHoldsAllBytesInFlightHoldsUpNoOther) {
  const ScopedVariable cap("EPCCL_IB_BYTES_IN_FLIGHT", "10K");
  Fabric fabric = Fabric::of(3);
  fabric.delays[{0, 1}] = 0ms;
  fake_verbs::install(fabric);
  Ends ends(Topology({0, 1, 2}), 2 * kHalf);
  int landed = 0;
  ends[2].land = [&](int, uint32_t) { ++landed; };
  fake_verbs::change([](Fabric& now) { now.delays[{0, 1}] = 1h; });
  const Put put{0, kHalf, 10 << 10};
  ASSERT_TRUE(ends[0].endpoint->put(1, put));
  for (int sent = 1; sent <= 3; ++sent) {
    ASSERT_TRUE(ends[0].endpoint->put(2, put));
    EXPECT_FALSE(ends[0].endpoint->put(2, put) || ends[0].endpoint->put(1, put));
    ends.runUntil([&] { return landed == sent && ends[0].endpoint->drainedFor(2); });
  }
}

TEST(VerbsEndpoint, AMarkWaitsForWhatCameBeforeItAndNoMore) {
  Fabric fabric = Fabric::of(2);
  fabric.writeDelay = 0ms;
  TwoEnds ends(fabric);
  Rma& rma = *ends[0].endpoint;
  ASSERT_TRUE(ends.put(0, 0, 1000));
  const uint64_t first = rma.mark();
  rma.progress(ends[0]);
  fake_verbs::change([](Fabric& now) { now.writeDelay = 1h; });
  ASSERT_TRUE(ends.put(0, 1000, 1000));
  const uint64_t second = rma.mark();
  const uint64_t third = rma.mark();
  ends.runUntil([&] { return rma.drainedUpTo(first); });
  EXPECT_FALSE(rma.drainedUpTo(second) || rma.drainedUpTo(third));
  fake_verbs::change([](Fabric& now) { now.writeDelay = 0ms; });
  ends.runUntil([&] { return rma.drainedUpTo(third); });
}

TEST(VerbsEndpoint, OnlyAFlushShowsWhatWasWrittenToAGpuAndOtherWorkGoesOnMeanwhile) {
  Fabric fabric = Fabric::of(2);
  fabric.readDelay = 0ms;
  TwoEnds ends(fabric);
  fake_verbs::change([](Fabric& now) {
    now.needsFlush = [](const void*, size_t) { return true; };
    now.readDelay = 1h;
  });
  bool heard = false;
  ends[1].hear = [&](int, std::string_view) { heard = true; };
  ASSERT_TRUE(ends.put(0, 0, 5000) && ends.put(1, 0, 5000));
  ends.runUntil([&] { return ends.landed == 1 && ends[0].endpoint->drained(); });
  EXPECT_FALSE(ends.hasFirst(0, 5000)) << "the end that does not flush";
  ends[0].endpoint->sendControl(1, "credit");
  ends.runUntil([&] { return heard && ends[0].endpoint->drained(); });
  EXPECT_EQ(ends.landed, 1);

  // A peer's last put still counts once it has gone.
  ends[0].endpoint.reset();
  const Deadline aWhile = Deadline::after(0.4);
  ends.runUntil([&] { return aWhile.expired(); });
  EXPECT_THAT(ends[1].closed, testing::IsEmpty());
  fake_verbs::change([](Fabric& now) { now.readDelay = 0ms; });
  ends.runUntil([&] { return !ends[1].closed.empty(); });
  EXPECT_EQ(ends.landed, 2);
  EXPECT_TRUE(ends.hasFirst(1, 5000));
}

TEST(VerbsEndpoint, ConnectingLeavesNoWriteBehindForALaterFlushToLand) {
  Fabric fabric = Fabric::of(2);
  fabric.needsFlush = [](const void* /*place*/, size_t /*bytes*/) { return true; };
  TwoEnds ends(fabric);
  std::ranges::fill(ends[1].memory, 'x');
  ASSERT_TRUE(ends.put(0, 0, 0));
  ends.runUntil([&] { return ends.landed == 1; });
  EXPECT_EQ(std::ranges::count(ends[1].memory, 'x'), 2 * kHalf);
}

TEST(VerbsEndpoint, NcclsSettingForcesAFlushOfGpuMemoryOnly) {
  const ScopedVariable force("NCCL_NET_FORCE_FLUSH", "1");
  Fabric fabric = Fabric::of(1);
  fabric.peerMemory = true;
  fake_verbs::install(fabric);
  std::vector<char> memory(8192);
  for (const bool onGpu : {false, true})
    EXPECT_EQ(openDevices()[0]
                  ->makeRmaEndpoint({0, 1, {}, {memory.data(), memory.size(), onGpu}})
                  ->config()
                  .flushes,
              onGpu);
}

TEST(DataDirect, IsTakenForGpuMemoryWhereANicHasItAndIsAlwaysFlushed) {
  Fabric fabric = Fabric::of(2);
  for (fake_verbs::Nic& nic : fabric.nics) nic.dmaBufError = 0;
  fabric.nics[0].pciPath = "0000:03:00.0";
  fabric.nics[0].dataDirectPath = "0009:03:00.0";
  fabric.nics[1].pciPath = "0002:03:00.0";
  fake_verbs::install(fabric);
  std::vector<char> memory(8192);
  const auto describe = [&](size_t nic, bool onGpu) {
    const std::shared_ptr<Device> device = openDevices()[nic];
    fake_verbs::takeRegistrations();
    const auto endpoint =
        device->makeRmaEndpoint({0, 1, {}, {memory.data(), memory.size(), onGpu, STDIN_FILENO}});
    return fmt::format("{} {}{}", busIdOf(device->info().pciPath), fake_verbs::takeRegistrations().front(),
                       endpoint->config().flushes ? " flushed" : "");
  };
  EXPECT_EQ(describe(0, true), "0009:03:00.0 X flushed");
  EXPECT_EQ(describe(0, false), "0009:03:00.0 D");
  EXPECT_EQ(describe(1, true), "0002:03:00.0 D");
  const ScopedVariable off("NCCL_IB_DATA_DIRECT", "0");
  EXPECT_EQ(describe(0, true), "0000:03:00.0 D");
}

// A message through the plugin's own connection.
void sendThroughPlugin(size_t bytes, bool flushes = false) {
  const plugin::Devices devices = plugin::openDevices();
  const auto sender = devices[0]->makeSender(SocketAddress::loopback(), {});
  const auto receiver = devices[1]->makeReceiver(sender->peer(), {.flushes = flushes}, sender->describe());
  sender->join(receiver->describe());
  until([&] { return sender->pathsWork(); });
  std::vector<char> sent = pattern(bytes, 3);
  std::vector<char> received(bytes + 1);
  const auto from = devices[0]->registerMemory({sent.data(), sent.size()});
  const auto to = devices[1]->registerMemory({received.data(), received.size()});
  plugin::Request* receive =
      receiver->receive(std::array{plugin::Buffer{received.data(), received.size(), to.get(), 0}});
  plugin::Request* send = nullptr;
  until([&] { return (send = sender->send({sent.data(), bytes, from.get(), 0})) != nullptr; });
  until([&] { return send->test(); });
  until([&] { return receive->test(); });
  EXPECT_EQ(receive->sizes[0], bytes);
  if (flushes) {
    EXPECT_NE(std::memcmp(sent.data(), received.data(), bytes), 0);
    plugin::Request* flush = receiver->flush({received.data(), bytes, to.get(), 0});
    until([&] { return flush->test(); });
  }
  EXPECT_EQ(std::memcmp(sent.data(), received.data(), bytes), 0);
}

TEST(PluginOnVerbs, OnlyAFlushShowsWhatWasWrittenToAGpu) {
  constexpr size_t kBytes = 1 << 20;  // The clear-to-send table is far smaller, and stays on the host.
  Fabric fabric = Fabric::of(2);
  fabric.needsFlush = [](const void*, size_t bytes) { return bytes == kBytes; };
  fake_verbs::install(fabric);
  sendThroughPlugin(kBytes, true);
}

TEST(PluginOnVerbs, LeavesGinToNcclOnConnectXOnly) {
  constexpr int kInit = 1;
  constexpr int kFinalize = 20;
  for (const uint32_t vendor : {0x02c9, 0x14e4}) {
    Fabric fabric = Fabric::of(1);
    fabric.nics[0].ece.vendor_id = vendor;
    fake_verbs::install(fabric);
    for (const std::string symbol : {"ncclGinPlugin_v13", "ncclRmaPlugin_v13"}) {
      PluginTable table(symbol);
      void* context = nullptr;
      const auto init = [&] { table.call(kInit, &context, uint64_t{7}, &PluginTable::log); };
      const bool declines = vendor == 0x02c9 && symbol == "ncclGinPlugin_v13";
      declines ? void(errorFrom(ncclInvalidUsage, init)) : init();
      EXPECT_EQ(context == nullptr, declines);
      table.call(kFinalize, context);
    }
  }
}

TEST(PluginOnVerbs, AsksNcclToFlushWhatComesByDataDirect) {
  constexpr size_t kForceFlush = 32;
  Fabric fabric = Fabric::of(2);
  fabric.nics[0].dmaBufError = 0;
  fabric.nics[0].dataDirectPath = "0009:03:00.0";
  fake_verbs::install(fabric);
  Harness net(11);
  net.init();
  EXPECT_EQ(net.properties(0).at<int>(kForceFlush), 1);
  EXPECT_EQ(net.properties(1).at<int>(kForceFlush), 0);
}

TEST(AdaptiveRouting, OnInfiniBandNoLargeWriteCarriesImmediateData) {
  const struct {
    bool infiniBand;
    const char* setting;
    bool adapts;
  } cases[] = {{true, nullptr, true}, {false, nullptr, false}, {true, "0", false}, {false, "1", true}};
  for (const auto& each : cases) {
    SCOPED_TRACE(&each - cases);
    const ScopedVariable setting("NCCL_IB_ADAPTIVE_ROUTING", each.setting);
    Fabric fabric = Fabric::of(2);
    for (fake_verbs::Nic& nic : fabric.nics) nic.infiniBand = each.infiniBand;
    TwoEnds ends(fabric);
    ASSERT_TRUE(ends.put(0, 0, 100'000));
    ends.runUntil([&] { return ends.landed == 1; });
    EXPECT_TRUE(ends.hasFirst(1, 100'000));
    EXPECT_EQ(fake_verbs::takeCounts().largestWithImmediate <= 8192, each.adapts);
    for (const size_t bytes : {8192, 8193, 16384, (20 << 20) + 5}) sendThroughPlugin(bytes);
    EXPECT_EQ(fake_verbs::takeCounts().largestWithImmediate <= 8192, each.adapts);
  }
}

TEST(Connecting, BothEndsTakeTheEceOptionsThatTheyShare) {
  for (const auto& [setting, vendor, agreed] :
       {std::tuple{"1", 7U, 0b0110U}, {"0", 7U, 0U}, {"1", 8U, 0U}, {"1", 0U, 0U}}) {
    const ScopedVariable enabled("NCCL_IB_ECE_ENABLE", setting);
    Fabric fabric = Fabric::of(2);
    fabric.nics[0].ece = {7, 0b0111};
    fabric.nics[1].ece = {vendor, 0b1110};
    fake_verbs::install(fabric);
    const Ends ends(Topology({0, 1}), 16384);
    sendThroughPlugin(100);
    std::vector<uint32_t> options = fake_verbs::takeCounts().eceOfRoutedPairs;
    std::erase(options, 0);  // as the flush's loop has
    EXPECT_THAT(options, testing::AllOf(testing::SizeIs(agreed != 0 ? 6 : 0), Each(agreed)));
  }
}

TEST(Connecting, ARouteThatTimesOutIsTriedAgainUntilTheWaitIsCancelled) {
  Fabric fabric = Fabric::of(2);
  fabric.nics[0].routeTimeouts = 3;
  TwoEnds ends(fabric);
  ASSERT_TRUE(ends.put(0, 0, 100));
  ends.runUntil([&] { return ends.landed == 1; });

  Ends others(Topology({0, 1}), 16384, false);
  fake_verbs::change([](Fabric& now) { now.nics[1].routeTimeouts = INT32_MAX; });
  onThreads(2, [&](int rank) {
    const std::string error = errorFrom(ncclRemoteError, [&] {
      others[rank].endpoint->connect(
          others.listenHandles, [end = Deadline::after(0.3)](const std::string& doing) { end.check(doing); });
    });
    if (rank == 1) {
      EXPECT_THAT(error, HasSubstr("trying to route from GID"));
    }
  });
}

TEST(Connecting, AcrossInfiniBandSubnetsGoesByTheFloatingLid) {
  Fabric fabric{{{.gids = {{0, "fe80:0:0:1::1"}, {1, "fe80:0:c001:1::1"}}, .infiniBand = true},
                 {.gids = {{0, "fe80:0:0:2::2"}, {1, "fe80:0:c002:2::2"}}, .infiniBand = true}}};
  TwoEnds ends(fabric);
  ASSERT_TRUE(ends.put(0, 0, 100));
  ends.runUntil([&] { return ends.landed == 1; });
}

TEST(VerbsEndpoint, SendsNoMoreInlineThanTheDeviceGrants) {
  Fabric fabric = Fabric::of(2);
  fabric.nics[0].mostInline = 32;
  TwoEnds ends(fabric);
  ASSERT_TRUE(ends.put(0, 0, 32) && ends.put(0, 32, 33));
  ends.runUntil([&] { return ends.landed == 2 || !ends[0].closed.empty(); });
  EXPECT_TRUE(ends.hasFirst(1, 65));
}

TEST(VerbsDevices, AreOrderedNumberedAndRatedAsNcclHasThem) {
  Fabric fabric = Fabric::of(4);
  fabric.nics[0].pciPath = "";
  fabric.nics[1].pciPath = "a/0000:c1:00.0";
  fabric.nics[2].pciPath = "b/0000:3b:00.1";
  fabric.nics[3].pciPath = "b/0000:3b:00.0";
  fabric.nics[1].systemGuid = 1;
  fabric.nics[2].systemGuid = fabric.nics[3].systemGuid = 2;
  fabric.nics[1].gigabits = 800;
  fake_verbs::install(fabric);
  std::vector<std::string> found;
  for (const auto& device : openDevices()) {
    const DeviceInfo& info = device->info();
    found.push_back(fmt::format("{} {}:{} {}", info.name, info.guid, info.port, info.megabitsPerSecond));
  }
  EXPECT_THAT(found,
              ElementsAre("fake3 2:1 400000", "fake2 2:2 400000", "fake1 1:1 800000", "fake0 0:1 400000"));
  const plugin::Devices forNccl = plugin::openDevices();
  EXPECT_THAT(forNccl[1]->cardPath(), testing::EndsWith("b/0000:3b:00.0"));
  EXPECT_EQ(forNccl[3]->cardPath(), "");
}

TEST(RailMap, NeitherAStoragePortThatIsDownNorASlowPortShiftsTheRails) {
  // Machines with the ports [a, storage, b], [a, b] and [a but slow, storage, b], and a rank on each b.
  const RailMap map({{3, 1, {2}, 0b010}, {2, 1, {1}}, {3, 1, {2}, 0b011}, {2, 1, {0}}}, false);
  EXPECT_THAT(map.lanes(0, 1), ElementsAre(RailMap::Lane{2, 1}));
  EXPECT_THAT(map.lanes(1, 0), ElementsAre(RailMap::Lane{1, 2}));
  EXPECT_THAT(map.lanes(0, 2), ElementsAre(RailMap::Lane{2, 2}));
  EXPECT_THAT(map.lanes(3, 0), ElementsAre(RailMap::Lane{0, 0})) << "and a rank on the second machine's a";
}

TEST(RailMap, BothEndsAgreeAndRailsThatMayNotCrossNeverDo) {
  const std::vector<RailMap::Nics> nics{
      {4, 1, {0}}, {4, 2, {1, 2}}, {4, 2, {2, 1}}, {4, 1, {3}}, {1, 1, {0}}};
  for (const bool cross : {false, true}) {
    const RailMap map(nics, cross);
    for (int rank = 0; rank < 5; ++rank) {
      for (int peer = 0; peer < rank; ++peer) {
        std::vector<RailMap::Lane> mirrored;
        for (const auto [ours, theirs] : map.lanes(peer, rank)) {
          mirrored.push_back({theirs, ours});
          EXPECT_TRUE((cross || ours == theirs) && ours < nics[peer].devices && theirs < nics[rank].devices);
        }
        EXPECT_TRUE(mirrored == map.lanes(rank, peer));
        EXPECT_EQ(mirrored.size(), rank == 2 && peer == 1 ? 2U : 1U);
      }
    }
  }
}

}  // namespace
}  // namespace epccl::net
