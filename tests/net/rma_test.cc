// RmaEndpoint.* runs over whichever transport EPCCL_TRANSPORT names.

#include <poll.h>

#include <cstring>
#include <numeric>

#include "net/ends.h"
#include "net/gdr_self_test.h"
#include "net/tcp/rma_endpoint.h"

namespace epccl::net {
namespace {

using testing::HasSubstr;

TEST(RmaEndpoint, EachControlMessageArrivesWholeAndBehindItsPut) {
  constexpr size_t kPlace = 600 << 10;
  const std::vector<size_t> puts{0, 1, 100, 4080, 4096, 70000, 3, 400000, 17, 17};
  const std::vector<size_t> messages{0, 12, 511, 512, 513, 4080, 4081, kLargestControlMessage, 1, 12};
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

TEST(TcpEndpoint, UrgentMessagesOvertakeOthersButNotEachOtherNorAFrameThatHasBegun) {
  constexpr size_t kPut = 16 << 20;  // more than the sockets hold
  Ends ends(Topology({0, 1}), 2 * kPut);
  std::ranges::copy(pattern(kPut, 1), ends[0].memory.begin());
  std::vector<std::string> heard;
  ends[1].hear = [&](int, std::string_view message) { heard.emplace_back(message); };
  RmaEndpoint& endpoint = *ends[0].endpoint;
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
  using tcp::Frame;
  for (const Frame frame :
       {Frame{Frame::kPut, 8, 8191}, Frame{Frame::kPut, 8, 16380}, Frame{Frame::kPut, 8, UINT64_MAX - 3},
        Frame{Frame::kControl, kLargestControlMessage + 1, 0}, Frame{Frame::Kind{}, 8, 8192}}) {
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
