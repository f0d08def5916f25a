// Bad arguments are refused by name before anything is launched: only rank 0 makes these calls, and the
// step that follows still matches its peer's.
#include <cmath>

#include "support/step.h"
#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_SUITE(Arguments);

// Runs `call` on copies of the valid `in` and `out`, after the change.
#define REFUSED(name, change)                                                   \
  {                                                                             \
    [[maybe_unused]] auto in = validIn;                                         \
    [[maybe_unused]] auto out = validOut;                                       \
    change;                                                                     \
    requireError(call(in, out), ncclInvalidArgument, {name}, "after " #change); \
  }

template <class Enum>
void setNumber(Enum& field, int value) {
  std::memcpy(&field, &value, sizeof field);  // as a C caller can
}

template <class T>
T* offByOne(T* pointer) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(pointer) + 1);
}

std::function<void(Rank&)> beforeAStep(const std::function<void(Rank&, Step&)>& badCalls) {
  return [badCalls](Rank& rank) {
    Step step(rank, randomRouting({2, 8, 2}, {128}), {.flags = EPCCL_WEIGHTED, .scaleCount = 2},
              {.flags = EPCCL_WEIGHT_GRADS});
    if (rank.id == 0) badCalls(rank, step);
    step.runAndCheck();
  };
}

TEST_P(Arguments, OfShapes) {
  run({.ranks = 2}, beforeAStep([](Rank& rank, Step& step) {
        const epcclShape_t validIn = planShape({2, 8, 2}, 16);
        const int validOut = 0;
        epcclPlan_t plan = nullptr;
        const auto call = [&](const epcclShape_t& shape, int) {
          return epcclPlanCreate(&plan, rank.comm, &shape);
        };
        REFUSED("size", in.size = 0)
        REFUSED("experts", in.experts = 0)
        REFUSED("experts", in.experts = EPCCL_MAX_EXPERTS + 1)
        REFUSED("topk", in.topk = 0)
        REFUSED("topk", in.topk = EPCCL_MAX_TOPK + 1)
        REFUSED("layout", setNumber(in.layout, 3))
        REFUSED("layout", setNumber(in.layout, 99))
        REFUSED("localExperts", in.localExperts = 3)
        REFUSED("localExperts", in.localExperts = EPCCL_MAX_EXPERT_PLACES / 2 + 1)
        REFUSED("alignment", in.alignment = -1)
        REFUSED("maxTokens", in.maxTokens = -1)
        REFUSED("maxTokens", in.maxTokens = int64_t{1} << 40)
        REFUSED("maxRecvTokens", in.maxRecvTokens = -1)
        REFUSED("maxRecvTokens", in.maxRecvTokens = INT64_MAX)
        REQUIRE_ERROR(epcclPlanCreate(nullptr, rank.comm, &validIn), ncclInvalidArgument, "plan");
        REQUIRE_ERROR(epcclPlanCreate(&plan, nullptr, &validIn), ncclInvalidArgument, "comm");
        REQUIRE_ERROR(epcclPlanCreate(&plan, rank.comm, nullptr), ncclInvalidArgument, "shape");

        size_t bytes = 0;
        REQUIRE_OK(epcclPlanGetSizes(rank.comm, &validIn, &bytes, nullptr));
        void* memory = step.dispatch.out.rows;
        REQUIRE_ERROR(epcclPlanCreateIn(&plan, rank.comm, &validIn, memory, bytes - 1), ncclInvalidArgument,
                      "bytes", std::to_string(bytes));
        REQUIRE_ERROR(epcclPlanCreateIn(&plan, rank.comm, &validIn, nullptr, bytes), ncclInvalidArgument,
                      "memory");
        REQUIRE_ERROR(epcclPlanCreateIn(&plan, rank.comm, &validIn, offByOne(memory), bytes),
                      ncclInvalidArgument, "memory");
        REQUIRE(plan == nullptr);
      }));
}

TEST_P(Arguments, OfDispatch) {
  run({.ranks = 2}, beforeAStep([](Rank& rank, Step& step) {
        const epcclDispatchIn_t& validIn = step.dispatch.in;
        const epcclDispatchOut_t& validOut = step.dispatch.out;
        const auto call = [&](const epcclDispatchIn_t& in, const epcclDispatchOut_t& out) {
          return epcclDispatch(step.plan, &in, &out, rank.stream);
        };
        REFUSED("in->size", in.size = 0)
        REFUSED("out->size", out.size = 3)
        REFUSED("flags", in.flags |= 0x8000)
        REFUSED("flags", in.flags |= EPCCL_WEIGHT_GRADS)
        REFUSED("EPCCL_WEIGHTED", in.flags = EPCCL_SCALE_ROWS)
        REFUSED("EPCCL_SCALE_ROWS", in.flags |= EPCCL_SCALE_ROWS)
        REFUSED("sms", in.sms = -1)
        REFUSED("tokens", in.tokens = -1)
        REFUSED("maxTokens", in.tokens = 129)
        REFUSED("in->ids", in.ids = nullptr)
        REFUSED("in->ids", in.ids = offByOne(in.ids))
        REFUSED("idType", in.idType = ncclFloat32)
        REFUSED("in->weights", in.weights = nullptr)
        REFUSED("in->rows", in.rows = nullptr)
        REFUSED("in->rows", in.rows = offByOne(in.rows))
        REFUSED("in->type", setNumber(in.type, 99))
        REFUSED("in->type", setNumber(in.type, -1))
        REFUSED("in->idType", setNumber(in.idType, 99))
        REFUSED("quantize", setNumber(in.quantize, -1))
        REFUSED("hidden", in.hidden = -1)
        REFUSED("hidden", in.hidden = int64_t{1} << 62)
        REFUSED("in->scales", in.scales = nullptr)
        REFUSED("scaleType", in.scaleType = ncclFloat64)
        REFUSED("scaleCount", in.scaleCount = -1)
        REFUSED("scaleStrides", in.scaleStrides[1] = INT64_MAX)
        REFUSED("quantize", setNumber(in.quantize, 5))
        REFUSED("globalScale", in.globalScale = in.weights)
        REFUSED("globalScale",
                (in.quantize = epcclQuantizeNvfp4, in.scaleCount = 0, in.globalScale = offByOne(in.weights)))
        REFUSED("EPCCL_SWIZZLE_SCALES", in.flags |= EPCCL_SWIZZLE_SCALES)
        REFUSED("EPCCL_SWIZZLE_SCALES",
                (in.flags |= EPCCL_SWIZZLE_SCALES, in.scaleType = ncclInt32, in.scaleCount = 0))
        REFUSED("EPCCL_SWIZZLE_SCALES",
                (in.flags |= EPCCL_SWIZZLE_SCALES, in.scaleCount = 0, in.quantize = epcclQuantizeFp8Per128))
        REFUSED("scalePitch",
                (in.flags |= EPCCL_SWIZZLE_SCALES, in.scaleType = ncclUint8, out.scalePitch = out.capacity))
        REFUSED("out->scales", (in.flags |= EPCCL_SWIZZLE_SCALES, in.scaleType = ncclUint8,
                                out.scales = offByOne(out.scales)))
        REFUSED("scaleCount", in.quantize = epcclQuantizeFp8Per128)
        REFUSED("type", (in.quantize = epcclQuantizeFp8Per128, in.scaleCount = 0, in.type = ncclFloat32))
        REFUSED("scaleFormat",
                (in.quantize = epcclQuantizeFp8Per128, in.scaleCount = 0, setNumber(in.scaleFormat, 3)))
        REFUSED("out->rows", out.rows = nullptr)
        REFUSED("overlap", in.rows = out.rows)
        REFUSED("capacity", out.capacity = -1)
        REFUSED("capacity", out.capacity = int64_t{1} << 40)
        REFUSED("out->scales", out.scales = nullptr)
        REFUSED("scalePitch", out.scalePitch = out.capacity - 1)
        REFUSED("demand", out.demand = offByOne(out.demand))
        REFUSED("expertRows",
                (in.flags |= EPCCL_SCALE_ROWS, in.scaleCount = 0, out.weightGrads = out.weights))
        if (rank.onGpu) {
          int64_t onTheHost[256] = {};
          REFUSED("in->ids", in.ids = onTheHost)
          REFUSED("out->rows", out.rows = onTheHost)
          REFUSED("globalScale", (in.quantize = epcclQuantizeNvfp4, in.scaleCount = 0,
                                  in.globalScale = reinterpret_cast<float*>(onTheHost)))
          REFUSED("expertLoad", out.expertLoad = onTheHost)
        }
        REQUIRE_ERROR(epcclDispatch(nullptr, &validIn, &validOut, rank.stream), ncclInvalidArgument, "plan");
        REQUIRE_ERROR(epcclDispatch(step.plan, nullptr, &validOut, rank.stream), ncclInvalidArgument,
                      "in is");
        REQUIRE_ERROR(epcclDispatch(step.plan, &validIn, nullptr, rank.stream), ncclInvalidArgument,
                      "out is");
        REQUIRE_ERROR(epcclRoute(step.plan, nullptr, nullptr, rank.stream), ncclInvalidArgument, "in is");

        epcclDispatchIn_t reuse = validIn;
        reuse.flags |= EPCCL_REUSE_ROUTING;
        REQUIRE_ERROR(call(reuse, validOut), ncclInvalidUsage, "EPCCL_REUSE_ROUTING");
        REQUIRE_ERROR(epcclCombine(step.plan, &step.combine.in, &step.combine.out, rank.stream),
                      ncclInvalidUsage, "dispatch");
      }));
}

TEST_P(Arguments, OfCombine) {
  run({.ranks = 2}, [](Rank& rank) {
    Step step(rank, randomRouting({2, 8, 2}, {16}), {},
              {.flags = EPCCL_WEIGHT_GRADS, .biases = {true, true}});
    const epcclCombineIn_t& validIn = step.combine.in;
    const epcclCombineOut_t& validOut = step.combine.out;
    const auto call = [&](const epcclCombineIn_t& in, const epcclCombineOut_t& out) {
      return epcclCombine(step.plan, &in, &out, rank.stream);
    };
    step.dispatch.run(step.plan);
    if (rank.id == 0) {
      REFUSED("in->size", in.size = 0)
      REFUSED("out->size", out.size = 0)
      REFUSED("flags", in.flags |= EPCCL_REUSE_ROUTING)
      REFUSED("sms", in.sms = -1)
      REFUSED("in->tokenWeights", in.flags |= EPCCL_TOKEN_WEIGHTS)
      REFUSED("EPCCL_WEIGHTED", in.flags |= EPCCL_TOKEN_WEIGHTS | EPCCL_WEIGHTED)
      REFUSED("in->rows", in.rows = nullptr)
      REFUSED("in->type", in.type = ncclInt32)
      REFUSED("hidden", in.hidden = -1)
      REFUSED("flags", in.flags |= EPCCL_SWIZZLE_SCALES)
      REFUSED("in->quantize", in.quantize = epcclQuantizeMxfp8)
      REFUSED("in->quantize", setNumber(in.quantize, -1))
      REFUSED("in->type", (in.quantize = epcclQuantizeFp8Per128, in.type = ncclFloat32))
      const int32_t* counters = step.dispatch.out.expertCounts;
      const int32_t onTheHost[1] = {};
      REFUSED("counterTarget", (in.counters = counters, in.counterRows = 64))
      REFUSED("counterRows", (in.counters = counters, in.counterTarget = 1, in.counterRows = -1))
      REFUSED("counterRows",
              (in.counters = counters, in.counterTarget = 1, in.counterRows = int64_t{1} << 31))
      REFUSED("rank-major", (in.counters = counters, in.counterTarget = 1))
      REFUSED("in->counters", (in.counters = offByOne(counters), in.counterTarget = 1, in.counterRows = 64))
      if (rank.onGpu)
        REFUSED("in->counters", (in.counters = onTheHost, in.counterTarget = 1, in.counterRows = 64))
      REFUSED("in->weightGrads", in.weightGrads = nullptr)
      REFUSED("out->rows", out.rows = nullptr)
      REFUSED("overlap", in.rows = out.rows)
      REFUSED("out->tokens", out.tokens = 15)
      REFUSED("biases[1]", out.biases[1] = offByOne(out.biases[1]))
      epcclCombineIn_t weighted = validIn;
      weighted.flags = EPCCL_WEIGHTED;
      REQUIRE_ERROR(call(weighted, validOut), ncclInvalidUsage, "EPCCL_WEIGHTED");
      REQUIRE_ERROR(epcclComplete(nullptr, rank.stream), ncclInvalidArgument, "plan");
    }
    step.combine.run(step.plan);
    step.check();
  });
}

TEST_P(Arguments, OfAllToAllv) {
  struct Side {
    void* buffer;
    int64_t capacity;
    int64_t* counts;
    ncclDataType_t type = ncclInt32;
  };
  run({.ranks = 2}, beforeAStep([](Rank& rank, Step& step) {
        const Side validIn{step.dispatch.out.rows, 16, step.dispatch.out.expertLoad};
        const Side validOut{step.combine.out.rows, 16, step.dispatch.out.waitNanoseconds};
        const auto call = [&](const Side& in, const Side& out) {
          return epcclAllToAllv(in.buffer, in.capacity, in.counts, out.buffer, out.capacity, out.counts,
                                in.type, rank.comm, rank.stream);
        };
        REFUSED("sendBuffer", in.buffer = nullptr)
        REFUSED("sendCapacity", in.capacity = -1)
        REFUSED("sendCounts", in.counts = nullptr)
        REFUSED("recvBuffer", out.buffer = offByOne(out.buffer))
        REFUSED("recvCapacity", out.capacity = INT64_MAX)
        REFUSED("recvCounts", out.counts = offByOne(out.counts))
        REFUSED("type", setNumber(in.type, 15))  // passed by value, so within the enum's range
        REFUSED("overlap", out.buffer = in.buffer)
      }));
}

TEST_P(Arguments, OfCommunicators) {
  run({.ranks = 2}, beforeAStep([](Rank& rank, Step&) {
        const epcclConfig_t& validIn = rank.config;
        const int validOut = 0;
        epcclComm_t comm = nullptr;
        const auto call = [&](const epcclConfig_t& config, int) {
          return epcclCommInitAll(&comm, 1, nullptr, nullptr, &config);
        };
        REFUSED("size", in.size = 0)
        REFUSED("device", setNumber(in.device, 3))
        REFUSED("device", setNumber(in.device, 99))
        REFUSED("sms", in.sms = -1)
        REFUSED("timeoutSeconds", in.timeoutSeconds = -1)
        REFUSED("splitTokens", in.splitTokens = -1)
        REFUSED("splitRowBytes", in.splitRowBytes = INT64_MAX)

        const epcclUniqueId blank{};
        REQUIRE_ERROR(epcclCommInitRank(nullptr, 1, blank, 0, nullptr, &validIn), ncclInvalidArgument,
                      "comm");
        REQUIRE_ERROR(epcclCommInitRank(&comm, 0, blank, 0, nullptr, &validIn), ncclInvalidArgument,
                      "nranks");
        REQUIRE_ERROR(epcclCommInitRank(&comm, EPCCL_MAX_RANKS + 1, blank, 0, nullptr, &validIn),
                      ncclInvalidArgument, "nranks");
        REQUIRE_ERROR(epcclCommInitRank(&comm, 2, blank, 2, nullptr, &validIn), ncclInvalidArgument,
                      "rank is 2");
        REQUIRE_ERROR(epcclCommInitRank(&comm, 1, blank, 0, nullptr, &validIn), ncclInvalidArgument,
                      "epcclGetUniqueId");
        REQUIRE(comm == nullptr);
        REQUIRE_ERROR(epcclGetUniqueId(nullptr), ncclInvalidArgument, "id");
        REQUIRE_ERROR(epcclGetVersion(nullptr), ncclInvalidArgument, "version");
        REQUIRE_ERROR(epcclCommSetTimeout(rank.comm, NAN), ncclInvalidArgument, "seconds");
        REQUIRE_ERROR(epcclCommGetAsyncError(rank.comm, nullptr), ncclInvalidArgument, "asyncError");
        REQUIRE_ERROR(epcclCommGetInfo(rank.comm, nullptr), ncclInvalidArgument, "info");
        REQUIRE_ERROR(epcclCommGetStats(rank.comm, nullptr), ncclInvalidArgument, "stats");
        REQUIRE_ERROR(epcclCommAbort(nullptr), ncclInvalidArgument, "comm");
        REQUIRE_ERROR(epcclMemAlloc(rank.comm, nullptr, 16), ncclInvalidArgument, "pointer");
      }));
}

TEST_P(Arguments, StructsMayBeOlderOrNewer) {
  run({.ranks = 2}, [](Rank& rank) {
    Step step(rank, randomRouting({2, 8, 2}, {16}));
    struct {
      epcclDispatchIn_t known;
      int64_t unknown;
    } newer{step.dispatch.in, 1};
    newer.known.size = sizeof newer;
    REQUIRE_ERROR(epcclDispatch(step.plan, &newer.known, &step.dispatch.out, rank.stream),
                  ncclInvalidArgument, "size");
    newer.unknown = 0;
    if (rank.id == 1) {
      newer.known.size = offsetof(epcclDispatchIn_t, scales);
      newer.known.scaleCount = -1;  // past its end
    }
    REQUIRE_OK(epcclDispatch(step.plan, &newer.known, &step.dispatch.out, rank.stream));
    step.combine.run(step.plan);
    step.check();
  });
}

}  // namespace
}  // namespace epccl::test
