// The one-sided table over TCP on a real GPU, where a kernel waits for it while the program does other
// things.
#include <thread>

#include "plugin/one_sided_rank.h"
#include "plugin/tcp/cuda_driver.h"
#include "plugin/waiting_kernel.h"

namespace epccl {
namespace {

using plugin::tcp::check;
using plugin::tcp::driver;

constexpr size_t kWindowBytes = 2 << 20;
constexpr size_t kHalf = kWindowBytes / 2;
constexpr size_t kSignal = kWindowBytes - 8;
constexpr size_t kSeen = kWindowBytes - 16;

void require(cudaError_t result) { ASSERT_EQ(result, cudaSuccess); }

// As NCCL allocates its windows.
plugin::tcp::Mapping allocateWindow() {
  const CUmemAllocationProp kind{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  CUmemGenericAllocationHandle allocation = 0;
  check(driver().cuMemCreate(&allocation, kWindowBytes, &kind, 0), "allocate a window");
  plugin::tcp::Mapping mapping(allocation, kWindowBytes, kind.location);
  check(driver().cuMemRelease(allocation), "release a window");
  return mapping;
}

// Each would make copies in the program's context wait for the kernel in `busy`.
void loadAKernel(cudaStream_t /*busy*/) { require(launchUnusedKernel()); }

void freeMemory(cudaStream_t /*busy*/) {
  void* memory = nullptr;
  require(cudaMalloc(&memory, 32 << 20));
  require(cudaFree(memory));
}

void fillAllQueues(cudaStream_t busy) {
  void* onGpu = nullptr;
  void* onHost = nullptr;
  cudaEvent_t end = nullptr;
  require(cudaMalloc(&onGpu, 1 << 17));
  require(cudaMallocHost(&onHost, 1 << 17));
  require(cudaEventCreate(&end));
  require(cudaEventRecord(end, busy));
  for (int index = 0; index < 40; ++index) {
    cudaStream_t stream = nullptr;
    require(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, -(index % 2)));
    require(cudaStreamWaitEvent(stream, end));
    require(cudaMemcpyAsync(onHost, onGpu, 8, cudaMemcpyDeviceToHost, stream));
    require(cudaMemcpyAsync(onGpu, onHost, 1 << 17, cudaMemcpyHostToDevice, stream));
  }
}

struct Distraction {
  const char* name;
  void (*run)(cudaStream_t busy);
};

class WaitingKernel : public testing::TestWithParam<Distraction> {
  void SetUp() override {
    if (int gpus = 0; cudaGetDeviceCount(&gpus) == cudaSuccess && gpus > 0) return;
    const char* required = std::getenv("EPCCL_TEST_REQUIRE_GPU");
    ASSERT_TRUE(required == nullptr || *required == '0') << "a GPU is required, and there is none";
    GTEST_SKIP() << "no GPU";
  }
};

TEST_P(WaitingKernel, GetsItsPutsAndItsSignal) {
  require(cudaSetDevice(0));
  const std::array memory{allocateWindow(), allocateWindow()};
  const std::vector<char> sent = pattern(kHalf, 0);
  require(cudaMemcpy(memory[0].data(), sent.data(), kHalf, cudaMemcpyHostToDevice));
  require(cudaMemset(memory[1].data(), 0, kWindowBytes));
  require(cudaDeviceSynchronize());
  cudaStream_t busy = nullptr;
  require(cudaStreamCreateWithFlags(&busy, cudaStreamNonBlocking));

  const auto wordAt = [&](size_t offset) { return reinterpret_cast<uint64_t*>(memory[1].data() + offset); };
  std::promise<void> launched;
  std::jthread program;
  onRanks(2, [&](OneSidedRank& gin, int rank) {
    require(cudaSetDevice(0));
    const Window& window = gin.shareGpu(memory[rank].data(), kWindowBytes);
    if (rank == 1) {
      require(launchWaitingKernel(wordAt(kSignal), wordAt(kSeen), busy));
      program = std::jthread([&] { launched.set_value(), GetParam().run(busy); });
      return;
    }
    launched.get_future().wait();
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    size_t offset = 0;
    for (const size_t bytes : {8, 4, 4, 16, 512, 7520, 14464, 1, 2, 4, 8, 32, 301, 300'000})
      gin.put(1, window, offset, window, offset, bytes), offset += bytes;
    gin.putAndSignal(1, window, offset, window, offset, kHalf - offset, window, kSignal, 7, kAdd);
    gin.finish(gin.get(1, window, 0, window, kHalf, 8));
  });
  program.join();
  require(cudaDeviceSynchronize());

  uint64_t seen = 0;
  std::vector<char> received(kHalf);
  require(cudaMemcpy(&seen, wordAt(kSeen), sizeof seen, cudaMemcpyDeviceToHost));
  require(cudaMemcpy(received.data(), memory[1].data(), kHalf, cudaMemcpyDeviceToHost));
  EXPECT_EQ(seen, 7) << "the kernel gave up";
  EXPECT_TRUE(received == sent);
}

INSTANTIATE_TEST_SUITE_P(Gpu, WaitingKernel,
                         testing::Values(Distraction{"WhileAKernelIsLoaded", loadAKernel},
                                         Distraction{"WhileMemoryIsFreed", freeMemory},
                                         Distraction{"WhileAllQueuesWait", fillAllQueues}),
                         [](const auto& each) { return each.param.name; });

}  // namespace
}  // namespace epccl
