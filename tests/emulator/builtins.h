// CUDA's built-in device functions for a host compiler.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <memory>
#include <string>
#include <type_traits>

#include "emulator/kernel.h"

#define __launch_bounds__(...)
#define __noinline__  // empty, since the standard library uses it inside __attribute__

namespace epccl::emulator {

inline int laneId() { return static_cast<int>(threadIdx.x % kWarpSize); }

template <class T>
const Meeting& share(const char* collective, int line, unsigned mask, T value) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  uint64_t word = 0;
  std::memcpy(&word, &value, sizeof value);
  return meet(collective, line, mask, word);
}

template <class T>
T valueOfLane(const Meeting& meeting, int lane) {
  T value;
  std::memcpy(static_cast<void*>(&value), &meeting.values[lane], sizeof value);
  return value;
}

// A source outside the lane's segment of `width` lanes gives it its own value.
template <class T>
T shuffle(const char* collective, int line, unsigned mask, T value, int source, int width) {
  const int lane = laneId();
  const bool inSegment = source >= 0 && source / width == lane / width;
  return valueOfLane<T>(share(collective, line, mask, value), inSegment ? source : lane);
}

template <class T, class Operation>
T reduce(const char* collective, int line, unsigned mask, T value, Operation operation) {
  static_assert(std::is_same_v<T, int> || std::is_same_v<T, unsigned>);
  const Meeting& meeting = share(collective, line, mask, value);
  T result = valueOfLane<T>(meeting, 0);
  for (int lane = 1; lane < kWarpSize; ++lane) result = operation(result, valueOfLane<T>(meeting, lane));
  return result;
}

template <class T, class Operation>
T update(T* word, Operation operation) {
  interleave();
  finishStores(word);
  const std::atomic_ref<T> atomic(*word);
  T old = atomic.load();
  while (!atomic.compare_exchange_weak(old, operation(old))) {
  }
  if (operation(old) != old) noteProgress();
  return old;
}

}  // namespace epccl::emulator

// ---- Collectives ----

inline void __syncthreads() { epccl::emulator::syncBarrier(0, 0); }
inline int __syncthreads_or(int vote) { return epccl::emulator::voteAtBarrier(0, 0, vote != 0) ? 1 : 0; }
inline void __syncwarp(unsigned mask = epccl::emulator::kFullMask) {
  epccl::emulator::meet("__syncwarp", 0, mask, 0);  // lanes may meet at different ones
}

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, int width = 32, int line = __builtin_LINE()) {
  const int source = epccl::emulator::laneId() / width * width + (lane & (width - 1));
  return epccl::emulator::shuffle("__shfl_sync", line, mask, value, source, width);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32, int line = __builtin_LINE()) {
  return epccl::emulator::shuffle("__shfl_xor_sync", line, mask, value, epccl::emulator::laneId() ^ bits,
                                  width);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int by, int width = 32, int line = __builtin_LINE()) {
  return epccl::emulator::shuffle("__shfl_up_sync", line, mask, value, epccl::emulator::laneId() - by, width);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, int by, int width = 32, int line = __builtin_LINE()) {
  return epccl::emulator::shuffle("__shfl_down_sync", line, mask, value, epccl::emulator::laneId() + by,
                                  width);
}

inline unsigned __ballot_sync(unsigned mask, int vote, int line = __builtin_LINE()) {
  return epccl::emulator::share("__ballot_sync", line, mask, vote).ballot;
}
inline unsigned __match_any_sync(unsigned mask, int value, int line = __builtin_LINE()) {
  const auto& meeting = epccl::emulator::meet("__match_any_sync", line, mask, static_cast<uint32_t>(value));
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane)
    lanes |= meeting.values[lane] == static_cast<uint32_t>(value) ? 1U << lane : 0;
  return lanes;
}
inline int __any_sync(unsigned mask, int vote, int line = __builtin_LINE()) {
  return epccl::emulator::share("__any_sync", line, mask, vote).ballot != 0;
}
inline int __all_sync(unsigned mask, int vote, int line = __builtin_LINE()) {
  return epccl::emulator::share("__all_sync", line, mask, vote).ballot == mask;
}

template <class T>
unsigned __match_any_sync(unsigned mask, T value, int line = __builtin_LINE()) {
  const uint64_t* values = epccl::emulator::share("__match_any_sync", line, mask, value).values;
  unsigned equal = 0;
  for (int lane = 0; lane < 32; ++lane) equal |= unsigned{values[lane] == values[threadIdx.x % 32]} << lane;
  return equal;
}

template <class T>
T __reduce_add_sync(unsigned mask, T value, int line = __builtin_LINE()) {
  return epccl::emulator::reduce("__reduce_add_sync", line, mask, value, std::plus<T>());
}
template <class T>
T __reduce_or_sync(unsigned mask, T value, int line = __builtin_LINE()) {
  return epccl::emulator::reduce("__reduce_or_sync", line, mask, value, std::bit_or<T>());
}
template <class T>
T __reduce_min_sync(unsigned mask, T value, int line = __builtin_LINE()) {
  return epccl::emulator::reduce("__reduce_min_sync", line, mask, value, std::ranges::min);
}
template <class T>
T __reduce_max_sync(unsigned mask, T value, int line = __builtin_LINE()) {
  return epccl::emulator::reduce("__reduce_max_sync", line, mask, value, std::ranges::max);
}

// ---- Atomics ----

template <class T>
T atomicAdd(T* word, std::type_identity_t<T> value) {
  return epccl::emulator::update(word, [=](T old) { return old + value; });
}
template <class T>
T atomicOr(T* word, std::type_identity_t<T> value) {
  return epccl::emulator::update(word, [=](T old) { return old | value; });
}
template <class T>
T atomicMin(T* word, std::type_identity_t<T> value) {
  return epccl::emulator::update(word, [=](T old) { return std::min(old, value); });
}
template <class T>
T atomicMax(T* word, std::type_identity_t<T> value) {
  return epccl::emulator::update(word, [=](T old) { return std::max(old, value); });
}
template <class T>
T atomicExch(T* word, std::type_identity_t<T> value) {
  return epccl::emulator::update(word, [=](T) { return value; });
}
template <class T>
T atomicCAS(T* word, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return epccl::emulator::update(word, [=](T old) { return old == expected ? value : old; });
}

inline void __threadfence_block() { epccl::emulator::interleave(); }
inline void __threadfence() { epccl::emulator::finishStores(nullptr); }

// ---- Arithmetic ----

template <class T>
T __ldg(const T* address) {
  return *address;
}
template <class T>
T __ldcg(const T* address) {
  return *address;
}

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __popcll(unsigned long long bits) { return std::popcount(bits); }
inline int __ffs(unsigned bits) { return bits == 0 ? 0 : std::countr_zero(bits) + 1; }
inline int __ffsll(unsigned long long bits) { return bits == 0 ? 0 : std::countr_zero(bits) + 1; }
inline int __clz(unsigned bits) { return std::countl_zero(bits); }
inline int __clzll(unsigned long long bits) { return std::countl_zero(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned>(uint64_t{a} * b >> 32); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  unsigned bytes = 0;
  for (int i = 0; i < 4; ++i)
    bytes |= static_cast<unsigned>((uint64_t{high} << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 0xff)
             << 8 * i;
  return bytes;
}

inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline int __float_as_int(float value) { return std::bit_cast<int>(value); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }

inline float __fmaf_rn(float a, float b, float c) { return std::fma(a, b, c); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fdiv_rn(float a, float b) { return a / b; }

namespace epccl::gpu {

// These hide the C library's, which unlike a GPU's do not ignore a signalling NaN.
inline float fmaxf(float a, float b) { return a < b || std::isnan(a) ? b : a; }
inline float fminf(float a, float b) { return b < a || std::isnan(a) ? b : a; }

}  // namespace epccl::gpu
