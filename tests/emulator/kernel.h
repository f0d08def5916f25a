// What an emulated GPU thread can ask of its scheduler.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>

#pragma GCC visibility push(default)  // one copy for the emulator and the programs that link it
inline constinit thread_local uint3 threadIdx{};
inline constinit thread_local uint3 blockIdx{};
inline constinit thread_local uint3 blockDim{};
inline constinit thread_local uint3 gridDim{};
#pragma GCC visibility pop

namespace epccl::emulator {

inline constexpr int kWarpSize = 32;
inline constexpr uint32_t kFullMask = 0xffffffff;

// Reports what the running thread did wrong, and where, and aborts.
[[noreturn, gnu::format(printf, 1, 2)]] void misuse(const char* format, ...);

std::byte* blockSharedMemory();

// ---- Scheduling ----

void rest();        // in a spin loop: the thread runs again in the next round
void interleave();  // at an access that others can see: sometimes lets them run first
void noteProgress();

struct Meeting {
  uint64_t values[kWarpSize];
  uint32_t ballot;  // lanes whose value is not zero
};

// Blocks until the whole warp has come to this collective, on this line.
const Meeting& meet(const char* collective, int line, uint32_t mask, uint64_t value);
void syncBarrier(int barrier, int threads);  // 0 threads: all that have not exited

bool voteAtBarrier(int barrier, int threads, bool vote);  // whether any thread voted

// ---- Effects that land late ----

struct Mbarrier {
  uint64_t phase : 1;
  uint64_t count : 16;
  uint64_t pending : 16;
  uint64_t bytes : 23;
  uint64_t seal : 8;  // tells an initialised one from poison

  void init(uint32_t arrivals);
  void arrive();
  bool hasEnded(uint32_t parity) const;
  void wait(uint32_t parity) const;
  void tmaLoad(void* shared, const void* global, uint32_t size);
  void awaitCpAsync();
};

void startCpAsync(void* shared, const void* global);
void startTmaStore(void* global, const void* shared, uint32_t bytes);
void finishTmaStores(bool readsOnly);

// Relaxed stores overtake each other until a fence or a barrier in their block.
void startStore(void* word, uint64_t value, size_t bytes);
void finishStores(const void* word);  // null: all
void startPacketStore(void* to, uint4 packet);
uint4 loadWholePacket(const void* from);

void checkGlobal(const void* address, size_t bytes, size_t alignment, const char* what);

// ---- Host side ----

// While it is set, every thread stops before its next TMA store, as if its GPU hung.
extern std::atomic<bool> tmaStoresStall;

cudaError_t allowSharedBytes(const void* kernel, uint32_t sharedBytes);

struct GridShape {
  int blocks;
  int threads;
  uint32_t sharedBytes;
};
cudaError_t launchGrid(const void* kernel, GridShape shape, cudaStream_t stream, std::function<void()> body);

}  // namespace epccl::emulator
