#include "gpu/device/tma.cuh"
#include "gpu/launch/cuda_launch.cuh"
#include "gpu/runtime/check.h"
#include "litmus/kernels.h"

namespace epccl::litmus {
namespace {

using namespace gpu;

constexpr uint32_t kVectors = kCellBytes / sizeof(uint4);
constexpr uint32_t kSharedBytes = kCellBytes + sizeof(Mbarrier);
constexpr auto kPatienceNs = static_cast<uint64_t>(kPatienceSeconds * 1e9);

__device__ uint4* cellOf(const Side& side) {
  return reinterpret_cast<uint4*>(side.cells) + blockIdx.x * kVectors;
}
__device__ uint64_t* ours(uint64_t* signals) { return signals + blockIdx.x * kSignalStride; }

// All threads. One acquires, and the barrier hands that on.
__device__ bool awaitRound(const Side& side, uint64_t* signals, uint32_t round) {
  bool isLate = false;
  if (threadIdx.x == 0) {
    for (const uint64_t began = nanoseconds(); !isLate && loadAcquire(ours(signals)) < round; relax())
      isLate = nanoseconds() - began > kPatienceNs;
    if (isLate) atomicAdd(&side.tally->timeOuts, 1U);
  }
  return __syncthreads_or(isLate ? 1 : 0) == 0;
}

// By a warp of its own, as in the library.
__device__ void post(uint64_t* signals, uint32_t round, bool fences) {
  if (threadIdx.x != kThreads - 1) return;
  if (fences) fenceSystem();
  storeRelaxed<uint64_t>(ours(signals), round);
}

__device__ void finish(const Side& side) {
  if (threadIdx.x == 0) atomicAdd(&side.tally->blocksDone, 1U);
}

// All threads. A system fence then covers the cell.
__device__ void fill(const Side& side, uint32_t round) {
  const uint4 words = make_uint4(round, round, round, round);
  if (side.write == Write::kStores) {
    for (uint32_t index = threadIdx.x; index < kVectors; index += kThreads)
      storeVector(cellOf(side) + index, words, ringPolicy());
  } else {
    auto* stage = reinterpret_cast<uint4*>(sharedMemory());
    for (uint32_t index = threadIdx.x; index < kVectors; index += kThreads) stage[index] = words;
    fenceSharedForTma();
    __syncthreads();
    if (threadIdx.x == 0) {
      tmaStore(cellOf(side), stage, kCellBytes, rowPolicy());
      awaitTmaWrites();
      fenceGlobalForTma();
    }
  }
  __syncthreads();
}

__global__ void writeCells(const Side side) {
  for (uint32_t round = 1; round <= side.rounds; ++round) {
    const bool isEarly = side.flaw == Flaw::kSignalsFirst;
    if (isEarly) post(side.ready, round, false);
    if (!awaitRound(side, side.credit, isEarly ? round : round - 1)) return;
    fill(side, round);
    if (!isEarly) post(side.ready, round, true);
  }
  finish(side);
}

// All threads. Gives where the cell can be read.
__device__ const uint4* fetch(const Side& side, Mbarrier& landed, uint32_t round) {
  auto* stage = reinterpret_cast<uint4*>(sharedMemory());
  if (side.read == Read::kLoads) return cellOf(side);
  if (side.read == Read::kCpAsync) {
    for (uint32_t index = threadIdx.x; index < kVectors; index += kThreads)
      cpAsync(stage + index, cellOf(side) + index, ringPolicy());
    landed.awaitCpAsync();
  } else if (threadIdx.x == 0) {
    fenceGlobalForTma();
    fenceSharedForTma();
    landed.tmaLoad(stage, cellOf(side), kCellBytes, ringPolicy());
  }
  landed.arrive();
  landed.wait((round - 1) % 2);
  return stage;
}

// A credit has no fence. It follows loads that have landed.
__global__ void readCells(const Side side) {
  auto& landed = *reinterpret_cast<Mbarrier*>(sharedMemory() + kCellBytes);
  if (threadIdx.x == 0) landed.init(kThreads);
  for (uint32_t round = 1; round <= side.rounds; ++round) {
    if (!awaitRound(side, side.ready, round)) return;
    if (side.flaw == Flaw::kCreditsFirst) {
      post(side.credit, round, false);
      if (round < side.rounds && !awaitRound(side, side.ready, round + 1)) return;
    }
    const uint4* cell = fetch(side, landed, round);
    if (side.read != Read::kLoads) post(side.credit, round, false);
    for (uint32_t index = threadIdx.x; index < kVectors; index += kThreads) {
      const uint4 found = cell[index];
      if (found.x < round || found.y < round || found.z < round || found.w < round)
        atomicAdd(&side.tally->stale, 1U);
      if (found.x > round || found.y > round || found.z > round || found.w > round)
        atomicAdd(&side.tally->overwritten, 1U);
    }
    __syncthreads();
    if (side.read == Read::kLoads) post(side.credit, round, false);
  }
  finish(side);
}

// Without a pause, until the reader has seen enough.
__global__ void writePackets(const Side side) {
  uint4* packet = cellOf(side) + threadIdx.x;
  const uint64_t began = nanoseconds();
  for (uint32_t value = 1; nanoseconds() - began < kPatienceNs; ++value, relax()) {
    if (side.flaw == Flaw::kHalves) {
      storeWord(reinterpret_cast<uint2*>(packet) + value % 2, make_uint2(value, value));
    } else {
      storePacket(packet, make_uint4(value, value, value, value), true);
    }
    if (loadRelaxed(ours(side.credit)) != 0) return finish(side);
  }
  atomicAdd(&side.tally->timeOuts, 1U);
}

// Only a load that finds a new value can have raced with a store, so those are counted.
__global__ void readPackets(const Side side) {
  const uint64_t began = nanoseconds();
  for (uint32_t changes = 0, last = 0; changes < side.rounds && nanoseconds() - began < kPatienceNs;
       relax()) {
    const uint4 found = loadPacket(cellOf(side) + threadIdx.x);
    if (found.x != found.y || found.x != found.z || found.x != found.w) atomicAdd(&side.tally->torn, 1U);
    changes += found.x != last ? 1 : 0;
    last = found.x;
  }
  if (nanoseconds() - began >= kPatienceNs) atomicAdd(&side.tally->timeOuts, 1U);
  __syncthreads();
  post(side.credit, 1, false);
  finish(side);
}

constexpr void (*kKernelOfRole[])(Side) = {writeCells, readCells, writePackets, readPackets};

}  // namespace

void loadKernels() {
  for (const auto kernel : kKernelOfRole) check(loadKernel(kernel, kSharedBytes), "loading a kernel");
}

void launch(Role role, const Side& side, cudaStream_t stream) {
  check(launchKernel(kKernelOfRole[static_cast<int>(role)], kBlocks, kThreads, kSharedBytes, stream, side),
        "launching a kernel");
}

}  // namespace epccl::litmus
