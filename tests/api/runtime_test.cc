// What an application does with CUDA around the calls: mapping memory itself, loading code, blocking
// launches.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <optional>

#include "support/masking.h"
#include "support/world.h"

#define DRIVER(name) reinterpret_cast<decltype(&(name))>(driverFunction(#name))
#define REQUIRE_DRIVER(name, ...) REQUIRE_EQ(DRIVER(name)(__VA_ARGS__), CUDA_SUCCESS)

namespace epccl::test {
namespace {

EPCCL_GPU_SUITE(Runtime);

TEST_P(Runtime, TraceNamesTheKernelOfEachCall) {
  for (const std::string level : {"info", "trace"}) {
    std::string dispatched;
    std::string combined;
    testing::internal::CaptureStderr();
    run({.ranks = 1, .environment = {{"EPCCL_DEBUG", level}}}, [&](Rank& rank) {
      REQUIRE(*rank.stats().kernel == '\0');
      Step step(rank, randomRouting({1, 4, 2}, {8}), {.sms = 1}, {.sms = 2});
      step.dispatch.run(step.plan);
      dispatched = rank.stats().kernel;
      step.combine.run(step.plan);
      combined = rank.stats().kernel;
    });
    const std::string log = testing::internal::GetCapturedStderr();
    EXPECT_NE(dispatched.find("dispatch"), std::string::npos) << dispatched;
    EXPECT_NE(combined.find("combine"), std::string::npos) << combined;
    for (const std::string& call : {dispatched + " on up to 1 SMs", combined + " on up to 2 SMs"})
      EXPECT_EQ(log.find("TRACE rank 0: kernel " + call) != std::string::npos, level == "trace") << log;
  }
}

TEST_P(Runtime, WithoutPeerAccessRanksShareHostMemory) {
  testing::internal::CaptureStderr();
  run({.ranks = 2, .environment = {{"NCCL_P2P_DISABLE", "1"}, {"EPCCL_DEBUG", "info"}}, .nodes = "1"},
      [](Rank& rank) {
        void* buffer = nullptr;
        REQUIRE_OK(epcclMemAlloc(rank.comm, &buffer, 8 << 20));
        for (const int tokens : {3, 300})
          Step(rank, randomRouting({2, 4, 2}, {tokens}), {}, {.rowsAt = buffer}).runAndCheck();
        REQUIRE_OK(epcclMemFree(rank.comm, buffer));
      });
  const std::string log = testing::internal::GetCapturedStderr();
  EXPECT_NE(log.find("workspace in host memory"), std::string::npos) << log;
}

// A bound of thousands of tokens, on one node and on two. The batch has more weights than fit the signals.
TEST_P(Runtime, TraceNamesOneKernelForACombineWithTokenWeights) {
  for (const char* nodes : {"1", "2x1"}) {
    testing::internal::CaptureStderr();
    run({.ranks = 2, .environment = {{"EPCCL_DEBUG", "trace"}}, .nodes = nodes}, [](Rank& rank) {
      const reference::Shape shape{2, 8, 8, epcclExpertMajor};
      Step(rank, planShape(shape, 5000), randomRouting(shape, {520, 1}), {.hidden = 8},
           {.flags = EPCCL_TOKEN_WEIGHTS, .hidden = 8})
          .runAndCheck();
    });
    const std::string log = testing::internal::GetCapturedStderr();
    int kernels = 0;
    for (size_t at = 0; (at = log.find("TRACE rank 0: kernel ", at)) != std::string::npos; ++at) ++kernels;
    EXPECT_EQ(kernels, 2) << log;
  }
}

void* driverFunction(const char* name) {
  void* address = nullptr;
  cudaDriverEntryPointQueryResult found{};
  const cudaError_t result =
      cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault, &found);
  return result == cudaSuccess && found == cudaDriverEntryPointSuccess ? address : nullptr;
}

// As PyTorch's expandable segments are: adjacent mappings, and then addresses that have no memory yet.
class Segment {
 public:
  static constexpr size_t kMappings = 3;

  explicit Segment(int gpu) {
    const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                         .location = {CU_MEM_LOCATION_TYPE_DEVICE, gpu}};
    const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    REQUIRE_DRIVER(cuMemGetAllocationGranularity, &each_, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    REQUIRE_DRIVER(cuMemAddressReserve, &start_, (kMappings + 1) * each_, 0, 0, 0);
    for (size_t index = 0; index < kMappings; ++index) {
      CUmemGenericAllocationHandle handle = 0;
      REQUIRE_DRIVER(cuMemCreate, &handle, each_, &properties, 0);
      REQUIRE_DRIVER(cuMemMap, start_ + index * each_, each_, 0, handle, 0);
      REQUIRE_DRIVER(cuMemSetAccess, start_ + index * each_, each_, &access, 1);
      REQUIRE_DRIVER(cuMemRelease, handle);
    }
  }
  Segment(const Segment&) = delete;
  ~Segment() {
    for (size_t index = 0; index < kMappings; ++index) DRIVER(cuMemUnmap)(start_ + index * each_, each_);
    DRIVER(cuMemAddressFree)(start_, (kMappings + 1) * each_);
  }

  std::byte* endOf(size_t mapping) const {
    return reinterpret_cast<std::byte*>(start_ + (mapping + 1) * each_);
  }
  std::byte* unmapped() const { return endOf(kMappings - 1); }

 private:
  CUdeviceptr start_ = 0;
  size_t each_ = 0;
};

void withSegment(Rank& rank, const std::function<void(const Segment&)>& body) {
  std::optional<Segment> segment;
  rank.quietly([&] { segment.emplace(gpuOf(rank.id)); });
  body(*segment);
  rank.quietly([&] { segment.reset(); });
}

TEST_P(Runtime, RowsMaySpanTwoMappings) {
  run({.ranks = 2}, [](Rank& rank) {
    withSegment(rank, [&](const Segment& segment) {
      constexpr size_t kBytes = 20 * 64 * 2;
      constexpr size_t kBefore = 1040;  // bytes in the first of the two, which end within a row
      const auto copy = [&](void* to, const void* from) {
        rank.engine.copy(to, from, kBefore);
        rank.engine.copy(static_cast<std::byte*>(to) + kBefore, static_cast<const std::byte*>(from) + kBefore,
                         kBytes - kBefore);
      };
      Step step(rank, randomRouting({2, 8, 2}, {20}));
      copy(segment.endOf(0) - kBefore, step.dispatch.in.rows);
      step.dispatch.in.rows = segment.endOf(0) - kBefore;
      void* const sums = std::exchange(step.combine.out.rows, segment.endOf(1) - kBefore);
      step.run();
      rank.wait();
      copy(sums, step.combine.out.rows);
      step.check();
    });
  });
}

TEST_P(Runtime, AnAddressWithoutMemoryIsRefusedUnlessAGraphMayProvideIt) {
  run({.ranks = 1}, [](Rank& rank) {
    withSegment(rank, [&](const Segment& segment) {
      const RoutingPtr routing = randomRouting({1, 8, 2}, {20});
      Step step(rank, routing);
      epcclDispatchIn_t in = step.dispatch.in;
      in.rows = segment.unmapped();
      const auto dispatch = [&] { return epcclDispatch(step.plan, &in, &step.dispatch.out, rank.stream); };
      REQUIRE_ERROR(dispatch(), ncclInvalidArgument, "in->rows", "no memory");
      const Graph neverLaunched(rank.stream, [&] { REQUIRE_OK(dispatch()); });

      const epcclShape_t shape = planShape(*routing, rank.id);
      epcclPlan_t plan = nullptr;
      REQUIRE_OK(epcclPlanCreateIn(&plan, rank.comm, &shape, segment.unmapped(), 1 << 20));
      REQUIRE_ERROR(epcclRoute(plan, &step.dispatch.in, nullptr, rank.stream), ncclInvalidArgument,
                    "the plan's memory");
      REQUIRE_OK(epcclPlanDestroy(plan));
      step.runAndCheck();
    });
  });
}

TEST_P(Runtime, ARefusalCountsOnlyOnceTheStreamHasReachedItAndUntilAGraphReplacesIt) {
  run({.ranks = 2, .environment = {{"EPCCL_RETRY_TIMEOUT", "100ms"}}}, [](Rank& rank) {
    Step step(rank, randomRouting({2, 8, 2}, {20}));
    std::optional<Graph> graph;
    rank.quietly([&] { graph.emplace(rank.stream, [&] { step.run(); }); });
    if (rank.id == 1) holdUp(rank.stream, 500);
    step.run();
    if (rank.id == 1)
      REQUIRE_ERROR(epcclDispatch(step.plan, nullptr, nullptr, rank.stream), ncclInvalidArgument);
    rank.wait();
    rank.lag(300);
    rank.barrier();
    if (rank.id == 0) rank.lag(100);
    graph->launch(rank.stream);
    if (rank.id == 1) rank.lag(500);
    graph->launch(rank.stream);
    rank.wait();
  });
}

// Rank 0 makes a dispatch and goes on to `meanwhile`. Rank 1 joins it late, and dies instead of joining the
// next.
std::function<void(Rank&)> lateAndThenDead(const std::function<void(Rank&)>& meanwhile) {
  return [=](Rank& rank) {
    Step step(rank, randomRouting({2, 8, 2}, {20}));
    const auto call = [&] {
      step.dispatch.run(step.plan);
      if (rank.id == 0) meanwhile(rank);
    };
    if (rank.id == 1) rank.lag(200);
    call();
    rank.wait();
    step.dispatch.check();
    rank.barrier();
    if (rank.id == 1) {
      rank.lag(200);
      std::_Exit(EXIT_SUCCESS);
    }
    rank.expectReport(ncclRemoteError, {"rank 1 is gone"}, call);
  };
}

// Loading code waits for running kernels, and holds up the CUDA calls of other threads meanwhile.
void loadAndLaunch(Rank& rank) {
  CUmodule module = nullptr;
  CUfunction kernel = nullptr;
  REQUIRE_DRIVER(cuModuleLoadData, &module,
                 ".version 7.0\n.target sm_80\n.address_size 64\n.visible .entry idle() { ret; }\n");
  REQUIRE_DRIVER(cuModuleGetFunction, &kernel, module, "idle");
  REQUIRE_DRIVER(cuLaunchKernel, kernel, 1, 1, 1, 1, 1, 1, 0, rank.stream, nullptr, nullptr);
}

TEST_P(Runtime, AKernelIsFirstLoadedWhileACallWaits) {
  if (DRIVER(cuModuleLoadData) == nullptr) GTEST_SKIP() << "this driver loads no code";
  run({.ranks = 2, .processes = true, .arenaBytes = 4 << 20}, lateAndThenDead(loadAndLaunch));
  run({.ranks = 2, .nodes = "1", .masking = true}, [](Rank& rank) {
    Step step(rank, without(*randomRouting({2, 8, 2}, {20}), 1));
    REQUIRE_OK(epcclCommSetTimeout(rank.comm, 1000));
    rank.barrier();
    if (rank.id == 1) {
      rank.lag(200);
      return REQUIRE_OK(epcclCommAbort(rank.comm));
    }
    step.dispatch.run(step.plan);
    loadAndLaunch(rank);
    step.combine.run(step.plan);
    step.check();
  });
}

TEST_P(Runtime, LaunchesMayBlock) {
  run({.ranks = 2, .processes = true, .environment = {{"CUDA_LAUNCH_BLOCKING", "1"}}, .arenaBytes = 4 << 20},
      lateAndThenDead([](Rank&) {}));
}

}  // namespace
}  // namespace epccl::test
