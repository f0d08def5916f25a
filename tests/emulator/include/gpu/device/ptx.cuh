// Stands in for src/gpu/device/ptx.cuh, which says what each function means.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>

#include "emulator/builtins.h"

namespace epccl::gpu {

inline std::byte* sharedMemory() { return emulator::blockSharedMemory(); }

inline uint64_t nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline void pinSharedMemory() {}
inline void gridDependencyWait() {}
inline void launchDependents() {}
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
inline void fenceAcquire() {}

inline void storeRelaxedPair(uint64_t* words, uint64_t first, uint64_t second) {
  std::atomic_ref(words[1]).store(second);
  storeRelaxed(words, first);
}

inline void storePacket(void* to, uint4 packet, bool wanted) {
  if (wanted) emulator::startPacketStore(to, packet);
}

inline uint4 loadPacket(const void* from) { return emulator::loadWholePacket(from); }

inline void storeWord(void* to, uint2 word, bool wanted = true) {
  if (wanted) storeRelaxed(static_cast<uint64_t*>(to), uint64_t{word.y} << 32 | word.x);
}

inline uint2 loadWord(const void* from) {
  emulator::checkGlobal(from, sizeof(uint64_t), sizeof(uint64_t), "loadWord");
  const uint64_t word = loadRelaxed(static_cast<const uint64_t*>(from));
  return {static_cast<uint32_t>(word), static_cast<uint32_t>(word >> 32)};
}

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

}  // namespace epccl::gpu
