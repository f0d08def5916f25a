// The main paths, each adding one thing to the one before, so the first failure says where to look.
#include "support/all_to_all.h"
#include "support/step.h"
#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_SUITE(Smoke);

// Goes round each of the workspace's banks, with a check after every call.
void runSteps(Rank& rank, const reference::Shape& shape, int64_t tokens,
              const DispatchOptions& dispatchOptions, const CombineOptions& combineOptions) {
  for (int index = 0; index < 3; ++index) {
    rank.note(join({nameOf(shape.layout), ", step ", index}));
    Step step(rank, randomRouting(shape, {tokens}, index), dispatchOptions, combineOptions, index);
    step.dispatch.run(step.plan);
    rank.wait();
    step.dispatch.check();
    step.combine.run(step.plan);
    rank.wait();
    step.combine.check();
  }
}

TEST_P(Smoke, Routes) {
  run({.ranks = 2}, [](Rank& rank) {
    const RoutingPtr routing = randomRouting({2, 8, 2}, {5, 40});
    const Plan plan(rank, planShape(*routing, rank.id));
    Dispatch route(rank, routing, {.flags = EPCCL_HOST_COUNTS, .routeOnly = true});
    route.run(plan);
    rank.wait();
    route.check();
    route.checkHostCounts(plan);
  });
}

TEST_P(Smoke, OneRankOnOneSm) {
  run({.ranks = 1}, [](Rank& rank) { runSteps(rank, {1, 4, 2}, 8, {.sms = 1}, {.sms = 1}); });
}

TEST_P(Smoke, RankMajor) {
  run({.ranks = ranksOr(2)}, [](Rank& rank) {
    runSteps(rank, {rank.ranks, 8, 2}, 100, {.hidden = 1024}, {.hidden = 1024});
  });
}

TEST_P(Smoke, ExpertMajorWeighted) {
  run({.ranks = ranksOr(4)}, [](Rank& rank) {
    runSteps(rank,
             {.ranks = rank.ranks, .experts = 32, .topk = 4, .layout = epcclExpertMajor, .alignment = 8},
             repeats(128, 8), {.flags = EPCCL_WEIGHTED, .hidden = 7168},
             {.flags = EPCCL_WEIGHTED, .hidden = 7168});
  });
}

TEST_P(Smoke, MaskedFp8) {
  run({.ranks = ranksOr(4)}, [](Rank& rank) {
    runSteps(rank, {rank.ranks, 32, 8, epcclMasked}, repeats(32, 4),
             {.flags = EPCCL_WEIGHTED,
              .hidden = 7168,
              .quantize = epcclQuantizeFp8Per128,
              .columnMajorScales = true},
             {.flags = EPCCL_WEIGHTED, .hidden = 7168});
  });
}

TEST_P(Smoke, EightRanksThroughFullRings) {
  run({.ranks = 8, .environment = {{"EPCCL_RING_BYTES", "256K"}}}, [](Rank& rank) {
    runSteps(rank, {8, 256, 8}, repeats(256, 24), {.hidden = 2048}, {.hidden = 2048});
  });
}

TEST_P(Smoke, AllToAllv) {
  run({.ranks = ranksOr(2)}, [](Rank& rank) {
    AllToAll exchange(rank, [](int from, int to) { return 40'000 * (from % 2) + 1024 * (to % 8) + 16; });
    exchange.run();
    rank.wait();
    exchange.check();
  });
}

}  // namespace
}  // namespace epccl::test
