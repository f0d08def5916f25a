// Where received rows go, and the counts that describe them.
#include "protocol/output_layout.h"

#include <gtest/gtest.h>

#include <vector>

#include "protocol/scale_layout.h"
#include "reference/workload.h"

namespace epccl {
namespace {

// Two sources and three experts, which get 2 + 1, 0 and 1 + 4 slots in 6 pairs.
class TwoSources : public testing::Test {
 protected:
  static constexpr int32_t kEarlier[] = {0, 0, 0, 2, 0, 1};
  static constexpr int32_t kTotals[] = {3, 0, 5};
  static constexpr int32_t kPairs = 6;

  void layOut(epcclLayout_t layout, int64_t capacity, Operation operation = Operation::kDispatch) {
    call.common.fields[kFieldOperation] = static_cast<uint32_t>(operation);
    call.plan = {.topk = 2,
                 .localExperts = 3,
                 .alignment = layout == epcclExpertMajor ? 4 : 1,
                 .layout = layout,
                 .maxRecvTokens = kPairs};
    call.out.capacity = capacity;
    for (int expert = 0; expert < 3; ++expert)
      starts[expert + 1] = starts[expert] + rules.extentOf(kTotals[expert]);
  }

  // Of the second source's slots for the last expert, which come in pairs 2 to 5.
  std::vector<int32_t> rows() const {
    std::vector<int32_t> rows(4);
    for (int index = 0; index < 4; ++index)
      rows[index] = rules.rowOf(1, 2 + index, {makeTarget(0, 2), index}, kEarlier, starts);
    return rows;
  }
  std::vector<int32_t> offsets() const {
    std::vector<int32_t> offsets(4);
    for (int expert = 0; expert <= 3; ++expert) offsets[expert] = rules.expertOffset(expert, starts);
    return offsets;
  }
  std::vector<int32_t> counts() const {
    std::vector<int32_t> counts(3);
    for (int expert = 0; expert < 3; ++expert)
      counts[expert] = rules.expertCount(expert, kTotals[expert], starts);
    return counts;
  }
  int64_t demand() const { return rules.demand(kPairs, 5, starts); }

  DispatchCall call{};
  OutputRules rules{call};
  int64_t starts[4] = {};
};

TEST_F(TwoSources, RankMajorCountsIgnoreTheCapacity) {
  layOut(epcclRankMajor, 4);
  EXPECT_EQ(rows(), (std::vector{2, 3, kDropped, kDropped}));
  EXPECT_EQ(offsets(), (std::vector{0, 3, 3, 8}));
  EXPECT_EQ(counts(), (std::vector{3, 0, 5}));
  EXPECT_EQ(demand(), kPairs);
  EXPECT_EQ(rules.keptTokens(kPairs), 4);
}

TEST_F(TwoSources, ExpertMajorCountsCoverTheRowsThatFit) {
  layOut(epcclExpertMajor, 7);
  EXPECT_EQ(rows(), (std::vector{5, 6, kDropped, kDropped}));
  EXPECT_EQ(offsets(), (std::vector{0, 4, 4, 7}));
  EXPECT_EQ(counts(), (std::vector{3, 0, 3}));
  EXPECT_EQ(demand(), 12);
}

TEST_F(TwoSources, MaskedGivesEachExpertTheCapacity) {
  layOut(epcclMasked, 4);
  EXPECT_EQ(rows(), (std::vector{9, 10, 11, kDropped}));
  EXPECT_EQ(offsets(), (std::vector{0, 4, 8, 12}));
  EXPECT_EQ(counts(), (std::vector{3, 0, 4}));
  EXPECT_EQ(demand(), 5);
}

TEST_F(TwoSources, ARouteCountsEverything) {
  layOut(epcclExpertMajor, 0, Operation::kRoute);
  EXPECT_EQ(offsets(), (std::vector{0, 4, 4, 12}));
  EXPECT_EQ(counts(), (std::vector{3, 0, 5}));
}

TEST_F(TwoSources, ScalesLieByRowOrByColumn) {
  call.scaleCount = 3;
  const auto lastScaleOfRowNine = [&] {
    return ScaleLayout(call).firstOf(9, 2) + 2 * ScaleLayout(call).stride();
  };
  layOut(epcclMasked, 4);
  EXPECT_EQ(lastScaleOfRowNine(), 9 * 3 + 2);
  call.out.scalePitch = 16;
  EXPECT_EQ(lastScaleOfRowNine(), (2 * 3 + 2) * 16 + 1);
  layOut(epcclExpertMajor, 12);
  EXPECT_EQ(lastScaleOfRowNine(), 2 * 16 + 9);
}

TEST_F(TwoSources, OnlyAnOverflowOfTheOutputCanBeWaived) {
  layOut(epcclExpertMajor, 12);
  EXPECT_FALSE(rules.overflow(12, kPairs).found());
  EXPECT_EQ(rules.overflow(13, kPairs + 1).kind, FaultKind::kOverflow);
  call.in.flags = EPCCL_DROP_OVERFLOW;
  EXPECT_FALSE(rules.overflow(13, kPairs).found());
  EXPECT_EQ(rules.overflow(13, kPairs + 1).kind, FaultKind::kPlanOverflow);
  EXPECT_EQ(rules.keptTokens(kPairs + 1), kPairs);
}

TEST(WorstCapacity, HoldsAnyRoutingOfDistinctExperts) {
  for (int seed = 0; seed < 2000; ++seed) {
    reference::Random random(seed);
    const int64_t pairs = random.between(0, 12);
    const auto topk = static_cast<int>(random.between(1, 6));
    const auto experts = static_cast<int>(random.between(1, 8));
    const int alignment = random.pick({1, 3, 4, 128});
    std::vector<int64_t> totals(experts);
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const int64_t first = random.between(0, experts - 1);
      for (int slot = 0; slot < min(topk, experts); ++slot) ++totals[(first + slot) % experts];
    }
    int64_t demand = 0;
    for (const int64_t total : totals) demand += roundUp<int64_t>(total, alignment);
    ASSERT_LE(demand, worstCapacityOf(epcclExpertMajor, pairs, topk, experts, alignment)) << "seed " << seed;
  }
}

TEST(WorstCapacity, PadsOnlyTheExpertsThatCanHaveRows) {
  EXPECT_EQ(worstCapacityOf(epcclExpertMajor, 4, 2, 32, 128), 8 * 128);
  EXPECT_EQ(worstCapacityOf(epcclMasked, 4, 2, 32, 1), 4);
}

}  // namespace
}  // namespace epccl
