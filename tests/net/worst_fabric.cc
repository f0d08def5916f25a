// Puts a program that links or preloads this file on the verbs stand-in, at its worst: eight NICs that
// reorder and acknowledge late, and that reach GPU memory by CUDA's copies. What they write there stays
// hidden until it is flushed, unless the GPU is said to need no flush.
//
//   EPCCL_TEST_FABRIC=folder   where processes meet; the script on_fabric makes one
//   EPCCL_TEST_HIDE_WRITES=1   hides writes on any GPU
#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>

#include "net/fake_verbs.h"

namespace epccl::fake_verbs {
namespace {

void require(cudaError_t result) {
  if (result == cudaSuccess || result == cudaErrorCudartUnloading) return;
  std::fprintf(stderr, "the verbs stand-in cannot reach the GPU: %s\n", cudaGetErrorString(result));
  std::abort();
}

bool isOnGpu(const void* pointer) {
  cudaPointerAttributes attributes{};
  return cudaPointerGetAttributes(&attributes, pointer) == cudaSuccess &&
         attributes.type == cudaMemoryTypeDevice;
}

void reachGpu(Fabric& fabric) {
  cudaStream_t stream = nullptr;
  require(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  int ordering = 0;
  require(cudaDeviceGetAttribute(&ordering, cudaDevAttrGPUDirectRDMAWritesOrdering, 0));
  fabric.peerMemory = true;
  for (Nic& nic : fabric.nics) nic.dmaBufError = 0;
  if (ordering < cudaGPUDirectRDMAWritesOrderingOwner || std::getenv("EPCCL_TEST_HIDE_WRITES") != nullptr)
    fabric.needsFlush = [](const void* place, size_t /*bytes*/) { return isOnGpu(place); };
  fabric.copy = [stream](void* to, const void* from, size_t bytes) {
    if (!isOnGpu(to) && !isOnGpu(from)) return void(std::memmove(to, from, bytes));
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;  // another thread may be capturing
    cudaThreadExchangeStreamCaptureMode(&mode);
    require(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
    require(cudaStreamSynchronize(stream));
    cudaThreadExchangeStreamCaptureMode(&mode);
  };
}

Fabric worstFabric() {
  Fabric fabric = Fabric::of(8);
  fabric.jitter = std::chrono::microseconds(300);
  if (const char* folder = std::getenv("EPCCL_TEST_FABRIC")) fabric.folder = folder;
  if (int gpus = 0; cudaGetDeviceCount(&gpus) == cudaSuccess && gpus > 0) reachGpu(fabric);
  return fabric;
}

[[maybe_unused]] const bool kIsInstalled = (installOnFirstUse(worstFabric), true);

}  // namespace
}  // namespace epccl::fake_verbs
