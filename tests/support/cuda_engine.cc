// Every CUDA runtime call that the tests make.
#include <cuda_runtime_api.h>

#include <chrono>
#include <iterator>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "support/engine.h"
#include "support/require.h"

#define REQUIRE_CUDA(call) requireCuda(call, #call)

namespace epccl::test {
namespace {

constexpr size_t kAlignment = 256;

void requireCuda(cudaError_t error, const char* call) {
  if (error != cudaSuccess) throw Failure(join({call, ": ", cudaGetErrorString(error)}));
}

std::shared_ptr<std::byte> allocateOnGpu(size_t bytes) {
  void* memory = nullptr;
  REQUIRE_CUDA(cudaMalloc(&memory, bytes));
  return {static_cast<std::byte*>(memory), cudaFree};
}

// Two ranks whose streams share one of a GPU's 32 hardware queues can wait for each other, and so can ranks
// whose queue gets its first work while kernels wait. So streams are made at once, and every queue is used.
std::vector<cudaStream_t> createStreams() {
  constexpr size_t kQueues = 32;
  constexpr size_t kKept = 24;  // the library and graphs need some too
  const std::shared_ptr<std::byte> word = allocateOnGpu(sizeof(int));
  std::vector<cudaStream_t> streams(kQueues);
  for (cudaStream_t& stream : streams) {
    REQUIRE_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    REQUIRE_CUDA(cudaMemsetAsync(word.get(), 0, sizeof(int), stream));
    REQUIRE_CUDA(cudaStreamSynchronize(stream));
  }
  for (; streams.size() > kKept; streams.pop_back()) REQUIRE_CUDA(cudaStreamDestroy(streams.back()));
  return streams;
}

cudaStream_t newStream(int gpu) {
  static std::mutex mutex;
  static std::map<int, std::vector<cudaStream_t>> unused;
  const std::lock_guard lock(mutex);
  std::vector<cudaStream_t>& streams = unused[gpu];
  if (streams.empty()) streams = createStreams();
  cudaStream_t stream = streams.back();
  streams.pop_back();
  return stream;
}

std::shared_ptr<std::byte> allocatePinned(size_t bytes) {
  void* memory = nullptr;
  REQUIRE_CUDA(cudaMallocHost(&memory, bytes));
  return {static_cast<std::byte*>(memory), cudaFreeHost};
}

class GpuEngine final : public Engine {
 public:
  explicit GpuEngine(int gpu) : gpu_(gpu) {}

  void select() override { REQUIRE_CUDA(cudaSetDevice(gpu_)); }

  void reserve(size_t bytes) {
    if (bytes <= arenaBytes_) return;
    arena_ = allocate(bytes);
    mirrors_ = allocatePinned(2 * bytes);
    arenaBytes_ = bytes;
  }

  Mirrored acquire(size_t bytes) override {
    bytes = (bytes / kAlignment + 1) * kAlignment;
    size_t offset = 0;
    for (const auto& [begin, size] : used_) {
      if (offset + bytes <= begin) break;
      offset = begin + size;
    }
    if (offset + bytes > arenaBytes_)
      throw Failure(join({"the test's arena has no room for ", bytes, " bytes"}));
    used_[offset] = bytes;
    return {arena_.get() + offset, mirrors_.get() + offset, mirrors_.get() + arenaBytes_ + offset};
  }

  void release(const Mirrored& mirrored) override { used_.erase(mirrored.memory - arena_.get()); }

  std::shared_ptr<std::byte> allocate(size_t bytes) override { return allocateOnGpu(bytes); }

  // A stream of its own: a copy queued behind a waiting kernel could hold up another rank's copies.
  void copy(void* to, const void* from, size_t bytes) override {
    if (bytes == 0) return;
    copyInOrder(to, from, bytes, copies_);
    REQUIRE_CUDA(cudaStreamSynchronize(copies_));
  }

  cudaStream_t stream(int index) override {
    while (std::ssize(streams_) <= index) streams_.push_back(newStream(gpu_));
    return streams_[index];
  }

  void synchronize() override {
    for (cudaStream_t stream : streams_) REQUIRE_CUDA(cudaStreamSynchronize(stream));
  }

 private:
  int gpu_;
  std::vector<cudaStream_t> streams_{newStream(gpu_)};
  cudaStream_t copies_ = newStream(gpu_);
  std::shared_ptr<std::byte> arena_;
  std::shared_ptr<std::byte> mirrors_;
  size_t arenaBytes_ = 0;
  std::map<size_t, size_t> used_;  // offset, bytes
};

}  // namespace

bool hasGpu() {
  int devices = 0;
  return cudaGetDeviceCount(&devices) == cudaSuccess && devices > 0;
}

int gpusInUse() { return static_cast<int>(environmentNumber("EPCCL_TEST_GPUS", 1)); }

int gpuOf(int rank) { return rank % gpusInUse(); }

int multiprocessors() {
  int count = 0;
  REQUIRE_CUDA(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, 0));
  return count;
}

size_t freeGpuBytes() {
  size_t free = 0;
  size_t total = 0;
  REQUIRE_CUDA(cudaMemGetInfo(&free, &total));
  return free;
}

Engine& cudaEngine(int rank, size_t arenaBytes) {
  static auto* engines = new std::map<int, GpuEngine>;  // never destroyed: CUDA may be gone by then
  REQUIRE_CUDA(cudaSetDevice(gpuOf(rank)));
  GpuEngine& engine = engines->try_emplace(rank, gpuOf(rank)).first->second;
  engine.reserve(arenaBytes);
  return engine;
}

bool isIdle(cudaStream_t stream) {
  const cudaError_t state = cudaStreamQuery(stream);
  if (state != cudaErrorNotReady) requireCuda(state, "cudaStreamQuery");
  return state == cudaSuccess;
}

void holdUp(cudaStream_t stream, int milliseconds) {
  const auto sleep = [](void* duration) {
    std::this_thread::sleep_for(std::chrono::milliseconds(reinterpret_cast<intptr_t>(duration)));
  };
  REQUIRE_CUDA(cudaLaunchHostFunc(stream, sleep, reinterpret_cast<void*>(intptr_t{milliseconds})));
}

void copyInOrder(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  REQUIRE_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
}

Graph::Graph(cudaStream_t stream, const std::function<void()>& calls) {
  cudaGraph_t graph = nullptr;
  REQUIRE_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  try {
    calls();
  } catch (...) {
    cudaStreamEndCapture(stream, &graph);  // the next test uses this stream
    throw;
  }
  REQUIRE_CUDA(cudaStreamEndCapture(stream, &graph));
  const std::shared_ptr<CUgraph_st> owner(graph, cudaGraphDestroy);
  cudaGraphExec_t executable = nullptr;
  REQUIRE_CUDA(cudaGraphInstantiate(&executable, graph, 0));
  executable_.reset(executable, cudaGraphExecDestroy);
  REQUIRE_CUDA(cudaGraphUpload(executable, stream));
}

void Graph::launch(cudaStream_t stream) const { REQUIRE_CUDA(cudaGraphLaunch(executable_.get(), stream)); }

}  // namespace epccl::test
