// The judge is itself judged: by examples worked from the header, and by CUDA's own conversions.
#include <cuda_fp8.h>
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <set>

#include "reference/arithmetic.h"
#include "reference/numbers.h"
#include "reference/quantizing.h"
#include "reference/workload.h"

namespace epccl::reference {
namespace {

using Ints = std::vector<int32_t>;

// Two ranks with two experts each.
Routing example(epcclLayout_t layout, const std::vector<int64_t>& capacities = {}) {
  return {{.ranks = 2, .experts = 4, .topk = 2, .layout = layout, .alignment = 2},
          {{3, {0, 1, 3, 0, -1, 2}, {1, 2, 3, 4, 5, 6}}, {1, {0, 4}, {7, 8}}},
          capacities};
}

// 10 * source + token for each row, and -1 for a gap.
Ints origins(const Arrivals& arrivals) {
  Ints result;
  for (const Row& row : arrivals.rows) result.push_back(row.source < 0 ? -1 : 10 * row.source + row.token);
  return result;
}

TEST(Reference, LaysOutAWorkedExample) {
  const Arrivals byRank = example(epcclRankMajor).arrivals(0);
  EXPECT_EQ(origins(byRank), (Ints{0, 1, 10}));
  EXPECT_EQ(byRank.rankOffsets, (Ints{0, 2, 3}));
  EXPECT_EQ(byRank.expertOffsets, (Ints{0, 3, 4}));

  const Arrivals byExpert = example(epcclExpertMajor).arrivals(0);
  EXPECT_EQ(origins(byExpert), (Ints{0, 1, 10, -1, 0, -1}));
  EXPECT_EQ(byExpert.expertOffsets, (Ints{0, 4, 6}));

  const Arrivals masked = example(epcclMasked, {2, 2}).arrivals(0);
  EXPECT_EQ(origins(masked), (Ints{0, 1, 0}));
  EXPECT_EQ(masked.expertCounts, (Ints{2, 1}));
  EXPECT_EQ(masked.demand, 3);
}

TEST(Reference, CombinesAWorkedExample) {
  const float rows[] = {1, 10, 100, 1000, 10000};
  const Combine combine{ncclFloat32, 1, true, [&](const Target& target) { return &rows[target.row]; }};
  float sum = 0;
  combineToken(example(epcclExpertMajor), combine, 0, 0, &sum);
  EXPECT_EQ(sum, 1 * 1 + 2 * 10000);
  combineToken(example(epcclRankMajor), combine, 0, 0, &sum, &rows[2]);
  EXPECT_EQ(sum, 100 + (1 + 2) * 1);
  combineToken(example(epcclRankMajor, {0, 0}), combine, 0, 0, &sum);
  EXPECT_EQ(std::bit_cast<uint32_t>(sum), 0U);
}

// BF16 holds 8 bits, so 256 + 1 rounds back to 256 wherever it is rounded by itself.
TEST(Reference, RoundsOnceMoreForEachRelayedNode) {
  const Routing routing({.ranks = 4, .experts = 4, .topk = 3}, {{1, {3, 1, 2}, {1, 1, 1}}, {}, {}, {}});
  const float values[] = {0, 1, 256, 1};
  uint16_t rows[4];
  fromFloats(values, ncclBfloat16, rows);
  const auto sum = [&](const Nodes& nodes, std::span<const float> weights = {}) {
    const auto row = [&](const Target& target) { return &rows[target.rank]; };
    uint16_t result = 0;
    combineToken(routing, {ncclBfloat16, 1, true, row, nodes, weights}, 0, 0, &result);
    return std::bit_cast<float>(uint32_t{result} << 16);
  };
  EXPECT_EQ(sum({}), 258);
  EXPECT_EQ(sum({}, std::vector<float>{2, 3, 0.5}), 133);
  EXPECT_EQ(sum({{0, 0, 1, 1}}), 256);
  EXPECT_EQ(sum({{0, 0, 1, 1}, true}), 258);
  EXPECT_EQ(sum({{0, 1, 0, 1}}), 258);
  EXPECT_EQ(routing.netRows({}), 0);
  EXPECT_EQ(routing.netRows({{0, 0, 1, 1}}), 1);
  EXPECT_EQ(routing.netRows({{0, 0, 1, 1}, true}), 2);
  EXPECT_EQ(routing.netRows({{0, 1, 2, 2}}), 2);
}

TEST(Reference, ConvertsAsCudaDoes) {
  std::vector<float> values;
  for (uint32_t high = 0; high < 1U << 16; ++high) {
    for (const uint32_t low : {0x0U, 0x1U, 0x1000U, 0x3000U, 0x8000U, 0xefffU}) {
      const auto value = std::bit_cast<float>(high << 16 | low);
      if (!std::isnan(value)) values.push_back(value);
    }
  }
  std::vector<uint16_t> halves(values.size());
  std::vector<uint16_t> brains(values.size());
  std::vector<uint8_t> bytes(values.size());
  std::vector<float> back(values.size());
  fromFloats(values, ncclFloat16, halves.data());
  fromFloats(values, ncclBfloat16, brains.data());
  toFp8(values, bytes.data());
  toFloats(halves.data(), ncclFloat16, back);
  for (size_t i = 0; i < values.size(); ++i) {
    ASSERT_EQ(halves[i], __half_raw(__float2half_rn(values[i])).x) << values[i];
    ASSERT_EQ(back[i], __half2float(__float2half_rn(values[i]))) << values[i];
    ASSERT_EQ(brains[i], __nv_bfloat16_raw(__float2bfloat16_rn(values[i])).x) << values[i];
    ASSERT_EQ(bytes[i], __nv_cvt_float_to_fp8(values[i], __NV_SATFINITE, __NV_E4M3)) << values[i];
  }
}

TEST(Reference, QuantizesAWorkedExample) {
  const float row[] = {-672, 3, NAN};
  uint8_t codes[3];
  uint32_t scale = 0;
  quantizeRow(row, ncclFloat32, 3, {epcclQuantizeFp8Per128}, codes, &scale);
  EXPECT_EQ(std::bit_cast<float>(scale), 1.5F);
  EXPECT_EQ(fromFp8(codes[0]), -448);
  EXPECT_EQ(fromFp8(codes[1]), 2);
  EXPECT_EQ(codes[2], 0x7f);
  quantizeRow(row, ncclFloat32, 3, {epcclQuantizeFp8PerToken, epcclScalePackedUe8m0}, codes, &scale);
  EXPECT_EQ(scale, 128U);
  EXPECT_EQ(fromFp8(codes[1]), 1.5F);
}

TEST(Reference, RoutersChooseDistinctExperts) {
  for (const auto distribution : {Distribution::kUniform, Distribution::kSkewed, Distribution::kGrouped}) {
    const Batch batch = makeBatch(1, 0, 200, 32, 8, distribution);
    for (auto ids = batch.ids.begin(); ids != batch.ids.end(); ids += 8) {
      ASSERT_EQ(std::set(ids, ids + 8).size(), 8U);
    }
    const std::set used(batch.ids.begin(), batch.ids.end());
    EXPECT_EQ(used.size(), 32U);
    EXPECT_EQ(*used.rbegin(), 31);
  }
}

}  // namespace
}  // namespace epccl::reference
