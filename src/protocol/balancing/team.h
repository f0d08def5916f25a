// The arithmetic of balancing is written once, for a team: one thread of a CPU, or a warp or a block of a GPU
// (gpu/device/teams.cuh). All members make the same calls, and each call ends with all seeing its writes. It
// is in integers, and so every rank gets the same answer.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/portable.h"

// Before a short loop. A GPU fetches code that runs once more slowly than it runs it.
#ifdef __CUDA_ARCH__
#define EPCCL_ROLLED _Pragma("unroll 1")
#else
#define EPCCL_ROLLED
#endif

namespace epccl {

struct Best {
  int index;  // -1 if there is none
  int32_t key;
};

struct LoneThread {
  template <class Visit>
  static void forEach(int count, Visit visit) {
    for (int index = 0; index < count; ++index) visit(index);
  }
  template <class Work>
  static int32_t once(Work work) {
    return work();
  }
  template <class ValueOf>
  static uint32_t sum(int count, ValueOf valueOf) {
    uint32_t total = 0;
    for (int index = 0; index < count; ++index) total += valueOf(index);
    return total;
  }
  // The first with the largest key. Negative keys do not count.
  template <class KeyOf>
  static Best best(int count, KeyOf keyOf) {
    Best found{-1, -1};
    for (int index = 0; index < count; ++index) {
      if (const int32_t key = keyOf(index); key > found.key) found = {index, key};
    }
    return found;
  }

  // Within forEach().
  static void lower(int32_t& word, int32_t value) { word = min(word, value); }
  static void add(uint32_t& word, uint32_t value) { word += value; }
};

// Hands out a team's memory from the front. Wider elements come first.
struct TeamMemory {
  std::byte* rest;

  template <class T>
  EPCCL_HD T* take(int count) {
    rest += count * sizeof(T);
    return reinterpret_cast<T*>(rest) - count;
  }
};

}  // namespace epccl
