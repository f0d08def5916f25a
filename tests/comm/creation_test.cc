// The bootstrap, agreement, and the sharing of memory.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <fstream>
#include <future>

#include "base/random.h"
#include "bootstrap/client.h"
#include "bootstrap/descriptor_limit.h"
#include "bootstrap/root.h"
#include "bootstrap/unique_id.h"
#include "comm/peer_info.h"
#include "cpu/memory.h"
#include "memory/registry.h"
#include "support/step.h"
#include "support/world.h"

namespace epccl::test {
namespace {

using testing::Each;
using testing::HasSubstr;

constexpr double kTimeoutSeconds = 100;

struct Caller {
  int rank;
  int ranks;
  double timeoutSeconds = kTimeoutSeconds;
  int sms = 0;
};

epcclUniqueId freshId() {
  epcclUniqueId id;
  REQUIRE_OK(epcclGetUniqueId(&id));
  return id;
}

// The error's code and message, or "" after success.
std::string create(const epcclUniqueId& id, const Caller& caller) {
  epcclConfig_t config = EPCCL_CONFIG_INITIALIZER;
  config.device = epcclDeviceHost;
  config.timeoutSeconds = caller.timeoutSeconds;
  config.sms = caller.sms;
  epcclComm_t comm = nullptr;
  const ncclResult_t result = epcclCommInitRank(&comm, caller.ranks, id, caller.rank, nullptr, &config);
  REQUIRE_EQ(comm != nullptr, result == ncclSuccess);
  REQUIRE_OK(epcclCommDestroy(comm));
  return result == ncclSuccess ? "" : join({"error ", int{result}, ": ", epcclGetLastError(nullptr)});
}

std::vector<std::string> onThreads(int count, const std::function<std::string(int)>& body) {
  std::vector<std::future<std::string>> threads;
  for (int index = 0; index < count; ++index) threads.push_back(std::async(std::launch::async, body, index));
  std::vector<std::string> results;
  for (auto& thread : threads) results.push_back(thread.get());
  return results;
}

std::vector<std::string> createAll(const std::vector<Caller>& callers, const epcclUniqueId& id = freshId()) {
  return onThreads(static_cast<int>(callers.size()), [&](int index) { return create(id, callers[index]); });
}

// What each rank's `body` threw, or "".
std::vector<std::string> withBootstrap(int ranks, const std::function<void(bootstrap::Bootstrap&)>& body) {
  const bootstrap::BootstrapRoot root(SocketAddress::loopback());
  return onThreads(ranks, [&](int rank) -> std::string {
    const status::Status status(rank, kTimeoutSeconds);
    try {
      bootstrap::Bootstrap bootstrap(root.listenHandle(), rank, ranks, status);
      body(bootstrap);
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  });
}

TEST(Creation, DuplicateRanksFailAll) {
  EXPECT_THAT(createAll({{0, 4}, {1, 4}, {1, 4}, {3, 4}}),
              Each(AllOf(HasSubstr("error 5"), HasSubstr("joined as rank 1"))));
}

TEST(Creation, DifferentSizesFailAll) {
  EXPECT_THAT(createAll({{0, 3}, {1, 4}, {2, 3}}), Each(HasSubstr("disagree on nranks")));
}

TEST(Creation, AnotherVersionFailsAll) {
  const epcclUniqueId id = freshId();
  const Deadline deadline = Deadline::after(kTimeoutSeconds);
  const Socket newer = dial(bootstrap::listenHandleOf(id), deadline);
  const bootstrap::Join join{
      .revision = bootstrap::kProtocolRevision + 1, .rank = 1, .ranks = 2, .timeoutSeconds = 1};
  bootstrap::sendFrame(newer, bootstrap::FrameKind::kJoin, bootstrap::toBytes(join), deadline);
  EXPECT_THAT(create(id, {0, 2}), HasSubstr("disagree on the epccl version"));
}

TEST(Creation, ATimeOutNamesTheAbsentRanks) {
  EXPECT_THAT(create(freshId(), {1, 6, 0.2}), AllOf(HasSubstr("timed out"), HasSubstr("ranks 0, 2-5")));
}

TEST(Creation, ALocalFailureReachesRanksThatComeLater) {
  const epcclUniqueId id = freshId();
  EXPECT_THAT(create(id, {.rank = 1, .ranks = 3, .sms = -1}),
              AllOf(HasSubstr("error 4"), HasSubstr("config->sms")));
  EXPECT_THAT(createAll({{0, 3}, {2, 3}}, id),
              Each(AllOf(HasSubstr("error 6"), HasSubstr("rank 1 failed: config->sms"))));
}

TEST(Creation, AnyBadArgumentButTheIdReachesTheOthersWheneverTheyCome) {
  const std::pair<Caller, const char*> cases[] = {{{1, 3}, "rank 1 failed: comm"},
                                                  {{3, 3}, "rank 3 of 3"},
                                                  {{-1, 3}, "rank -1 of 3"},
                                                  {{1, 1}, "rank 1"},
                                                  {{1, 0}, "rank 1"},
                                                  {{1, EPCCL_MAX_RANKS + 1}, "rank 1"}};
  for (const auto& [bad, words] : cases) {
    for (const bool late : {false, true}) {
      const epcclUniqueId id = freshId();
      const status::Status status(0, kTimeoutSeconds);
      std::optional<bootstrap::Bootstrap> waiting;
      if (late) waiting.emplace(bootstrap::listenHandleOf(id), 0, 3, status);
      epcclComm_t comm = nullptr;
      EXPECT_EQ(epcclCommInitRank(&bad == &cases[0].first ? nullptr : &comm, bad.ranks, id, bad.rank, nullptr,
                                  nullptr),
                ncclInvalidArgument);
      EXPECT_THAT(create(id, {2, 3}), HasSubstr(words));
      if (late) {
        EXPECT_THAT([&] { waiting->barrier(); }, testing::ThrowsMessage<Error>(HasSubstr(words)));
      }
    }
  }
}

TEST(Creation, ARankThatVanishesFailsTheOthers) {
  const epcclUniqueId id = freshId();
  const status::Status status(2, kTimeoutSeconds);
  { const bootstrap::Bootstrap leaves(bootstrap::listenHandleOf(id), 2, 3, status); }
  EXPECT_THAT(createAll({{0, 3}, {1, 3}}, id), Each(HasSubstr("rank 2 is gone")));
}

TEST(Creation, ACallerWithAnotherTokenDisturbsNobody) {
  const epcclUniqueId id = freshId();
  ListenHandle stale = bootstrap::listenHandleOf(id);
  stale.token = randomValue<Token>();
  const status::Status status(0, kTimeoutSeconds);
  EXPECT_THROW(bootstrap::Bootstrap(stale, 0, 2, status).barrier(), Error);
  EXPECT_THAT(createAll({{0, 2}, {1, 2}}, id), Each(""));
}

TEST(Creation, AnIdServesOnce) {
  const epcclUniqueId id = freshId();
  EXPECT_EQ(create(id, {0, 1}), "");
  EXPECT_THAT(create(id, {0, 1}), HasSubstr("error 6"));
  EXPECT_THAT(create({}, {0, 1}), HasSubstr("did not come from epcclGetUniqueId"));
}

TEST(Agreement, NamesEachFieldThatShapesTheProtocol) {
  const std::pair<const char*, void (*)(comm::PeerInfo&)> changes[] = {
      {"EPCCL_DEVICE", [](comm::PeerInfo& p) { p.options.device = epcclDeviceCuda; }},
      {"EPCCL_RING_BYTES", [](comm::PeerInfo& p) { p.options.ringBytes = 4096; }},
      {"EPCCL_FIRST_STEP", [](comm::PeerInfo& p) { p.options.firstStep = 7; }},
      {"splitTokens", [](comm::PeerInfo& p) { p.options.splitTokens = 1; }},
      {"splitRowBytes", [](comm::PeerInfo& p) { p.options.splitRowBytes = 1; }},
      {"masking", [](comm::PeerInfo& p) { p.options.masking = true; }},
      {"EPCCL_LINK_DELAY_NS", [](comm::PeerInfo& p) { p.linkDelayNs = 1; }},
  };
  for (const auto& [name, change] : changes) {
    std::vector<comm::PeerInfo> peers(3);
    peers[1].options.sms = 4;
    peers[1].options.timeoutSeconds = 9;
    EXPECT_NO_THROW(comm::checkAgreement(peers));
    change(peers[2]);
    EXPECT_THAT([&] { comm::checkAgreement(peers); },
                testing::ThrowsMessage<Error>(AllOf(HasSubstr(name), HasSubstr("rank 2"))));
  }
}

TEST(Agreement, GpusAreToldApartByUuid) {
  std::vector<comm::PeerInfo> peers(5);
  peers[1].gpu.back() = peers[3].gpu.back() = 1;
  EXPECT_EQ(comm::ranksOnDevice(peers, 0), 3);
  EXPECT_EQ(comm::ranksOnDevice(peers, 3), 2);
  EXPECT_EQ(comm::fewestRanksOnDevice(peers), 2);
}

TEST(Bootstrap, AdmitsTheMostRanksUnderTheUsualDescriptorLimit) {
  const int ranks = repeats(EPCCL_MAX_RANKS, 200);
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  if (limit.rlim_max < 4096) GTEST_SKIP() << "the hard limit on descriptors is too low";
  limit.rlim_cur = 1024;
  setrlimit(RLIMIT_NOFILE, &limit);
  bootstrap::allowDescriptorsFor(ranks);
  const auto gather = [&](bootstrap::Bootstrap& bootstrap) {
    const std::vector<int> squares = bootstrap.gather(bootstrap.rank() * bootstrap.rank());
    for (int rank = 0; rank < ranks; ++rank) REQUIRE_EQ(squares[rank], rank * rank);
    bootstrap.barrier();
  };
  EXPECT_THAT(withBootstrap(ranks, gather), Each(""));
}

TEST(IpcSocket, DeliversEachRanksDescriptorAndValueToEachPeer) {
  constexpr int kRanks = 40;  // more than a socket's queue may hold
  const auto exchange = [](bootstrap::Bootstrap& bootstrap) {
    const int rank = bootstrap.rank();
    const Descriptor file(memfd_create("message", MFD_CLOEXEC));
    REQUIRE_EQ(ftruncate(file.get(), rank), 0);
    std::vector<uint64_t> values;
    for (int peer = 0; peer < kRanks; ++peer) values.push_back(rank * 100 + peer);
    int messages = 0;
    const auto receive = [&](const bootstrap::IpcSocket::Message& message) {
      REQUIRE_EQ(message.value, message.sender * 100 + rank);
      REQUIRE_EQ(lseek(message.descriptor.get(), 0, SEEK_END), message.sender);
      REQUIRE_EQ(fcntl(message.descriptor.get(), F_GETFD), FD_CLOEXEC);
      ++messages;
    };
    const bootstrap::IpcSocket ipcSocket;
    REQUIRE(ipcSocket.exchange(bootstrap, bootstrap.gather(ipcSocket.address()), values, file.get(), receive)
                .empty());
    REQUIRE_EQ(messages, kRanks - 1);
    bootstrap.barrier();
  };
  EXPECT_THAT(withBootstrap(kRanks, exchange), Each(""));
}

// Rank 0's message has the wrong token, so rank 1 waits on until rank 0 has left.
TEST(IpcSocket, DropsMessagesWithoutItsToken) {
  const auto exchange = [](bootstrap::Bootstrap& bootstrap) {
    const bootstrap::IpcSocket ipcSocket;
    std::vector addresses = bootstrap.gather(ipcSocket.address());
    addresses[1].token = randomValue<Token>();
    ipcSocket.exchange(bootstrap, addresses, std::vector<uint64_t>(2), -1,
                       [](const bootstrap::IpcSocket::Message& message) { REQUIRE_EQ(message.sender, 1); });
  };
  EXPECT_THAT(withBootstrap(2, exchange), testing::ElementsAre("", HasSubstr("rank 0 is gone")));
}

TEST(Sharing, ListsThePairsThatCannotMapEachOther) {
  const auto share = [](bootstrap::Bootstrap& bootstrap) {
    cpu::HostAllocator allocator;
    bootstrap::IpcSocket ipcSocket;
    std::vector addresses = bootstrap.gather(ipcSocket.address());
    // To ranks 0 and 1, the names of ranks 2 and 3 mean nothing, as on two machines; and the other way round.
    for (int peer = 0; peer < 4; ++peer) {
      if (peer / 2 != bootstrap.rank() / 2) addresses[peer].name = randomValue<Token>();
    }
    memory::HandleExchange exchange(bootstrap, std::move(ipcSocket), addresses);
    memory::shareBlocks(exchange, Topology({0, 0, 0, 0}), allocator, allocator.allocateShareable(4096));
  };
  EXPECT_THAT(withBootstrap(4, share), Each(AllOf(HasSubstr("rank 1 cannot map ranks 2-3"),
                                                  HasSubstr("rank 3 cannot map ranks 0-1"))));
}

// All ranks are threads here, so each can follow the addresses that it would send its peers.
TEST(BufferRegistry, FindsEveryByteOfALiveBlockAndWhereThePeersSeeIt) {
  const auto lookUp = [](bootstrap::Bootstrap& bootstrap) {
    constexpr size_t kBytes = 5000;  // no whole number of pages, so that no block begins where another ends
    const int rank = bootstrap.rank();
    const Topology topology({0, 0, 1});
    cpu::HostAllocator allocator;
    memory::BufferRegistry registry(rank);
    std::array<char*, 3> blocks{};
    for (char*& block : blocks)
      block = static_cast<char*>(registry.allocate(bootstrap, topology, allocator, kBytes));
    registry.free(blocks[1]);
    REQUIRE(registry.find(blocks[1]).peerAddresses == nullptr);
    REQUIRE(registry.find(nullptr).peerAddresses == nullptr);

    char mark = static_cast<char>(10 * rank);
    for (char* block : {blocks[0], blocks[2]}) {
      REQUIRE(registry.find(block + kBytes).peerAddresses == nullptr);
      for (const size_t offset : {size_t{0}, kBytes - 1}) {
        block[offset] = ++mark;
        const memory::RegisteredPointer found = registry.find(block + offset);
        REQUIRE_EQ(found.offset, offset);
        for (int peer = 0; peer < topology.ranks(); ++peer) {
          const auto* theirs = reinterpret_cast<const char*>(found.peerAddresses[peer]);
          REQUIRE_EQ(theirs == block, peer == rank);
          REQUIRE_EQ(theirs != nullptr, topology.nodeOf(peer) == topology.nodeOf(rank));
          if (theirs != nullptr) REQUIRE(theirs[offset] == mark);
        }
      }
    }
    bootstrap.barrier();
  };
  EXPECT_THAT(withBootstrap(3, lookUp), Each(""));
}

EPCCL_CPU_SUITE(MemAlloc);

TEST_P(MemAlloc, AFailureOnOneRankFailsAllAndSpoilsNothing) {
  run({.ranks = 3}, [](Rank& rank) {
    void* buffer = &rank;
    REQUIRE_ERROR(epcclMemAlloc(rank.comm, &buffer, rank.id == 1 ? size_t{1} << 60 : 4096),
                  rank.id == 1 ? ncclSystemError : ncclRemoteError, "cannot reserve");
    REQUIRE(buffer == nullptr);
    REQUIRE_OK(epcclMemAlloc(rank.comm, &buffer, 1 << 20));
    Step(rank, randomRouting({3, 6, 2}, {20}), {}, {.rowsAt = buffer}).runAndCheck();
  });
}

TEST_P(MemAlloc, ARejectedCallReleasesThePeersUnlessItIsRepeated) {
  for (const std::string call : {"epcclMemAlloc", "epcclCommGetNccl"}) {
    run({.ranks = 3, .environment = {{"EPCCL_RETRY_TIMEOUT", "100ms"}}, .nodes = "0,1,0"}, [&](Rank& rank) {
      const auto attempt = [&](bool well) {
        void* buffer = nullptr;
        ncclComm_t nccl = nullptr;
        return call == "epcclMemAlloc" ? epcclMemAlloc(rank.comm, well ? &buffer : nullptr, 0)
                                       : epcclCommGetNccl(rank.comm, well ? &nccl : nullptr);
      };
      REQUIRE_OK(epcclCommSetTimeout(rank.comm, 1e6));
      if (call == "epcclMemAlloc") {
        if (rank.id == 1) REQUIRE_ERROR(attempt(false), ncclInvalidArgument);
        rank.lag(rank.id == 1 ? 200 : 600);  // for which nobody waits
        REQUIRE_OK(attempt(true));
        if (rank.id == 1) rank.lag(300);
        REQUIRE_OK(attempt(true));
      }
      if (rank.id == 1) {
        REQUIRE_ERROR(attempt(false), ncclInvalidArgument);
      } else {
        REQUIRE_ERROR(attempt(true), ncclRemoteError, "rank 1 did not repeat", call, "is NULL");
      }
      rank.barrier();
      Step(rank, randomRouting({3, 6, 2}, {20})).runAndCheck();
    });
  }
}

int mappingsOfSize(size_t bytes) {
  std::ifstream maps("/proc/self/maps");
  int count = 0;
  for (std::string line; std::getline(maps, line);) {
    const size_t size =
        std::stoull(line.substr(line.find('-') + 1), nullptr, 16) - std::stoull(line, nullptr, 16);
    if (size == bytes && line.find("/memfd:epccl") != std::string::npos) ++count;
  }
  return count;
}

TEST_P(MemAlloc, APeersBlockStaysMappedUntilThatPeerHasFreedIt) {
  run({.ranks = 2}, [](Rank& rank) {
    constexpr size_t kBytes = 7 << 16;
    const auto allocate = [&](size_t bytes) {
      void* buffer = nullptr;
      REQUIRE_OK(epcclMemAlloc(rank.comm, &buffer, bytes));
      return buffer;
    };
    const auto requireMappings = [&](int count) {
      rank.quietly([&] { REQUIRE_EQ(mappingsOfSize(kBytes), count); });
    };
    void* buffer = allocate(kBytes);
    requireMappings(4);
    if (rank.id == 0) REQUIRE_OK(epcclMemFree(rank.comm, std::exchange(buffer, nullptr)));
    REQUIRE(allocate(0) == nullptr);
    requireMappings(2);
    Step(rank, randomRouting({2, 4, 2}, {20}), {}, {.rowsAt = buffer}).runAndCheck();
    REQUIRE_OK(epcclMemFree(rank.comm, buffer));
    allocate(0);
    requireMappings(0);
  });
}

TEST(Bootstrap, RanksThatGatherForDifferentCallsAreTold) {
  const auto differ = [](bootstrap::Bootstrap& bootstrap) {
    bootstrap.setPurpose(bootstrap.rank() == 0 ? bootstrap::Purpose::kMemAlloc
                                               : bootstrap::Purpose::kGetNccl);
    bootstrap.barrier();
  };
  EXPECT_THAT(withBootstrap(2, differ),
              Each(AllOf(HasSubstr("epcclMemAlloc"), HasSubstr("epcclCommGetNccl"))));
}

}  // namespace
}  // namespace epccl::test
