// Awkward routings.
#include <algorithm>
#include <numeric>

#include "support/step.h"
#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_SUITE(Routing);

const DispatchOptions kWeightedDispatch{.flags = EPCCL_WEIGHTED};
const CombineOptions kWeightedCombine{.flags = EPCCL_WEIGHTED};

// Only the culprit is told; all ranks' outputs are right, and so is the next step.
void runReported(Step& step, const reference::Shape& shape, int culprit, Words words) {
  if (step.rank.id == culprit) {
    step.rank.expectReport(ncclInvalidArgument, words, [&] { step.run(); });
  } else {
    step.run();
  }
  step.check();
  step.plan.checkGuards();
  Step(step.rank, randomRouting(shape, {9})).runAndCheck();
}

TEST_P(Routing, IdleRanksPassNullPointers) {
  run({.ranks = ranksOr(4)}, inEveryLayout([](Rank& rank, const reference::Shape& shape) {
        Step(rank, randomRouting(shape, {0, 0, 0, 5}), kWeightedDispatch, kWeightedCombine).runAndCheck();
        Step(rank, randomRouting(shape, {0}), kWeightedDispatch, kWeightedCombine).runAndCheck();
      }));
}

TEST_P(Routing, UnequalCountsRotateOnOnePlan) {
  run({.ranks = ranksOr(4)}, inEveryLayout([](Rank& rank, const reference::Shape& shape) {
        std::vector<int64_t> tokens = {1, 63, 64, repeats(4097, 65)};
        const Plan plan(rank, planShape(shape, tokens.back()));
        for (int turn = 0; turn < 4; ++turn, std::rotate(tokens.begin(), tokens.begin() + 1, tokens.end())) {
          const RoutingPtr routing = randomRouting(shape, tokens, turn);
          Dispatch dispatch(rank, routing, {.hidden = 16}, turn);
          Combine combine(rank, routing, {.hidden = 16}, turn);
          dispatch.run(plan);
          combine.run(plan);
          rank.wait();
          dispatch.check();
          combine.check();
        }
      }));
}

TEST_P(Routing, DuplicatesCountAndUnroutedTokensGiveZero) {
  run({.ranks = ranksOr(3)}, inEveryLayout([](Rank& rank, const reference::Shape& shape) {
        auto batches = makeBatches(shape, {4});
        for (auto& batch : batches) batch.ids = {3, 3, 7, 3, -1, -1, -1, -1, 15, -1, 0, 15, 9, 9, 9, 9};
        Step step(rank, makeRouting(shape, batches), kWeightedDispatch,
                  {.flags = EPCCL_WEIGHTED | EPCCL_WEIGHT_GRADS});
        step.runAndCheck();
        REQUIRE_EQ(std::count(step.combine.result(1), step.combine.result(2), std::byte{0}), 128);
      }));
}

TEST_P(Routing, IdsOutOfRangeAreSkippedAndReported) {
  run({.ranks = ranksOr(3)}, inEveryLayout([](Rank& rank, const reference::Shape& shape) {
        for (const int64_t id : {int64_t{-2}, int64_t{16}, (int64_t{1} << 32) + 3, INT64_MIN}) {
          auto batches = makeBatches(shape, {40});
          batches[1].ids[37 * 4 + 2] = id;
          Step step(rank, makeRouting(shape, batches));
          runReported(step, shape, 1, {std::to_string(id), "ids[150]"});
        }
      }));
}

TEST_P(Routing, PlacesOutOfRangeAreSkippedAndReported) {
  run({.ranks = 2}, inEveryLayout([](Rank& rank, const reference::Shape& shape) {
        reference::Shape placed = shape;
        placed.placement.resize(16);
        std::iota(placed.placement.begin(), placed.placement.end(), 0);
        placed.placement[5] = 77;
        Step step(rank, randomRouting(placed, {40}));
        runReported(step, shape, rank.id, {"placement", "77"});
      }));
}

TEST_P(Routing, PaddingBeyondTheDeviceCountIsNeverRead) {
  run({.ranks = ranksOr(2)}, inEveryLayout([](Rank& rank, const reference::Shape& shape) {
        Step(rank, randomRouting(shape, {5, 0}), {.flags = EPCCL_WEIGHTED, .tokenRoom = 16},
             {.flags = EPCCL_WEIGHTED, .tokenRoom = 16})
            .runAndCheck();
      }));
}

TEST_P(Routing, ADeviceCountOutOfRangeSendsNothing) {
  run({.ranks = 2}, inEveryLayout([](Rank& rank, const reference::Shape& shape) {
        for (const int32_t count : {129, -1}) {
          Step step(rank, randomRouting(shape, {20, 0}), {.tokenRoom = 128}, {.tokenRoom = 128});
          if (rank.id == 1) step.dispatch.overwriteTokenCount(count);
          runReported(step, shape, 1, {"deviceTokens", std::to_string(count)});
        }
      }));
}

TEST_P(Routing, OverflowIsReportedOrDroppedOnRequest) {
  run({.ranks = 4}, inEveryLayout([](Rank& rank, const reference::Shape& shape) {
        auto batches = makeBatches(shape, {256});
        for (auto& batch : batches) {
          for (size_t slot = 0; slot < batch.ids.size(); ++slot) batch.ids[slot] = slot % 4 == 1 ? 9 : -1;
        }
        const RoutingPtr routing = makeRouting(shape, batches, {256});
        Step reported(rank, routing);
        runReported(reported, shape, 2, {"1024", "256"});
        Step(rank, routing, {.flags = EPCCL_DROP_OVERFLOW}, {.flags = EPCCL_WEIGHT_GRADS}).runAndCheck();
      }));
}

TEST_P(Routing, MorePairsThanThePlanHoldsOverrunNothing) {
  run({.ranks = ranksOr(2)}, inEveryLayout([](Rank& rank, const reference::Shape& shape) {
        const RoutingPtr routing = randomRouting(shape, {300});
        Step step(rank, planShape(shape, 300, rank.id == 1 ? 7 : 0), routing);
        if (rank.id == 1) {
          const std::string pairs = std::to_string(routing->arrivals(1).rankOffsets.back());
          rank.expectReport(ncclInvalidArgument, {"maxRecvTokens", pairs}, [&] { step.run(); });
        } else {
          step.run();
          rank.wait();
          step.dispatch.check();
        }
        step.plan.checkGuards();
        step.dispatch.block().checkGuards();
        step.combine.block().checkGuards();
        Step(rank, randomRouting(shape, {9})).runAndCheck();
      }));
}

TEST_P(Routing, TheWorstCapacityHoldsTheWorstRouting) {
  run({.ranks = ranksOr(3)}, inEveryLayout([](Rank& rank, const reference::Shape& shape) {
        const epcclShape_t planned = planShape(shape, 7);
        int64_t capacity = 0;
        REQUIRE_OK(epcclPlanGetSizes(rank.comm, &planned, nullptr, &capacity));
        auto batches = makeBatches(shape, {7});
        for (auto& batch : batches) {
          for (size_t slot = 0; slot < batch.ids.size(); ++slot)
            batch.ids[slot] = static_cast<int64_t>(slot % 4);
        }
        Step(rank, planned, makeRouting(shape, batches, {capacity})).runAndCheck();
      }));
}

TEST_P(Routing, APlanKeepsThePlacementThatItWasRoutedWith) {
  run({.ranks = ranksOr(3)}, inEveryLayout([](Rank& rank, reference::Shape shape) {
        const int64_t capacity = int64_t{140} * rank.ranks;
        shape.localExperts = 8;
        shape.placement.resize(16);
        std::iota(shape.placement.begin(), shape.placement.end(), 0);
        Step step(rank, planShape(shape, 30), randomRouting(shape, {30}, 0, {capacity}));
        const RoutingPtr before = randomRouting(shape, {30}, 1, {capacity});
        step.load(before, 1);
        step.runAndCheck();

        std::iota(shape.placement.rbegin(), shape.placement.rend(), 7);
        const RoutingPtr after = randomRouting(shape, {30}, 2, {capacity});
        step.load(after, 2);  // rewrites the table in place
        Dispatch again(rank, before, {.flags = EPCCL_REUSE_ROUTING}, 3);
        again.in.placement = step.dispatch.in.placement;
        again.run(step.plan);
        rank.wait();
        again.check();
        step.runAndCheck();
      }));
}

TEST_P(Routing, ResultsDependOnNeitherBatchNorSmBudget) {
  run({.ranks = ranksOr(8)}, inEveryLayout([](Rank& rank, const reference::Shape& shape) {
        CombineOptions combine{.flags = EPCCL_WEIGHTED, .hidden = 256};
        combine.makeRow = [&](const reference::Target& target, int source, int64_t token, void* row) {
          const int expert = shape.layout == epcclRankMajor ? -1 : target.localExpert;
          reference::expertRow(0, target.rank, expert, source, token, ncclBfloat16, 256, row);
        };
        Step alone(rank, randomRouting(shape, {1}), kWeightedDispatch, combine);
        alone.runAndCheck();
        combine.sms = std::min(1 + rank.id % 3, rank.config.sms);
        Step amongOthers(rank, randomRouting(shape, {repeats(128, 12)}),
                         {.flags = EPCCL_WEIGHTED, .sms = combine.sms}, combine);
        amongOthers.runAndCheck();
        REQUIRE(std::equal(alone.combine.result(0), alone.combine.result(1), amongOthers.combine.result(0)));
      }));
}

}  // namespace
}  // namespace epccl::test
