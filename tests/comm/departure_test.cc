// Ranks that die, abort or leave. The time-out is far longer than the test may take, so it explains no pass.
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <future>

#include "support/step.h"
#include "support/world.h"

namespace epccl::test {
namespace {

constexpr double kNever = 1e6;
constexpr int kSeveralLooks = 400;  // milliseconds, in which a watchdog looks several times

EPCCL_CPU_SUITE(Departure);

void ignoreTimeOut(Rank& rank) {
  REQUIRE_OK(epcclCommSetTimeout(rank.comm, kNever));
  rank.barrier();
}

// The child holds all of this process's descriptors and mappings until the test's own process has ended.
[[noreturn]] void dieLeavingAChild() {
  const pid_t test = getppid();
  if (fork() == 0) {
    close(STDERR_FILENO);
    for (int look = 0; look < 3000 && getpgid(test) >= 0; ++look) usleep(50'000);
  }
  std::_Exit(EXIT_SUCCESS);
}

void outliveRankZeroAndItsChild(Rank& rank) {
  Step step(rank, randomRouting({3, 6, 2}, {20}));
  step.runAndCheck();
  ignoreTimeOut(rank);
  if (rank.id == 0) dieLeavingAChild();
  rank.expectReport(ncclRemoteError, {"rank 0", "its process ended after step 2"},
                    [&] { step.dispatch.run(step.plan); });
  REQUIRE(step.dispatch.flaggedIncomplete());
}

TEST_P(Departure, RankZeroDiesLeavingAForkedChild) {
  run({.ranks = 3, .processes = true}, outliveRankZeroAndItsChild);
}

TEST_P(Departure, RankZeroOfAnotherNodeDiesLeavingAForkedChild) {
  run({.ranks = 3, .processes = true, .nodes = "3x1"}, outliveRankZeroAndItsChild);
}

TEST_P(Departure, ARankDiesWhileLookingForAGpu) {
  const char* others = std::getenv("LD_LIBRARY_PATH");
  const std::string path = join({"$ORIGIN/fatal-driver:", others != nullptr ? others : "$ORIGIN"});
  run({.ranks = 4, .processes = true, .environment = {{"LD_LIBRARY_PATH", path}, {"EPCCL_DEVICE", "auto"}}},
      [](Rank& rank) {
        epcclConfig_t config = rank.config;
        config.timeoutSeconds = kNever;
        if (rank.id == 2) config.device = epcclDeviceAuto;
        epcclComm_t comm = nullptr;
        REQUIRE_ERROR(epcclCommInitRank(&comm, 4, rank.newId(), rank.id, nullptr, &config), ncclRemoteError,
                      "rank 2 is gone");
      });
}

TEST_P(Departure, ADeathEndsAnAllocation) {
  run({.ranks = 3, .processes = true}, [](Rank& rank) {
    void* buffer = nullptr;
    REQUIRE_OK(epcclMemAlloc(rank.comm, &buffer, 4096));
    ignoreTimeOut(rank);
    if (rank.id == 2) dieLeavingAChild();
    REQUIRE_ERROR(epcclMemAlloc(rank.comm, &buffer, 4096), ncclRemoteError, "is gone");
  });
}

// Rank 1 finishes the call long after rank 0 has ended, from what rank 0 left in its ring.
TEST_P(Departure, ARankThatExitsAfterItsLastCallFailsNobody) {
  run({.ranks = 2, .processes = true, .splitTokens = 64, .splitRowBytes = 128}, [](Rank& rank) {
    Step step(rank, randomRouting({2, 6, 2}, {20}), {.flags = EPCCL_SPLIT});
    step.dispatch.run(step.plan);
    if (rank.id == 0) step.complete();
    rank.barrier();
    if (rank.id == 0) std::_Exit(EXIT_SUCCESS);
    rank.lag(kSeveralLooks);
    step.complete();
    rank.lag(kSeveralLooks);
    rank.wait();
    step.dispatch.check();
  });
}

// Rank 1's wait is for rank 2, which is slow, and for nothing that rank 0 has left undone.
TEST_P(Departure, AWaitForASlowRankOutlastsOneThatHasFinished) {
  run({.ranks = 3, .environment = {{"EPCCL_RING_BYTES", "4K"}}}, [](Rank& rank) {
    std::vector<reference::Batch> batches = makeBatches({3, 3, 1}, {0, 0, 30'000});
    std::ranges::fill(batches[2].ids, 1);
    Step step(rank, makeRouting({3, 3, 1}, batches), {.flags = EPCCL_SPLIT, .hidden = 8});
    step.dispatch.run(step.plan);
    if (rank.id == 0) {
      step.complete();
      REQUIRE_OK(epcclCommDestroy(std::exchange(rank.comm, nullptr)));
    }
    rank.barrier();
    if (rank.id == 0) return;
    if (rank.id == 2) rank.lag(kSeveralLooks);
    step.complete();
    rank.wait();
    step.dispatch.check();
  });
}

TEST_P(Departure, SurvivorsOfADestroyedRankMakeANewCommunicator) {
  run({.ranks = 3}, [](Rank& rank) {
    const RoutingPtr routing = randomRouting({3, 6, 2}, {20});
    Step step(rank, routing);
    ignoreTimeOut(rank);
    if (rank.id != 1) {
      rank.expectReport(ncclRemoteError, {"rank 1", "destroyed"}, [&] { step.dispatch.run(step.plan); });
    }
    REQUIRE_OK(epcclCommDestroy(std::exchange(rank.comm, nullptr)));
    REQUIRE_OK(epcclCommInitRank(&rank.comm, 3, rank.newId(), rank.id, nullptr, &rank.config));
    Step(rank, routing).runAndCheck();
  });
}

TEST_P(Departure, AnAbortReachesIdleRanks) {
  run({.ranks = 3}, [](Rank& rank) {
    if (rank.id == 2) REQUIRE_OK(epcclCommAbort(rank.comm));
    ncclResult_t error = ncclSuccess;
    for (; error == ncclSuccess; rank.lag(10)) REQUIRE_OK(epcclCommGetAsyncError(rank.comm, &error));
    REQUIRE_ERROR(error, ncclRemoteError, "rank 2 aborted");
  });
}

TEST_P(Departure, AnAbortOrAShorterTimeOutEndsAnAllocation) {
  for (const bool aborts : {true, false}) {
    run({.ranks = 2}, [&](Rank& rank) {
      ignoreTimeOut(rank);
      if (rank.id == 1) {
        const auto interrupter = std::async(std::launch::async, [&] {
          rank.lag(50);
          aborts ? epcclCommAbort(rank.comm) : epcclCommSetTimeout(rank.comm, 0.1);
        });
        void* buffer = nullptr;
        REQUIRE_ERROR(epcclMemAlloc(rank.comm, &buffer, 4096), ncclRemoteError,
                      aborts ? "aborted" : "waiting for rank 0");
      }
      rank.barrier();
    });
  }
}

TEST_P(Departure, AForkedChildCannotEndOrJoinItsParentsCommunicator) {
  run({.ranks = 1}, [](Rank& rank) {
    const auto allocate = [](epcclComm_t comm) {
      void* buffer = nullptr;
      return epcclMemAlloc(comm, &buffer, 0);
    };
    for (const auto call : {epcclCommDestroy, epcclCommAbort, +allocate}) {
      const pid_t child = fork();
      if (child == 0) std::_Exit(call(rank.comm));
      int status = 0;
      REQUIRE_EQ(waitpid(child, &status, 0), child);
      REQUIRE_EQ(WEXITSTATUS(status), ncclInvalidUsage);
    }
    Step(rank, randomRouting({1, 6, 2}, {20})).runAndCheck();
  });
}

// What has no name goes with the last process that holds it, however that ends.
TEST_P(Departure, NothingThatRanksShareHasAName) {
  run({.ranks = 2, .processes = true}, [](Rank& rank) {
    void* buffer = nullptr;
    REQUIRE_OK(epcclMemAlloc(rank.comm, &buffer, 4096));
    int shared = 0;
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
      if (line.find(" rw-s ") == std::string::npos) continue;
      rank.note(line);
      REQUIRE(line.find(" /memfd:") != std::string::npos);
      ++shared;
    }
    REQUIRE(shared >= 4);
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      std::error_code closedMeanwhile;
      const std::string target = std::filesystem::read_symlink(entry, closedMeanwhile);
      rank.note(target);
      REQUIRE(!target.starts_with("/dev/shm/") && !target.starts_with("/dev/mqueue/"));
    }
    rank.barrier();
  });
}

}  // namespace
}  // namespace epccl::test
