// Stands in for src/gpu/device/ptx.cuh, which says what each function means.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>

#include "emulator/builtins.h"
#include "protocol/signal.h"

namespace epccl::gpu {

inline std::byte* sharedMemory() { return emulator::blockSharedMemory(); }

inline uint64_t nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline void awaitEarlierKernels() {}
inline void relax() { emulator::rest(); }
inline void syncGroup(int barrier, int threads) { emulator::syncBarrier(barrier, threads); }

inline bool anyInGroup(int barrier, int threads, bool vote) {
  return emulator::voteAtBarrier(barrier, threads, vote);
}

// ---- Words that other ranks and the host see ----

template <class T>
T loadRelaxed(const T* word) {
  emulator::interleave();
  emulator::finishStores(word);
  return std::atomic_ref<T>(*const_cast<T*>(word)).load();
}

template <class T>
T loadAcquire(const T* word) {
  return loadRelaxed(word);
}

template <class T>
void storeRelaxed(T* word, T value) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  emulator::startStore(word, bits, sizeof value);
}

template <class T>
void swapIfEqual(T* word, T expected, T value) {
  atomicCAS(word, expected, value);
}

inline void fenceSystem() { __threadfence(); }

// ---- L2 residency ----

inline uint64_t ringPolicy() { return 0; }
inline uint64_t plainPolicy() { return 0; }
inline uint64_t rowPolicy() { return 0; }

inline uint4 loadVector(const void* from, uint64_t /*policy*/) {
  uint4 value;
  emulator::checkGlobal(from, sizeof value, sizeof value, "loadVector");
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline void prefetchLine(const void* global) { emulator::checkGlobal(global, 1, 1, "prefetchLine"); }

inline void storeVector(void* to, uint4 value, uint64_t /*policy*/) {
  emulator::checkGlobal(to, sizeof value, sizeof value, "storeVector");
  std::memcpy(to, &value, sizeof value);
}

inline uint4 loadSharedIf(bool wanted, const void* shared) {
  return wanted ? *static_cast<const uint4*>(shared) : uint4{~0U, ~0U, ~0U, ~0U};
}

// ---- Asynchronous copies ----

class PhaseBarrier {
 public:
  void init(uint32_t count) { state_.init(count); }
  void arrive() { state_.arrive(); }
  bool hasEnded(uint32_t parity) { return state_.hasEnded(parity); }
  void wait(uint32_t parity) { state_.wait(parity); }
  void bulkLoad(void* shared, const void* global, uint32_t bytes, uint64_t /*policy*/) {
    state_.bulkLoad(shared, global, bytes);
  }
  void awaitVectorLoads() { state_.awaitVectorLoads(); }

 private:
  emulator::Mbarrier state_;
};
static_assert(sizeof(PhaseBarrier) == sizeof(uint64_t));

inline void vectorLoad(void* shared, const void* global) { emulator::startVectorLoad(shared, global); }

inline void bulkStore(void* global, const void* shared, uint32_t bytes, uint64_t /*policy*/) {
  emulator::startBulkStore(global, shared, bytes);
}

inline void awaitBulkReads() { emulator::finishBulkStores(true); }

inline void fenceGlobalForBulk() {}
inline void fenceSharedForBulk() {}

// ---- Host side ----

inline constexpr int kCompiledArchitectures[] = {900};

template <class Params>
cudaError_t loadKernel(void (*kernel)(Params), uint32_t sharedBytes) {
  return emulator::allowSharedBytes(reinterpret_cast<const void*>(kernel), sharedBytes);
}

template <class Params>
cudaError_t launchKernel(void (*kernel)(Params), int blocks, int threads, uint32_t sharedBytes,
                         cudaStream_t stream, const Params& params, bool inPairs = false,
                         bool /*early*/ = false) {
  if (inPairs && blocks % 2 != 0) return cudaErrorInvalidClusterSize;
  return emulator::launchGrid(reinterpret_cast<const void*>(kernel), {blocks, threads, sharedBytes}, stream,
                              [=] { kernel(params); });
}

}  // namespace epccl::gpu
