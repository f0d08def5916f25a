// A correct kernel must pass under every schedule, and each planted fault must be found.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "gpu/device/tma.cuh"
#include "gpu/launch/cuda_launch.cuh"

namespace epccl::gpu {
namespace {

constexpr int kThreads = 96;
constexpr int kWords = 128;
constexpr uint32_t kBytes = kWords * sizeof(int);

enum class Flaw { kNone, kReadsTooSoon, kReusesTooSoon, kSignalsTooSoon, kNoBarrier, kNoFence };

struct Params {
  int* in;
  int* out;
  int* flag;
  Flaw flaw;
};

struct Shared {
  alignas(16) int words[kWords];
  Mbarrier loaded;
};

Shared& shared() { return *reinterpret_cast<Shared*>(sharedMemory()); }

// Returns how many of the runs left `out` different from `in`.
int countWrongRuns(void (*kernel)(Params), Flaw flaw, int runs = 200) {
  int* memory = nullptr;
  EXPECT_EQ(cudaMalloc(&memory, 3 * kBytes), cudaSuccess);
  const Params params{memory, memory + kWords, memory + 2 * kWords, flaw};
  EXPECT_EQ(loadKernel(kernel, sizeof(Shared)), cudaSuccess);
  int wrong = 0;
  for (int run = 0; run < runs; ++run) {
    std::fill_n(memory, 3 * kWords, 0);
    std::iota(params.in, params.in + kWords, 1);
    EXPECT_EQ(launchKernel(kernel, 2, kThreads, sizeof(Shared), nullptr, params), cudaSuccess);
    EXPECT_EQ(cudaStreamSynchronize(nullptr), cudaSuccess);
    wrong += !std::equal(params.in, params.in + kWords, params.out);
  }
  EXPECT_EQ(cudaFree(memory), cudaSuccess);
  return wrong;
}

// Block 0 passes the input through shared memory to block 1, which writes the output.
void relay(Params params) {
  int* const staged = params.flag + kWords / 2;
  constexpr int kHalf = kWords / 2;
  if (blockIdx.x == 1) {
    while (loadAcquire(params.flag) == 0) relax();
    if (threadIdx.x >= kHalf) return;
    params.out[threadIdx.x] = staged[threadIdx.x];
    params.out[kHalf + threadIdx.x] = params.in[kHalf + threadIdx.x];
    return;
  }
  if (threadIdx.x == 0) shared().loaded.init(1);
  __syncthreads();
  if (threadIdx.x == 0) {
    shared().loaded.tmaLoad(shared().words, params.in, kBytes, 0);
    shared().loaded.arrive();
  } else if (threadIdx.x == 32) {
    if (params.flaw != Flaw::kReadsTooSoon) shared().loaded.wait(0);
    tmaStore(staged, shared().words, kBytes / 2, 0);
    if (params.flaw != Flaw::kReusesTooSoon) awaitTmaReads();
    shared().words[0] = -1;
    if (params.flaw != Flaw::kSignalsTooSoon) emulator::finishTmaStores(false);
    fenceSystem();
    storeRelaxed(params.flag, 1);
    shared().loaded.wait(0);
  }
}

// Loads the input with the SM80 copies, and then each thread reads what another wrote.
void exchange(Params params) {
  if (blockIdx.x != 0) return;
  if (threadIdx.x == 0) shared().loaded.init(32);
  __syncthreads();
  if (threadIdx.x < 32) {
    cpAsync(shared().words + 4 * threadIdx.x, params.in + 4 * threadIdx.x, 0);
    shared().loaded.awaitCpAsync();
    shared().loaded.arrive();
    shared().loaded.wait(0);
  }
  if (threadIdx.x >= 64) return;
  if (params.flaw != Flaw::kNoBarrier) syncGroup(1, 64);
  if (threadIdx.x >= 32)
    std::copy_n(shared().words + 4 * (threadIdx.x - 32), 4, params.out + 4 * (threadIdx.x - 32));
}

void passMessage(Params params) {
  if (threadIdx.x != 0) return;
  if (blockIdx.x == 0) {
    storeRelaxed(params.flag + 1, params.in[0]);
    if (params.flaw != Flaw::kNoFence) fenceSystem();
    storeRelaxed(params.flag, 1);
    return;
  }
  while (loadAcquire(params.flag) == 0) relax();
  std::iota(params.out, params.out + kWords, loadRelaxed(params.flag + 1));
}

void useCollectives(Params params) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  constexpr unsigned kAll = ~0U;
  EXPECT_EQ(__shfl_sync(kAll, lane * 1.5F, 34), 3.0F);
  EXPECT_EQ(__shfl_sync(kAll, lane, 1, 8), lane / 8 * 8 + 1);
  EXPECT_EQ(__shfl_xor_sync(kAll, int64_t{lane} << 40, 5), int64_t{lane ^ 5} << 40);
  EXPECT_EQ(__shfl_up_sync(kAll, lane, 3), lane < 3 ? lane : lane - 3);
  EXPECT_EQ(__shfl_down_sync(kAll, lane, 3), lane > 28 ? lane : lane + 3);
  EXPECT_EQ(__ballot_sync(kAll, lane % 4 == 0), 0x11111111U);
  EXPECT_EQ(__match_any_sync(kAll, lane / 16), lane < 16 ? 0xffffU : 0xffff0000U);
  EXPECT_TRUE(__any_sync(kAll, lane == 31));
  EXPECT_FALSE(__all_sync(kAll, lane != 31));
  EXPECT_EQ(__reduce_add_sync(kAll, lane), 496);
  EXPECT_EQ(__reduce_min_sync(kAll, -lane), -31);
  EXPECT_EQ(__reduce_max_sync(kAll, 0U - lane), ~0U);
  if (atomicAdd(params.flag, 1) == 2 * kThreads - 1) std::copy_n(params.in, kWords, params.out);
}

TEST(Emulator, RunsCorrectKernels) {
  for (const auto kernel : {relay, exchange, passMessage}) EXPECT_EQ(countWrongRuns(kernel, Flaw::kNone), 0);
  EXPECT_EQ(countWrongRuns(useCollectives, Flaw::kNone, 5), 0);
}

TEST(Emulator, IgnoresEveryNanInMaximaAndMinima) {
  for (const uint32_t bits : {0x7fc00000U, 0x7f800001U, 0xff800001U}) {
    const float nan = __uint_as_float(bits);
    for (const auto select : {fmaxf, fminf}) {
      EXPECT_EQ(select(2.0F, nan), 2.0F);
      EXPECT_EQ(select(nan, 2.0F), 2.0F);
    }
  }
}

TEST(Emulator, ExposesRaces) {
  EXPECT_GT(countWrongRuns(relay, Flaw::kReadsTooSoon), 0);
  EXPECT_GT(countWrongRuns(relay, Flaw::kReusesTooSoon), 0);
  EXPECT_GT(countWrongRuns(relay, Flaw::kSignalsTooSoon), 0);
  EXPECT_GT(countWrongRuns(exchange, Flaw::kNoBarrier), 0);
  EXPECT_GT(countWrongRuns(passMessage, Flaw::kNoFence), 0);
}

void expectDiagnosis(const char* diagnosis, void (*kernel)(Params)) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(countWrongRuns(kernel, Flaw::kNone, 1), diagnosis);
}

TEST(Emulator, DiagnosesMisuse) {
  expectDiagnosis("but lanes .* wait at", [](Params) {
    if (threadIdx.x == 5) __syncwarp();
    __ballot_sync(~0U, 1);
  });
  expectDiagnosis("exits while lanes|have exited", [](Params) {
    if (threadIdx.x != 5) __syncwarp();
  });
  expectDiagnosis("deadlock.*emulator_test.cc:[0-9]+.*block.warp/lanes: 0.1 1.1", [](Params) {
    if (threadIdx.x / 32 == 1) syncGroup(1, 64);
  });
  expectDiagnosis("not initialised", [](Params) { shared().loaded.arrive(); });
  expectDiagnosis("multiples of 16", [](Params params) { cpAsync(shared().words, params.in + 1, 0); });
  expectDiagnosis("overruns", [](Params params) { tmaStore(params.flag + 4, shared().words, kBytes, 0); });
  expectDiagnosis("leaves the block's shared", [](Params params) { cpAsync(&shared() + 1, params.in, 0); });
  expectDiagnosis("gets signal", [](Params params) { params.flag[kWords] = 0; });
  expectDiagnosis("just outside", [](Params params) { params.in[-1] = 0; });
}

}  // namespace
}  // namespace epccl::gpu
