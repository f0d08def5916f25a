// The GPU engine's host side. tests/emulator runs these too.
#include "gpu/engine.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <future>
#include <numeric>
#include <thread>
#include <vector>

#include "base/error.h"
#include "gpu/runtime/call_chain.h"
#include "gpu/runtime/check.h"

namespace epccl::gpu {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

#define CHECK_CUDA(call) check(call, #call)

class GpuEngine : public testing::Test {
 protected:
  void SetUp() override {
    if (!hasCudaDevice()) {
      ASSERT_EQ(std::getenv("EPCCL_TEST_REQUIRE_GPU"), nullptr) << "there is no GPU";
      GTEST_SKIP() << "there is no GPU";
    }
    CHECK_CUDA(cudaSetDevice(0));
    engine_ = makeGpuEngine(-1);
    for (cudaStream_t& stream : streams_)
      CHECK_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  }

  void TearDown() override {
    if (!engine_) return;
    for (cudaStream_t stream : streams_) CHECK_CUDA(cudaStreamDestroy(stream));
  }

  // Copies through memory of every kind, and releases it.
  void useMemory() {
    const auto shared = engine_->allocator().allocateShareable(100);
    const auto view = engine_->allocator().map(shared.handle);
    const auto own = engine_->allocator().allocate(100);
    const auto pinned = engine_->allocator().allocateHost(100);
    for (const Memory* memory : {view.get(), own.get(), pinned.get()}) {
      const int written = 42;
      int read = 0;
      engine_->checkPointer(memory->data() + 99, "memory");
      engine_->allocator().copy(memory->data(), &written, sizeof written);
      engine_->allocator().copy(&read, memory->data(), sizeof read);
      EXPECT_EQ(read, written);
    }
    engine_->drain();
  }

  // A slow call and a quick one. Each notes its number in `order_` as it ends.
  void appendTwoCalls(CallChain& chain) {
    const cudaHostFn_t slow = [](void* order) {
      std::this_thread::sleep_for(30ms);
      static_cast<std::vector<int>*>(order)->push_back(0);
    };
    const cudaHostFn_t quick = [](void* order) { static_cast<std::vector<int>*>(order)->push_back(1); };
    chain.append(streams_[0], [&] { CHECK_CUDA(cudaLaunchHostFunc(streams_[0], slow, &order_)); });
    chain.append(streams_[1], [&] { CHECK_CUDA(cudaLaunchHostFunc(streams_[1], quick, &order_)); });
  }

  void makeWait(cudaStream_t stream, cudaStream_t other) {
    cudaEvent_t event = nullptr;
    CHECK_CUDA(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    CHECK_CUDA(cudaEventRecord(event, other));
    CHECK_CUDA(cudaStreamWaitEvent(stream, event, 0));
    CHECK_CUDA(cudaEventDestroy(event));
  }

  std::unique_ptr<Engine> engine_;
  cudaStream_t streams_[2]{};
  std::vector<int> order_;
};

TEST_F(GpuEngine, SharedMemoryOutlivesItsOwner) {
  std::vector<int> written(1000), read(1000);
  std::iota(written.begin(), written.end(), 1);
  const size_t bytes = written.size() * sizeof(int);
  auto owned = makeGpuEngine(0)->allocator().allocateShareable(bytes);
  const auto view = engine_->allocator().map(owned.handle);
  engine_->allocator().copy(owned.block->data(), written.data(), bytes);
  owned = {};
  engine_->allocator().copy(read.data(), view->data(), bytes);
  EXPECT_EQ(read, written);
}

TEST_F(GpuEngine, ZeroesRecycledHostMemory) {
  for (int round = 0; round < 2; ++round) {
    const auto memory = engine_->allocator().allocateHost(100);
    EXPECT_EQ(std::count(memory->data(), memory->data() + 100, std::byte{0}), 100);
    std::fill_n(memory->data(), 100, std::byte{1});
  }
}

TEST_F(GpuEngine, AcceptsMemoryFromEveryAllocator) {
  void* pointer = nullptr;
  CHECK_CUDA(cudaMalloc(&pointer, 100));
  EXPECT_NO_THROW(engine_->checkPointer(pointer, "plain"));
  CHECK_CUDA(cudaFree(pointer));
  CHECK_CUDA(cudaMallocManaged(&pointer, 100));
  EXPECT_NO_THROW(engine_->checkPointer(pointer, "managed"));
  CHECK_CUDA(cudaFree(pointer));

  // This has an address now, but memory only while the graph runs.
  CHECK_CUDA(cudaStreamBeginCapture(streams_[0], cudaStreamCaptureModeGlobal));
  CHECK_CUDA(cudaMallocAsync(&pointer, 100, streams_[0]));
  try {
    engine_->checkPointer(pointer, "a graph's");
  } catch (const UnmappedError&) {
    // A call under capture lets this error pass, and no other.
  }
  CHECK_CUDA(cudaFreeAsync(pointer, streams_[0]));
  cudaGraph_t graph = nullptr;
  CHECK_CUDA(cudaStreamEndCapture(streams_[0], &graph));
  CHECK_CUDA(cudaGraphDestroy(graph));
}

TEST_F(GpuEngine, NamesWhatItRefuses) {
  const std::vector<int> pageable(10);
  const int onStack = 0;
  const auto* const unmapped = reinterpret_cast<const int*>(0x1000);
  for (const int* pointer : {pageable.data(), &onStack, unmapped}) {
    EXPECT_THAT([&] { engine_->checkPointer(pointer, "in.rows"); },
                ThrowsMessage<Error>(HasSubstr("in.rows")));
  }
  EXPECT_THAT([] { makeGpuEngine(999); }, ThrowsMessage<Error>(HasSubstr("device 999")));
  for (const size_t bytes : {size_t{1} << 50, SIZE_MAX}) {
    EXPECT_THAT([&] { engine_->allocator().allocateShareable(bytes); },
                ThrowsMessage<Error>(HasSubstr(std::to_string(bytes))));
  }
  useMemory();
}

TEST_F(GpuEngine, SharesTheGpuAmongItsRanks) {
  int sms = 0;
  CHECK_CUDA(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0));
  const auto defaultSms = [](int configured, int ranksOnDevice) {
    std::byte* const workspaces[] = {nullptr};
    const auto engine = makeGpuEngine(0);
    engine->attach({.workspaces = workspaces, .ranksOnDevice = ranksOnDevice, .sms = configured});
    return engine->defaultSms();
  };
  EXPECT_EQ(defaultSms(3, 1), 3);
  EXPECT_EQ(defaultSms(1000, 4), sms / 4);
  EXPECT_EQ(defaultSms(0, sms), 1);
  EXPECT_THAT([&] { defaultSms(0, sms + 1); }, ThrowsMessage<Error>(HasSubstr("ranks share GPU 0")));
}

TEST_F(GpuEngine, WorksWhileAnotherGpuIsCurrent) {
  if (cudaSetDevice(1) != cudaSuccess) GTEST_SKIP() << "there is only one GPU";
  useMemory();
  const auto other = makeGpuEngine(-1);
  EXPECT_EQ(other->cudaDevice(), 1);
  EXPECT_NE(other->uuid(), engine_->uuid());
  const auto memory = other->allocator().allocate(16);
  EXPECT_THAT([&] { engine_->checkPointer(memory->data(), "in.rows"); },
              ThrowsMessage<Error>(HasSubstr("of GPU 1")));
}

TEST_F(GpuEngine, NeverWaitsForOtherStreams) {
  struct Hold {
    std::promise<void> release;
    bool timedOut = false;
  } hold;
  const cudaHostFn_t block = [](void* data) {
    Hold& state = *static_cast<Hold*>(data);
    state.timedOut = state.release.get_future().wait_for(10s) == std::future_status::timeout;
  };
  CHECK_CUDA(cudaLaunchHostFunc(streams_[0], block, &hold));
  useMemory();
  makeGpuEngine(0);
  hold.release.set_value();
  CHECK_CUDA(cudaStreamSynchronize(streams_[0]));
  EXPECT_FALSE(hold.timedOut);
}

TEST_F(GpuEngine, LeavesAnotherThreadsCaptureAlone) {
  CHECK_CUDA(cudaStreamBeginCapture(streams_[0], cudaStreamCaptureModeGlobal));
  std::async(std::launch::async, [&] {
    useMemory();
    EXPECT_TRUE(engine_->isCapturing(streams_[0]));
    EXPECT_FALSE(engine_->isCapturing(streams_[1]));
    CallChain().append(streams_[1], [] {});
  }).get();
  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamEndCapture(streams_[0], &graph), cudaSuccess);
  CHECK_CUDA(cudaGraphDestroy(graph));
}

TEST_F(GpuEngine, ChainsEagerAndCapturedCallsAcrossStreams) {
  CallChain chain;
  for (int round = 0; round < 6; ++round) {  // more captures than the chain remembers
    order_.clear();
    appendTwoCalls(chain);

    CHECK_CUDA(cudaStreamBeginCapture(streams_[0], cudaStreamCaptureModeGlobal));
    makeWait(streams_[1], streams_[0]);
    appendTwoCalls(chain);
    makeWait(streams_[0], streams_[1]);
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    CHECK_CUDA(cudaStreamEndCapture(streams_[0], &graph));
    CHECK_CUDA(cudaGraphInstantiate(&executable, graph, 0));

    chain.awaitEagerCalls();
    EXPECT_THAT(order_, ElementsAre(0, 1));
    CHECK_CUDA(cudaGraphLaunch(executable, streams_[0]));
    CHECK_CUDA(cudaStreamSynchronize(streams_[0]));
    EXPECT_THAT(order_, ElementsAre(0, 1, 0, 1));
    CHECK_CUDA(cudaGraphExecDestroy(executable));
    CHECK_CUDA(cudaGraphDestroy(graph));
  }
}

}  // namespace
}  // namespace epccl::gpu
