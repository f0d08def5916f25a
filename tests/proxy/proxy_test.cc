// The endpoint, and the proxy over it, driven through a proxy channel as an engine would drive it.
#include "proxy/proxy.h"

#include <poll.h>

#include <barrier>
#include <future>
#include <random>

#include "net/devices.h"
#include "net/gdr_self_test.h"
#include "net/helpers.h"
#include "net/tcp/rma_endpoint.h"
#include "protocol/tiling.h"

namespace epccl::proxy {
namespace {

using testing::HasSubstr;

void onThreads(int count, const std::function<void(int)>& body) {
  std::vector<std::future<void>> threads;
  for (int index = 0; index < count; ++index) threads.push_back(std::async(std::launch::async, body, index));
  for (auto& thread : threads) thread.get();
}

struct End final : net::RmaEndpoint::Handler {
  void onControl(int peer, std::string_view message) override { hear(peer, message); }
  void onClosed(int peer, const std::optional<std::string>& closeMessage,
                const std::string& reason) override {
    closed[peer] = closeMessage.value_or("no close message: " + reason);
  }

  std::vector<char> memory;
  std::unique_ptr<net::RmaEndpoint> endpoint;
  std::function<void(int, std::string_view)> hear = [](int, std::string_view) {
    ADD_FAILURE() << "a control message came";
  };
  std::map<int, std::string> closed;
};

// Each rank is joined to those of the other nodes. The upper half of its memory is its target. Some ranks
// flush, and some have a core to spare.
struct Ends : std::vector<End> {
  Ends(const Topology& topology, size_t bytes, bool connected = true) : vector(topology.ranks()) {
    const net::Devices devices = net::openDevices();
    for (int rank = 0; rank < topology.ranks(); ++rank) {
      at(rank).memory.resize(bytes);
      net::RmaConfig config{rank,      topology.ranks(),     {}, {at(rank).memory.data(), bytes}, bytes / 2,
                            rank == 1, rank % 3 == 0 ? 3 : 1};
      for (int peer = 0; peer < topology.ranks(); ++peer) {
        if (topology.nodeOf(peer) != topology.nodeOf(rank)) config.peers.push_back(peer);
      }
      at(rank).endpoint = devices[rank % devices.size()]->makeRmaEndpoint(config);
      invitations.push_back(at(rank).endpoint->invitation());
    }
    if (connected) onThreads(topology.ranks(), [&](int rank) { connect(rank); });
  }

  void connect(int rank) {
    at(rank).endpoint->connect(invitations,
                               [end = Deadline::after(60)](const std::string& doing) { end.check(doing); });
  }
  void runUntil(const std::function<bool()>& done) {
    until([&] {
      for (End& end : *this) end.endpoint&& end.endpoint->progress(end);
      return done();
    });
  }

  std::vector<Invitation> invitations;
};

TEST(RmaEndpoint, EachControlMessageArrivesWholeAndBehindItsPut) {
  constexpr size_t kPlace = 600 << 10;
  const std::vector<size_t> puts{0, 1, 100, 4080, 4096, 70000, 3, 400000, 17, 17};
  const std::vector<size_t> messages{0, 12, 511, 512, 513, 4080, 4081, net::kLargestControlMessage, 1, 12};
  for (const char* pairs : {"1", "3"}) {
    const ScopedVariable queuePairs("EPCCL_IB_QPS_PER_CONNECTION", pairs);
    Ends ends(Topology({0, 1, 2}), 6 * kPlace);
    std::array<std::array<size_t, 3>, 3> heard{};
    size_t total = 0;
    for (int rank = 0; rank < 3; ++rank) {
      std::ranges::copy(pattern(kPlace, rank), ends[rank].memory.begin());
      ends[rank].hear = [&, rank](int peer, std::string_view message) {
        const size_t index = heard[rank][peer]++;
        const size_t start = std::accumulate(puts.begin(), puts.begin() + index, size_t{0});
        EXPECT_EQ(std::memcmp(&ends[rank].memory[(3 + peer) * kPlace + start], &ends[peer].memory[start],
                              puts[index]),
                  0);
        EXPECT_TRUE(message == std::string_view(&ends[peer].memory[index], messages[index]));
        ++total;
      };
      for (size_t index = 0, start = 0; index < puts.size(); start += puts[index++]) {
        for (const int peer : ends[rank].endpoint->config().peers) {
          ends[rank].endpoint->put(peer, start, (3 + rank) * kPlace + start, puts[index]);
          ends[rank].endpoint->sendControl(peer, {&ends[rank].memory[index], messages[index]});
        }
      }
      EXPECT_FALSE(ends[rank].endpoint->drained());
      EXPECT_EQ(ends[rank].endpoint->messagesSent(), 2 * (2 * puts.size() - 1));
    }
    ends.runUntil([&] { return total == 6 * puts.size() && ends[0].endpoint->drained(); });
    for (const End& end : ends) EXPECT_THAT(end.closed, testing::IsEmpty());
    errorFrom(ncclInternalError, [&] { ends[0].endpoint->put(1, 0, 3 * kPlace - 1, 1); });
    errorFrom(ncclInternalError, [&] { ends[0].endpoint->put(1, 0, 6 * kPlace - 1, 2); });
  }
}

TEST(RmaEndpoint, AnEndedConnectionSaysWhyAndSparesTheOthers) {
  Ends ends(Topology({0, 1, 2, 3}), 16384);
  int heard = 0;
  ends[1].hear = [&](int, std::string_view message) {
    if (message == "bad") fail(ncclRemoteError, "a bad control message");
    ++heard;
  };
  ends[0].endpoint->close(1, "goodbye");
  ends[1].memory[0] = 'x';
  ends[1].endpoint->put(0, 0, 8192, 1);
  ends[2].endpoint->sendControl(1, "the last before dying");
  ends.runUntil([&] { return ends[2].endpoint->drained(); });
  ends[2].endpoint.reset();
  ends.runUntil([&] { return ends[1].closed.size() == 2; });
  EXPECT_EQ(ends[1].closed[0], "goodbye");
  EXPECT_THAT(ends[1].closed[2], HasSubstr("no close message"));
  EXPECT_EQ(ends[0].memory[8192], 0);

  for (const char* message : {"good", "bad", "unheard"}) ends[3].endpoint->sendControl(1, message);
  ends.runUntil([&] {
    return ends[1].closed.contains(3) && ends[3].closed.contains(1) && ends[1].endpoint->drained();
  });
  EXPECT_THAT(ends[1].closed[3], HasSubstr("a bad control message"));
  EXPECT_EQ(heard, 2);
  EXPECT_FALSE(ends[0].closed.contains(1) || ends[0].closed.contains(3));
}

TEST(RmaEndpoint, TheSelfTestFailsIfTheMemoryDoesNotHoldWhatWasWritten) {
  const net::Devices devices = net::openDevices();
  std::vector<char> memory(net::kSelfTestBytes);
  const auto selfTest = [&](bool truly) {
    net::gdrSelfTest(*devices[0], {memory.data(), memory.size()},
                     [&](void* to, const void* from, size_t bytes) {
                       std::memcpy(to, truly ? from : memory.data(), bytes);
                     });
  };
  selfTest(true);
  EXPECT_THAT(errorFrom(ncclSystemError, [&] { selfTest(false); }), HasSubstr("was wrong"));
}

TEST(TcpEndpoint, UrgentMessagesOvertakeOthersButNotEachOtherNorAFrameThatHasBegun) {
  constexpr size_t kPut = 16 << 20;  // more than the sockets hold
  Ends ends(Topology({0, 1}), 2 * kPut);
  std::ranges::copy(pattern(kPut, 1), ends[0].memory.begin());
  std::vector<std::string> heard;
  ends[1].hear = [&](int, std::string_view message) { heard.emplace_back(message); };
  net::RmaEndpoint& endpoint = *ends[0].endpoint;
  endpoint.put(1, 0, kPut, kPut);
  endpoint.sendControl(1, "put");
  endpoint.sendUrgentControl(1, "first");
  endpoint.progress(ends[0]);
  endpoint.sendUrgentControl(1, "second");
  endpoint.sendUrgentControl(1, "third");
  ends.runUntil([&] { return heard.size() == 4; });
  EXPECT_THAT(heard, testing::ElementsAre("first", "second", "third", "put"));
  EXPECT_EQ(std::memcmp(&ends[1].memory[kPut], ends[0].memory.data(), kPut), 0);
}

// Each round waits for the one before, so a control message that woke nobody would stop them all.
TEST(TcpEndpoint, SeveralThreadsKeepTheOrderAndLetTheEndpointSleep) {
  constexpr int kRanks = 4;
  constexpr int kRounds = 60;
  constexpr size_t kPlace = 100 << 10;
  const ScopedVariable threads("EPCCL_SOCKET_THREADS", "3");
  Ends ends(Topology({0, 1, 2, 3}), 4 * kRanks * kPlace);
  onThreads(kRanks, [&](int rank) {
    End& end = ends[rank];
    const auto placeOf = [&](int source, int round) { return (2 * source + round % 2) * kPlace; };
    const size_t target = end.endpoint->config().targetOffset;
    std::array<int, kRanks> heard{};
    end.hear = [&, caller = std::this_thread::get_id()](int peer, std::string_view message) {
      EXPECT_EQ(std::this_thread::get_id(), caller);
      EXPECT_EQ(message, std::to_string(heard[peer]));
      const char* place = &end.memory[target + placeOf(peer, heard[peer])];
      EXPECT_EQ(std::count(place, place + kPlace, kRanks * heard[peer]++ % 100 + peer), kPlace);
    };
    for (int round = 0; round < kRounds; ++round) {
      std::memset(end.memory.data(), kRanks * round % 100 + rank, kPlace);
      for (const int peer : end.endpoint->config().peers) {
        end.endpoint->put(peer, 0, target + placeOf(rank, round), kPlace);
        end.endpoint->sendControl(peer, std::to_string(round));
      }
      heard[rank] = round + 1;
      while (std::ranges::min(heard) <= round || !end.endpoint->drained()) {
        if (end.endpoint->progress(end)) continue;
        pollfd watched{end.endpoint->prepareToSleep(), POLLIN, 0};
        if (end.endpoint->progress(end) || (std::ranges::min(heard) > round && end.endpoint->drained()))
          continue;
        ASSERT_EQ(poll(&watched, 1, 60'000), 1);
      }
    }
  });
}

TEST(TcpEndpoint, NoThreadWritesForAPeerOnceItsConnectionIsClosed) {
  constexpr size_t kTarget = 1 << 20;
  const ScopedVariable threads("EPCCL_SOCKET_THREADS", "2");
  Ends ends(Topology({0, 1, 1}), 2 * kTarget);
  int heard = 0;
  ends[0].hear = [&](int, std::string_view) { ++heard; };
  std::memset(ends[1].memory.data(), 'x', kTarget);
  for (int put = 0; put < 200; ++put) {
    ends[1].endpoint->put(0, 0, kTarget, kTarget);
    ends[1].endpoint->sendControl(0, "");
  }
  ends.runUntil([&] { return heard >= 3; });
  ends[0].endpoint->close(1, "enough");
  std::ranges::fill(ends[0].memory, 0);
  const int heardBefore = heard;
  ends.runUntil([&] {
    return ends[1].closed.contains(0) && ends[1].endpoint->drained() && !ends[0].endpoint->closing();
  });
  EXPECT_EQ(ends[1].closed[0], "enough");
  EXPECT_EQ(heard, heardBefore);
  EXPECT_EQ(std::ranges::count(ends[0].memory, 0), 2 * kTarget);
}

TEST(TcpEndpoint, AMalformedFrameEndsTheConnectionAndWritesNothing) {
  using net::tcp::Frame;
  for (const Frame frame :
       {Frame{Frame::kPut, 8, 8191}, Frame{Frame::kPut, 8, 16380}, Frame{Frame::kPut, 8, UINT64_MAX - 3},
        Frame{Frame::kControl, net::kLargestControlMessage + 1, 0}, Frame{Frame::Kind{}, 8, 8192}}) {
    Ends ends(Topology({0, 1}), 16384, false);
    const struct {
      int32_t rank = 0;
      uint32_t transport = 1;
      uint64_t targetOffset = 8192;
      uint64_t bytes = 16384;
      net::Details details{};
    } hello;
    const Deadline deadline = Deadline::after(60);
    const Socket socket = dial(ends.invitations[1], deadline);
    socket.sendAll(&hello, sizeof hello, deadline);
    socket.sendAll("R", 1, deadline);
    socket.sendAll(&frame, sizeof frame, deadline);
    socket.sendAll("12345678", 8, deadline);
    ends.connect(1);
    ends.runUntil([&] { return !ends[1].closed.empty(); });
    EXPECT_THAT(ends[1].closed[0], HasSubstr("malformed frame"));
    EXPECT_EQ(std::ranges::count(ends[1].memory, 0), 16384);
  }
}

// Ranks whose engines are played by the test.
struct Cluster {
  Cluster(std::vector<int> nodes, uint32_t firstStep, bool withProxies = true)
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
                [this, rank](const Error& error) { failures[rank].set_value(error.what()); }},
          *ends[rank].endpoint));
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
    proxies[rank]->wake();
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
  std::vector<std::promise<std::string>> failures;
  std::vector<std::unique_ptr<std::byte[]>> memories;
  std::vector<ProxySignals> boxes;
  std::vector<std::unique_ptr<Proxy>> proxies;
};

constexpr RingShape kDirect{NetPath::kDirect, 0, 256, 8};

// Two steps are in flight, and the later ends first. Each rank exits when its last step is over.
TEST(Proxy, CarriesEveryKindOfStepBetweenAnyNodes) {
  for (const std::vector<int>& nodes : {std::vector{0, 1}, {0, 0, 1, 1}, {0, 1, 0, 0, 2, 1}}) {
    Cluster cluster(nodes, UINT32_MAX - 4);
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
      {{ControlMessage::kArrived, 10, 1}},
      {good, {ControlMessage::kArrived, 10, 9}},
      {good, {ControlMessage::kArrived, 10, 8}, {ControlMessage::kArrived, 10, 8}},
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
