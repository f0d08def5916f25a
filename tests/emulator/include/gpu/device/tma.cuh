// Stands in for src/gpu/device/tma.cuh, which says what each function means.
#pragma once

#include "gpu/device/ptx.cuh"

namespace epccl::gpu {

class Mbarrier {
 public:
  void init(uint32_t count) { state_.init(count); }
  void arrive() { state_.arrive(); }
  bool hasEnded(uint32_t parity) { return state_.hasEnded(parity); }
  void wait(uint32_t parity) { state_.wait(parity); }
  void tmaLoad(void* shared, const void* global, uint32_t bytes, uint64_t /*policy*/) {
    state_.tmaLoad(shared, global, bytes);
  }
  void awaitCpAsync() { state_.awaitCpAsync(); }

 private:
  emulator::Mbarrier state_;
};
static_assert(sizeof(Mbarrier) == sizeof(uint64_t));

inline void cpAsync(void* shared, const void* global, uint64_t /*policy*/) {
  emulator::startCpAsync(shared, global);
}

inline void tmaStore(void* global, const void* shared, uint32_t bytes, uint64_t /*policy*/) {
  emulator::startTmaStore(global, shared, bytes);
}

inline void awaitTmaReads() { emulator::finishTmaStores(true); }
inline void awaitTmaWrites() { emulator::finishTmaStores(false); }

inline void tmaPrefetch(const void* global, uint32_t bytes, uint64_t /*policy*/) {
  emulator::checkGlobal(global, bytes, 16, "tmaPrefetch");
}

inline void fenceGlobalForTma() {}
inline void fenceSharedForTma() {}

}  // namespace epccl::gpu
