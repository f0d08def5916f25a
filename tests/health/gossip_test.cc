// Hosts that really talk, whose engines and proxies are played by the test.
#include "health/gossip.h"

#include <gmock/gmock.h>

#include <deque>
#include <future>

namespace epccl::health {
namespace {

using namespace std::chrono_literals;
using Ranks = std::vector<int>;

struct Host {
  Host(int rank, int ranks, bool masking, double timeout) : status(rank, timeout) {
    status.attach(&block);
    status.setMasking(masking);
    gossip.emplace(Postbox(SocketAddress::loopback(), rank), rank, ranks, masking, status);
  }

  void await(int peer, bool isOverdue) {
    std::atomic_ref(block.waits.of(peer).awaited) = 1;
    if (isOverdue) std::atomic_ref(block.waits.of(peer).overdue) = 1;
  }

  StatusBlock block{};
  status::Status status;
  std::optional<Gossip> gossip;
};

std::deque<Host> meet(int ranks, bool masking, double timeout) {
  std::deque<Host> hosts;
  std::vector<Gossip::Contact> contacts;
  for (int rank = 0; rank < ranks; ++rank)
    contacts.push_back({rank, hosts.emplace_back(rank, ranks, masking, timeout).gossip->handle().address});
  for (Host& host : hosts) host.gossip->enter(1, contacts);
  return hosts;
}

// Gives `turn` the seconds that have passed.
void repeatUntil(const std::function<bool(double)>& turn) {
  const auto began = std::chrono::steady_clock::now();
  for (double seconds = 0; !turn(seconds); std::this_thread::sleep_for(5ms)) {
    seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
    ASSERT_LT(seconds, 30);
  }
}

TEST(Gossip, TwoRanksThatEvictEachOtherCostNoThird) {
  std::deque<Host> hosts = meet(4, true, 60);
  hosts[0].gossip->noteMasked(RankSet().set(1));
  hosts[1].gossip->noteMasked(RankSet().set(0));
  // Rank 0 is to hear from rank 1 before that has given way.
  EXPECT_THROW(hosts[1].gossip->awaitAnswers(RankSet().set(0), true, Deadline::after(30)), Error);
  std::vector<std::future<Vote>> votes;
  for (const int rank : {0, 2, 3})
    votes.push_back(
        std::async(std::launch::async, [&, rank] { return hosts[rank].gossip->agree({}, false); }));
  for (std::future<Vote>& vote : votes) EXPECT_EQ(ranksIn(vote.get().out), Ranks{1});
}

// Rank 0 waits for its proxy, and rank 1 for rank 0. The proxy hangs, or waits for rank 2.
TEST(Gossip, AWaitForTheProxyIsHeldAgainstWhoeverHoldsThatUp) {
  constexpr double kTimeout = 1;
  for (const int culprit : {0, 2}) {
    std::deque<Host> hosts = meet(3, true, kTimeout);
    repeatUntil([&](double seconds) {
      hosts[0].await(kProxyPeer, seconds > kTimeout);
      if (culprit == 2) hosts[0].await(2, seconds > kTimeout);
      hosts[1].await(0, seconds > kTimeout);
      return hosts[1].gossip->out().any() || hosts[1].status.failed();
    });
    EXPECT_EQ(ranksIn(hosts[1].gossip->out()), Ranks{culprit});
    EXPECT_FALSE(hosts[1].status.failed());
  }
}

TEST(Gossip, AWaitThatNoEvictionEndsFailsEvenIfItIsSeldomMarked) {
  std::deque<Host> hosts = meet(1, true, 1);
  repeatUntil([&](double) {
    hosts[0].await(-1, true);
    std::this_thread::sleep_for(400ms);
    return hosts[0].status.failed();
  });
  EXPECT_THAT(hosts[0].status.finalError().value().what(), testing::HasSubstr("its own thread blocks"));
}

TEST(Gossip, ATimeOutInTheProxyNamesTheRankThatTakesNothing) {
  std::deque<Host> hosts = meet(3, false, 0.2);
  hosts[2].gossip.reset();
  hosts[0].block.final.peer = kProxyPeer;
  repeatUntil([&](double seconds) {
    hosts[0].await(kProxyPeer, false);
    hosts[0].await(2, false);
    return seconds > 1;
  });
  std::atomic_ref(hosts[0].block.final.kind) = FaultKind::kTimeout;
  EXPECT_THAT(hosts[0].status.finalError().value().what(), testing::HasSubstr("waiting for rank 2;"));
}

}  // namespace
}  // namespace epccl::health
