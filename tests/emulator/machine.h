// The emulated GPU, and what the parts of its runtime need of each other.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

namespace epccl::emulator {

inline constexpr int kMaxDevices = 16;
inline constexpr int kSms = 32;
inline constexpr uint32_t kMaxSharedBytes = 227 * 1024;
inline constexpr size_t kMemoryBytes = size_t{16} << 30;
inline constexpr size_t kPageBytes = 4096;
inline constexpr int kPoison = 0xf5;  // fills new memory: hugely negative in every type

// The value of a variable in the environment, or `fallback`.
int64_t setting(const char* name, int64_t fallback);

int currentDevice();

// ---- Memory ----

enum class MemoryKind { kDevice, kPinned };

struct Allocation {
  uintptr_t start;
  size_t bytes;
  MemoryKind kind;
  int device;

  bool holds(const void* address, size_t size) const {
    const uintptr_t offset = reinterpret_cast<uintptr_t>(address) - start;
    return offset < bytes && size <= bytes - offset;
  }
};

std::optional<Allocation> findAllocation(const void* address);

// Whole pages between two that fault. `bytes` is a multiple of the page size; null if there is no room.
std::byte* mapGuarded(size_t bytes, int protection);
void unmapGuarded(void* pages, size_t bytes);

// ---- Streams ----

cudaError_t enqueue(cudaStream_t stream, std::function<void()> work);
void awaitAllStreams();

// What CUDA does to a call that allocates or waits: during a capture, unless the thread is relaxed, it fails
// and invalidates that capture.
cudaError_t checkNoCapture();

}  // namespace epccl::emulator
