#include "soak/echo.h"

#include <algorithm>

namespace epccl::soak {
namespace {

constexpr int64_t kTokens = 6;
constexpr int64_t kHidden = 512;
constexpr int64_t kElements = kTokens * kHidden;

}  // namespace

Echo::Echo(test::Rank& rank)
    : rank_(rank),
      plan_(rank, test::planShape({rank.ranks, rank.ranks, rank.ranks}, kTokens)),
      block_(rank.engine),
      ids_(block_.add("ids", ncclInt64, kTokens, rank.ranks)),
      sent_(block_.add("sent", ncclFloat32, kTokens, kHidden)),
      received_(block_.add("received", ncclFloat32, rank.ranks * kTokens, kHidden)),
      offsets_(block_.add("rankOffsets", ncclInt32, rank.ranks + 1)),
      sums_(block_.add("sums", ncclFloat32, kTokens, kHidden)),
      flags_(block_.add("incomplete", ncclInt32, 2)) {
  block_.reset();
}

// Above 0, and small enough for sums to be exact.
float Echo::valueOf(int source, int64_t index) const {
  return static_cast<float>(1 + seed_ % 100'003 + source * kElements + index);
}

void Echo::load(uint64_t seed) {
  seed_ = seed;
  block_.reset();
  for (int64_t slot = 0; slot < kTokens * rank_.ranks; ++slot) ids_.setInteger(slot, slot % rank_.ranks);
  for (int64_t index = 0; index < kElements; ++index) sent_.setFloat(index, valueOf(rank_.id, index));
  block_.upload();
}

void Echo::run() {
  epcclDispatchIn_t in = EPCCL_DISPATCH_IN_INITIALIZER;
  epcclDispatchOut_t out = EPCCL_DISPATCH_OUT_INITIALIZER;
  epcclCombineIn_t back = EPCCL_COMBINE_IN_INITIALIZER;
  epcclCombineOut_t result = EPCCL_COMBINE_OUT_INITIALIZER;
  in.tokens = result.tokens = kTokens;
  in.type = back.type = ncclFloat32;
  in.hidden = back.hidden = kHidden;
  in.ids = ids_.address();
  in.rows = sent_.address();
  back.rows = out.rows = received_.address();
  out.capacity = received_.rows();
  out.rankOffsets = offsets_.address<int32_t>();
  out.incomplete = flags_.address<int32_t>();
  result.rows = sums_.address();
  result.incomplete = out.incomplete + 1;
  rank_.launched(epcclDispatch(plan_, &in, &out, rank_.stream), "epcclDispatch");
  rank_.launched(epcclCombine(plan_, &back, &result, rank_.stream), "epcclCombine");
}

bool Echo::check(std::span<const int32_t> before, std::span<const int32_t> after) {
  block_.checkGuards();
  const bool lacksRows = flags_.foundAt<int32_t>(0) == 1;
  const bool lacksSums = flags_.foundAt<int32_t>(1) == 1;
  REQUIRE(!(lacksRows || lacksSums) || !std::ranges::equal(before, after));
  if (lacksRows) return true;

  for (int source = 0; source < rank_.ranks; ++source) {
    const int64_t first = offsets_.foundAt<int32_t>(source);
    const int64_t rows = offsets_.foundAt<int32_t>(source + 1) - first;
    REQUIRE(rows == 0 ? after[source] != 0 : rows == kTokens && before[source] == 0);
    for (int64_t index = 0; index < rows * kHidden; ++index)
      REQUIRE_EQ(received_.foundAt<float>(first * kHidden + index), valueOf(source, index));
  }
  if (lacksSums) return true;

  const float ranks = sums_.foundAt<float>(0) / valueOf(rank_.id, 0);
  REQUIRE(ranks >= static_cast<float>(std::ranges::count(after, 0)) &&
          ranks <= static_cast<float>(std::ranges::count(before, 0)));
  for (int64_t index = 0; index < kElements; ++index)
    REQUIRE_EQ(sums_.foundAt<float>(index), ranks * valueOf(rank_.id, index));
  return false;
}

}  // namespace epccl::soak
