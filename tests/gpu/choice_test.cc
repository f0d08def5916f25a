// Which kernel a call is given. A wrong choice gives right results slowly, so no other test would notice.
#include "gpu/launch/choice.h"

#include <gtest/gtest.h>

#include <functional>
#include <set>
#include <string>

namespace epccl::gpu {
namespace {

constexpr int kRanks = 8;
constexpr uint32_t kDepth = 128;
constexpr Tiling kTiling{.tiles = 1, .depth = kDepth};
constexpr PlanView kPlan{
    .topk = 8, .layout = epcclExpertMajor, .maxTokens = kDepth, .maxRecvTokens = kRanks * kDepth};

void* const kAligned = reinterpret_cast<void*>(0x1000);
void* const kOdd = reinterpret_cast<void*>(0x1008);
const uint64_t kSomeAddresses[kRanks] = {};

// One node of Hopper GPUs, and calls that exactly fill the rings. Nothing is pushed unless a case says so.
struct Case {
  Case() {
    comm.map.ranks = kRanks;
    comm.map.inbox = InboxMap::make(0, 16 << 20, kRanks);
    comm.hasTma = comm.oneShots = true;
    comm.sharedBytes = 227 << 10;
    dispatch.common.tiling = combine.common.tiling = kTiling;
    dispatch.plan = combine.plan = kPlan;
    dispatch.in.tokens = combine.out.tokens = kDepth;
    dispatch.in.rows = combine.in.rows = dispatch.out.rows = combine.out.rows = kAligned;
    dispatch.inRowBytes = dispatch.outRowBytes = combine.rowBytes = 1024;
  }

  DeviceComm comm{};
  DispatchCall dispatch{};
  CombineCall combine{};
  AllToAllCall allToAll{};
};
using Change = std::function<void(Case&)>;

template <class Call>
std::string kernelFor(
    Call Case::*call, const Change& change = [](Case&) {}) {
  Case changed;
  change(changed);
  const KernelId kernel = chooseKernel(changed.comm, changed.*call);
  return kernel < std::size(kKernels) ? kKernels[kernel].name : "none";
}

template <class Call>
void expectKernel(const char* name, Call Case::*call, std::initializer_list<Change> changes) {
  for (const Change& change : changes)
    EXPECT_EQ(kernelFor(call, change), name) << "for change " << &change - changes.begin();
}

TEST(SmBudget, FollowsTheGpuAndItsLink) {
  EXPECT_EQ(automaticSms(450, true, 132), 24) << "H100";
  EXPECT_EQ(automaticSms(200, true, 132), 12) << "H800";
  EXPECT_EQ(automaticSms(900, true, 148), 48) << "B200";
  EXPECT_EQ(automaticSms(300, false, 108), 24) << "A100";
  EXPECT_EQ(automaticSms(0, false, 142), 12) << "L40S";
  EXPECT_EQ(automaticSms(900, true, 78), 26) << "a third of a small GPU";
  EXPECT_EQ(automaticSms(std::nullopt, true, 132), 24);
}

TEST(KernelChoice, NamesAreUnique) {
  std::set<std::string> names;
  for (const Kernel& kernel : kKernels) EXPECT_TRUE(names.insert(kernel.name).second) << kernel.name;
}

TEST(KernelChoice, ABatchThatFitsTheRingsSkipsThePipeline) {
  expectKernel(
      "one_shot_dispatch", &Case::dispatch,
      {[](Case&) {}, [](Case& c) { c.comm.map.ranks = 32; }, [](Case& c) { c.dispatch.plan.topk = 16; },
       [](Case& c) { c.dispatch.in.quantize = epcclQuantizeFp8Per128; },
       [](Case& c) { c.dispatch.in.flags = EPCCL_WEIGHTED | EPCCL_SPLIT | EPCCL_REUSE_ROUTING; }});
  expectKernel("one_shot_combine", &Case::combine,
               {[](Case&) {}, [](Case& c) { c.combine.in.flags = EPCCL_WEIGHTED; },
                [](Case& c) {
                  c.combine.out.tokens = 4096; /* room that the plan cannot use */
                }});
}

// With each of the changes, after a common one.
template <class Call>
void expectWith(const Change& common, const char* name, Call Case::*call,
                std::initializer_list<Change> changes) {
  for (const Change& change : changes) {
    const auto both = [&](Case& c) {
      common(c);
      change(c);
    };
    EXPECT_EQ(kernelFor(call, both), name) << "for change " << &change - changes.begin();
  }
}

// With a threshold that the batch just meets.
template <class Call>
void expectWhenPushing(const char* name, Call Case::*call, std::initializer_list<Change> changes) {
  expectWith([](Case& c) { c.comm.pushTokens = kDepth; }, name, call, changes);
}

TEST(KernelChoice, ABatchUpToTheThresholdIsPushed) {
  expectWhenPushing("push_dispatch", &Case::dispatch,
                    {[](Case&) {}, [](Case& c) { c.dispatch.in.tokens = 0; }});
  expectWhenPushing("push_combine", &Case::combine,
                    {[](Case&) {}, [](Case& c) { c.combine.common.tiling.depth = 1; },
                     [](Case& c) {
                       c.combine.plan.layout = epcclRankMajor;
                       c.combine.in.flags = EPCCL_WEIGHTED;
                     }});
  const std::initializer_list<Change> staged = {
      [](Case& c) { --c.comm.pushTokens; }, [](Case& c) { c.comm.map.inbox = {}; },
      [](Case& c) { c.comm.pushTokens = c.dispatch.in.tokens = c.combine.out.tokens = 0; }};
  expectWhenPushing("one_shot_dispatch", &Case::dispatch, staged);
  expectWhenPushing("one_shot_combine", &Case::combine, staged);
}

// About 84 of the 128 tokens go to each rank.
TEST(KernelChoice, ABatchThatWouldOverflowTheInboxesIsNotPushed) {
  const auto roomFor = [](int rows) -> Change {
    return [=](Case& c) {
      c.comm.map.inbox = InboxMap::make(0, InboxMap::bytesFor(kRanks, rows, 14336), kRanks);
      c.dispatch.outRowBytes = c.combine.rowBytes = 14336;
    };
  };
  expectWhenPushing("push_dispatch", &Case::dispatch, {roomFor(100)});
  expectWhenPushing("push_combine", &Case::combine, {roomFor(100)});
  expectWhenPushing("one_shot_dispatch", &Case::dispatch, {roomFor(80)});
  expectWhenPushing("one_shot_combine", &Case::combine, {roomFor(80)});
}

TEST(KernelChoice, AFirstHalfAlsoStagesIfAPeerWithinTheSplitCapacityMightNotPush) {
  Case c;
  c.comm.splitPushTokens = 64;
  c.dispatch.common.half = c.combine.common.half = Half::kFirst;
  for (const uint32_t room : {0, 64, 65}) {
    c.comm.map.splitTokens = room;
    EXPECT_EQ(alsoStages(c.comm, c.dispatch), room > 64);
    EXPECT_EQ(alsoStages(c.comm, c.combine), room > 64);
  }
}

Change boundOf(int tokens, epcclLayout_t layout = epcclExpertMajor) {
  return [=](Case& c) {
    c.dispatch.plan.layout = c.combine.plan.layout = layout;
    c.dispatch.plan.maxTokens = c.combine.plan.maxTokens = tokens;
    c.dispatch.plan.maxRecvTokens = c.combine.plan.maxRecvTokens = kRanks * tokens;
  };
}

TEST(KernelChoice, APlansBoundMattersOnlyToACombineThatMayHoldAPrefill) {
  expectKernel("one_shot_dispatch", &Case::dispatch, {boundOf(1 << 16)});
  expectWhenPushing("push_dispatch", &Case::dispatch, {boundOf(1 << 16)});
  expectKernel("one_shot_combine", &Case::combine, {boundOf(1024), boundOf(1 << 16, epcclMasked)});
  expectWhenPushing("push_combine", &Case::combine, {boundOf(1024), boundOf(1 << 16, epcclMasked)});
  expectWhenPushing("pipelined_combine", &Case::combine, {boundOf(1025), boundOf(4096, epcclRankMajor)});
  expectWith(boundOf(4096), "one_shot_combine", &Case::combine, {[](Case& c) {
               c.combine.rowBytes = 32;
               c.combine.out.tokens = kDepth + 1;
             }});
}

TEST(KernelChoice, ALargerBatchTakesThePipeline) {
  expectKernel("pipelined_dispatch", &Case::dispatch,
               {[](Case& c) { ++c.dispatch.in.tokens; }, [](Case& c) { c.dispatch.common.tiling.tiles = 2; },
                [](Case& c) { c.dispatch.plan.topk = 17; }, [](Case& c) { c.dispatch.inRowBytes = 0; },
                [](Case& c) { c.comm.oneShots = false; }, [](Case& c) { c.comm.sharedBytes = 48 << 10; }});
  expectKernel("pipelined_combine", &Case::combine,
               {[](Case& c) { c.combine.plan.maxTokens = static_cast<int32_t>(++c.combine.out.tokens); },
                [](Case& c) { c.combine.rowBytes = 0; }, [](Case& c) { c.comm.oneShots = false; }});
  EXPECT_EQ(kernelFor(&Case::allToAll), "pipelined_all_to_all");
}

TEST(KernelChoice, CombineInPlaceSkipsThePipelineAtAnySize) {
  expectKernel("one_shot_combine", &Case::combine, {[](Case& c) {
                 c.combine.plan.layout = epcclRankMajor;
                 c.combine.out.tokens = c.combine.plan.maxTokens = 4096;
                 c.combine.readableInPlace = true;
                 c.combine.registeredRows = {kSomeAddresses};
               }});
}

TEST(KernelChoice, NoCommunicatorLosesTheKernelsForSmallBatches) {
  const std::initializer_list<Change> onOneNode = {[](Case& c) { c.comm.map.masking = true; },
                                                   [](Case& c) { c.comm.map.ranks = 72; },
                                                   [](Case& c) { c.comm.hasTma = false; }};
  const Change direct = [](Case& c) { c.comm.map.linkBankBytes = 1; };
  const Change relayed = [](Case& c) { c.comm.map.linkBankBytes = c.comm.map.relayPairs = 1; };
  expectWhenPushing("push_dispatch_general", &Case::dispatch, onOneNode);
  expectWhenPushing("push_combine_general", &Case::combine, onOneNode);
  for (const auto& changes : {onOneNode, {direct}}) {
    expectKernel("one_shot_dispatch_general", &Case::dispatch, changes);
    expectKernel("one_shot_combine_general", &Case::combine, changes);
    expectKernel("pipelined_all_to_all_general", &Case::allToAll, changes);
  }
  expectKernel("pipelined_dispatch_general", &Case::dispatch, {relayed});
  expectKernel("pipelined_combine_general", &Case::combine, {relayed});
}

TEST(KernelChoice, NorDoesAFormat) {
  const std::initializer_list<Change> formats = {
      [](Case& c) { c.dispatch.scaleCount = c.dispatch.scaleBytes = 1; },
      [](Case& c) {
        c.dispatch.scaleCount = 33;
        c.dispatch.scaleBytes = 4;
      },
      [](Case& c) { c.dispatch.in.quantize = epcclQuantizeFp8PerToken; }};
  expectWhenPushing("push_dispatch_general", &Case::dispatch, formats);
  expectKernel("one_shot_dispatch_general", &Case::dispatch, formats);
}

TEST(KernelChoice, MicroscaledFormatsHaveKernelsOfTheirOwn) {
  const auto quantizesTo = [](epcclQuantize_t quantize) -> Change {
    return [=](Case& c) {
      c.dispatch.in.quantize = quantize;
      c.dispatch.scaleCount = 64;
      c.dispatch.scaleBytes = 1;
    };
  };
  const std::initializer_list<Change> formats = {quantizesTo(epcclQuantizeMxfp8),
                                                 quantizesTo(epcclQuantizeNvfp4), [](Case& c) {
                                                   c.dispatch.scaleCount = c.dispatch.scaleBytes = 4;
                                                   c.dispatch.in.flags = EPCCL_SWIZZLE_SCALES;
                                                 }};
  expectWhenPushing("push_dispatch_microscaled", &Case::dispatch, formats);
  expectKernel("one_shot_dispatch_microscaled", &Case::dispatch, formats);
  expectWith([](Case& c) { c.comm.oneShots = false; }, "pipelined_dispatch_microscaled", &Case::dispatch,
             formats);
  expectWith([](Case& c) { c.comm.map.linkBankBytes = c.comm.map.relayPairs = 1; },
             "pipelined_dispatch_microscaled_general", &Case::dispatch, formats);
}

TEST(KernelChoice, QuantizedSumsAreStaged) {
  const Change fp8 = [](Case& c) { c.combine.in.quantize = epcclQuantizeFp8Per128; };
  expectWhenPushing("one_shot_combine_fp8", &Case::combine, {fp8});
  expectWith(boundOf(4096), "pipelined_combine_fp8", &Case::combine, {fp8});
}

TEST(KernelChoice, WithCountersACallIsPushedOnlyInHalves) {
  const Change counters = [](Case& c) {
    c.comm.pushTokens = c.comm.splitPushTokens = kDepth;
    c.combine.in.counters = static_cast<int32_t*>(kAligned);
    c.combine.in.flags = EPCCL_TOKEN_WEIGHTS;
  };
  expectWith(counters, "push_combine_counters", &Case::combine,
             {[](Case& c) { c.combine.common.half = Half::kFirst; },
              [](Case& c) { c.combine.common.half = Half::kSecond; }});
  expectWith(counters, "pipelined_combine_serving", &Case::combine,
             {[](Case&) {}, [](Case& c) { c.comm.map.masking = true; },
              [](Case& c) { /* it would also have to stage */
                            c.combine.common.half = Half::kFirst;
                            c.combine.in.flags = 0;
                            c.comm.map.splitTokens = kDepth + 1;
              }});
  Case whole;
  EXPECT_FALSE(runsInHalves(whole.comm, whole.combine));
  counters(whole);
  EXPECT_TRUE(runsInHalves(whole.comm, whole.combine));
  --whole.comm.splitPushTokens;
  EXPECT_FALSE(runsInHalves(whole.comm, whole.combine));
}

void large(Case& c) { c.comm.oneShots = false; }

TEST(KernelChoice, EachOptionOfATrainingStepHasAKernelWithoutTheOthers) {
  expectKernel("pipelined_dispatch_options", &Case::dispatch,
               {[](Case& c) { c.dispatch.in.flags = EPCCL_SCALE_ROWS; },
                [](Case& c) { c.dispatch.in.flags = kWeightsOnly; }});
  expectKernel("pipelined_combine_options", &Case::combine,
               {[](Case& c) { c.combine.out.biases[1] = kAligned; },
                [](Case& c) { c.combine.in.flags = EPCCL_WEIGHT_GRADS; }});
  expectWith(large, "pipelined_dispatch_formats", &Case::dispatch,
             {[](Case& c) { c.dispatch.in.quantize = epcclQuantizeFp8PerToken; }});
  const Change withoutTma = [](Case& c) { c.comm.hasTma = false; };
  expectWith(large, "pipelined_dispatch_without_tma", &Case::dispatch, {withoutTma});
  expectWith(large, "pipelined_combine_without_tma", &Case::combine, {withoutTma});
}

TEST(KernelChoice, ALargeBatchForARegisteredOutputIsZeroCopy) {
  const Change registered = [](Case& c) {
    c.comm.map.bankBytes = 8 << 20;
    c.dispatch.plan.layout = epcclRankMajor;
    c.dispatch.in.tokens = 4096;
    c.dispatch.registeredRows = {kSomeAddresses};
  };
  const auto expertMajorOn = [](int sms) -> Change {
    return [=](Case& c) {
      c.dispatch.plan.layout = epcclExpertMajor;
      c.comm.defaultSms = sms;
    };
  };
  const auto scales = [](Case& c) { c.dispatch.scaleCount = c.dispatch.scaleBytes = 4; };
  expectWith(registered, "zero_copy_dispatch", &Case::dispatch,
             {[](Case&) {}, expertMajorOn(4), [](Case& c) { c.comm.map.ranks = 72; },
              [&](Case& c) {
                scales(c);
                c.dispatch.registeredScales = {kSomeAddresses};
              }});
  expectWith(registered, "one_shot_dispatch", &Case::dispatch,
             {[](Case& c) { c.dispatch.in.tokens = kDepth; }});
  expectWith(registered, "pipelined_dispatch", &Case::dispatch,
             {scales, expertMajorOn(8), [](Case& c) { c.dispatch.common.half = Half::kFirst; },
              [](Case& c) {
                c.dispatch.in.tokens = 1 << 16; /* beyond a manifest */
              }});
  expectWith(registered, "pipelined_dispatch_general", &Case::dispatch,
             {[](Case& c) { c.comm.map.masking = true; }, [](Case& c) { c.comm.map.linkBankBytes = 1; },
              [](Case& c) { c.dispatch.plan.topk = 33; }});
}

TEST(KernelChoice, RegisteredRowsOfExpertsAreReadInPlaceOnFewSms) {
  const Change registered = [](Case& c) {
    c.comm.map.bankBytes = 8 << 20;
    c.comm.defaultSms = 4;
    c.combine.plan.layout = epcclExpertMajor;
    c.combine.out.tokens = c.combine.plan.maxTokens = 4096;
    c.combine.registeredRows = {kSomeAddresses};
  };
  expectWith(registered, "zero_copy_combine", &Case::combine,
             {[](Case&) {}, [](Case& c) { c.combine.plan.layout = epcclMasked; },
              [](Case& c) { c.combine.in.flags = EPCCL_WEIGHTED; }});
  expectWith(
      registered, "pipelined_combine", &Case::combine,
      {[](Case& c) { c.comm.defaultSms = 8; }, [](Case& c) { c.combine.common.half = Half::kFirst; },
       [](Case& c) { c.combine.plan.maxRecvTokens = 1 << 20; }, [](Case& c) { c.combine.plan.topk = 2; }});
  expectWith(registered, "pipelined_combine_serving", &Case::combine,
             {[](Case& c) { c.comm.map.masking = true; },
              [](Case& c) { c.combine.in.counters = static_cast<int32_t*>(kAligned); }});
  expectWith(registered, "pipelined_combine_general", &Case::combine,
             {[](Case& c) { c.comm.map.linkBankBytes = 1; }});
}

TEST(KernelChoice, ACallNeverGetsAKernelThatLacksWhatItNeeds) {
  expectKernel("pipelined_dispatch_general", &Case::dispatch,
               {[](Case& c) { c.dispatch.plan.topk = 33; }, [](Case& c) { c.dispatch.in.rows = kOdd; },
                [](Case& c) { c.dispatch.out.rows = kOdd; }, [](Case& c) { c.dispatch.inRowBytes += 2; },
                [](Case& c) { c.dispatch.outRowBytes += 8; },
                [](Case& c) {
                  c.dispatch.in.flags = EPCCL_SCALE_ROWS;
                  c.dispatch.out.weightGrads = static_cast<float*>(kAligned);
                  c.dispatch.out.expertRows = kOdd;
                }});
  expectKernel("pipelined_combine_general", &Case::combine,
               {[](Case& c) { c.combine.plan.topk = 33; }, [](Case& c) { c.combine.in.rows = kOdd; },
                [](Case& c) { c.combine.out.rows = kOdd; }, [](Case& c) { c.combine.rowBytes += 2; },
                [](Case& c) { c.combine.out.biases[1] = kOdd; }});
  expectKernel("one_shot_combine_weights", &Case::combine,
               {[](Case& c) { c.combine.in.flags = EPCCL_TOKEN_WEIGHTS; }});
  expectKernel("pipelined_combine_weights", &Case::combine, {[](Case& c) {
                 c.comm.oneShots = false;
                 c.combine.plan.layout = epcclRankMajor;
                 c.combine.in.flags = EPCCL_WEIGHTED;
               }});
}

}  // namespace
}  // namespace epccl::gpu
