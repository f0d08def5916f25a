// From expert ids to ranks and their local experts.
#include "protocol/placement.h"

#include <gtest/gtest.h>

#include <tuple>

#include "reference/workload.h"

namespace epccl {
namespace {

using reference::Random;

auto partsOf(const FoundFault& fault) { return std::tuple(fault.kind, fault.a, fault.b); }

TEST(Placement, EvenPlacementFillsRanksInOrder) {
  for (int seed = 0; seed < 500; ++seed) {
    Random random(seed);
    const auto ranks = static_cast<int>(random.between(1, random.pick({8, EPCCL_MAX_RANKS})));
    const auto experts = static_cast<int>(random.between(1, random.pick({8, 256, EPCCL_MAX_EXPERTS})));
    const auto placement = Placement<uint32_t>::make(experts, ceilDiv(experts, ranks), ranks);
    FoundFault fault;
    int expert = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      const int held = experts / ranks + (rank < experts % ranks ? 1 : 0);
      ASSERT_EQ(std::pair(placement.firstExpertOf(rank), placement.expertsOf(rank)), std::pair(expert, held));
      for (int local = 0; local < held; ++local) {
        const int32_t target = placement.targetOf(expert++, 0, nullptr, fault);
        ASSERT_EQ(std::pair(rankOf(target), localExpertOf(target)), std::pair(rank, local))
            << experts << " experts on " << ranks << " ranks";
      }
    }
    ASSERT_FALSE(fault.found());
  }
}

TEST(Placement, TargetsHoldTheLargestRankAndExpert) {
  const int32_t target = makeTarget(EPCCL_MAX_RANKS - 1, EPCCL_MAX_EXPERT_PLACES - 1);
  EXPECT_EQ(rankOf(target), EPCCL_MAX_RANKS - 1);
  EXPECT_EQ(localExpertOf(target), EPCCL_MAX_EXPERT_PLACES - 1);
  EXPECT_EQ(rankOf(kUnrouted), -1);
}

TEST(Placement, HashNoticesAMovedExpertAndASwap) {
  Random random(2);
  for (int trial = 0; trial < 20000; ++trial) {
    const auto first = static_cast<int>(random.between(0, EPCCL_MAX_EXPERTS - 2));
    const auto second = static_cast<int>(random.between(first + 1, EPCCL_MAX_EXPERTS - 1));
    const auto here = static_cast<int32_t>(random.between(0, EPCCL_MAX_EXPERT_PLACES - 2));
    const auto there = static_cast<int32_t>(random.between(here + 1, EPCCL_MAX_EXPERT_PLACES - 1));
    ASSERT_NE(placementHash(first, here), placementHash(first, there));
    ASSERT_NE(placementHash(first, here) + placementHash(second, there),
              placementHash(first, there) + placementHash(second, here));
  }
}

TEST(Placement, ATableGivesThePlaceAndABadEntryNamesItsExpert) {
  const auto placement = Placement<uint32_t>::make(4, 3, 2);
  const int32_t table[] = {5, 0, 6, -1};
  FoundFault none;
  EXPECT_EQ(placement.targetOf(0, 9, table, none), makeTarget(1, 2));
  EXPECT_EQ(placeOfTarget(makeTarget(1, 2), 3), 5);
  EXPECT_EQ(placement.targetOf(1, 9, table, none), makeTarget(0, 0));
  EXPECT_EQ(placement.targetOf(kUnrouted, 9, table, none), kUnrouted);
  EXPECT_FALSE(none.found());
  for (const int expert : {2, 3}) {
    FoundFault fault;
    EXPECT_EQ(placement.targetOf(expert, 9, table, fault), kUnrouted);
    EXPECT_EQ(partsOf(fault), partsOf({FaultKind::kBadPlacement, table[expert], expert}));
  }
}

TEST(Placement, TheFirstBadIdIsTheOneReported) {
  const auto placement = Placement<uint32_t>::make(4, 2, 2);
  for (const int64_t id : {int64_t{-2}, int64_t{4}, int64_t{1} << 32, INT64_MIN}) {
    FoundFault fault;
    EXPECT_EQ(placement.targetOf(id, 7, nullptr, fault), kUnrouted);
    EXPECT_EQ(placement.targetOf(99, 8, nullptr, fault), kUnrouted);
    EXPECT_EQ(partsOf(fault), partsOf({FaultKind::kBadId, id, 7}));
  }
}

TEST(Placement, ACountInMemoryIsUsedOnlyWithinItsBound) {
  for (const int32_t count : {-1, 0, 5, 6}) {
    FoundFault fault;
    const bool isBad = count < 0 || count > 5;
    EXPECT_EQ(tokensToRoute({.tokens = 5, .deviceTokens = &count}, fault), isBad ? 0 : count);
    EXPECT_EQ(partsOf(fault),
              partsOf(isBad ? FoundFault{FaultKind::kBadTokenCount, count, 5} : FoundFault{}));
  }
}

}  // namespace
}  // namespace epccl
