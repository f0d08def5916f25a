// Every implementation of the row kernels against the reference. The API tests reach only the fastest.
#include "cpu/simd/row_kernels.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "reference/arithmetic.h"
#include "reference/numbers.h"
#include "reference/quantizing.h"
#include "reference/workload.h"

namespace epccl::cpu {
namespace {

using reference::Random;
using Bytes = std::vector<std::byte>;

constexpr std::byte kGuard{0xa5};

class RowKernelsTest : public testing::TestWithParam<std::tuple<ncclDataType_t, bool>> {
 protected:
  void SetUp() override {
    kernels_ = std::get<1>(GetParam()) ? avx2Kernels(type_) : &portableKernels(type_);
    if (kernels_ == nullptr) GTEST_SKIP() << "this CPU has no AVX2";
  }

  std::vector<float> floatsOf(const std::byte* row, size_t count) const {
    std::vector<float> values(count);
    reference::toFloats(row, type_, values);
    return values;
  }

  // Every 16-bit pattern, so all subnormals, infinities and NaNs; float32 gets them in both halves.
  Bytes everyPattern() const {
    Bytes bytes(elementBytes_ << 16);
    for (size_t i = 0; i < bytes.size(); ++i)
      bytes[i] = static_cast<std::byte>(i / elementBytes_ >> i % 2 * 8);
    return bytes;
  }

  // Also checks that nothing is written around the row.
  void checkSum(const Sum& sum, size_t count, size_t offset, Store store) const {
    std::vector<float> totals(count, sum.start);
    for (const Term& term : sum.terms) {
      const std::vector<float> values = floatsOf(term.data, count);
      for (size_t i = 0; i < count; ++i) totals[i] = std::fma(term.weight, values[i], totals[i]);
    }
    const size_t bytes = count * elementBytes_;
    Bytes expected(bytes + 1);
    reference::fromFloats(totals, type_, expected.data());

    Bytes found(offset + bytes + 1, kGuard);
    kernels_->sum(found.data() + offset, sum, bytes, store);
    EXPECT_EQ(reference::compare(expected.data(), found.data() + offset, type_, count).first, -1);
    EXPECT_EQ(found[offset - 1], kGuard);
    EXPECT_EQ(found.back(), kGuard);
  }

  const ncclDataType_t type_ = std::get<0>(GetParam());
  const size_t elementBytes_ = reference::elementBytes(type_);
  const RowKernels* kernels_ = nullptr;
};

TEST_P(RowKernelsTest, RoundsEveryPatternAsTheReferenceDoes) {
  const Bytes row = everyPattern();
  // Ties, subnormal results, overflow, and a NaN whose payload would carry into the sign.
  for (const float weight : {1.0F, 1.5F, -0.3F, 0x1p-9F, 1.0009766F, 300.0F, std::nanf("0x3fffff")}) {
    SCOPED_TRACE(weight);
    const Term term{row.data(), weight};
    checkSum({{&term, 1}, -0.0F}, 1 << 16, 16, Store::kCached);
  }
}

TEST_P(RowKernelsTest, SumsAnyLengthAtAnyAlignment) {
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const size_t count = random.between(0, 300);
    std::vector<Bytes> rows(random.between(0, 9));
    std::vector<Term> terms;
    for (Bytes& row : rows) {
      const size_t offset = random.between(1, 32);
      row.resize(offset + count * elementBytes_);
      reference::fillRandom(random.next(), type_, count, row.data() + offset);
      terms.push_back({row.data() + offset, random.chance(0.3) ? 1.0F : static_cast<float>(random.unit())});
    }
    checkSum({terms, random.pick({0.0F, -0.0F})}, count, random.pick({1, 2, 4, 16, 32, 48}),
             random.pick({Store::kCached, Store::kStreaming}));
  }
}

TEST_P(RowKernelsTest, NarrowsEveryPatternToFp8AsTheReferenceDoes) {
  const Bytes row = everyPattern();
  constexpr size_t kCount = (1 << 16) - 5;  // leaves a tail
  for (const float multiplier : {1.0F, 0.37F, 448e4F, 1e-36F}) {
    std::vector<float> values = floatsOf(row.data(), kCount);
    for (float& value : values) value *= multiplier;
    std::vector<uint8_t> expected(kCount + 1, 1);
    std::vector<uint8_t> found = expected;
    reference::toFp8(values, expected.data());
    kernels_->toFp8(reinterpret_cast<std::byte*>(found.data()), row.data(), kCount, multiplier);
    EXPECT_EQ(reference::compare(expected.data(), found.data(), ncclUint8, kCount + 1).first, -1)
        << multiplier;
  }
}

TEST_P(RowKernelsTest, NarrowsEveryPatternToNvfp4AsTheReferenceDoes) {
  const Bytes row = everyPattern();
  constexpr size_t kCount = (1 << 16) - 5;  // leaves a short group, and half a byte
  for (const float globalScale : {1.0F, 0.37F, 2688e4F, 1e-36F}) {
    Bytes expected((kCount + 1) / 2 + (1 << 12));
    Bytes found = expected;
    reference::quantizeRow(row.data(), type_, kCount, {epcclQuantizeNvfp4, epcclScaleFloat32, globalScale},
                           reinterpret_cast<uint8_t*>(expected.data()), &expected[(kCount + 1) / 2]);
    kernels_->toNvfp4(found.data(), &found[(kCount + 1) / 2], row.data(), kCount,
                      Nvfp4Scaler({.globalScale = &globalScale}));
    EXPECT_EQ(reference::compare(expected.data(), found.data(), ncclUint8, std::ssize(found)).first, -1)
        << globalScale;
  }
}

TEST_P(RowKernelsTest, WidensEveryFp8CodeUnderItsScale) {
  constexpr size_t kCount = 256;
  const float scales[] = {0.3F, 7.0F};
  Bytes codes(kCount);
  std::vector<float> values(kCount);
  for (size_t i = 0; i < kCount; ++i) {
    codes[i] = static_cast<std::byte>(i);
    values[i] = scales[i / 128] * reference::fromFp8(i);
  }
  Bytes expected(kCount * elementBytes_);
  Bytes found = expected;
  reference::fromFloats(values, type_, expected.data());
  const Term term{codes.data(), 1.0F, scales};
  kernels_->sumWithFp8(found.data(), {{&term, 1}, -0.0F}, found.size());
  EXPECT_EQ(reference::compare(expected.data(), found.data(), type_, kCount).first, -1);
}

TEST_P(RowKernelsTest, LargestMagnitudeIgnoresOnlyNan) {
  const Bytes row = everyPattern();
  Random random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    const size_t count = random.between(0, 200);
    const int64_t near = random.pick<int64_t>({0x7c00, 0x7f80, 0xfc00, 0xff00, random.between(200, 0xff00)});
    const std::byte* group = row.data() + (near - random.between(0, 200)) * elementBytes_;
    float expected = 0;
    for (const float value : floatsOf(group, count)) {
      if (!std::isnan(value)) expected = std::max(expected, std::abs(value));
    }
    ASSERT_EQ(kernels_->largestMagnitude(group, count), expected) << trial;
  }
}

TEST_P(RowKernelsTest, DotProductIsCloseAndTheSameOnEveryCpu) {
  for (const size_t count : {1, 63, 64, 65, 1000, 7168}) {
    Bytes left(count * elementBytes_);
    Bytes right(left.size());
    reference::fillRandom(1, type_, count, left.data());
    reference::fillRandom(2, type_, count, right.data());
    const auto [expected, tolerance] = reference::dotProduct(left.data(), right.data(), type_, count);
    const float found = kernels_->dot(left.data(), right.data(), left.size());
    EXPECT_NEAR(found, expected, tolerance);
    EXPECT_EQ(found, portableKernels(type_).dot(left.data(), right.data(), left.size()));
  }
}

std::string nameOf(const testing::TestParamInfo<RowKernelsTest::ParamType>& info) {
  const auto [type, avx2] = info.param;
  const std::string format = type == ncclBfloat16 ? "Bf16" : type == ncclFloat16 ? "Fp16" : "Fp32";
  return format + (avx2 ? "Avx2" : "Portable");
}

INSTANTIATE_TEST_SUITE_P(Host, RowKernelsTest,
                         testing::Combine(testing::Values(ncclBfloat16, ncclFloat16, ncclFloat32),
                                          testing::Bool()),
                         nameOf);

TEST(CopyBytes, StreamsAnyLengthAtAnyAlignment) {
  Bytes from(200);
  reference::fillRandom(1, ncclUint8, std::ssize(from), from.data());
  for (size_t offset = 0; offset < 17; ++offset) {
    for (size_t bytes = 0; bytes < 150; ++bytes) {
      Bytes expected(from.size(), kGuard);
      Bytes found = expected;
      std::copy_n(from.begin() + 3, bytes, expected.begin() + offset);
      copyBytes(found.data() + offset, from.data() + 3, bytes, Store::kStreaming);
      ASSERT_EQ(found, expected) << bytes << " bytes at " << offset;
    }
  }
}

}  // namespace
}  // namespace epccl::cpu
