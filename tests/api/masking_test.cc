// Serving goes on without ranks that are masked, dead or too slow.
#include "support/masking.h"

#include <optional>

#include "support/all_to_all.h"
#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_SUITE(Masking);

using Mask = std::vector<int32_t>;

const World kThree{.ranks = 3, .masking = true};

RoutingPtr routingOfThree(epcclLayout_t layout = epcclRankMajor) {
  return randomRouting({3, 9, 3, layout}, {20, 7, 12});
}

void stepWithout(Rank& rank, int masked) {
  for (const epcclLayout_t layout : kLayouts) {
    rank.note(nameOf(layout));
    const unsigned split = layout == epcclMasked ? EPCCL_SPLIT : 0;
    Step(rank, without(*routingOfThree(layout), masked), {.flags = EPCCL_WEIGHTED | split},
         {.flags = EPCCL_WEIGHTED | EPCCL_WEIGHT_GRADS | split})
        .runAndCheck();
  }
}

void expectEviction(Rank& rank) {
  Step step(rank, routingOfThree(), {.flags = EPCCL_WEIGHTED},
            {.flags = EPCCL_WEIGHTED | EPCCL_WEIGHT_GRADS});
  rank.expectReport(ncclRemoteError, {"evicted"}, [&] { step.run(); });
}

TEST_P(Masking, TheMaskIsReadAndSetAndMayBeClearedUntilACallHasUsedIt) {
  run(kThree, [](Rank& rank) {
    REQUIRE(maskOf(rank) == Mask(3, 0));
    REQUIRE_OK(epcclCommSetMask(rank.comm, -1, 7, rank.stream));
    REQUIRE(maskOf(rank) == (Mask{rank.id != 0, rank.id != 1, rank.id != 2}));
    REQUIRE_OK(epcclCommSetMask(rank.comm, 1, 0, rank.stream));
    REQUIRE(maskOf(rank) == (Mask{rank.id != 0, 0, rank.id != 2}));
    REQUIRE_OK(epcclCommSetMask(rank.comm, -1, 0, rank.stream));
    Step(rank, routingOfThree()).runAndCheck();

    for (const int bad : {-2, 3})
      REQUIRE_ERROR(epcclCommSetMask(rank.comm, bad, 1, rank.stream), ncclInvalidArgument, "rank");
    REQUIRE_ERROR(epcclCommGetMask(rank.comm, nullptr, rank.stream), ncclInvalidArgument, "mask");
  });
  run({.ranks = 1}, [](Rank& rank) {
    REQUIRE_ERROR(epcclCommSetMask(rank.comm, 0, 1, rank.stream), ncclInvalidUsage, "config->masking");
    REQUIRE_ERROR(epcclCommGetMask(rank.comm, nullptr, rank.stream), ncclInvalidUsage, "config->masking");
  });
}

// Rank 1 makes its call before, during or after the others' calls without it.
TEST_P(Masking, AMaskedRankHarmsNobodyAndIsToldOfItsEviction) {
  for (const int late : {-1, 0, 1}) {
    run(kThree, [&](Rank& rank) {
      Step(rank, routingOfThree()).runAndCheck();
      rank.barrier();
      REQUIRE_OK(epcclCommSetMask(rank.comm, 1, 1, rank.stream));
      rank.barrier();  // or rank 1 may be evicted before it has set its mask
      if (rank.id != 1 && late < 0) rank.lag(50);
      if (rank.id != 1) stepWithout(rank, 1);
      if (late > 0) rank.barrier();
      if (rank.id == 1) return expectEviction(rank);

      REQUIRE_OK(epcclCommSetMask(rank.comm, 1, 0, rank.stream));
      REQUIRE_EQ(maskOf(rank)[1], 1);
      stepWithout(rank, 1);
      AllToAll exchange(rank, [](int from, int to) { return 100 + from + to; }, {.silentRank = 1});
      exchange.run();
      rank.wait();
      exchange.check();
    });
  }
}

// Rows for a masked rank need no credit, but the slots that they pass through may hold rows that the slow
// rank 1 has yet to read.
TEST_P(Masking, RowsForAMaskedRankNeverOverwriteUnreadOnes) {
  for (const char* ringBytes : {"1", "4K"}) {
    run({.ranks = 3, .environment = {{"EPCCL_RING_BYTES", ringBytes}}, .masking = true}, [](Rank& rank) {
      if (rank.id == 2) return;
      REQUIRE_OK(epcclCommSetMask(rank.comm, 2, 1, rank.stream));
      const reference::Shape shape{3, 3, 1};
      for (const int period : {2, 3, 50}) {
        std::vector<reference::Batch> batches = makeBatches(shape, {120, 0, 0});
        for (int token = 0; token < 120; ++token) batches[0].ids[token] = token % period == 0 ? 1 : 2;
        Step step(rank, without(*makeRouting(shape, batches), 2));
        if (rank.id == 1) rank.lag(50);
        step.runAndCheck();
      }
    });
  }
}

// The later ranks' rows keep their places, although nothing comes from rank 0 any more.
TEST_P(Masking, TokenWeightsFindTheirRowsWhenARankIsMaskedAfterTheDispatch) {
  run(kThree, [](Rank& rank) {
    // Rank 0 has no room, so its rows count as zero whether or not it is masked.
    const reference::Shape shape{3, 9, 3, epcclExpertMajor};
    const RoutingPtr routing = randomRouting(shape, {20}, 0, {0, 200, 200});
    const auto stepFor = [&](int64_t maxTokens) -> Step {
      return {rank,
              planShape(shape, maxTokens),
              routing,
              {.flags = EPCCL_DROP_OVERFLOW},
              {.flags = EPCCL_TOKEN_WEIGHTS}};
    };
    Step steps[] = {stepFor(20), stepFor(EPCCL_MAX_EXPERT_PLACES)};
    for (Step& step : steps) step.dispatch.run(step.plan);
    rank.wait();
    rank.barrier();
    if (rank.id == 0) return;
    REQUIRE_OK(epcclCommSetMask(rank.comm, 0, 1, rank.stream));
    for (Step& step : steps) {
      step.combine.run(step.plan);
      step.check();
    }
  });
}

TEST_P(Masking, ARankThatMissesTheTimeOutIsEvicted) {
  run({.ranks = 2, .masking = true}, [](Rank& rank) {
    const RoutingPtr routing = randomRouting({2, 8, 2}, {20});
    Step step(rank, rank.id == 0 ? without(*routing, 1) : routing);
    if (rank.id == 0) {
      REQUIRE_OK(epcclCommSetTimeout(rank.comm, 0.5));
      step.runAndCheck();
      REQUIRE(maskOf(rank) == (Mask{0, 1}));
    }
    rank.barrier();
    if (rank.id == 1)
      rank.expectReport(ncclRemoteError, {"evicted", "rank 0"}, [&] { step.dispatch.run(step.plan); });
  });
}

// On a GPU, the survivors replay a graph that they captured while all were there.
TEST_P(Masking, SurvivorsOfADeathGoOnAndCanStartAfresh) {
  run({.ranks = 3, .processes = true, .arenaBytes = 4 << 20, .masking = true}, [](Rank& rank) {
    const RoutingPtr routing = routingOfThree(epcclMasked);
    Step step(rank, routing);
    std::optional<Graph> graph;
    if (rank.onGpu) graph.emplace(rank.stream, [&] { step.run(); });
    const auto runAndCheck = [&] {
      graph ? graph->launch(rank.stream) : step.run();
      step.check();
    };
    REQUIRE_OK(epcclCommSetTimeout(rank.comm, kNever));
    runAndCheck();
    rank.barrier();
    const epcclUniqueId id = rank.newId();
    if (rank.id == 2) std::_Exit(EXIT_SUCCESS);
    for (uint64_t seed = 1; seed <= 5; ++seed) {
      step.load(without(*routing, 2), seed);
      runAndCheck();
      if (seed == 1) REQUIRE(maskOf(rank) == (Mask{0, 0, 1}));
    }

    setenv("EPCCL_HOSTID", "survivors", 1);  // it may list a node for each of three ranks
    epcclComm_t fresh = nullptr;
    REQUIRE_OK(epcclCommInitRank(&fresh, 2, id, rank.id, nullptr, &rank.config));
    REQUIRE_OK(epcclCommDestroy(fresh));
  });
}

TEST_P(Masking, ARankThatAbortsIsMaskedEvenByIdleOnes) {
  run(kThree, [](Rank& rank) {
    if (rank.id == 0) return REQUIRE_OK(epcclCommAbort(rank.comm));
    while (maskOf(rank)[0] == 0) rank.lag(10);
    stepWithout(rank, 0);
  });
}

// Rank 1 leaves with rows unsent. If rank 0 was too slow to see it in the call at all, nothing is amiss.
TEST_P(Masking, ACallThatLosesARankHalfwayIsFlaggedAndTheNextIsRight) {
  if (smallRun()) GTEST_SKIP() << "too many rows for a small run";
  run({.ranks = 2, .masking = true}, [](Rank& rank) {
    const RoutingPtr routing = randomRouting({2, 2, 2}, {10, 9000});
    Step step(rank, rank.id == 0 ? without(*routing, 1) : routing, {.flags = EPCCL_SPLIT, .hidden = 8},
              {.hidden = 8});
    Plan roomy(rank, planShape(*routing, rank.id));
    step.dispatch.run(roomy);
    rank.wait();
    rank.barrier();
    if (rank.id == 1) {
      rank.lag(200);
      return REQUIRE_OK(epcclCommAbort(rank.comm));
    }
    REQUIRE_OK(epcclComplete(roomy, rank.stream));
    rank.wait();
    if (!step.dispatch.flaggedIncomplete()) step.dispatch.check();
    step.dispatch.block().checkGuards();
    step.load(without(*routing, 1), 1);
    step.runAndCheck();
  });
}

// The same in a combine, whose sums and weight gradients must not silently lack what rank 1 never sent.
TEST_P(Masking, ACombineThatLosesARankHalfwayIsFlaggedAndTheNextIsRight) {
  run({.ranks = 2, .masking = true}, [](Rank& rank) {
    const RoutingPtr routing = randomRouting({2, 2, 2}, {4200, 0});  // more sums than a first half holds
    Step step(rank, rank.id == 0 ? without(*routing, 1) : routing, {.flags = EPCCL_WEIGHTED, .hidden = 8},
              {.flags = EPCCL_WEIGHT_GRADS | EPCCL_SPLIT, .hidden = 8});
    step.dispatch.run(step.plan);
    step.combine.run(step.plan);
    rank.wait();
    rank.barrier();
    if (rank.id == 1) {
      rank.lag(200);
      return REQUIRE_OK(epcclCommAbort(rank.comm));
    }
    step.complete();
    rank.wait();
    if (!step.combine.flaggedIncomplete()) step.combine.check();
    step.combine.block().checkGuards();
    step.load(without(*routing, 1), 1);
    step.runAndCheck();
  });
}

}  // namespace
}  // namespace epccl::test
