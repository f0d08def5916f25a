// The one-sided table, called as NCCL's proxy calls it, over whichever transport EPCCL_TRANSPORT names.
#include <sys/socket.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <deque>
#include <future>

#include "plugin/fake_cuda.h"
#include "plugin/harness.h"

namespace epccl {
namespace {

using testing::HasSubstr;

constexpr int kHost = 1;
constexpr int kGpu = 2;
constexpr uint32_t kIncrement = 1;
constexpr uint32_t kAdd = 2;

struct Window {
  [[nodiscard]] uint64_t word(size_t index) {
    return std::atomic_ref(reinterpret_cast<uint64_t*>(bytes.data())[index]).load();
  }

  std::vector<char> bytes;
  void* handle = nullptr;
};

class OneSidedRank {
 public:
  OneSidedRank(const char* symbol, int rank) : table_(symbol), rank_(rank) {
    table_.call(kInit, &context_, uint64_t{7}, &PluginTable::log);
    int devices = 0;
    table_.call(kDevices, &devices);
    std::array<int, 64> properties{};
    table_.call(kGetProperties, rank % devices, properties.data());
    EXPECT_EQ(properties[14], 2) << "the type of NCCL's proxy";
    table_.call(kListen, context_, rank % devices, handle.data(), &listener_);
  }
  OneSidedRank(const OneSidedRank&) = delete;
  ~OneSidedRank() {
    for (Window& window : windows_) {
      if (window.handle != nullptr) table_.call(kDeregMrSym, comm_, window.handle);
    }
    table_.call(kDestroyContext, gin_);
    table_.call(kCloseColl, comm_);
    table_.call(kFinalize, context_);
  }

  void connect(std::vector<void*> handles) {
    table_.call(kConnect, context_, handles.data(), static_cast<int>(handles.size()), rank_, listener_,
                &comm_);
    table_.call(kCloseListen, listener_);
    std::array config{8, 0, 3, 0, -1};
    void* deviceHandle = nullptr;
    table_.call(kCreateContext, comm_, config.data(), &gin_, &deviceHandle);
  }

  Window& share(std::vector<char> bytes, int type = kHost, uint64_t flags = 0) {
    Window& window = windows_.emplace_back(Window{std::move(bytes)});
    const uint64_t address =
        reinterpret_cast<uintptr_t>(window.bytes.data()) | (type == kGpu ? kFakeGpuBit : 0);
    void* forDevice = nullptr;
    table_.call(kRegMrSym, comm_, address, window.bytes.size(), type, flags, &window.handle, &forDevice);
    return window;
  }

  void* put(uint32_t peer, const Window& from, uint64_t fromOffset, const Window& to, uint64_t toOffset,
            size_t bytes) {
    return post(kIput, fromOffset, from.handle, bytes, toOffset, to.handle, peer);
  }
  void* putAndSignal(uint32_t peer, const Window& from, uint64_t fromOffset, const Window& to,
                     uint64_t toOffset, size_t bytes, const Window& signals, uint64_t signalOffset,
                     uint64_t value, uint32_t operation) {
    return post(kIputSignal, fromOffset, from.handle, bytes, toOffset, to.handle, peer, signalOffset,
                signals.handle, value, operation);
  }
  void* signal(uint32_t peer, const Window& signals, uint64_t offset, uint64_t value = 9,
               uint32_t operation = kIncrement) {
    return putAndSignal(peer, {}, 0, {}, 0, 0, signals, offset, value, operation);
  }
  void* get(uint32_t peer, const Window& from, uint64_t fromOffset, const Window& to, uint64_t toOffset,
            size_t bytes) {
    return post(kIget, fromOffset, from.handle, bytes, toOffset, to.handle, peer);
  }
  void* flush(uint32_t peer) {
    void* request = &request;
    table_.call(kIflush, gin_, 0, static_cast<void*>(nullptr), peer, &request);
    return request;
  }

  void progress() { table_.call(kProgress, gin_); }
  void finish(void* request) {
    until([&] {
      int done = -1;
      table_.call(kTest, comm_, request, &done);
      return done == 1;
    });
  }
  void await(const std::function<bool()>& isDone) {
    until([&] { return progress(), isDone(); });
  }
  bool hasError() {
    bool found = false;
    table_.call(kQueryLastError, gin_, &found);
    return found;
  }

  Harness::Handle handle{};

 private:
  enum Entry {
    kName,
    kInit,
    kDevices,
    kGetProperties,
    kListen,
    kConnect,
    kCreateContext,
    kRegMrSym,
    kRegMrSymDmaBuf,
    kDeregMrSym,
    kDestroyContext,
    kCloseColl,
    kCloseListen,
    kIput,
    kIputSignal,
    kIget,
    kIflush,
    kTest,
    kProgress,
    kQueryLastError,
    kFinalize
  };

  template <class... Args>
  void* post(Entry entry, Args... args) {
    void* request = nullptr;
    table_.call(entry, gin_, 1, args..., &request);
    EXPECT_NE(request, nullptr) << "NCCL tests it at once";
    return request;
  }

  PluginTable table_;
  int rank_;
  void* context_ = nullptr;
  void* listener_ = nullptr;
  void* comm_ = nullptr;
  void* gin_ = nullptr;
  std::deque<Window> windows_;
};

// A rank serves the others until all have finished.
void onRanks(int ranks, const std::function<void(OneSidedRank&, int)>& body) {
  std::deque<OneSidedRank> all;
  std::vector<void*> handles;
  for (int rank = 0; rank < ranks; ++rank)
    handles.push_back(
        all.emplace_back(rank % 2 == 0 ? "ncclRmaPlugin_v13" : "ncclGinPlugin_v13", rank).handle.data());
  std::atomic<int> finished = 0;
  std::vector<std::future<void>> threads;
  for (int rank = 0; rank < ranks; ++rank) {
    threads.push_back(std::async(std::launch::async, [&, rank] {
      all[rank].connect(handles);
      body(all[rank], rank);
      ++finished;
      all[rank].await([&] { return finished == ranks; });
    }));
  }
  for (auto& thread : threads) thread.get();
}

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
TEST(OneSidedOnTcp, StagesGpuMemory) { putSignalAndGet(kGpu, 700'001); }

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
