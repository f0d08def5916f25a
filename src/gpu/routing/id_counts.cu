#include "gpu/device/warp.cuh"
#include "gpu/launch/cuda_launch.cuh"
#include "gpu/routing/id_counts.h"
#include "gpu/runtime/check.h"

namespace epccl::gpu {
namespace {

constexpr int kThreads = 4 * kLanes;
constexpr int kMostBlocks = 32;  // each adds all of its counts to the same few lines
constexpr uint32_t kMostSharedBytes = (EPCCL_MAX_EXPERTS + EPCCL_MAX_RANKS) * sizeof(int32_t);

// A thread for each token. A block counts in shared memory: [E], then [R].
__global__ void idCountsKernel(const __grid_constant__ IdCountsCall call) {
  auto* counts = reinterpret_cast<int32_t*>(sharedMemory());
  const uint32_t experts = call.placement.experts;
  const uint32_t bins = experts + call.ranks;
  for (uint32_t bin = threadIdx.x; bin < bins; bin += kThreads) counts[bin] = 0;
  __syncthreads();
  for (uint32_t token = blockIdx.x * kThreads + threadIdx.x; token < call.in.tokens;
       token += gridDim.x * kThreads) {
    call.count(
        token, [&](int expert) { atomicAdd(&counts[expert], 1); },
        [&](int rank) { atomicAdd(&counts[experts + rank], 1); });
  }
  __syncthreads();
  for (uint32_t bin = threadIdx.x; bin < bins; bin += kThreads) {
    int32_t* total = bin < experts ? &call.expertSlots[bin] : &call.rankTokens[bin - experts];
    if (gridDim.x == 1) {
      *total = counts[bin];
    } else if (counts[bin] != 0) {
      atomicAdd(total, counts[bin]);
    }
  }
}

}  // namespace

void preloadIdCountsKernel() { check(loadKernel(idCountsKernel, kMostSharedBytes), "loading a kernel"); }

void launchIdCounts(const IdCountsCall& call, cudaStream_t stream) {
  const auto blocks = static_cast<int>(
      min<int64_t>(max<int64_t>(ceilDiv<int64_t>(call.in.tokens, kThreads), 1), kMostBlocks));
  const uint32_t expertBytes = call.placement.experts * sizeof(int32_t);
  const uint32_t rankBytes = call.ranks * sizeof(int32_t);
  if (blocks > 1) {
    check(cudaMemsetAsync(call.expertSlots, 0, expertBytes, stream), "clearing the counts");
    check(cudaMemsetAsync(call.rankTokens, 0, rankBytes, stream), "clearing the counts");
  }
  check(launchKernel(idCountsKernel, blocks, kThreads, expertBytes + rankBytes, stream, call),
        "launching a kernel");
}

}  // namespace epccl::gpu
