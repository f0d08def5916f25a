// Puts a test program's communicators on the verbs stand-in, at its worst: NICs reorder and acknowledge late,
// and what they write to a GPU stays hidden until it is flushed, unless that GPU is said to need no flush.
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <cstring>

#include "net/fake_verbs.h"
#include "support/engine.h"

namespace epccl::test {
namespace {

bool isOnGpu(const void* pointer) {
  cudaPointerAttributes attributes{};
  return cudaPointerGetAttributes(&attributes, pointer) == cudaSuccess &&
         attributes.type == cudaMemoryTypeDevice;
}

class OnFabric : public testing::Environment {
  void SetUp() override {
    setenv("EPCCL_TRANSPORT", "verbs", 1);
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);  // as world.cc, which may come too late
    fake_verbs::Fabric fabric = fake_verbs::Fabric::of(8);
    fabric.jitter = std::chrono::microseconds(300);
    if (hasGpu()) reachGpu(fabric);
    fake_verbs::install(fabric);
  }
  void TearDown() override { fake_verbs::install({}); }

  static void reachGpu(fake_verbs::Fabric& fabric) {
    cudaStream_t stream = nullptr;
    ASSERT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
    int ordering = 0;
    ASSERT_EQ(cudaDeviceGetAttribute(&ordering, cudaDevAttrGPUDirectRDMAWritesOrdering, 0), cudaSuccess);
    fabric.peerMemory = true;
    if (ordering < cudaGPUDirectRDMAWritesOrderingOwner) fabric.needsFlush = isOnGpu;
    fabric.copy = [stream](void* to, const void* from, size_t bytes) {
      if (!isOnGpu(to) && !isOnGpu(from)) return void(std::memmove(to, from, bytes));
      cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;  // another thread may be capturing
      cudaThreadExchangeStreamCaptureMode(&mode);
      EXPECT_EQ(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), cudaSuccess);
      EXPECT_EQ(cudaStreamSynchronize(stream), cudaSuccess);
      cudaThreadExchangeStreamCaptureMode(&mode);
    };
  }
};

[[maybe_unused]] auto* const kOnFabric = testing::AddGlobalTestEnvironment(new OnFabric);

}  // namespace
}  // namespace epccl::test
