// The proxy, driven through its channel as an engine would drive it.
#include "proxy/proxy.h"

#include <barrier>
#include <deque>
#include <future>
#include <random>

#include "net/ends.h"
#include "net/unruly.h"
#include "protocol/tiling.h"

namespace epccl::proxy {
namespace {

using net::Ends;
using net::onThreads;
using testing::HasSubstr;

// Ranks whose engines are played by the test.
struct Cluster {
  Cluster(std::vector<int> nodes, uint32_t firstStep, bool withProxies = true, bool isUnruly = false)
      : topology(std::move(nodes)),
        layout{WorkspaceMap::make({.ranks = topology.ranks(), .topology = &topology, .masking = true})},
        ends(topology, layout.ringBytes()),
        failures(topology.ranks()) {
    for (int rank = 0; rank < topology.ranks(); ++rank) {
      auto* signals =
          memories.emplace_back(std::make_unique_for_overwrite<std::byte[]>(layout.bytes())).get();
      boxes.emplace_back(layout, signals, firstStep);
      if (!withProxies) continue;
      proxies.push_back(std::make_unique<Proxy>(
          Setup{rank,
                &topology,
                layout.map,
                firstStep,
                signals,
                true,
                rank % 2 == 0,
                {},
                [this, rank](const Error& error) { failures[rank].set_value(error.what()); },
                [](int /*peer*/, double /*seconds*/) {}},
          isUnruly ? layers.emplace_back(*ends[rank].endpoint, rank)
                   : static_cast<net::Rma&>(*ends[rank].endpoint)));
    }
  }

  static uint32_t wordFor(int source, int reader, uint32_t word) {
    return source * 1000000 + reader * 10000 + word;
  }
  static uint32_t itemsFor(int source, int reader, uint32_t step) {
    return (source * 5 + reader * 3 + step % 16) % 4 * 13;
  }
  static char fillFor(int source, uint32_t item) { return static_cast<char>(source * 40 + item); }

  bool sendsItems(int source, int reader, const RingShape& shape) const {
    const Link link = topology.link(source, reader, shape.path);
    return shape.fromRelays != 0 ? link.relay == source : link.via == reader;
  }

  void begin(int rank, uint32_t step, const RingShape& shape) {
    const std::array words{shape.recordBytes, shape.depth, static_cast<uint32_t>(shape.path), kCounts,
                           shape.fromRelays};
    for (int word = 0; word < kCallWords; ++word)
      boxes[rank].post(layout.call(step, word), step, words[word]);
    for (const int peer : ends[rank].endpoint->config().peers) {
      const auto post = [&](uint32_t offset, uint32_t value) { boxes[rank].post(offset, step, value); };
      for (int field = 0; field < kHeaderFields; ++field)
        post(layout.map.header(step, peer, field), wordFor(rank, peer, field));
      for (int expert = 0; expert < int{kCounts}; ++expert)
        post(layout.map.count(step, peer, expert), wordFor(rank, peer, 100 + expert));
      post(layout.map.header(step, peer, kLinkItems),
           sendsItems(rank, peer, shape) ? itemsFor(rank, peer, step) : 0);
      post(layout.map.header(step, peer, kLinkLastBytes), kLastBytes);
    }
    if (!proxies.empty()) proxies[rank]->wake();
  }

  void checkHeaders(int rank, int source, uint32_t step, NetPath path) {
    const Link link = topology.link(rank, source, path);
    if (link.relay != rank) return;
    until([&] { return boxes[rank].valueAt(layout.header(step, source, kFieldHigh), step); });
    const std::span group = topology.groupOf(rank, path);
    for (int member = 0; member < std::ssize(group); ++member) {
      const int box =
          group[member] == rank ? source : topology.ranks() + relayPair(link, group.size(), member);
      EXPECT_EQ(boxes[rank].valueAt(layout.header(step, box, kFieldType), step),
                wordFor(source, group[member], kFieldType));
      EXPECT_EQ(boxes[rank].valueAt(layout.count(step, box, 2), step), wordFor(source, group[member], 102));
    }
  }

  void finish(int rank, uint32_t step, const RingShape& shape) {
    const Tiling tiling{.recordBytes = shape.recordBytes, .linkDepth = shape.depth};
    const ProxySignals& box = boxes[rank];
    const std::vector<int>& peers = ends[rank].endpoint->config().peers;
    for (const int peer : peers) checkHeaders(rank, peer, step, shape.path);
    std::vector<uint32_t> staged(topology.ranks());
    std::vector<uint32_t> read(topology.ranks());
    until([&] {
      bool done = box.valueAt(layout.flushed(step), step).has_value();
      for (const int peer : peers) {
        const Link link = topology.link(rank, peer, shape.path);
        const auto cell = [&](uint64_t bank, bool relayShare, uint32_t item) {
          return &ends[rank].memory[bank + tiling.linkCell(relayShare ? link.relayShare : link.viaShare,
                                                           item % shape.depth)];
        };
        const uint32_t outbound = sendsItems(rank, peer, shape) ? itemsFor(rank, peer, step) : 0;
        const uint32_t room = box.valueAt(layout.credited(step, peer), step).value_or(0) + shape.depth;
        for (uint32_t& item = staged[peer]; item < std::min(outbound, room); ++item) {
          std::memset(cell(layout.outbound(step), shape.fromRelays != 0, item), fillFor(rank, item),
                      shape.recordBytes);
          box.post(layout.map.ready(step, peer, item % shape.depth), step,
                   readyValue(item, item % shape.depth));
        }
        const uint32_t inbound = sendsItems(peer, rank, shape) ? itemsFor(peer, rank, step) : 0;
        for (uint32_t& item = read[peer]; item < box.valueAt(layout.arrived(step, peer), step).value_or(0);
             ++item) {
          const char* record = cell(layout.inbound(step), shape.fromRelays == 0, item);
          const uint32_t bytes = item + 1 == inbound ? kLastBytes : shape.recordBytes;
          EXPECT_EQ(std::count(record, record + bytes, fillFor(peer, item)), bytes);
          box.post(layout.map.credit(step, peer, item % shape.depth), step, item);
        }
        done = done && staged[peer] == outbound && read[peer] == inbound;
      }
      proxies[rank]->wake();
      return done;
    });
  }

  static constexpr uint32_t kCounts = 3;
  static constexpr uint32_t kLastBytes = 40;

  Topology topology;
  ProxyMap layout;
  Ends ends;
  std::deque<net::Unruly> layers;
  std::vector<std::promise<std::string>> failures;
  std::vector<std::unique_ptr<std::byte[]>> memories;
  std::vector<ProxySignals> boxes;
  std::vector<std::unique_ptr<Proxy>> proxies;
};

constexpr RingShape kDirect{NetPath::kDirect, 0, 256, 8};

// Two steps are in flight, and the later ends first. Each rank exits when its last step is over.
void carryEveryKindOfStep(bool isUnruly) {
  for (const std::vector<int>& nodes : {std::vector{0, 1}, {0, 0, 1, 1}, {0, 1, 0, 0, 2, 1}}) {
    Cluster cluster(nodes, UINT32_MAX - 4, true, isUnruly);
    std::barrier headersOfAll(std::ssize(nodes));  // which keep an engine from running ahead
    onThreads(cluster.topology.ranks(), [&](int rank) {
      std::mt19937 random(1);
      const auto anyShape = [&] {
        return RingShape{static_cast<NetPath>(random() % 2), static_cast<uint32_t>(random() % 2),
                         static_cast<uint32_t>(128 + random() % 3 * 128),
                         static_cast<uint32_t>(1 + random() % 20)};
      };
      for (uint32_t step = UINT32_MAX - 4; step != 19; step += 2) {
        headersOfAll.arrive_and_wait();
        const std::array shapes{anyShape(), anyShape()};
        for (const uint32_t half : {0, 1}) cluster.begin(rank, step + half, shapes[half]);
        for (const uint32_t half : {1, 0}) cluster.finish(rank, step + half, shapes[half]);
      }
      for (const Disconnect& disconnect : cluster.proxies[rank]->takeDisconnects()) {
        EXPECT_FALSE(cluster.proxies[rank]->missedStep(disconnect.peer)) << disconnect.reason;
      }
      cluster.proxies[rank].reset();
      cluster.ends[rank].endpoint.reset();
    });
  }
}

TEST(Proxy, CarriesEveryKindOfStepBetweenAnyNodes) { carryEveryKindOfStep(false); }
TEST(Proxy, CarriesEveryKindOfStepOverANetworkThatReordersDelaysAndRefuses) { carryEveryKindOfStep(true); }

TEST(Proxy, APeerThatHasLeftIsMissedOnlyByALaterStep) {
  Cluster cluster({0, 1, 2}, 1);
  onThreads(3, [&](int rank) {
    cluster.begin(rank, 1, kDirect);
    cluster.finish(rank, 1, kDirect);
  });
  Proxy& proxy = *cluster.proxies[0];
  cluster.proxies[1]->leave("so long");
  std::vector<Disconnect> disconnects;
  until([&] { return !(disconnects = proxy.takeDisconnects()).empty(); });
  EXPECT_EQ(disconnects[0].leaveMessage, "so long");
  EXPECT_FALSE(proxy.missedStep(1));

  EXPECT_FALSE(cluster.proxies[2]->isAwaited());

  cluster.begin(0, 2, kDirect);
  until([&] { return cluster.proxies[2]->isAwaited(); });
  until([&] { return proxy.missedStep(1) == 2; });
  cluster.boxes[0].post(cluster.layout.evict(2), 2, 1);
  proxy.wake();
  EXPECT_THAT(cluster.failures[2].get_future().get(), HasSubstr("evicted: rank 0"));
  until([&] { return cluster.boxes[0].valueAt(cluster.layout.flushed(2), 2); });
  for (const int peer : {1, 2})
    EXPECT_GT(cluster.boxes[0].valueAt(cluster.layout.credited(2, peer), 2), 1000U);
}

TEST(Proxy, RefusesControlMessagesThatDoNotFit) {
  Cluster cluster({0, 0, 1}, 10, false);
  const std::string box(4 * kHeaderFields, '\0');
  const auto start = [&](uint32_t step, const StepStart& content) {
    return ControlMessage{.kind = ControlMessage::kStart, .step = step, .start = content, .boxes = box};
  };
  const ControlMessage good = start(10, {kDirect, 20, 1, 0});
  const std::vector<std::vector<ControlMessage>> cases{
      {start(7, good.start)},
      {start(12, good.start)},
      {good, good},
      {start(10, {kDirect, 20, 2, 0})},
      {start(10, {kDirect, 20, 1, UINT32_MAX})},
      {start(10, {{NetPath::kRelay, 0, 256, 8}, 20, 1, 0})},
      {start(10, {{NetPath{2}, 0, 256, 8}, 20, 1, 0})},
      {start(10, {{NetPath::kDirect, 2, 256, 8}, 20, 1, 0})},
      {start(10, {{NetPath::kDirect, 0, 256, 0}, 20, 1, 0})},
      {start(10, {{NetPath::kDirect, 0, kMaxRecordBytes, 2}, 20, 1, 0})},
      {start(10, {{NetPath::kDirect, 0, 1, 8192}, 20, 1, 0})},
      {good, {ControlMessage::kCredit, 10, 0}},
      {good, {ControlMessage::kCredit, 10, 1}},
      {{ControlMessage::Kind{}, 10, 1}},
  };
  for (const std::vector<ControlMessage>& messages : cases) {
    SCOPED_TRACE(&messages - cases.data());
    ProxyProgress progress(0, cluster.topology, cluster.layout.map, cluster.memories[0].get(), 10,
                           *cluster.ends[0].endpoint);
    std::string bytes;
    for (const ControlMessage& message : messages) {
      writeControl(message, bytes);
      if (&message != &messages.back()) progress.deliver(2, parseControl(bytes));
    }
    errorFrom(ncclRemoteError, [&] { progress.deliver(2, parseControl(bytes)); });
    errorFrom(ncclRemoteError, [&] { parseControl(std::string_view(bytes).substr(0, bytes.size() - 1)); });
  }
}

// Rank 0 takes runs of step 10 from rank 1, whose ring is 8 deep.
struct Receiver {
  void start() {
    const std::string box(4 * kHeaderFields, '\0');
    progress.deliver(
        1, {.kind = ControlMessage::kStart, .step = 10, .start = {kDirect, 20, 1, 0}, .boxes = box});
  }
  void put(uint32_t first, uint32_t items, uint32_t step = 10) {
    progress.deliverRun(1, RunTag::of(step, first, items));
  }
  uint32_t arrived() const { return cluster.boxes[0].valueAt(cluster.layout.arrived(10, 1), 10).value_or(0); }

  Cluster cluster{{0, 1}, 10, false};
  ProxyProgress progress{0,  cluster.topology,         cluster.layout.map, cluster.memories[0].get(),
                         10, *cluster.ends[0].endpoint};
};

TEST(Proxy, TellsTheEngineOnlyOfItemsBeforeWhichNoneIsMissing) {
  Receiver receiver;
  receiver.put(3, 2);
  receiver.put(0, 1);
  EXPECT_EQ(receiver.arrived(), 0U);
  receiver.start();
  EXPECT_EQ(receiver.arrived(), 1U);
  receiver.put(6, 2);
  receiver.put(1, 2);
  EXPECT_EQ(receiver.arrived(), 5U);
  receiver.put(5, 1);
  EXPECT_EQ(receiver.arrived(), 8U);
}

TEST(Proxy, AStepWaitsForItsOwnAcknowledgementsAndNoOthers) {
  struct NeverIdle final : net::Rma {
    std::span<const int> peers() const override { return {&peer, 1}; }
    bool put(int /*peer*/, const net::Put& /*put*/) override { return true; }
    void sendControl(int /*peer*/, std::string_view /*message*/) override {}
    bool progress(Handler& /*handler*/) override { return false; }
    bool drained() const override { return false; }
    bool drainedFor(int /*peer*/) const override { return false; }
    uint64_t mark() override { return marks++; }
    bool drainedUpTo(uint64_t mark) const override { return mark < acknowledged; }
    int prepareToSleep() override { return -1; }
    void close(int /*peer*/, std::string_view /*closeMessage*/) override {}
    bool closing() const override { return false; }

    int peer = 1;
    uint64_t marks = 0;
    uint64_t acknowledged = 0;
  } nic;
  constexpr uint32_t kWithoutItems = 9;
  Cluster cluster({0, 1}, kWithoutItems, false);
  ProxyProgress progress(0, cluster.topology, cluster.layout.map, cluster.memories[0].get(), kWithoutItems,
                         nic);
  cluster.begin(0, kWithoutItems, kDirect);
  progress.collect();
  const std::string box(4 * kHeaderFields, '\0');
  progress.deliver(
      1, {.kind = ControlMessage::kStart, .step = kWithoutItems, .start = {kDirect, 0, 1, 0}, .boxes = box});
  for (int round = 0; round < 3; ++round) EXPECT_FALSE(progress.finishSteps());
  nic.acknowledged = 1;
  EXPECT_TRUE(progress.finishSteps());
  EXPECT_TRUE(cluster.boxes[0].valueAt(cluster.layout.flushed(kWithoutItems), kWithoutItems));
}

TEST(Proxy, RefusesRunsThatDoNotFit) {
  using Run = std::array<uint32_t, 3>;  // first, items, step
  const std::vector<std::vector<Run>> cases{{{0, 1, 7}},
                                            {{0, 1, 12}},
                                            {{0, 0, 10}},
                                            {{0, 9, 10}},
                                            {{7, 2, 10}, {0, 7, 10}},
                                            {{0, 2, 10}, {0, 2, 10}},
                                            {{2, 2, 10}, {2, 1, 10}},
                                            {{1, 2, 10}, {0, 2, 10}},
                                            {{0, 8, 10}, {8, 1, 10}}};
  for (const std::vector<Run>& runs : cases) {
    for (const bool startsFirst : {true, false}) {
      SCOPED_TRACE(&runs - cases.data());
      Receiver receiver;
      errorFrom(ncclRemoteError, [&] {
        if (startsFirst) receiver.start();
        for (const auto& [first, items, step] : runs) receiver.put(first, items, step);
        if (!startsFirst) receiver.start();
      });
    }
  }
}

TEST(Proxy, NoSignalGrowsOldEnoughToMatchAgain) {
  Cluster cluster({0, 1}, 1, false);
  constexpr uint32_t kLater = 3U << 29;
  const uint32_t end = cluster.layout.bytes();
  for (uint32_t step = 0; step <= end / sizeof(Signal) / kScrubbedPerStep; ++step)
    cluster.boxes[0].scrub(kLater);
  for (const uint32_t offset :
       {WorkspaceMap::signal(0), cluster.layout.flushed(1), end - uint32_t{sizeof(Signal)}}) {
    EXPECT_EQ(cluster.boxes[0].load(offset), expiredWord(kLater));
  }
}

}  // namespace
}  // namespace epccl::proxy
