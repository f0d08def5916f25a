// Random steps over everything that a caller can vary, against the reference.
//
//   EPCCL_TEST_SEED=n    the first case's seed; a failure prints its own
//   EPCCL_TEST_CASES=n   cases in each test
#include <optional>

#include "support/random_step.h"
#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_SUITE(Property);
EPCCL_GPU_SUITE(Decode);
EPCCL_GPU_SUITE(ZeroCopySteps);

constexpr int64_t kRegisteredBytes = 8 << 20;

// Bounds the slots of all ranks times the hidden size.
int64_t elementBudget() { return repeats(1 << 20, 1 << 17); }

// Tells whether its dispatch was seen to be zero-copy.
bool runRandomStep(Rank& rank, uint64_t seed, std::byte* registered, StepKind kind) {
  const RandomStep drawn = drawStep(rank, seed, elementBudget(), {registered, kRegisteredBytes}, kind);
  const auto& [shape, unbounded, routing, routeFirst, routeOptions, dispatch, combine] = drawn;
  const reference::Arrivals& arrivals = routing->arrivals(rank.id);
  rank.note(join({"EPCCL_TEST_SEED=", seed, rank.nodes.direct ? ", direct" : "",
                  describe(*routing, rank.id, dispatch, combine)}));

  Step step(rank, shape, routing, dispatch, combine, seed);
  std::optional<Dispatch> route;
  if (routeFirst) route.emplace(rank, unbounded, routeOptions).run(step.plan);
  bool wasZeroCopy = false;
  if (arrivals.demand > arrivals.capacity && (dispatch.flags & EPCCL_DROP_OVERFLOW) == 0) {
    rank.expectReport(ncclInvalidArgument, {std::to_string(arrivals.demand)}, [&] { step.run(); });
  } else if (kind == StepKind::kZeroCopy) {
    step.dispatch.run(step.plan);
    wasZeroCopy = std::string_view(rank.stats().kernel) == "zero_copy_dispatch";
    step.combine.run(step.plan);
    if ((combine.flags & EPCCL_SPLIT) != 0) step.complete();
  } else {
    step.run();
  }
  if ((dispatch.flags & EPCCL_HOST_COUNTS) != 0) step.dispatch.checkHostCounts(step.plan);
  rank.wait();
  if (routeFirst) route->check();
  step.check();
  step.plan.checkGuards();
  return wasZeroCopy;
}

std::function<void(Rank&)> randomCases(int64_t firstSeed, int cases, StepKind kind = StepKind::kAny) {
  return [=](Rank& rank) {
    void* registered = nullptr;
    rank.quietly([&] { REQUIRE_OK(epcclMemAlloc(rank.comm, &registered, kRegisteredBytes)); });
    const int64_t first = environmentNumber("EPCCL_TEST_SEED", firstSeed);
    const int64_t count = environmentNumber("EPCCL_TEST_CASES", repeats(cases, cases / 8));
    const bool direct = rank.nodes.direct;
    int64_t zeroCopies = 0;
    for (int64_t seed = first; seed < first + count; ++seed) {
      rank.nodes.direct = direct || seed % 3 == 2;  // the two routings share the rings
      zeroCopies += runRandomStep(rank, seed, static_cast<std::byte*>(registered), kind) ? 1 : 0;
      if (seed % 4 == 0) runRandomAllToAll(rank, seed, elementBudget());
    }
    if (kind == StepKind::kZeroCopy && rank.onGpu && rank.nodeCount() == 1)
      REQUIRE(rank.sumOverRanks(zeroCopies) >= count / 4);
  };
}

TEST_P(Property, OneRank) { run({.ranks = 1}, randomCases(1000, 50)); }
TEST_P(Property, TwoRanks) { run({.ranks = 2}, randomCases(2000, 120)); }
TEST_P(Property, WithRoomForSplitCalls) {
  const int ranks = ranksOr(6);
  const int tokens = std::min(128, 8192 / (ranks * ranks));  // the room of all ranks grows with that square
  run({.ranks = ranks, .splitTokens = tokens, .splitRowBytes = 16384}, randomCases(3000, 80));
}
TEST_P(Property, DefaultSettings) { run({.ranks = ranksOr(8)}, randomCases(4000, 80)); }

// More ranks than a warp has lanes.
TEST_P(Property, ThirtyFiveRanks) {
  run({.ranks = 35, .arenaBytes = smallRun() ? 8U << 20 : 32U << 20}, randomCases(9000, 24));
}

TEST_P(Property, RingsOfOneRecord) {
  run({.ranks = ranksOr(3), .environment = {{"EPCCL_RING_BYTES", "1"}}}, randomCases(5000, 64));
}

TEST_P(Property, SmallRings) {
  run({.ranks = ranksOr(4), .environment = {{"EPCCL_RING_BYTES", "96K"}}}, randomCases(6000, 80));
}

TEST_P(Property, WithoutOneShotKernels) {
  if (GetParam() != epcclDeviceCuda) GTEST_SKIP() << "only the GPU has them";
  run({.ranks = ranksOr(4), .environment = {{"EPCCL_PHASED_KERNELS", "0"}}}, randomCases(7500, 60));
}

TEST_P(Property, WithoutTma) {
  run({.ranks = ranksOr(4), .environment = {{"EPCCL_BULK_COPY", "0"}, {"EPCCL_RING_BYTES", "256K"}}},
      randomCases(7000, 80));
}

// A random step seldom has no option at all, which has kernels of its own.
TEST_P(Property, WithoutTmaOrAnyOption) {
  run({.ranks = ranksOr(3), .environment = {{"EPCCL_BULK_COPY", "0"}, {"EPCCL_RING_BYTES", "16K"}}},
      [](Rank& rank) {
        Step(rank, randomRouting({rank.ranks, 4 * rank.ranks, 3, epcclExpertMajor}, {90, 71})).runAndCheck();
      });
}

TEST_P(Property, StepNumbersWrapAround) {
  for (const char* firstStep : {"4294967293", "4294967290", "2147483645"}) {
    run({.ranks = ranksOr(3), .environment = {{"EPCCL_FIRST_STEP", firstStep}, {"EPCCL_RING_BYTES", "64K"}}},
        randomCases(8000, 24));
  }
}

// ---- Registered outputs, which the cases above seldom have beside a large batch.

TEST_P(ZeroCopySteps, OfAnySize) {
  run({.ranks = ranksOr(4), .environment = {{"EPCCL_PHASED_KERNELS", "0"}}},
      randomCases(15000, 200, StepKind::kZeroCopy));
}

TEST_P(ZeroCopySteps, BesideRanksThatPushOrStage) {
  run({.ranks = ranksOr(3), .environment = {{"EPCCL_RING_BYTES", "8K"}}},
      randomCases(16000, 160, StepKind::kZeroCopy));
}

// ---- The kernels for small batches, which the cases above seldom get on all ranks at once.

std::function<void(Rank&)> decodeCases(int64_t firstSeed, int cases) {
  return randomCases(firstSeed, cases, StepKind::kDecode);
}

TEST_P(Decode, Pushed) { run({.ranks = ranksOr(4)}, decodeCases(10000, 240)); }
TEST_P(Decode, WithMaskingOn) { run({.ranks = ranksOr(3), .masking = true}, decodeCases(11000, 120)); }

TEST_P(Decode, Staged) {
  run({.ranks = ranksOr(3), .environment = {{"EPCCL_PUSH_TOKENS", "0"}}}, decodeCases(12000, 120));
}

TEST_P(Decode, SomeRanksPushAndRingsAreSmall) {
  for (const bool masking : {false, true}) {
    run({.ranks = ranksOr(3),
         .environment = {{"EPCCL_PUSH_TOKENS", "3"}, {"EPCCL_RING_BYTES", "32K"}},
         .masking = masking},
        decodeCases(13000 + 500 * masking, 120));
  }
}

TEST_P(Decode, WithoutTmaAndAcrossTheWrapOfTags) {
  run({.ranks = ranksOr(3),
       .environment = {{"EPCCL_BULK_COPY", "0"},
                       {"EPCCL_PUSH_TOKENS", "8"},
                       {"EPCCL_FIRST_STEP", "4294967280"}}},
      decodeCases(14000, 120));
}

}  // namespace
}  // namespace epccl::test
