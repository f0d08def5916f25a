// A communicator gives its memory back: for a while, or to a process that has forked.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <optional>
#include <utility>

#include "support/masking.h"
#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_SUITE(Suspension);
EPCCL_SUITE(Forking);
EPCCL_CPU_SUITE(ShortOfMemory);

int sharedMappings() {
  std::ifstream maps("/proc/self/maps");
  int count = 0;
  for (std::string line; std::getline(maps, line);)
    count += line.find("/memfd:epccl") != std::string::npos ? 1 : 0;
  return count;
}

RoutingPtr routingOf(const Rank& rank) { return randomRouting({rank.ranks, 3 * rank.ranks, 3}, {20, 7, 12}); }

TEST_P(Suspension, MemoryGoesAndGraphsRoutingsAndCountersStay) {
  for (const bool masking : {false, true}) {
    run({.ranks = 3, .slowHost = true, .masking = masking}, [](Rank& rank) {
      Step step(rank, routingOf(rank));
      Step halfway(rank, routingOf(rank));
      std::optional<Graph> graph;
      rank.quietly([&] {
        if (rank.onGpu) graph.emplace(rank.stream, [&] { step.run(); });
      });
      for (uint64_t seed = 1; seed <= 2; ++seed) {
        halfway.load(routingOf(rank), seed);
        halfway.dispatch.run(halfway.plan);
        const uint64_t rows = rank.stats().peerRows;
        size_t freeBefore = 0;
        rank.quietly([&] { freeBefore = rank.onGpu ? freeGpuBytes() : 0; });
        for (int again = 0; again < 2; ++again) REQUIRE_OK(epcclCommSuspend(rank.comm, rank.stream));
        rank.quietly([&] {
          REQUIRE_EQ(sharedMappings(), 0);
          if (rank.onGpu) REQUIRE(freeGpuBytes() > freeBefore + (30 << 20));
        });

        void* memory = nullptr;
        REQUIRE_ERROR(epcclDispatch(step.plan, &step.dispatch.in, &step.dispatch.out, rank.stream),
                      ncclInvalidUsage, "epcclCommResume");
        REQUIRE_ERROR(epcclMemAlloc(rank.comm, &memory, 1), ncclInvalidUsage, "epcclCommResume");
        REQUIRE(rows > 0 && rank.stats().peerRows == rows);

        for (int again = 0; again < 2; ++again) REQUIRE_OK(epcclCommResume(rank.comm));
        REQUIRE_EQ(rank.stats().peerRows, rows);
        halfway.combine.run(halfway.plan);
        halfway.check();
        step.load(routingOf(rank), seed);
        graph ? graph->launch(rank.stream) : step.run();
        step.check();
      }
    });
  }
}

TEST_P(Suspension, AGraphLaunchedMeanwhileIsFlaggedAndAnOpenSplitCallRefused) {
  run({.ranks = 2, .slowHost = true}, [](Rank& rank) {
    Step split(rank, routingOf(rank), {.flags = EPCCL_SPLIT});
    split.dispatch.run(split.plan);
    REQUIRE_ERROR(epcclCommSuspend(rank.comm, rank.stream), ncclInvalidUsage, "epcclComplete");
    split.complete();
    if (!rank.onGpu) return;

    constexpr size_t kBytes = 2 << 20;
    void* memory = nullptr;
    rank.quietly([&] { REQUIRE_OK(epcclMemAlloc(rank.comm, &memory, kBytes)); });
    // For the kernels that push, the one-shot and the pipelined ones, and a zero-copy dispatch.
    for (const auto& [tokens, registered] : {std::pair{2, size_t{0}}, {300, 0}, {3000, 0}, {3000, kBytes}}) {
      const RoutingPtr routing = randomRouting({2, 6, 2}, {tokens});
      Step step(rank, routing, {.hidden = 8, .place = {static_cast<std::byte*>(memory), registered}},
                {.hidden = 8});
      step.dispatch.run(step.plan);
      const std::string_view kernel = rank.stats().kernel;
      REQUIRE_EQ(kernel == "zero_copy_dispatch", registered != 0 && rank.nodeCount() == 1);
      step.load(routing, 0);
      std::optional<Graph> graph;
      rank.quietly([&] { graph.emplace(rank.stream, [&] { step.run(); }); });
      REQUIRE_OK(epcclCommSuspend(rank.comm, rank.stream));
      graph->launch(rank.stream);
      rank.wait();
      REQUIRE(step.dispatch.flaggedIncomplete() && step.combine.flaggedIncomplete());
      REQUIRE_OK(epcclCommResume(rank.comm));
      ncclResult_t error = ncclSuccess;
      REQUIRE_OK(epcclCommGetAsyncError(rank.comm, &error));
      REQUIRE_ERROR(error, ncclInvalidUsage, "a graph was launched");
      step.load(routing, 1);
      graph->launch(rank.stream);
      step.check();
    }
  });
}

TEST_P(Suspension, WithMaskingARankThatGoesMeanwhileIsLeftOut) {
  run({.ranks = 3, .slowHost = true, .masking = true}, [](Rank& rank) {
    REQUIRE_OK(epcclCommSuspend(rank.comm, rank.stream));
    if (rank.id == 0) return REQUIRE_OK(epcclCommDestroy(std::exchange(rank.comm, nullptr)));
    REQUIRE_OK(epcclCommResume(rank.comm));
    REQUIRE(maskOf(rank) == (std::vector<int32_t>{1, 0, 0}));
    Step(rank, without(*routingOf(rank), 0)).runAndCheck();
  });
}

// The CPU engine's shared memory is a file.
void limitSharedMemory(bool limits) {
  rlimit limit{};
  REQUIRE(getrlimit(RLIMIT_FSIZE, &limit) == 0);
  limit.rlim_cur = limits ? 1 << 20 : limit.rlim_max;
  REQUIRE(setrlimit(RLIMIT_FSIZE, &limit) == 0);
}

TEST_P(ShortOfMemory, AResumptionIsRefusedAndCanBeRepeated) {
  run({.ranks = 2, .processes = true}, [](Rank& rank) {
    REQUIRE_OK(epcclCommSuspend(rank.comm, rank.stream));
    if (rank.id == 1) {
      limitSharedMemory(true);
      REQUIRE_ERROR(epcclCommResume(rank.comm), ncclSystemError, "cannot reserve", "stays suspended");
      limitSharedMemory(false);
    }
    REQUIRE_OK(epcclCommResume(rank.comm));
    Step(rank, routingOf(rank)).runAndCheck();
  });
}

// Rank 2 asks in, and rank 0 gets no new workspace. It goes, and rank 2 gets in at its second try.
TEST_P(ShortOfMemory, AnAdmissionCostsOnlyTheRankThatLacksIt) {
  run({.ranks = 3, .processes = true, .masking = true}, [](Rank& rank) {
    int changed = 0;
    if (rank.id != 2) REQUIRE_OK(epcclCommSetMask(rank.comm, 2, 1, rank.stream));
    REQUIRE_EQ(epcclCommAgree(rank.comm, nullptr, &changed, rank.stream),
               rank.id == 2 ? ncclRemoteError : ncclSuccess);
    limitSharedMemory(rank.id == 0);
    const ncclResult_t first = epcclCommAdmit(rank.comm, 60, nullptr, rank.stream);
    limitSharedMemory(false);
    REQUIRE_EQ(first == ncclSuccess, rank.id == 1);
    if (rank.id == 0) return REQUIRE_OK(epcclCommDestroy(std::exchange(rank.comm, nullptr)));
    for (std::vector<int32_t> mask(3, 1); mask[2] != 0;)
      REQUIRE_OK(epcclCommAdmit(rank.comm, rank.id == 2 ? 60 : 0, mask.data(), rank.stream));
    Step(rank, without(*routingOf(rank), 0)).runAndCheck();
  });
}

TEST_P(Forking, AChildIsRefusedAndKeepsNoMemoryAlive) {
  run({.ranks = 2, .processes = true}, [](Rank& rank) {
    Step step(rank, routingOf(rank));
    step.runAndCheck();
    size_t freeBefore = 0;
    rank.quietly([&] { freeBefore = rank.onGpu ? freeGpuBytes() : 0; });
    const pid_t child = fork();
    if (child == 0) {
      const bool isRefused =
          epcclDispatch(step.plan, &step.dispatch.in, &step.dispatch.out, nullptr) == ncclInvalidUsage &&
          epcclComplete(step.plan, nullptr) == ncclInvalidUsage &&
          epcclCommSetTimeout(rank.comm, 1) == ncclInvalidUsage &&
          epcclPlanDestroy(step.plan) == ncclInvalidUsage;
      const bool isClean = isRefused && sharedMappings() == 0;
      raise(SIGSTOP);
      _exit(isClean ? EXIT_SUCCESS : EXIT_FAILURE);
    }
    int status = -1;
    REQUIRE(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
    const auto finish = [&](void*) {
      kill(child, SIGCONT);
      waitpid(child, &status, 0);
    };
    std::unique_ptr<void, decltype(finish)> running(&status, finish);

    step.load(routingOf(rank), 1);
    step.runAndCheck();
    REQUIRE_OK(epcclCommSuspend(rank.comm, rank.stream));
    rank.quietly([&] {
      if (rank.onGpu) REQUIRE(freeGpuBytes() > freeBefore + (90 << 20));
    });
    REQUIRE_OK(epcclCommResume(rank.comm));
    running.reset();
    REQUIRE_EQ(status, 0);
  });
}

}  // namespace
}  // namespace epccl::test
