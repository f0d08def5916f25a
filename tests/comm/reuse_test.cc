// The vote, and borrowed and owned communicators, against the stand-in for NCCL.
#include <gmock/gmock.h>

#include <filesystem>

#include "base/log.h"
#include "comm/fake_nccl.h"
#include "comm/nccl_support.h"
#include "nccl/vote.h"
#include "support/world.h"

namespace epccl::test {
namespace {

using nccl::Ballot;
using testing::HasSubstr;

std::vector<Ballot> allInFavour(int ranks) {
  std::vector<Ballot> ballots;
  for (int rank = 0; rank < ranks; ++rank)
    ballots.push_back({Ballot::State::kLive, 0, ranks, rank, rank % 8, rank % 8});
  return ballots;
}

TEST(Vote, AnySingleObjectionDecidesAndIsNamed) {
  const std::pair<const char*, void (*)(Ballot&)> objections[] = {
      {"switched off", [](Ballot& ballot) { ballot.state = Ballot::State::kSwitchedOff; }},
      {"no communicator", [](Ballot& ballot) { ballot = {}; }},
      {"not loaded", [](Ballot& ballot) { ballot.state = Ballot::State::kNoLibrary; }},
      {"state 6",
       [](Ballot& ballot) {
         ballot = {Ballot::State::kUnhealthy, ncclRemoteError};
       }},
      {"size", [](Ballot& ballot) { ++ballot.ranks; }},
      {"rank differs", [](Ballot& ballot) { ++ballot.rank; }},
      {"another device", [](Ballot& ballot) { ++ballot.device; }},
  };
  for (const int ranks : {1, 2, 5, EPCCL_MAX_RANKS}) {
    EXPECT_TRUE(nccl::countVotes(allInFavour(ranks)).reuse);
    for (const auto& [reason, object] : objections) {
      for (const int objector : {0, ranks / 2, ranks - 1}) {
        std::vector<Ballot> ballots = allInFavour(ranks);
        object(ballots[objector]);
        const nccl::Verdict verdict = nccl::countVotes(ballots);
        EXPECT_FALSE(verdict.reuse) << reason;
        EXPECT_THAT(verdict.objections,
                    AllOf(testing::StartsWith(join({"rank ", objector, ": "})), HasSubstr(reason)));
      }
    }
  }
}

TEST(Vote, ObjectorsAreGroupedByReason) {
  std::vector<Ballot> ballots = allInFavour(9);
  for (const int rank : {0, 2, 3, 4, 8}) ballots[rank] = {};
  std::swap(ballots[5].rank, ballots[6].rank);
  EXPECT_EQ(nccl::countVotes(ballots).objections,
            "ranks 5-6: its rank differs; ranks 0, 2-4, 8: no communicator");
}

const Nccl& fake() {
  static const Nccl loaded(
      {std::filesystem::read_symlink("/proc/self/exe").parent_path() / "fake-nccl/libnccl.so.2"});
  return loaded;
}

ncclComm_t ownedBy(epcclComm_t comm) {
  ncclComm_t owned = nullptr;
  REQUIRE_OK(epcclCommGetNccl(comm, &owned));
  return owned;
}

// Runs `body` on each rank with a communicator of the stand-in.
class Reuse : public EngineTest {
 protected:
  static void runWithHost(World world, const std::function<void(Rank&, ncclComm_t)>& body) {
    fake();
    run(world, [&](Rank& rank) {
      ncclComm_t host = fake().join(rank, ownedBy(rank.comm), rank.id);
      body(rank, host);
      rank.barrier();
      REQUIRE_EQ(host->endings->load(), 0);
      fake().commAbort(host);
    });
  }
};
EPCCL_SUITE_ON(Reuse, Cpu, epcclDeviceHost);

TEST_P(Reuse, EveryOutcomeOfTheVote) {
  fake();
  run({.ranks = 4}, [](Rank& rank) {
    ncclComm_t host = checkVotes(rank, fake());
    // One by epccl, after the only yes, and two by the test.
    REQUIRE_EQ(host->allGathers, 3);
    fake().commAbort(host);
  });
}

std::mutex logMutex;
std::string logged;

TEST_P(Reuse, TheLogNamesRanksAndReasons) {
  setLogSink([](LogLevel /*level*/, const char* message) {
    const std::lock_guard lock(logMutex);
    logged.append(message).append("\n");
  });
  runWithHost({.ranks = 3}, [](Rank& rank, ncclComm_t host) {
    if (rank.id == 1) host->state = ncclSystemError;
    if (rank.id == 2) host->device = 0;
    const ScopedCommunicator scope(rank, host);
    REQUIRE(!reusesNccl(rank.comm) && ownedBy(rank.comm) != host);
    REQUIRE_EQ(host->allGathers, 0);
  });
  setLogSink(nullptr);
  EXPECT_THAT(logged, HasSubstr("rank 1: it is in NCCL state 2; rank 2: it is on another device"));
}

TEST_P(Reuse, TheEnvironmentSwitchesItOff) {
  runWithHost({.environment = {{"EPCCL_REUSE_NCCL_COMM", "0"}}}, [](Rank& rank, ncclComm_t host) {
    const ScopedCommunicator scope(rank, host);
    REQUIRE(!reusesNccl(rank.comm));
  });
}

TEST_P(Reuse, AnOwnedCommunicatorEndsWithItsOwner) {
  fake();
  run({}, [](Rank& rank) {
    std::shared_ptr<std::atomic<int>> endings;
    {
      const ScopedCommunicator scope(rank, nullptr);
      endings = ownedBy(rank.comm)->endings;
      REQUIRE_EQ(endings->load(), 0);
    }
    REQUIRE_EQ(endings->load(), 1);
  });
}

// Each rank's communicator has the right size and rank, but no peer is in it.
TEST_P(Reuse, DifferentCommunicatorsEndInATimeOut) {
  runWithHost({}, [](Rank& rank, ncclComm_t first) {
    ncclComm_t second = fake().join(rank, first, rank.id);
    epcclConfig_t config = rank.config;
    config.timeoutSeconds = 1;
    epcclComm_t comm = nullptr;
    REQUIRE_ERROR(epcclCommInitRank(&comm, 2, rank.newId(), rank.id, rank.id == 0 ? first : second, &config),
                  ncclRemoteError, "timed out", "ncclComm");
    rank.barrier();
    fake().commAbort(second);
  });
}

// Ranks 0, 1 and ranks 2, 3 create a communicator each, but NCCL pairs 0 with 3 and 2 with 1.
TEST_P(Reuse, CrossedCommunicatorsAreFoundOut) {
  ncclUniqueId ncclIds[2];
  for (ncclUniqueId& id : ncclIds) REQUIRE_NCCL(fake().getUniqueId(&id));
  run({.ranks = 4}, [&](Rank& rank) {
    const epcclUniqueId ids[] = {rank.newId(), rank.newId()};
    ncclComm_t host = nullptr;
    REQUIRE_NCCL(
        fake().commInitRankConfig(&host, 2, ncclIds[rank.id % 3 == 0 ? 0 : 1], rank.id % 2, nullptr));
    epcclComm_t comm = nullptr;
    const ncclResult_t result =
        epcclCommInitRank(&comm, 2, ids[rank.id / 2], rank.id % 2, host, &rank.config);
    // A rank may hear of it from its peer first.
    REQUIRE_ERROR(result, result == ncclRemoteError ? ncclRemoteError : ncclInvalidUsage, "another epccl id");
    rank.barrier();
    fake().commAbort(host);
  });
}

TEST_P(Reuse, OneThreadGetsTheCommunicatorOfEachOfItsRanks) {
  ncclUniqueId id;
  REQUIRE_NCCL(fake().getUniqueId(&id));
  ncclComm_t hosts[3] = {};
  for (int rank = 0; rank < 3; ++rank)
    REQUIRE_NCCL(fake().commInitRankConfig(&hosts[rank], 3, id, rank, nullptr));
  const epcclConfig_t config = configFor({});
  for (const bool allLive : {true, false}) {
    const ncclComm_t offered[] = {hosts[0], allLive ? hosts[1] : nullptr, hosts[2]};
    epcclComm_t comms[3] = {};
    REQUIRE_OK(epcclCommInitAll(comms, 3, nullptr, offered, &config));
    for (int rank = 0; rank < 3; ++rank) {
      EXPECT_EQ(reusesNccl(comms[rank]), allLive);
      EXPECT_EQ(ownedBy(comms[rank]) == hosts[rank], allLive);
      EXPECT_EQ(ownedBy(comms[rank])->rank, rank);
      EXPECT_EQ(ownedBy(comms[rank])->world, ownedBy(comms[0])->world);
    }
    for (epcclComm_t comm : comms) REQUIRE_OK(epcclCommDestroy(comm));
  }
  for (ncclComm_t host : hosts) fake().commAbort(host);
}

}  // namespace
}  // namespace epccl::test
