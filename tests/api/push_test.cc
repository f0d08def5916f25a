// Small batches, which ranks push into each other's inboxes. property_test.cc has the random ones.
#include <algorithm>

#include "support/masking.h"
#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_GPU_SUITE(Push);

// A call that asks for waiting times takes a slower way through the headers.
Step quickStep(Rank& rank, const RoutingPtr& routing, DispatchOptions dispatch = {},
               CombineOptions combine = {}, uint64_t seed = 0) {
  dispatch.omitted |= kOmitWaits;
  combine.omitOptionalOutputs = true;
  return {rank, routing, dispatch, combine, seed};
}

bool hasPushed(Rank& rank) { return std::string_view(rank.stats().kernel).starts_with("push_"); }

// Each step's rows are made of the tags that later steps will look for, and lie differently in the inbox. One
// rank is late with its rows but not with its header, so the others look before they have come.
TEST_P(Push, RowsMayHoldAnyBits) {
  run({.ranks = 2, .nodes = "1"}, [](Rank& rank) {
    for (int round = 0; round < 12; ++round) {
      const int64_t hidden = 8 * (1 + round * 83 % 250);
      const auto fill = [&](int64_t token, void* row) {
        const int nextTag = 0x8000 + (3 * round + 3) / 4 + static_cast<int>(token % 2);
        std::fill_n(static_cast<uint16_t*>(row), hidden, token == 4 ? 0xffff : token == 5 ? 0 : nextTag);
      };
      const RoutingPtr routing = randomRouting({2, 4, 3, kLayouts[round % 3]}, {6}, round);
      Step step =
          quickStep(rank, routing,
                    {.hidden = hidden, .makeRow = [&](int, int64_t token, void* row) { fill(token, row); }},
                    {.flags = EPCCL_SPLIT | EPCCL_TOKEN_WEIGHTS,
                     .hidden = hidden,
                     .makeRow = [&](const auto&, int, int64_t token, void* row) { fill(token % 4, row); }},
                    round);
      Dispatch route(rank, routing, {.routeOnly = true});
      route.run(step.plan);
      step.dispatch.in.flags |= EPCCL_REUSE_ROUTING;  // so the sums wait for the weights, in the second half
      step.dispatch.run(step.plan);
      REQUIRE(hasPushed(rank));
      step.combine.run(step.plan);
      if (rank.id == round % 2) rank.lag(20);
      step.complete();
      step.check();
    }
  });
}

// Rank 1 is done with each call before rank 0 completes it. And rank 0's inputs are gone by then.
TEST_P(Push, TheFirstHalfOfASplitCallSendsEverything) {
  run({.ranks = 2, .splitTokens = 20, .splitRowBytes = 4096, .nodes = "1"}, [](Rank& rank) {
    for (const epcclLayout_t layout : kLayouts) {
      for (const unsigned weights : {EPCCL_WEIGHTED, EPCCL_TOKEN_WEIGHTS}) {
        Step step = quickStep(rank, randomRouting({2, 8, 4, layout}, {20}),
                              {.flags = EPCCL_SPLIT | EPCCL_WEIGHTED, .hidden = 2048},
                              {.flags = EPCCL_SPLIT | weights, .hidden = 2048});
        const auto inHalves = [&](auto& call) {
          call.run(step.plan);
          rank.wait();
          if (rank.id == 0) call.block().poisonMemory();
          rank.barrier();
          for (const int turn : {1, 0}) {
            if (rank.id == turn) step.complete();
            rank.wait();
            rank.barrier();
          }
          if (rank.id == 1) call.check();
        };
        inHalves(step.dispatch);
        inHalves(step.combine);
      }
    }
  });
}

// The ranks complete in turn. Only one of them can push, but both batches are within the agreed capacity.
TEST_P(Push, ASecondHalfNeedsOnlyItsPeersFirstHalves) {
  run({.ranks = 2, .splitTokens = 300, .splitRowBytes = 16, .nodes = "1"}, [](Rank& rank) {
    Step step = quickStep(rank, randomRouting({2, 4, 2, epcclExpertMajor}, {300, 1}),
                          {.flags = EPCCL_SPLIT, .hidden = 8}, {.flags = EPCCL_SPLIT, .hidden = 8});
    for (const bool combines : {false, true}) {
      combines ? step.combine.run(step.plan) : step.dispatch.run(step.plan);
      REQUIRE_EQ(hasPushed(rank), rank.id == 1);
      for (const int turn : {0, 1}) {
        if (rank.id == turn) step.complete();
        rank.wait();
        rank.barrier();
      }
    }
    step.check();
  });
}

TEST_P(Push, RanksWithNoneOneAndThousandsOfTokensShareACall) {
  run({.ranks = 3}, [](Rank& rank) {
    for (int round = 0; round < 3; ++round) {
      std::vector<int64_t> tokens{0, 1, 4096};
      std::rotate(tokens.begin(), tokens.begin() + round, tokens.end());
      const unsigned split = round == 1 ? EPCCL_SPLIT : 0;
      const unsigned weights = round == 0 ? 0 : EPCCL_TOKEN_WEIGHTS;
      Step step = quickStep(rank, randomRouting({3, 6, 1 + round / 2, kLayouts[round]}, tokens, round),
                            {.flags = split, .hidden = 8}, {.flags = split | weights, .hidden = 8});
      step.runAndCheck();
      REQUIRE_EQ(hasPushed(rank), tokens[rank.id] <= 1 && rank.nodeCount() == 1);
      quickStep(rank, randomRouting({3, 6, 2}, {2}, round)).runAndCheck();
    }
  });
}

// All tokens go to one rank, whose inbox holds only some rows of this size from each source.
TEST_P(Push, ABatchThatOverflowsAnInboxIsStaged) {
  run({.ranks = 3, .nodes = "1"}, [](Rank& rank) {
    const reference::Shape shape{3, 3, 1, epcclExpertMajor};
    std::vector<reference::Batch> batches = makeBatches(shape, {24, 1, 0});
    std::ranges::fill(batches[0].ids, 2);
    quickStep(rank, makeRouting(shape, batches), {.hidden = 32768}, {.hidden = 32768}).runAndCheck();
    REQUIRE(hasPushed(rank));
  });
}

// The weights lead the rings: many records of them, through rings of one or a few.
TEST_P(Push, TokenWeightsOfAnyNumberReachTheirExperts) {
  for (const char* nodes : {"1", "3x1"}) {
    run({.ranks = 3,
         .environment = {{"EPCCL_RING_BYTES", "2K"}, {"EPCCL_LINK_RING_BYTES", "1"}},
         .nodes = nodes},
        [](Rank& rank) {
          for (const unsigned split : {0U, EPCCL_SPLIT}) {
            quickStep(rank,
                      randomRouting({3, 24, 24, split != 0 ? epcclRankMajor : epcclExpertMajor}, {120, 0, 3}),
                      {.hidden = 8}, {.flags = EPCCL_TOKEN_WEIGHTS | split, .hidden = 8})
                .runAndCheck();
          }
        });
  }
}

TEST_P(Push, RanksThatDisagreeOnACombineGetAnError) {
  run({.ranks = 2, .nodes = "1"}, [](Rank& rank) {
    Step step = quickStep(rank, randomRouting({2, 8, 2}, {5}), {}, {.hidden = rank.id == 0 ? 64 : 2048});
    step.dispatch.run(step.plan);
    rank.wait();
    rank.barrier();
    rank.expectReport(ncclInvalidUsage, {"hidden", "disagrees"}, [&] { step.combine.run(step.plan); });
    step.combine.block().checkGuards();
  });
}

// The rank that does something else sends no counts, and may be any of an odd number.
TEST_P(Push, ARankThatMakesAnotherCallIsNamed) {
  for (const int other : {0, 2}) {
    run({.ranks = 3, .nodes = "1"}, [&](Rank& rank) {
      Step step = quickStep(rank, randomRouting({3, 6, 2}, {5}));
      step.dispatch.run(step.plan);
      rank.wait();
      rank.barrier();
      rank.expectReport(ncclInvalidUsage, {"dispatch", "combine"}, [&] {
        rank.id == other ? step.combine.run(step.plan) : step.dispatch.run(step.plan);
      });
    });
  }
}

// Rank 1 sends the header of a combine, but never its sums.
TEST_P(Push, AWaitForRowsEnds) {
  for (const bool masking : {false, true}) {
    run({.ranks = 2, .nodes = "1", .masking = masking}, [&](Rank& rank) {
      const RoutingPtr routing = randomRouting({2, 2, 2}, {5});
      Step step(rank, routing, {}, {.flags = EPCCL_SPLIT | EPCCL_TOKEN_WEIGHTS});
      step.dispatch.run(step.plan);
      step.dispatch.in.flags |= EPCCL_REUSE_ROUTING;
      step.dispatch.run(step.plan);
      step.combine.run(step.plan);
      rank.wait();
      rank.barrier();
      if (rank.id == 0 && !masking) {
        REQUIRE_OK(epcclCommSetTimeout(rank.comm, 0.2));
        rank.expectReport(ncclRemoteError, {"rank 1", "combine"}, [&] { step.complete(); });
      } else if (rank.id == 0) {
        step.complete();
        rank.wait();
        quickStep(rank, without(*routing, 1)).runAndCheck();
      } else if (masking) {
        rank.lag(300);
        REQUIRE_OK(epcclCommAbort(rank.comm));
      }
      if (rank.id == 0) step.combine.block().checkGuards();
      rank.barrier();
      if (rank.id == 1 && !masking) REQUIRE_OK(epcclCommAbort(rank.comm));
    });
  }
}

TEST_P(Push, StepsGoOnWithoutAMaskedRank) {
  run({.ranks = 3, .nodes = "1", .masking = true}, [](Rank& rank) {
    if (rank.id == 1) return;
    REQUIRE_OK(epcclCommSetMask(rank.comm, 1, 1, rank.stream));
    for (int round = 0; round < 9; ++round) {
      const unsigned flags[] = {EPCCL_WEIGHTED, EPCCL_TOKEN_WEIGHTS, EPCCL_TOKEN_WEIGHTS | EPCCL_SPLIT};
      const RoutingPtr routing =
          randomRouting({3, 9, 3, kLayouts[round % 3]}, {round % 2 == 0 ? 3 : 20}, round);
      Step(rank, without(*routing, 1), {.flags = EPCCL_WEIGHTED}, {.flags = flags[round / 3]}).runAndCheck();
      quickStep(rank, without(*routing, 1), {.flags = EPCCL_WEIGHTED}, {.flags = flags[round / 3]})
          .runAndCheck();
      REQUIRE(hasPushed(rank));
    }
  });
}

// Rank 1 leaves with rows unsent, so the plan holds garbage for them. A graph would go on to combine all the
// same.
TEST_P(Push, ACombineSurvivesADispatchThatLostARankHalfway) {
  for (const char* pushTokens : {"256", "0"}) {
    run({.ranks = 2, .environment = {{"EPCCL_PUSH_TOKENS", pushTokens}}, .nodes = "1", .masking = true},
        [](Rank& rank) {
          const RoutingPtr routing = randomRouting({2, 2, 1, epcclExpertMajor}, {3, 4200});
          const reference::Batch& last = routing->batch(1);
          std::vector<reference::Batch> batches{routing->batch(0), last};
          for (int token = 0; token < last.tokens; ++token)
            batches[1].ids[token] = token < last.tokens - 5 ? 1 : 0;
          Step step = quickStep(rank, makeRouting(routing->shape(), batches),
                                {.flags = EPCCL_SPLIT, .hidden = 8}, {.hidden = 8});
          step.dispatch.run(step.plan);
          rank.wait();
          rank.barrier();
          if (rank.id == 1) {
            rank.lag(300);
            return REQUIRE_OK(epcclCommAbort(rank.comm));
          }
          step.complete();
          step.combine.run(step.plan);
          rank.wait();
          step.combine.block().checkGuards();
          REQUIRE(!step.combine.flaggedIncomplete());
        });
  }
}

// Only rank 2 stages, and only rank 0 has masked it. Rank 1 must not wait for rank 0 to stage.
TEST_P(Push, RanksThatJudgeAThirdDifferentlyEndAlike) {
  run({.ranks = 3, .nodes = "1", .masking = true}, [](Rank& rank) {
    const RoutingPtr routing = randomRouting({3, 9, 3}, {4, 4, 300});
    Step step = quickStep(rank, rank.id == 2 ? routing : without(*routing, 2), {.flags = EPCCL_SPLIT});
    if (rank.id == 0) REQUIRE_OK(epcclCommSetMask(rank.comm, 2, 1, rank.stream));
    step.dispatch.run(step.plan);
    rank.wait();
    rank.barrier();
    if (rank.id != 2) {
      step.complete();
      step.combine.run(step.plan);
      step.check();
      REQUIRE_EQ(maskOf(rank)[2], 1);
    }
    rank.barrier();
    if (rank.id == 2) REQUIRE_OK(epcclCommAbort(rank.comm));
  });
}

// Tags come round after 2^17 steps. The late rank's sums of the first round would then pass for the second's.
TEST_P(Push, ARowOfLongAgoIsNotTakenForANewOne) {
  constexpr int kPeriod = 1 << 17;
  constexpr int kStepsOfARound = 3;
  run({.ranks = 2, .nodes = "1"}, [](Rank& rank) {
    const RoutingPtr routing = randomRouting({2, 4, 2}, {8});
    Step step = quickStep(rank, routing, {.hidden = 2048},
                          {.flags = EPCCL_SPLIT | EPCCL_TOKEN_WEIGHTS, .hidden = 2048});
    Step idle = quickStep(rank, randomRouting({2, 4, 2}, {0}));
    for (const uint64_t seed : {1, 2}) {
      step.load(routing, seed);
      step.dispatch.in.flags = 0;
      step.dispatch.run(step.plan);
      step.dispatch.in.flags = EPCCL_REUSE_ROUTING;
      rank.wait();
      step.dispatch.load(routing, seed);
      step.dispatch.run(step.plan);
      step.combine.run(step.plan);
      if (rank.id == 1) rank.lag(50);
      step.complete();
      step.check();
      for (int done = kStepsOfARound; seed == 1 && done < kPeriod; ++done) {
        idle.dispatch.run(idle.plan);
        if (done % 256 == 0) rank.wait();
      }
    }
  });
}

}  // namespace
}  // namespace epccl::test
