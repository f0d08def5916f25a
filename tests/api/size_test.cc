// The limits of each dimension, and offsets that need 64 bits.
#include <algorithm>

#include "reference/arithmetic.h"
#include "support/step.h"
#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_SUITE(Sizes);
EPCCL_GPU_SUITE(Huge);
EPCCL_CPU_SUITE(Sparse);

TEST_P(Sizes, HiddenSizesAndTopKAreRunTimeValues) {
  run({.ranks = ranksOr(3)}, [](Rank& rank) {
    int index = 0;
    for (const int64_t hidden : {0, 1, 8, 2880, 3584, 8193, 70'000}) {
      for (const int topk : {1, 10, 16, 32, EPCCL_MAX_TOPK}) {
        if (hidden * topk > repeats(800'000, 50'000)) continue;
        const reference::Shape shape{rank.ranks, 65, topk, kLayouts[index++ % (hidden > 8000 ? 2 : 3)]};
        rank.note(join({nameOf(shape.layout), ", H ", hidden, ", K ", topk}));
        Step(rank, randomRouting(shape, {3, 1, 2}, index), {.flags = EPCCL_WEIGHTED, .hidden = hidden},
             {.flags = EPCCL_WEIGHTED | EPCCL_WEIGHT_GRADS, .hidden = hidden})
            .runAndCheck();
      }
    }
  });
}

TEST_P(Sizes, TheMostExpertsAndPlaces) {
  run({.ranks = 2}, [](Rank& rank) {
    for (const epcclLayout_t layout : kLayouts) {
      reference::Shape shape{2, EPCCL_MAX_EXPERTS, 8, layout, EPCCL_MAX_EXPERT_PLACES / 2};
      for (int expert = 0; expert < shape.experts; ++expert)
        shape.placement.push_back(EPCCL_MAX_EXPERT_PLACES - 1 - 2 * expert);
      Step(rank, randomRouting(shape, {repeats(2000, 100)}), {.hidden = 8}, {.hidden = 8}).runAndCheck();
    }
  });
}

TEST_P(Sizes, FarMoreTokensThanTheRingsHold) {
  run({.ranks = ranksOr(4), .environment = {{"EPCCL_RING_BYTES", "16K"}}}, [](Rank& rank) {
    for (const epcclLayout_t layout : kLayouts) {
      Step(rank, randomRouting({rank.ranks, 8, 2, layout}, {repeats(22'000, 200), 5}), {.hidden = 16},
           {.hidden = 16})
          .runAndCheck();
    }
  });
}

// On the GPU, ranks then run different kernels against each other. The rings hold 24 sums for each reader:
// rank 0 has more tokens than that, ranks 1 and 2 must wait for room in its ring, and rank 3 need not.
TEST_P(Sizes, OneLargeBatchAmongSmallOnes) {
  run({.ranks = 4, .environment = {{"EPCCL_RING_BYTES", "384K"}}}, [](Rank& rank) {
    int round = 0;
    for (const int64_t large : {60, 100}) {
      for (const epcclLayout_t layout : kLayouts) {
        const reference::Shape shape{4, 8, 2, layout};
        std::vector<reference::Batch> batches = makeBatches(shape, {large, 12, 12, 12}, ++round);
        for (int64_t token = 0; token < large; ++token) {
          batches[0].ids[2 * token] = 2;
          batches[0].ids[2 * token + 1] = token % 6 == 0 ? 6 : 4;
        }
        const unsigned flags = round % 4 == 0 ? EPCCL_SPLIT : 0U;
        const int sms = 1 + (round + rank.id) % 2;
        Step(rank, makeRouting(shape, std::move(batches)), {.flags = flags, .hidden = 2048, .sms = sms},
             {.flags = flags, .hidden = 2048, .sms = sms})
            .runAndCheck();
      }
    }
  });
}

TEST_P(Huge, OverAMillionTokens) {
  if (smallRun()) GTEST_SKIP() << "a small run";
  const RoutingPtr routing = randomRouting({2, 4, 2, epcclExpertMajor}, {(1 << 20) + 77, 3});
  run({.ranks = 2, .slowHost = true, .arenaBytes = 256 << 20}, [&](Rank& rank) {
    Step step(rank, routing, {.hidden = 8, .idType = ncclInt32}, {.hidden = 8});
    step.run();
    step.check();
  });
}

// Gigabytes of engine memory, of which the test touches a few rows.
class SparseRows {
 public:
  static constexpr int64_t kHidden = 1 << 16;
  static constexpr int64_t kRowBytes = 2 * kHidden;
  static constexpr int64_t kRowsIn4GiB = (int64_t{1} << 32) / kRowBytes;

  SparseRows(Rank& rank, int64_t rows)
      : rank_(rank), block_(rank.engine), row_(block_.add("the row", ncclBfloat16, 1, kHidden)) {
    rank.quietly([&] { memory_ = rank.engine.allocate(rows * kRowBytes); });
    block_.reset();
  }

  std::byte* data() const { return memory_.get(); }

  void write(int64_t row, const std::function<void(void*)>& make) {
    make(row_.image());
    rank_.engine.copy(data() + row * kRowBytes, row_.image(), kRowBytes);
  }

  void check(int64_t row, const std::function<void(void*)>& make) {
    make(row_.image());
    block_.upload();
    rank_.engine.copy(row_.address(), data() + row * kRowBytes, kRowBytes);
    block_.download();
    block_.verify(join({"reading row ", row}).c_str());
  }

 private:
  Rank& rank_;
  Block block_;
  Buffer& row_;
  std::shared_ptr<std::byte> memory_;
};

// All but a few of rank 0's tokens are unrouted; rank 1's experts start at 0, 2, 4 and 6 GiB.
std::function<void(Rank&)> sparseStepOf(int64_t count) {
  constexpr int64_t kHidden = SparseRows::kHidden;
  const std::vector<int64_t> routed = {0, count / 2, count - 1};
  const reference::Shape shape{2, 8, 2, epcclMasked};
  auto batches = makeBatches(shape, {count, 0});
  std::ranges::fill(batches[0].ids, -1);
  for (int64_t i = 0; i < 6; ++i) batches[0].ids[2 * routed[i / 2] + i % 2] = 4 + i % 4;
  const RoutingPtr routing = makeRouting(shape, batches, {0, SparseRows::kRowsIn4GiB / 2});

  return [=](Rank& rank) {
    const auto token = [](int64_t index) {
      return [=](void* row) { reference::tokenRow(1, 0, index, ncclBfloat16, kHidden, row); };
    };
    SparseRows tokens(rank, rank.id == 0 ? count : 1);
    SparseRows sums(rank, rank.id == 0 ? count : 1);
    SparseRows received(rank, rank.id == 0 ? 1 : routing->arrivals(1).bufferRows);
    for (const int64_t index : routed) tokens.write(rank.id == 0 ? index : 0, token(index));

    Step step(rank, routing, {.hidden = 0}, {.hidden = 0});
    step.dispatch.in.hidden = step.combine.in.hidden = kHidden;
    step.dispatch.in.rows = tokens.data();
    step.combine.in.rows = step.dispatch.out.rows = received.data();
    step.combine.out.rows = sums.data();
    step.runAndCheck();

    for (const reference::Row& row : routing->arrivals(rank.id).rows)
      received.check(row.index, token(row.token));
    if (rank.id != 0) return;
    std::vector<uint16_t> sent(kHidden);
    const reference::Combine echo{ncclBfloat16, kHidden, false,
                                  [&](const reference::Target&) { return sent.data(); }};
    for (const int64_t index : {routed[0], routed[1], count - 2, routed[2]}) {
      token(index)(sent.data());
      sums.check(index, [&](void* row) { reference::combineToken(*routing, echo, 0, index, row); });
    }
  };
}

TEST_P(Huge, RowsBeyondFourGibibytes) {
  if (smallRun()) GTEST_SKIP() << "a small run";
  run({.ranks = 2}, sparseStepOf(SparseRows::kRowsIn4GiB + 2));
}

// Few tokens, so that the CPU engine touches few pages.
TEST_P(Sparse, ExpertsBeyondFourGibibytes) {
  if (repeats(1, 0) == 0) GTEST_SKIP() << "a small run, or a sanitizer, which would shadow every page";
  run({.ranks = 2}, sparseStepOf(6));
}

TEST_P(Huge, AllToAllvBeyondFourGibibytes) {
  if (smallRun()) GTEST_SKIP() << "a small run";
  run({.ranks = 2}, [](Rank& rank) {
    constexpr int64_t kRows = SparseRows::kRowsIn4GiB + 2;
    constexpr int64_t kProbes[] = {0, kRows / 2, kRows - 2, kRows - 1};
    const auto content = [](int64_t row) {
      return [=](void* elements) { reference::fillRandom(row, ncclBfloat16, SparseRows::kHidden, elements); };
    };
    SparseRows rows(rank, kRows);
    Block block(rank.engine);
    Buffer& counts = block.add("sendCounts", ncclInt64, 2);
    const int64_t sent = rank.id == 0 ? kRows * SparseRows::kRowBytes : 0;
    block.reset();
    counts.setInteger(0, 0);
    counts.setInteger(1, sent);
    block.upload();
    for (const int64_t row : kProbes) rows.write(row, content(row + rank.id));
    REQUIRE_OK(epcclAllToAllv(rank.id == 0 ? rows.data() : nullptr, sent, counts.address<int64_t>(),
                              rank.id == 0 ? nullptr : rows.data(), kRows * SparseRows::kRowBytes - sent,
                              nullptr, ncclUint8, rank.comm, rank.stream));
    rank.wait();
    for (const int64_t row : kProbes) rows.check(row, content(row));
  });
}

}  // namespace
}  // namespace epccl::test
