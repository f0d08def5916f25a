#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace epccl::perf {

using Work = std::function<void()>;

// Memory of a Device.
struct Buffer {
  std::shared_ptr<void> memory;
  int64_t bytes = 0;

  template <typename T = std::byte>
  [[nodiscard]] T* data() const {
    return static_cast<T*>(memory.get());
  }
};

// Where one rank's data lies and its calls run: a stream on a GPU, or the calling thread.
class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  // Equal for ranks that share a memory system.
  [[nodiscard]] virtual std::string identity() const = 0;
  [[nodiscard]] virtual cudaStream_t stream() const = 0;
  // Whether other processes' kernels would take turns with ours instead of running beside them.
  [[nodiscard]] virtual bool takesTurns() const = 0;

  virtual Buffer allocate(int64_t bytes) = 0;
  // These two are enqueued. Either side of a copy may be host memory.
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;
  virtual void fill(const Buffer& buffer, std::byte value) = 0;
  virtual void wait() = 0;

  // Microseconds that the device spent on what `work` enqueues; waits for it.
  virtual double time(const Work& work) = 0;
  // Records what `work` enqueues and returns a way to enqueue it again.
  virtual Work capture(const Work& work) = 0;

  void copyNow(void* to, const void* from, int64_t bytes) {
    copy(to, from, bytes);
    wait();
  }

  template <typename T>
  Buffer upload(const std::vector<T>& values) {
    Buffer buffer = allocate(values.size() * sizeof(T));
    copyNow(buffer.data(), values.data(), buffer.bytes);
    return buffer;
  }
};

std::unique_ptr<Device> makeHostDevice();
// If it `sleeps`, time() waits without spinning. That leaves the core to the threads that serve a network,
// but slows the host calls that follow.
std::unique_ptr<Device> makeCudaDevice(int ordinal, bool sleeps);

// Makes the GPU of the machine's `localRank`th rank current; does nothing on a machine without one.
void selectGpu(int localRank);

std::string hostName();
// Wall-clock microseconds that the calling thread spent in `work`.
double hostTime(const Work& work);
void checkCuda(cudaError_t result, const char* call);

}  // namespace epccl::perf
