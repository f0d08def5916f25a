#include "perf/device.h"

#include <fmt/format.h>
#include <unistd.h>

#include <chrono>
#include <climits>
#include <cstdlib>
#include <cstring>

#include "base/error.h"

namespace epccl::perf {
namespace {

class HostDevice final : public Device {
 public:
  [[nodiscard]] std::string name() const override { return "CPU"; }
  [[nodiscard]] std::string identity() const override { return hostName(); }
  [[nodiscard]] cudaStream_t stream() const override { return nullptr; }
  [[nodiscard]] bool takesTurns() const override { return false; }

  Buffer allocate(int64_t bytes) override {
    constexpr size_t kCacheLine = 64;
    void* memory = nullptr;
    if (bytes > 0 && posix_memalign(&memory, kCacheLine, bytes) != 0) {
      fail(ncclSystemError, "cannot allocate {} bytes of host memory", bytes);
    }
    return {{memory, std::free}, bytes};
  }
  void copy(void* to, const void* from, int64_t bytes) override {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }
  void fill(const Buffer& buffer, std::byte value) override {
    if (buffer.bytes > 0) std::memset(buffer.data(), static_cast<int>(value), buffer.bytes);
  }
  void wait() override {}
  double time(const Work& work) override { return hostTime(work); }
  Work capture(const Work& work) override { return work; }
};

class CudaDevice final : public Device {
 public:
  CudaDevice(int ordinal, bool sleeps) {
    checkCuda(cudaSetDevice(ordinal), "cudaSetDevice");
    checkCuda(cudaGetDeviceProperties(&properties_, ordinal), "cudaGetDeviceProperties");
    // This only decides a hint, so a driver that cannot tell is no error.
    if (cudaDeviceGetAttribute(&mps_, cudaDevAttrMpsEnabled, ordinal) != cudaSuccess) cudaGetLastError();
    // Non-blocking, so that no rank's work is ordered after another's through the default stream.
    checkCuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "cudaStreamCreate");
    checkCuda(cudaEventCreate(&start_), "cudaEventCreate");
    checkCuda(cudaEventCreateWithFlags(&stop_, sleeps ? cudaEventBlockingSync : cudaEventDefault),
              "cudaEventCreate");
  }
  ~CudaDevice() override {
    cudaEventDestroy(stop_);
    cudaEventDestroy(start_);
    cudaStreamDestroy(stream_);
  }

  [[nodiscard]] std::string name() const override { return properties_.name; }
  [[nodiscard]] std::string identity() const override { return {properties_.uuid.bytes, sizeof(cudaUUID_t)}; }
  [[nodiscard]] cudaStream_t stream() const override { return stream_; }
  [[nodiscard]] bool takesTurns() const override { return mps_ == 0; }

  Buffer allocate(int64_t bytes) override {
    void* memory = nullptr;
    if (bytes > 0)
      checkCuda(cudaMalloc(&memory, bytes), fmt::format("cudaMalloc of {} bytes", bytes).c_str());
    return {{memory, cudaFree}, bytes};
  }
  void copy(void* to, const void* from, int64_t bytes) override {
    if (bytes > 0) checkCuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "cudaMemcpyAsync");
  }
  void fill(const Buffer& buffer, std::byte value) override {
    if (buffer.bytes == 0) return;
    checkCuda(cudaMemsetAsync(buffer.data(), static_cast<int>(value), buffer.bytes, stream_),
              "cudaMemsetAsync");
  }
  void wait() override { checkCuda(cudaStreamSynchronize(stream_), "cudaStreamSynchronize"); }

  double time(const Work& work) override {
    checkCuda(cudaEventRecord(start_, stream_), "cudaEventRecord");
    work();
    checkCuda(cudaEventRecord(stop_, stream_), "cudaEventRecord");
    checkCuda(cudaEventSynchronize(stop_), "cudaEventSynchronize");
    float milliseconds = 0;
    checkCuda(cudaEventElapsedTime(&milliseconds, start_, stop_), "cudaEventElapsedTime");
    return 1e3 * milliseconds;
  }

  Work capture(const Work& work) override {
    checkCuda(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal), "cudaStreamBeginCapture");
    work();
    cudaGraph_t graph = nullptr;
    checkCuda(cudaStreamEndCapture(stream_, &graph), "cudaStreamEndCapture");
    const std::shared_ptr<CUgraph_st> graphOwner(graph, cudaGraphDestroy);
    cudaGraphExec_t instance = nullptr;
    checkCuda(cudaGraphInstantiate(&instance, graph, 0), "cudaGraphInstantiate");
    const std::shared_ptr<CUgraphExec_st> executable(instance, cudaGraphExecDestroy);
    // Otherwise the first launch does this, and may allocate while another rank's kernel waits for ours.
    checkCuda(cudaGraphUpload(instance, stream_), "cudaGraphUpload");
    wait();
    return [this, graphOwner, executable] {
      checkCuda(cudaGraphLaunch(executable.get(), stream_), "cudaGraphLaunch");
    };
  }

 private:
  cudaDeviceProp properties_{};
  int mps_ = 0;
  cudaStream_t stream_ = nullptr;
  cudaEvent_t start_ = nullptr;
  cudaEvent_t stop_ = nullptr;
};

}  // namespace

std::unique_ptr<Device> makeHostDevice() { return std::make_unique<HostDevice>(); }

std::unique_ptr<Device> makeCudaDevice(int ordinal, bool sleeps) {
  auto device = std::make_unique<CudaDevice>(ordinal, sleeps);
  // A stream's first work can be held up by the waiting kernels of this process's other ranks.
  const Buffer word = device->allocate(sizeof(int));
  device->fill(word, std::byte{});
  device->wait();
  return device;
}

void selectGpu(int localRank) {
  int gpus = 0;
  if (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) return;
  checkCuda(cudaSetDevice(localRank % gpus), "cudaSetDevice");
}

std::string hostName() {
  char name[HOST_NAME_MAX + 1] = {};
  if (gethostname(name, sizeof name - 1) != 0) failErrno("gethostname");
  return name;
}

double hostTime(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
}

void checkCuda(cudaError_t result, const char* call) {
  if (result != cudaSuccess) fail(ncclUnhandledCudaError, "{}: {}", call, cudaGetErrorString(result));
}

}  // namespace epccl::perf
