// RmaEndpoint.* runs over whichever transport EPCCL_TRANSPORT names.

#include <poll.h>

#include <cstring>
#include <numeric>
#include <set>

#include "net/ends.h"
#include "net/gdr_self_test.h"
#include "net/tcp/rma_endpoint.h"
#include "net/unruly.h"

namespace epccl::net {
namespace {

using testing::HasSubstr;

TEST(RmaEndpoint, EachPutAndControlMessageArrivesWholeAndOnce) {
  constexpr size_t kPlace = 600 << 10;
  const std::vector<uint32_t> puts{0, 1, 100, 4080, 4096, 70000, 3, 400000, 17, 17};
  const std::vector<size_t> messages{0, 12, 511, 512, 513, 4080, 4081, kLargestControlMessage, 1, 13};
  const auto startOf = [&](size_t index) {
    return std::accumulate(puts.begin(), puts.begin() + index, size_t{0});
  };
  for (const auto& [pairs, isUnruly] : {std::pair{"1", false}, {"3", false}, {"3", true}}) {
    const ScopedVariable queuePairs("EPCCL_IB_QPS_PER_CONNECTION", pairs);
    Ends ends(Topology({0, 1, 2}), 6 * kPlace);
    std::deque<Unruly> layers;
    std::vector<Rma*> rmas;
    std::vector<uint64_t> marks;
    std::set<std::tuple<int, int, bool, size_t>> arrived;
    for (int rank = 0; rank < 3; ++rank) {
      End& end = ends[rank];
      rmas.push_back(isUnruly ? static_cast<Rma*>(&layers.emplace_back(*end.endpoint, rank))
                              : end.endpoint.get());
      std::ranges::copy(pattern(kPlace, rank), end.memory.begin());
      end.land = [&, rank](int peer, uint32_t tag) {
        const uint32_t index = ~tag;
        EXPECT_EQ(std::memcmp(&ends[rank].memory[(3 + peer) * kPlace + startOf(index)],
                              &ends[peer].memory[startOf(index)], puts.at(index)),
                  0);
        EXPECT_TRUE(arrived.emplace(rank, peer, true, index).second);
      };
      end.hear = [&, rank](int peer, std::string_view message) {
        EXPECT_TRUE(message == std::string_view(ends[peer].memory.data(), message.size()));
        EXPECT_THAT(messages, testing::Contains(message.size()));
        EXPECT_TRUE(arrived.emplace(rank, peer, false, message.size()).second);
      };
    }
    for (int rank = 0; rank < 3; ++rank) {
      Rma& rma = *rmas[rank];
      for (uint32_t index = 0; index < puts.size(); ++index) {
        for (const int peer : rma.peers()) {
          while (!rma.put(peer, {startOf(index), (3 + rank) * kPlace + startOf(index), puts[index], ~index}))
            rma.progress(ends[rank]);
          rma.sendControl(peer, {ends[rank].memory.data(), messages[index]});
        }
      }
      marks.push_back(rma.mark());
      EXPECT_FALSE(rma.drained() || rma.drainedFor(rma.peers().back()) || rma.drainedUpTo(marks.back()));
    }
    until([&] {
      for (int rank = 0; rank < 3; ++rank) rmas[rank]->progress(ends[rank]);
      EXPECT_EQ(rmas[0]->drainedUpTo(marks[0]), rmas[0]->drained());
      return arrived.size() == 12 * puts.size() && rmas[0]->drained();
    });
    EXPECT_TRUE(rmas[0]->drainedFor(1));
    EXPECT_EQ(ends[0].endpoint->messagesSent(), 4 * puts.size());
    for (const End& end : ends) EXPECT_THAT(end.closed, testing::IsEmpty());
    errorFrom(ncclInternalError, [&] { ends[0].endpoint->put(1, {0, 3 * kPlace - 1, 1}); });
    errorFrom(ncclInternalError, [&] { ends[0].endpoint->put(1, {0, 6 * kPlace - 1, 2}); });
    errorFrom(ncclInternalError, [&] { ends[0].endpoint->put(1, {0, 3 * kPlace, kLargestPut + 1}); });
  }
}

TEST(RmaEndpoint, NoMarkWaitsForAConnectionThatWasClosed) {
  Ends ends(Topology({0, 1}), 16384);
  Rma& rma = *ends[0].endpoint;
  for (const bool isPosted : {true, false}) {
    ASSERT_TRUE(rma.put(1, {0, 8192, 100}));
    rma.sendControl(1, std::string(kLargestControlMessage, 'x'));
    if (isPosted) rma.progress(ends[0]);
  }
  const uint64_t mark = rma.mark();
  EXPECT_FALSE(rma.drainedUpTo(mark));
  rma.close(1, "");
  until([&] { return rma.progress(ends[0]), rma.drainedUpTo(mark); });
}

TEST(RmaEndpoint, AnEndedConnectionSaysWhyAndSparesTheOthers) {
  Ends ends(Topology({0, 1, 2, 3}), 16384);
  int heard = 0;
  ends[1].hear = [&](int, std::string_view message) {
    ++heard;
    if (message == "bad") fail(ncclRemoteError, "a bad control message");
  };
  ends[0].endpoint->close(1, "goodbye");
  ends[1].memory[0] = 'x';
  ends[1].endpoint->put(0, {0, 8192, 1});
  ends[2].endpoint->sendControl(1, "the last before dying");
  ends.runUntil([&] { return ends[2].endpoint->drained(); });
  ends[2].endpoint.reset();
  ends.runUntil([&] { return ends[1].closed.size() == 2; });
  EXPECT_EQ(ends[1].closed[0], "goodbye");
  EXPECT_THAT(ends[1].closed[2], HasSubstr("no close message"));
  EXPECT_EQ(ends[0].memory[8192], 0);

  ends[3].endpoint->sendControl(1, "good");
  ends.runUntil([&] { return heard == 2; });
  for (int twice = 0; twice < 2; ++twice) ends[3].endpoint->sendControl(1, "bad");
  ends.runUntil([&] {
    return ends[1].closed.contains(3) && ends[3].closed.contains(1) && ends[1].endpoint->drained();
  });
  EXPECT_THAT(ends[1].closed[3], HasSubstr("a bad control message"));
  EXPECT_EQ(heard, 3) << "nothing is heard after the first objection, whichever came first";
  EXPECT_FALSE(ends[0].closed.contains(1) || ends[0].closed.contains(3));
}

TEST(RmaEndpoint, TheSelfTestFailsIfTheMemoryDoesNotHoldWhatWasWritten) {
  const Devices devices = openDevices();
  std::vector<char> memory(kSelfTestBytes);
  const auto selfTest = [&](bool truly) {
    gdrSelfTest(*devices[0], {memory.data(), memory.size()}, [&](void* to, const void* from, size_t bytes) {
      std::memcpy(to, truly ? from : memory.data(), bytes);
    });
  };
  selfTest(true);
  EXPECT_THAT(errorFrom(ncclSystemError, [&] { selfTest(false); }), HasSubstr("was wrong"));
}

TEST(TcpEndpoint, ControlMessagesOvertakeQueuedPuts) {
  constexpr uint32_t kPuts = 32;  // more than the sockets hold
  Ends ends(Topology({0, 1}), 2 * kLargestPut);
  std::ranges::copy(pattern(kLargestPut, 1), ends[0].memory.begin());
  uint32_t landed = 0;
  std::vector<uint32_t> landedBefore;
  ends[1].land = [&](int, uint32_t) { ++landed; };
  ends[1].hear = [&](int, std::string_view) { landedBefore.push_back(landed); };
  RmaEndpoint& endpoint = *ends[0].endpoint;
  for (uint32_t put = 0; put < kPuts; ++put) ASSERT_TRUE(endpoint.put(1, {0, kLargestPut, kLargestPut}));
  endpoint.sendControl(1, "first");
  endpoint.progress(ends[0]);
  endpoint.sendControl(1, "second");
  ends.runUntil([&] { return landed == kPuts; });
  EXPECT_THAT(landedBefore, testing::ElementsAre(0, testing::Lt(kPuts - 1)));
  EXPECT_EQ(std::memcmp(&ends[1].memory[kLargestPut], ends[0].memory.data(), kLargestPut), 0);
}

TEST(TcpEndpoint, AControlMessageLeavesEvenIfThePutThatWasExpectedNeverComes) {
  Ends ends(Topology({0, 1}), 16384);
  bool heard = false;
  ends[1].hear = [&](int, std::string_view) { heard = true; };
  RmaEndpoint& endpoint = *ends[0].endpoint;
  endpoint.expectPut(1);
  endpoint.sendControl(1, "start");
  while (!endpoint.drained()) ASSERT_TRUE(endpoint.progress(ends[0])) << "or the caller would sleep";
  ends.runUntil([&] { return heard; });
}

// Each round waits for the one before, so a put that woke nobody would stop them all.
TEST(TcpEndpoint, SeveralThreadsLetTheEndpointSleep) {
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
    end.land = [&, caller = std::this_thread::get_id()](int peer, uint32_t tag) {
      EXPECT_EQ(std::this_thread::get_id(), caller);
      EXPECT_EQ(static_cast<int>(tag), heard[peer]);
      const char* place = &end.memory[target + placeOf(peer, heard[peer])];
      EXPECT_EQ(std::count(place, place + kPlace, kRanks * heard[peer]++ % 100 + peer), kPlace);
    };
    for (int round = 0; round < kRounds; ++round) {
      std::memset(end.memory.data(), kRanks * round % 100 + rank, kPlace);
      for (const int peer : end.endpoint->config().peers) {
        ASSERT_TRUE(end.endpoint->put(
            peer, {0, target + placeOf(rank, round), kPlace, static_cast<uint32_t>(round)}));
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
  ends[0].land = [&](int, uint32_t) { ++heard; };
  std::memset(ends[1].memory.data(), 'x', kTarget);
  for (int put = 0; put < 200; ++put) ASSERT_TRUE(ends[1].endpoint->put(0, {0, kTarget, kTarget}));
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
  using tcp::Frame;
  for (const Frame frame :
       {Frame{Frame::kPut, 8, 8191}, Frame{Frame::kPut, 8, 16380}, Frame{Frame::kPut, 8, UINT64_MAX - 3},
        Frame{Frame::kControl, kLargestControlMessage + 1, 0}, Frame{Frame::kTag, 8, 0},
        Frame{Frame::Kind{}, 8, 8192}}) {
    Ends ends(Topology({0, 1}), 16384, false);
    const struct {
      int32_t rank = 0;
      uint32_t transport = 1;
      uint64_t targetOffset = 8192;
      uint64_t bytes = 16384;
      Details details{};
    } hello;
    const Deadline deadline = Deadline::after(60);
    const Socket socket = dial(ends.listenHandles[1], deadline);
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

}  // namespace
}  // namespace epccl::net
