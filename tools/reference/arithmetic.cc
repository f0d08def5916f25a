#include "reference/arithmetic.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <vector>

#include "reference/numbers.h"
#include "reference/quantizing.h"
#include "reference/vectorized.h"

namespace epccl::reference {
namespace {

std::vector<float> floatsOf(const void* row, ncclDataType_t type, int64_t hidden) {
  std::vector<float> values(hidden);
  toFloats(row, type, values);
  return values;
}

EPCCL_VECTORIZED void multiplyAdd(float weight, std::span<const float> terms, std::span<float> sums) {
  for (size_t i = 0; i < sums.size(); ++i) sums[i] = std::fmaf(weight, terms[i], sums[i]);
}

// A float32 sum of rows. It starts from -0, which leaves a lone term as it is; without terms it is +0.
class RowSum {
 public:
  RowSum(ncclDataType_t type, int64_t hidden) : type_(type), sums_(hidden, -0.0F), terms_(hidden) {}

  void add(const void* row, float weight = 1) {
    toFloats(row, type_, terms_);
    multiplyAdd(weight, terms_, sums_);
    empty_ = false;
  }

  // Adds what is left of a row that has travelled in FP8.
  void addQuantized(const void* row) {
    constexpr Quantizing kFp8{epcclQuantizeFp8Per128};
    const auto hidden = std::ssize(sums_);
    std::vector<uint8_t> codes(hidden);
    std::vector<float> scales(kFp8.scaleCount(hidden));
    quantizeRow(row, type_, hidden, kFp8, codes.data(), scales.data());
    toFloats(row, type_, terms_);
    for (int64_t i = 0; i < hidden; ++i) {
      if (std::isinf(terms_[i])) scales[i / 128] = INFINITY;
    }
    for (int64_t i = 0; i < hidden; ++i) sums_[i] = std::fmaf(scales[i / 128], fromFp8(codes[i]), sums_[i]);
    empty_ = false;
  }

  // Rounds the sum into `row` and starts again.
  void take(void* row) {
    if (empty_) std::ranges::fill(sums_, 0.0F);
    fromFloats(sums_, type_, row);
    std::ranges::fill(sums_, -0.0F);
    empty_ = true;
  }

 private:
  ncclDataType_t type_;
  std::vector<float> sums_;
  std::vector<float> terms_;
  bool empty_ = true;
};

}  // namespace

void scaleRow(const void* row, ncclDataType_t type, int64_t hidden, float weight, void* scaled) {
  std::vector<float> values = floatsOf(row, type, hidden);
  for (float& value : values) value *= weight;
  fromFloats(values, type, scaled);
}

DotProduct dotProduct(const void* left, const void* right, ncclDataType_t type, int64_t hidden) {
  const std::vector<float> a = floatsOf(left, type, hidden);
  const std::vector<float> b = floatsOf(right, type, hidden);
  double sum = 0;
  double magnitudes = 0;
  for (int64_t i = 0; i < hidden; ++i) {
    sum += double{a[i]} * b[i];
    magnitudes += std::abs(double{a[i]} * b[i]);
  }
  // Rounding errors grow as the root of the number of terms; the worst-case bound would hide a lost term.
  return {sum, magnitudes * FLT_EPSILON * (2 + std::sqrt(static_cast<double>(hidden)))};
}

void combineToken(const Routing& routing, const Combine& combine, int source, int64_t token, void* result,
                  const void* firstBias, const void* secondBias) {
  const auto targets = routing.targets(source, token);
  RowSum total(combine.type, combine.hidden);
  RowSum ofSharers(combine.type, combine.hidden);
  RowSum ofRank(combine.type, combine.hidden);
  std::vector<float> partial(combine.hidden);  // room for a row of any summable type
  const auto weights = combine.tokenWeights.empty()
                           ? routing.weights(source, token)
                           : combine.tokenWeights.subspan(token * targets.size(), targets.size());
  const auto addRowsOf = [&](int rank) {
    for (int slot = 0; slot < std::ssize(targets); ++slot) {
      const Target& target = targets[slot];
      if (target.rank != rank || target.row < 0) continue;
      const Row row{target.row, source, static_cast<int32_t>(token), slot};
      ofRank.add(combine.expertRow(target), combine.weighted ? routing.rowWeight(rank, row, weights) : 1);
      if (routing.shape().layout == epcclRankMajor) break;  // its slots share one row
    }
  };

  const auto addPartial = [&](RowSum& sum, bool travels) {
    combine.quantized&& travels ? sum.addQuantized(partial.data()) : sum.add(partial.data());
  };

  for (const void* bias : {firstBias, secondBias}) {
    if (bias != nullptr) total.add(bias);
  }
  for (auto last = targets.begin(); last != targets.end(); ++last) {
    if (last->rank < 0) continue;
    const std::vector<int> sharers = combine.nodes.sharers(source, last->rank);
    const auto shares = [&](const Target& other) { return std::ranges::count(sharers, other.rank) != 0; };
    if (std::any_of(last + 1, targets.end(), shares)) continue;
    for (const int rank : sharers) {
      if (std::ranges::count(targets, rank, &Target::rank) == 0) continue;
      addRowsOf(rank);
      ofRank.take(partial.data());
      addPartial(ofSharers, sharers.size() > 1);
    }
    ofSharers.take(partial.data());
    addPartial(total, true);
  }
  total.take(result);
}

}  // namespace epccl::reference
