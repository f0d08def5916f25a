// Passing descriptors, sharing blocks, and registered buffers.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/mman.h>

#include <fstream>

#include "base/helpers.h"
#include "base/random.h"
#include "comm/ranks_on_threads.h"
#include "cpu/memory.h"
#include "memory/registry.h"
#include "support/step.h"
#include "support/world.h"
#include "topology/nodes.h"

namespace epccl::test {
namespace {

using testing::Each;
using testing::HasSubstr;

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

// Ranks come in twos, and the others' sockets are out of their reach.
topology::Nodes findPairs(bootstrap::Bootstrap& bootstrap, const std::string& hostId) {
  cpu::HostAllocator allocator;
  bootstrap::IpcSocket ipcSocket;
  std::vector addresses = bootstrap.gather(ipcSocket.address());
  for (int peer = 0; peer < bootstrap.ranks(); ++peer) {
    if (peer / 2 != bootstrap.rank() / 2) addresses[peer].name = randomValue<Token>();
  }
  memory::HandleExchange exchange(bootstrap, std::move(ipcSocket), addresses);
  return topology::findNodes(exchange, allocator, hostId, "");
}

TEST(FindingNodes, RanksOfOneMachineThatCannotShareMemoryGetOneWarning) {
  const ScopedVariable level("EPCCL_DEBUG", "warn");
  for (const bool splitOnPurpose : {false, true}) {
    testing::internal::CaptureStderr();
    const auto find = [&](bootstrap::Bootstrap& bootstrap) {
      REQUIRE_EQ(
          findPairs(bootstrap, splitOnPurpose ? std::to_string(bootstrap.rank() / 2) : "").topology.nodes(),
          3);
    };
    EXPECT_THAT(withBootstrap(6, find), Each(""));
    const std::string log = testing::internal::GetCapturedStderr();
    EXPECT_EQ(std::ranges::count(log, '\n'), splitOnPurpose ? 0 : 1) << log;
    EXPECT_EQ(testing::Value(log, HasSubstr("ranks 0-1 and ranks 2-5 are on one machine")), !splitOnPurpose);
  }
}

TEST(FindingNodes, WhatARankHearsOfEachOtherDoesNotGrowWithTheirNumber) {
  const auto bytesForEachPeer = [](int ranks) {
    uint64_t bytes = 0;
    const auto find = [&](bootstrap::Bootstrap& bootstrap) {
      REQUIRE_EQ(findPairs(bootstrap, "").topology.nodes(), ranks / 2);
      if (bootstrap.rank() == 0) bytes = bootstrap.bytesReceived();
    };
    EXPECT_THAT(withBootstrap(ranks, find), Each(""));
    return bytes / ranks;
  };
  EXPECT_EQ(bytesForEachPeer(40), bytesForEachPeer(4));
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
        const RegisteredPointer found = registry.find(block + offset);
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

}  // namespace
}  // namespace epccl::test
