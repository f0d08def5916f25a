// The one-sided table, over whichever transport EPCCL_TRANSPORT names.
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <random>

#include "plugin/one_sided_rank.h"

namespace epccl {
namespace {

using testing::HasSubstr;

// More requests than any queue holds, to every rank, and then a signal that must come behind them all.
void putSignalAndGet(int type, size_t largest) {
  constexpr int kRanks = 3;
  constexpr size_t kSmall = 300;
  const size_t share = kSmall * 13 + largest;
  onRanks(kRanks, [&](OneSidedRank& gin, int rank) {
    const Window& source = gin.share(pattern(share, rank), type);
    Window& target = gin.share(std::vector<char>(kRanks * share), type);
    Window& signals = gin.share(std::vector<char>(8 * (kRanks + 1)), type, 1);
    std::vector<void*> requests;
    for (int peer = 0; peer < kRanks; ++peer) {
      requests.push_back(gin.put(peer, source, kSmall * 13, target, rank * share + kSmall * 13, largest));
      for (size_t index = 0; index < kSmall; ++index) {
        const size_t offset = index * 13;
        requests.push_back(index % 10 != 0
                               ? gin.put(peer, source, offset, target, rank * share + offset, 13)
                               : gin.putAndSignal(peer, source, offset, target, rank * share + offset, 13,
                                                  signals, 8 * kRanks, 1ULL << 33, kAdd));
      }
      requests.push_back(gin.put(peer, {}, 0, {}, 0, 0));
      requests.push_back(gin.signal(peer, signals, 8 * rank));
    }
    for (int peer = 0; peer < kRanks; ++peer) {
      gin.await([&] { return signals.word(peer) == 1; });
      EXPECT_EQ(std::memcmp(&target.bytes[peer * share], pattern(share, peer).data(), share), 0) << peer;
    }
    EXPECT_EQ(signals.word(kRanks), kRanks * kSmall / 10 << 33);
    for (void* request : requests) gin.finish(request);

    const int next = (rank + 1) % kRanks;
    gin.finish(gin.get(next, source, 1, target, 0, share - 1));
    void* flush = gin.flush(next);
    EXPECT_EQ(flush != nullptr, type == kGpu);
    if (flush != nullptr) gin.finish(flush);
    EXPECT_EQ(std::memcmp(target.bytes.data(), pattern(share, next).data() + 1, share - 1), 0);
    EXPECT_FALSE(gin.hasError());
  });
}

TEST(OneSided, ASignalFollowsThePutsBeforeItAndAGetReads) { putSignalAndGet(kHost, 700'001); }
TEST(OneSidedOnTcp, StagesGpuMemory) {
  for (const char* threads : {"1", "3"}) {
    const ScopedVariable helpers("EPCCL_SOCKET_THREADS", threads);
    putSignalAndGet(kGpu, 3'000'001);
  }
}

TEST(OneSidedOnTcp, StagesGpuMemoryWhereTheDriverMapsNoHostMemory) {
  const ScopedVariable refusal(kFakeRefusesHostMappings, "1");
  putSignalAndGet(kGpu, 700'016);
}

// The rings move into pinned memory when the first window on the GPU comes.
TEST(OneSidedOnTcp, LosesNothingThatIsUnderWayWhenGpuMemoryIsFirstShared) {
  constexpr size_t kBytes = 9'000'000;
  const ScopedVariable helpers("EPCCL_SOCKET_THREADS", "2");
  onRanks(2, [&](OneSidedRank& gin, int rank) {
    const Window& source = gin.share(pattern(kBytes, rank));
    const Window& target = gin.share(std::vector<char>(kBytes));
    Window& signal = gin.share(std::vector<char>(8));
    gin.putAndSignal(1 - rank, source, 0, target, 0, kBytes, signal, 0, 1, kAdd);
    gin.progress();
    gin.share(std::vector<char>(8), kGpu);
    gin.await([&] { return signal.word(0) == 1; });
    EXPECT_TRUE(target.bytes == pattern(kBytes, 1 - rank));
  });
}

// Copies are batched and adds wait for them, but the memory must end as if each request had run by itself,
// through whichever window it came.
TEST(OneSidedOnTcp, RequestsToOnePlaceTakeEffectInTheirOrder) {
  constexpr size_t kWords = 6;
  for (const int type : {kHost, kGpu}) {
    onRanks(2, [&](OneSidedRank& gin, int rank) {
      const Window& source = gin.share(pattern(4096, 0), type);
      const Window& target = gin.share(std::vector<char>(8 * kWords), type);
      const Window& alias = gin.shareAgain(target, type);
      const Window& seen = gin.share(std::vector<char>(8 * kWords), type);
      std::mt19937 random(rank);
      std::array<uint64_t, kWords> expected{};
      for (int round = 0; round < 200; ++round) {
        std::vector<void*> requests;
        for (size_t left = 1 + random() % 6; left != 0; --left) {
          const size_t word = random() % kWords;
          const size_t from = random() % 2048;
          const size_t to = random() % sizeof expected;
          const size_t bytes = 1 + random() % (sizeof expected - to);
          const Window& window = random() % 2 == 0 ? target : alias;
          if (random() % 2 == 0) {
            expected[word] += from;
            requests.push_back(gin.signal(1 - rank, window, 8 * word, from, kAdd));
          } else {
            std::memcpy(reinterpret_cast<char*>(expected.data()) + to, &source.bytes[from], bytes);
            requests.push_back(gin.put(1 - rank, source, from, window, to, bytes));
          }
        }
        requests.push_back(gin.get(1 - rank, target, 0, seen, 0, sizeof expected));
        for (void* request : requests) gin.finish(request);
        ASSERT_EQ(std::memcmp(seen.bytes.data(), expected.data(), sizeof expected), 0) << "round " << round;
      }
    });
  }
}

TEST(OneSidedOnTcp, AKernelNeverSeesAFlagOrASignalBeforeTheDataThatPrecedesIt) {
  constexpr size_t kBlocks = 600;  // More signals than one call of the driver takes.
  constexpr size_t kBytes = 40;
  for (const bool bySignal : {false, true}) {
    onRanks(2, [&](OneSidedRank& gin, int rank) {
      const Window& source = gin.share(std::vector<char>(kBytes, 1), kGpu);
      const Window& blocks = gin.share(std::vector<char>(kBlocks * kBytes), kGpu);
      Window& flags = gin.share(std::vector<char>(kBlocks * 8), kGpu);
      for (size_t block = 0; block < kBlocks; ++block) {
        gin.put(1 - rank, source, 0, blocks, block * kBytes, kBytes);
        bySignal ? gin.signal(1 - rank, flags, block * 8) : gin.put(1 - rank, source, 0, flags, block * 8, 8);
      }
      size_t early = 0;
      size_t raised = 0;
      fakeKernel() = [&] {
        for (; raised < kBlocks && flags.word(raised) != 0; ++raised)
          early += blocks.bytes[raised * kBytes] == 0 ? 1 : 0;
        early += raised + 1 < kBlocks && flags.word(raised + 1) != 0 ? 1 : 0;
      };
      gin.await([&] { return raised == kBlocks; });
      fakeKernel() = nullptr;
      EXPECT_EQ(early, 0);
    });
  }
}

// As DeepEP V2's kernels do: they clear a word of their window the moment that it shows the last of its adds.
TEST(OneSidedOnTcp, AKernelMayResetASignalAsSoonAsItHasSeenAllAdds) {
  constexpr int kRanks = 3;
  constexpr int kAddsEach = 3;
  onRanks(kRanks, [&](OneSidedRank& gin, int /*rank*/) {
    Window& tail = gin.share(std::vector<char>(8), kGpu);
    Window& barrier = gin.share(std::vector<char>(8, 1), kGpu, kNeverReset);
    const uint64_t first = barrier.word(0);
    gin.share(std::vector<char>(8));  // which no rank leaves before all have read that
    uint64_t resets = 0;
    fakeKernel() = [&] {
      if (tail.word(0) != uint64_t{kRanks} * kAddsEach) return;
      std::ranges::fill(tail.bytes, 0);
      ++resets;
    };
    for (uint64_t round = 1; round <= 20; ++round) {
      for (int add = 0; add < kRanks * kAddsEach; ++add) gin.signal(add % kRanks, tail, 0);
      gin.await([&] { return resets == round; });
      for (int peer = 0; peer < kRanks; ++peer) gin.signal(peer, barrier, 0);
      gin.await([&] { return barrier.word(0) >= first + round * kRanks; });
    }
    fakeKernel() = nullptr;
    EXPECT_EQ(tail.word(0), 0);
    EXPECT_EQ(barrier.word(0), first + uint64_t{20} * kRanks);
  });
}

// The value of a signal that is never reset is remembered, but only for as long as its window.
TEST(OneSidedOnTcp, ASignalStartsAfreshInANewWindowOnTheSameMemory) {
  onRanks(1, [](OneSidedRank& gin, int rank) {
    Window& signal = gin.share(std::vector<char>(8), kGpu, kNeverReset);
    gin.finish(gin.signal(rank, signal, 0, 5, kAdd));
    gin.withdraw(signal);
    std::ranges::fill(signal.bytes, 0);
    gin.finish(gin.signal(rank, gin.shareAgain(signal, kGpu, kNeverReset), 0));
    EXPECT_EQ(signal.word(0), 1);
  });
}

// NCCL frees a window as soon as it has deregistered it, and that may be long before it closes the plugin.
TEST(OneSidedOnTcp, NoCopyOutlastsAFailure) {
  for (const int sourceType : {kHost, kGpu}) {
    for (const size_t bytes : {8, 32, 5000}) {
      size_t lateCopies = 0;
      fakeKernel() = [&] { ++lateCopies; };  // This thread only closes.
      onRanks(1, [&](OneSidedRank& gin, int rank) {
        const Window& source = gin.share(pattern(bytes, 0), sourceType);
        const Window& target = gin.share(std::vector<char>(bytes), kGpu);
        Window& gone = gin.share(std::vector<char>(8));
        for (int put = 0; put < 2; ++put) gin.put(rank, source, 0, target, 0, bytes);
        void* request = gin.signal(rank, gone, 0);
        gin.withdraw(gone);
        EXPECT_THAT(errorFrom(ncclRemoteError, [&] { gin.finish(request); }), HasSubstr("deregistered"));
      });
      fakeKernel() = nullptr;
      EXPECT_EQ(lateCopies, 0) << bytes << " bytes";
    }
  }
}

TEST(OneSidedOnSoftRoce, SurvivesFivePercentLoss) {
  const ScopedVariable quickResend("NCCL_IB_TIMEOUT", "12");
  const auto loss = GuestNetworkChange::netem("loss 5%");
  putSignalAndGet(kHost, 50'000);
  EXPECT_TRUE(GuestNetworkChange::run("tc -s qdisc show dev roce0 | grep -q 'dropped [1-9]'"));
}

TEST(OneSided, ARequestOutsideARegionIsRefusedAndDoesNothing) {
  onRanks(2, [](OneSidedRank& gin, int rank) {
    const Window& source = gin.share(std::vector<char>(4096, 'x'));
    Window& target = gin.share(std::vector<char>(rank == 0 ? 4096 : 64));
    if (rank == 1) {
      gin.await([&] { return target.word(7) == 1; });
      EXPECT_EQ(std::ranges::count(target.bytes, 0), 63);
      return;
    }
    const auto refuses = [](const char* words, const auto& request) {
      EXPECT_THAT(errorFrom(ncclInvalidArgument, request), HasSubstr(words));
    };
    refuses("the 64 that rank 1 has", [&] { gin.put(1, source, 0, target, 1, 64); });
    refuses("the 4096 that rank 0 has", [&] { gin.put(1, source, 4090, target, 0, 7); });
    refuses("outside", [&] { gin.put(1, source, 0, target, UINT64_MAX, 2); });
    refuses("outside", [&] { gin.get(1, target, 60, source, 0, 5); });
    refuses("outside", [&] { gin.putAndSignal(1, source, 0, target, 0, 8, target, 64, 1, kAdd); });
    refuses("no registered memory", [&] { gin.put(1, {}, 0, target, 0, 1); });
    refuses("not aligned", [&] { gin.signal(1, target, 4); });
    refuses("no signal operation 3", [&] { gin.signal(1, target, 0, 1, 3); });
    refuses("no rank 2", [&] { gin.put(2, source, 0, target, 0, 1); });
    gin.finish(gin.signal(1, target, 56));
  });
}

TEST(OneSidedOnSoftRoce, ARegistrationThatFailsOnOneRankFailsOnAll) {
  onRanks(2, [](OneSidedRank& gin, int rank) {
    EXPECT_THAT(errorFrom(rank == 1 ? ncclSystemError : ncclRemoteError,
                          [&] { gin.share(std::vector<char>(64), rank == 1 ? kGpu : kHost); }),
                HasSubstr(rank == 1 ? "cannot reach GPU memory" : "rank 1 could not register"));
    gin.share(std::vector<char>(64));
  });
}

// The child leaves in good order, or waits to be killed.
void meetChild(int wire, int rank, bool leaves) {
  OneSidedRank gin("ncclRmaPlugin_v13", rank);
  Harness::Handle theirs{};
  ASSERT_TRUE(write(wire, gin.handle.data(), theirs.size()) == 128 &&
              read(wire, theirs.data(), theirs.size()) == 128);
  gin.connect(rank == 0 ? std::vector<void*>{gin.handle.data(), theirs.data()}
                        : std::vector<void*>{theirs.data(), gin.handle.data()});
  const Window& window = gin.share(std::vector<char>(4096));
  if (rank == 1) return void(leaves || raise(SIGKILL) == 0);

  ASSERT_GT(wait(nullptr), 0);
  if (leaves) {
    gin.await([late = std::chrono::steady_clock::now() + std::chrono::milliseconds(120)] {
      return std::chrono::steady_clock::now() > late;
    });
    EXPECT_FALSE(gin.hasError());
    EXPECT_THAT(errorFrom(ncclRemoteError, [&] { gin.finish(gin.get(1, window, 0, window, 0, 8)); }),
                HasSubstr("rank 1 on 127.0.0.1"));
  } else {
    EXPECT_THAT(errorFrom(ncclRemoteError, [&] { gin.await([] { return false; }); }),
                HasSubstr("rank 1 on 127.0.0.1 has exited"));
    errorFrom(ncclRemoteError, [&] { gin.put(1, window, 0, window, 0, 8); });
  }
  EXPECT_TRUE(gin.hasError());
}

TEST(OneSidedProcesses, AKilledPeerIsReportedAndOneThatHasLeftOnlyWhenItIsNeeded) {
  const ScopedVariable quickResend("NCCL_IB_TIMEOUT", "10");
  const ScopedVariable timeout("EPCCL_TIMEOUT", "3");  // Soft-RoCE may resend for ever.
  for (const bool leaves : {false, true}) {
    std::array<int, 2> wire{};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, wire.data()), 0);
    const int rank = fork() == 0 ? 1 : 0;
    close(wire[1 - rank]);
    if (rank == 1) [&]() noexcept { meetChild(wire[1], 1, leaves), _exit(0); }();
    meetChild(wire[0], 0, leaves);
    close(wire[0]);
  }
}

}  // namespace
}  // namespace epccl
