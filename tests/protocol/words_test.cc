// What words mean: signals across wrap-around, and FP8 scales.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "protocol/quantize.h"
#include "protocol/workspace.h"
#include "reference/workload.h"

namespace epccl {
namespace {

constexpr uint32_t kEdgeSteps[] = {0, 1, 15, 16, 0x7fffffff, 0x80000000, 0xfffffffd, 0xffffffff};
constexpr uint32_t kDeepestMailbox = 1U << kCellBits;

TEST(Signal, ReadyMatchesOnlyItsOwnStepAndItem) {
  reference::Random random(1);
  for (const uint32_t step : kEdgeSteps) {
    for (int trial = 0; trial < 500; ++trial) {
      const auto item =
          random.pick<uint32_t>({0, (1U << 20) - 1, 1U << 20, static_cast<uint32_t>(random.next())});
      const auto slot = static_cast<uint32_t>(random.between(0, kDeepestMailbox - 1));
      const uint64_t word = signalWord(step, readyValue(item, slot));
      ASSERT_TRUE(isReady(word, step, item));
      ASSERT_EQ(cellOf(word), slot);
      ASSERT_FALSE(isReady(word, step + kBanks, item));
      ASSERT_FALSE(isReady(word, step, item + random.between(1, kDeepestMailbox))) << "the entry's next item";
    }
  }
}

TEST(Signal, CreditCoversEarlierItemsOfItsOwnStep) {
  for (const uint32_t step : kEdgeSteps) {
    const uint64_t word = signalWord(step, 70000);
    EXPECT_TRUE(isCredited(word, step, 0));
    EXPECT_TRUE(isCredited(word, step, 70000));
    EXPECT_FALSE(isCredited(word, step, 70001));
    EXPECT_FALSE(isCredited(word, step + kBanks, 0));
    EXPECT_FALSE(isCredited(word, step - kBanks, 0));
  }
}

TEST(Scrubbing, SparesLiveWordsAndWritesNone) {
  for (const uint32_t step : kEdgeSteps) {
    for (uint32_t live = step - kBanks; live != step + kBanks + 1; ++live) {
      EXPECT_FALSE(isAncient(signalWord(live, 7), step));
      EXPECT_NE(stepOf(expiredWord(step)), live);
    }
    EXPECT_FALSE(isAncient(expiredWord(step), step));
  }
}

// A word is inspected once a sweep; twice that allows for the sweep that wrap-around cuts short.
TEST(Scrubbing, CatchesEveryWordBeforeItCouldMatchAgain) {
  for (int ranks = 1; ranks <= EPCCL_MAX_RANKS; ++ranks) {
    const uint32_t sweep = ceilDiv(WorkspaceMap::make({ranks, 1}).signalCount(), kScrubbedPerStep);
    for (const uint32_t written : kEdgeSteps) {
      const uint32_t firstAncient = written + (1U << 30) + 1;
      ASSERT_TRUE(isAncient(signalWord(written, 0), firstAncient));
      ASSERT_TRUE(isAncient(signalWord(written, 0), firstAncient + 2 * sweep)) << ranks << " ranks";
    }
  }
}

TEST(Fp8Scale, ClampsTheMagnitude) {
  EXPECT_EQ(fp8Scale(0.0F, epcclScaleFloat32).scale, 1e-4F / 448);
  EXPECT_EQ(fp8Scale(0.0F, epcclScaleFloat32).multiplier, 448 / 1e-4F);
  EXPECT_EQ(fp8Scale(std::numeric_limits<float>::infinity(), epcclScaleFloat32).scale, FLT_MAX / 448);
}

TEST(Fp8Scale, PowerOfTwoIsTheLeastThatHoldsTheGroup) {
  for (int exponent = -13; exponent <= 127; ++exponent) {
    for (const float mantissa : {1.0F, 1.7499F, 1.75F, 1.7501F, 1.9999F}) {
      const float largest = std::ldexp(mantissa, exponent);
      const Fp8Scale scale = fp8Scale(largest, epcclScalePackedUe8m0);
      ASSERT_EQ(scale.scale, std::ldexp(1.0F, scale.exponent - 127));
      ASSERT_EQ(scale.scale * scale.multiplier, 1.0F);
      ASSERT_LE(largest * scale.multiplier, 448.0F) << largest;
      ASSERT_GT(largest * scale.multiplier, 224.0F) << largest;
      ASSERT_EQ(fp8Scale(largest, epcclScalePowerOfTwo).scale, scale.scale);
    }
  }
}

}  // namespace
}  // namespace epccl
