// Narrow formats, on the way out and on the way back.
#include <cmath>

#include "reference/numbers.h"
#include "support/step.h"
#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_SUITE(Formats);
EPCCL_GPU_SUITE(GpuFormats);

constexpr epcclQuantize_t kFormats[] = {epcclQuantizeFp8Per128, epcclQuantizeFp8PerToken, epcclQuantizeMxfp8,
                                        epcclQuantizeNvfp4};

TEST_P(Formats, EveryQuantizationIsBitExact) {
  run({.ranks = ranksOr(2)}, inEveryLayout([](Rank& rank, const reference::Shape& shape) {
        const RoutingPtr routing = randomRouting(shape, {repeats(24, 4)});
        const Plan plan(rank, planShape(*routing, rank.id));
        for (const auto quantize : kFormats) {
          for (const auto format : {epcclScaleFloat32, epcclScalePowerOfTwo, epcclScalePackedUe8m0}) {
            for (const auto type : {ncclBfloat16, ncclFloat16}) {
              rank.note(join({nameOf(shape.layout), ", quantize ", int{quantize}, ", format ", int{format},
                              ", type ", int{type}}));
              Dispatch dispatch(rank, routing,
                                {.type = type,
                                 .hidden = type == ncclBfloat16 ? 7168 : 2880,
                                 .quantize = quantize,
                                 .scaleFormat = format,
                                 .globalScales = quantize == epcclQuantizeNvfp4,
                                 .extremeValues = true,
                                 .columnMajorScales = rank.id == 1},
                                format);
              dispatch.run(plan);
              rank.wait();
              dispatch.check();
            }
          }
        }
      }));
}

// Rows of one long tile and of two, in each family of kernels. Random steps seldom bring all of this
// together.
TEST_P(GpuFormats, MicroscaledRowsTakeEveryWay) {
  for (const auto& way : {std::pair{"EPCCL_BULK_COPY", "push"},
                          {"EPCCL_PUSH_TOKENS", "one_shot"},
                          {"EPCCL_PHASED_KERNELS", "pipelined"}}) {
    const char* family = way.second;
    run({.ranks = 2, .environment = {{way.first, "0"}}, .nodes = "1"}, [&](Rank& rank) {
      const RoutingPtr routing = randomRouting({2, 8, 3, epcclMasked}, {repeats(40, 12)});
      for (const auto quantize : {epcclQuantizeMxfp8, epcclQuantizeNvfp4}) {
        for (const int64_t hidden : {7168, 8288}) {
          rank.note(join({family, ", quantize ", int{quantize}, ", H ", hidden}));
          Step step(rank, routing,
                    {.flags = rank.id == 0 ? EPCCL_SWIZZLE_SCALES : 0,
                     .hidden = hidden,
                     .quantize = quantize,
                     .extremeValues = true});
          step.dispatch.run(step.plan);
          REQUIRE(std::string_view(rank.stats().kernel).starts_with(family));
          step.dispatch.check();
        }
      }
    });
  }
}

// The pipeline then has a queue for each kind of job, whose sizes follow the row's. One block must go round
// both, and end at any place in them.
TEST_P(GpuFormats, LongMicroscaledRowsGoRoundTheirQueues) {
  run({.ranks = 2, .environment = {{"EPCCL_PHASED_KERNELS", "0"}}, .nodes = "1"}, [&](Rank& rank) {
    for (const int tokens : {0, 1, 37, 38}) {
      const RoutingPtr routing = randomRouting({2, 2, 2}, {tokens, 41});
      for (const auto quantize : {epcclQuantizeMxfp8, epcclQuantizeNvfp4}) {
        for (const int64_t hidden : {4128, 7168}) {
          rank.note(join({"T ", tokens, ", quantize ", int{quantize}, ", H ", hidden}));
          Step step(rank, routing, {.hidden = hidden, .quantize = quantize, .sms = 1});
          step.dispatch.run(step.plan);
          REQUIRE(std::string_view(rank.stats().kernel).starts_with("pipelined"));
          step.dispatch.check();
        }
      }
    }
  });
}

TEST_P(Formats, EverySixteenBitValueQuantizes) {
  run({.ranks = 1}, [](Rank& rank) {
    const RoutingPtr routing = randomRouting({1, 1, 1}, {64});
    for (const auto quantize : {epcclQuantizeFp8Per128, epcclQuantizeMxfp8, epcclQuantizeNvfp4}) {
      for (const auto type : {ncclBfloat16, ncclFloat16}) {
        // Such steps put several binades in each group.
        const int stride = type == ncclFloat16 && quantize != epcclQuantizeFp8Per128 ? 301
                           : quantize == epcclQuantizeFp8Per128                      ? 13
                                                                                     : 37;
        const auto everyValue = [=](int /*source*/, int64_t token, void* row) {
          for (int i = 0; i < 1024; ++i)
            static_cast<uint16_t*>(row)[i] = static_cast<uint16_t>((token * 1024 + i) * stride);
        };
        for (const auto format : {epcclScaleFloat32, epcclScalePowerOfTwo}) {
          Step(rank, routing,
               {.type = type,
                .hidden = 1024,
                .quantize = quantize,
                .scaleFormat = format,
                .makeRow = everyValue})
              .runAndCheck();
        }
      }
    }
  });
}

TEST_P(Formats, NarrowFormatsPassThroughWithTheirScales) {
  struct Format {
    int64_t bytes;
    ncclDataType_t scaleType;
    int64_t scaleCount;
  };
  run({.ranks = ranksOr(3)}, inEveryLayout([](Rank& rank, const reference::Shape& shape) {
        // FP8 with float and packed scales, MXFP8 and NVFP4, all of 7168 channels.
        for (const Format format : {Format{7168, ncclFloat32, 56},
                                    {7168, ncclInt32, 14},
                                    {7168, ncclUint8, 224},
                                    {3584, ncclUint8, 448}}) {
          Step(rank, randomRouting(shape, {repeats(20, 3)}),
               {.type = ncclUint8,
                .hidden = format.bytes,
                .scaleType = format.scaleType,
                .scaleCount = format.scaleCount,
                .scaleStrides = static_cast<Strides>(rank.id % 3),
                .columnMajorScales = rank.id == 1})
              .runAndCheck();
        }
      }));
}

// Several bands of 128 rows, and a last word that is padded, beside a rank that does not swizzle.
TEST_P(Formats, SwizzledScalesLieWhereTheHeaderSays) {
  run({.ranks = ranksOr(2)}, inEveryLayout([](Rank& rank, reference::Shape shape) {
        shape.experts = 2 * rank.ranks;
        shape.topk = 2;
        const unsigned flags = rank.id != 1 ? EPCCL_SWIZZLE_SCALES : 0;
        const RoutingPtr routing =
            randomRouting(shape, {140, 140, 3}, 0, {600 * rank.ranks / shape.experts + 1});
        const Plan plan(rank, planShape(*routing, rank.id));
        for (DispatchOptions options :
             {DispatchOptions{.hidden = 96, .quantize = epcclQuantizeNvfp4},
              {.hidden = 161, .quantize = epcclQuantizeMxfp8},
              {.type = ncclUint8, .hidden = 16, .scaleType = ncclUint8, .scaleCount = 7}}) {
          options.flags = flags | EPCCL_DROP_OVERFLOW;
          Dispatch dispatch(rank, routing, options);
          dispatch.run(plan);
          rank.wait();
          dispatch.check();
        }
      }));
}

TEST_P(Formats, ABadGlobalScaleIsReportedAndTheCommunicatorGoesOn) {
  run({.ranks = 1}, [](Rank& rank) {
    const RoutingPtr routing = randomRouting({1, 4, 2}, {5});
    Block block(rank.engine);
    Buffer& globalScale = block.add("globalScale", ncclFloat32, 1);
    block.reset();
    for (const float bad : {0.0F, -2.0F, INFINITY, NAN}) {
      globalScale.setFloat(0, bad);
      block.upload();
      Step step(rank, routing, {.quantize = epcclQuantizeNvfp4});
      step.dispatch.in.globalScale = globalScale.address<float>();
      rank.expectReport(ncclInvalidArgument, {"globalScale"}, [&] { step.dispatch.run(step.plan); });
    }
    Step(rank, routing, {.quantize = epcclQuantizeNvfp4, .globalScales = true}).runAndCheck();
  });
}

// A token's exact result, and the bound that docs/api.md gives for the error of each channel.
class Fp8Bound {
 public:
  Fp8Bound(int64_t hidden, double unit, bool relayed)
      : exact(hidden), unit_(unit), relayed_(relayed), magnitudes_(hidden), largest_(hidden) {}

  void addRank(const std::vector<double>& sum) {
    for (size_t first = 0; first < sum.size(); first += 128) {
      const size_t end = std::min(first + 128, sum.size());
      double largest = 1e-4;
      for (size_t i = first; i < end; ++i) largest = std::max(largest, std::abs(sum[i]));
      for (size_t i = first; i < end; ++i) {
        exact[i] += sum[i];
        magnitudes_[i] += std::abs(sum[i]);
        largest_[i] += largest;
      }
    }
  }
  double of(int64_t channel) const {
    return (relayed_ ? 2.1 : 1) *
           ((1.0 / 16 + 3 * unit_) * magnitudes_[channel] + largest_[channel] / 400000);
  }

  std::vector<double> exact;

 private:
  double unit_;
  bool relayed_;
  std::vector<double> magnitudes_;
  std::vector<double> largest_;
};

// Channels differ by up to 2^24 within a group, so some become subnormal codes or zero. With one rank a
// token, many errors come close to the bound.
// Ranks overflow in opposite directions, or one against a finite sum. A loss scaler must see either.
TEST_P(Formats, Fp8SumsNeverHideAnOverflow) {
  constexpr int64_t kHidden = 384;
  const auto body = [](Rank& rank) {
    for (const ncclDataType_t type : {ncclBfloat16, ncclFloat16}) {
      const auto makeRow = [=](const reference::Target& target, int /*source*/, int64_t /*token*/,
                               void* row) {
        std::vector<float> values(kHidden, 1);
        values[3] = target.rank == 0 ? INFINITY : -INFINITY;
        values[200] = target.rank == 0 ? INFINITY : type == ncclBfloat16 ? -3e36F : -6e4F;
        reference::fromFloats(values, type, row);
      };
      const reference::Shape shape{2, 2, 2, epcclExpertMajor};
      std::vector<reference::Batch> batches = makeBatches(shape, {1});
      for (reference::Batch& batch : batches) batch.ids = {0, 1};
      Step step(rank, makeRouting(shape, batches), {},
                {.type = type, .hidden = kHidden, .quantize = epcclQuantizeFp8Per128, .makeRow = makeRow});
      step.runAndCheck();
      std::vector<float> values(kHidden);
      reference::toFloats(step.combine.result(0), type, values);
      REQUIRE(std::isnan(values[3]));
      REQUIRE(values[200] == INFINITY);
      for (int64_t i = 0; i < kHidden; ++i) REQUIRE(i < 256 ? !std::isfinite(values[i]) : values[i] == 2);
    }
  };
  run({.ranks = 2}, body);
  if (onGpu()) run({.ranks = 2, .environment = {{"EPCCL_PHASED_KERNELS", "0"}}}, body);
}

TEST_P(Formats, Fp8SumsStayWithinTheirBoundOfTheExactSum) {
  constexpr int64_t kHidden = 1000;
  constexpr int64_t kTokens = 12;
  run({.ranks = ranksOr(4)}, [](Rank& rank) {
    for (const ncclDataType_t type : {ncclBfloat16, ncclFloat16}) {
      const auto makeRow = [=](const reference::Target& target, int /*source*/, int64_t /*token*/,
                               void* row) {
        reference::Random random(1000 * target.row + target.rank);
        std::vector<float> values(kHidden);
        for (float& value : values)
          value =
              std::ldexp(static_cast<float>(random.unit() - 0.5), static_cast<int>(random.between(-12, 12)));
        reference::fromFloats(values, type, row);
      };
      double worst = 0;
      for (const int topk : {1, 6}) {
        const RoutingPtr routing =
            randomRouting({rank.ranks, 4 * rank.ranks, topk, epcclExpertMajor}, {kTokens});
        Step step(rank, routing, {.flags = EPCCL_WEIGHTED},
                  {.flags = EPCCL_WEIGHTED,
                   .type = type,
                   .hidden = kHidden,
                   .quantize = epcclQuantizeFp8Per128,
                   .makeRow = makeRow});
        step.runAndCheck();
        std::vector<uint16_t> row(kHidden);
        std::vector<float> values(kHidden);
        for (int64_t token = 0; token < kTokens; ++token) {
          std::map<int, std::vector<double>> sums;
          for (int slot = 0; slot < topk; ++slot) {
            const reference::Target& target = routing->targets(rank.id, token)[slot];
            makeRow(target, rank.id, token, row.data());
            reference::toFloats(row.data(), type, values);
            std::vector<double>& sum = sums.try_emplace(target.rank, row.size()).first->second;
            for (int64_t i = 0; i < kHidden; ++i)
              sum[i] += double{routing->weights(rank.id, token)[slot]} * values[i];
          }
          Fp8Bound bound(kHidden, type == ncclBfloat16 ? 0x1p-8 : 0x1p-11,
                         rank.nodeCount() > 1 && !rank.nodes.direct);
          for (const auto& [owner, sum] : sums) bound.addRank(sum);
          reference::toFloats(step.combine.result(token), type, values);
          for (int64_t i = 0; i < kHidden; ++i) {
            const double share = std::abs(values[i] - bound.exact[i]) / bound.of(i);
            REQUIRE(share <= 1);
            worst = std::max(worst, share);
          }
        }
      }
      REQUIRE(worst > 0.3);
    }
  });
}

}  // namespace
}  // namespace epccl::test
