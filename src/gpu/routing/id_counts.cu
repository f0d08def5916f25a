// Each block reads all ids and counts those of a few ranks. No two blocks add to one count, so nothing has to
// be cleared first, and the call is one launch: the host's time for it is more than the GPU's.
#include "gpu/device/divisor.cuh"
#include "gpu/device/warp.cuh"
#include "gpu/launch/cuda_launch.cuh"
#include "gpu/routing/id_counts.h"
#include "gpu/runtime/check.h"

namespace epccl::gpu {
namespace {

constexpr int kThreads = 16 * kLanes;
constexpr int kMostBlocks = 32;
constexpr int kMostBlockRanks = EPCCL_MAX_RANKS / kMostBlocks;
constexpr uint32_t kChunkTokens = 4096;
constexpr uint32_t kLoadsInFlight = 16;

struct Counts {
  int32_t expertSlots[EPCCL_MAX_EXPERTS];
  int32_t rankTokens[kMostBlockRanks];
  uint32_t reached[kChunkTokens];  // a bit for each of the block's ranks
};
static_assert(kMostBlockRanks <= 32);

struct IdCountsParams {
  IdCountsCall call;
  Placement<Divisor> placement;
  Divisor topk;
  int32_t blockRanks;
};

class Counter {
 public:
  __device__ explicit Counter(const IdCountsParams& params)
      : params_(params),
        call_(params.call),
        counts_(*reinterpret_cast<Counts*>(sharedMemory())),
        firstRank_(static_cast<int>(blockIdx.x) * params.blockRanks),
        ranks_(min(params.blockRanks, call_.ranks - firstRank_)),
        firstExpert_(call_.placement.firstExpertOf(firstRank_)),
        experts_(call_.placement.firstExpertOf(firstRank_ + ranks_) - firstExpert_) {}

  __device__ void run() const {
    const int thread = static_cast<int>(threadIdx.x);
    for (int expert = thread; expert < experts_; expert += kThreads) counts_.expertSlots[expert] = 0;
    if (thread < ranks_) counts_.rankTokens[thread] = 0;
    for (uint32_t first = 0; first < call_.in.tokens; first += kChunkTokens) {
      const uint32_t tokens = min(kChunkTokens, static_cast<uint32_t>(call_.in.tokens) - first);
      for (uint32_t token = threadIdx.x; token < tokens; token += kThreads) counts_.reached[token] = 0;
      __syncthreads();
      countSlots(first, tokens);
      __syncthreads();
      countTokens(first, tokens);
    }
    __syncthreads();
    for (int expert = thread; expert < experts_; expert += kThreads)
      call_.expertSlots[firstExpert_ + expert] = counts_.expertSlots[expert];
    if (thread < ranks_) call_.rankTokens[firstRank_ + thread] = counts_.rankTokens[thread];
  }

 private:
  __device__ void countSlots(uint32_t firstToken, uint32_t tokens) const {
    const uint32_t slots = tokens * call_.topk;
    for (uint32_t first = threadIdx.x; first < slots; first += kLoadsInFlight * kThreads) {
      int64_t ids[kLoadsInFlight];
#pragma unroll
      for (uint32_t load = 0; load < kLoadsInFlight; ++load) {
        const uint32_t slot = first + load * kThreads;
        ids[load] = slot < slots ? idAt(call_.in, firstToken * call_.topk + slot) : kUnrouted;
      }
#pragma unroll
      for (uint32_t load = 0; load < kLoadsInFlight; ++load) {
        if (ids[load] < firstExpert_ || ids[load] >= firstExpert_ + experts_) continue;
        FoundFault none{};
        const int rank = rankOf(params_.placement.targetOf(ids[load], 0, nullptr, none));
        atomicAdd(&counts_.expertSlots[ids[load] - firstExpert_], 1);
        atomicOr(&counts_.reached[(first + load * kThreads) / params_.topk], 1U << (rank - firstRank_));
      }
    }
  }

  // A thread reads the words of `reached` that it will clear for the next chunk.
  __device__ void countTokens(uint32_t firstToken, uint32_t tokens) const {
    for (uint32_t token = threadIdx.x; token < roundUp<uint32_t>(tokens, kLanes); token += kThreads) {
      const uint32_t reached = token < tokens ? counts_.reached[token] : 0;
      for (int rank = 0; rank < ranks_; ++rank) {
        const bool goes = (reached >> rank & 1) != 0;
        if (token < tokens) call_.rowOf(firstToken + token)[firstRank_ + rank] = goes ? 1 : 0;
        const int inWarp = __popc(ballot(goes));
        if (laneId() == 0) atomicAdd(&counts_.rankTokens[rank], inWarp);
      }
    }
  }

  const IdCountsParams& params_;
  const IdCountsCall& call_;
  Counts& counts_;
  int firstRank_;
  int ranks_;
  int firstExpert_;
  int experts_;
};

__global__ void __launch_bounds__(kThreads) idCountsKernel(const __grid_constant__ IdCountsParams params) {
  Counter(params).run();
}

}  // namespace

void preloadIdCountsKernel() { check(loadKernel(idCountsKernel, sizeof(Counts)), "loading a kernel"); }

void launchIdCounts(const IdCountsCall& call, cudaStream_t stream) {
  const IdCountsParams params{
      .call = call,
      .placement = Placement<Divisor>::make(call.placement.experts,
                                            static_cast<int>(call.placement.localExperts), call.ranks),
      .topk = Divisor(call.topk),
      .blockRanks = ceilDiv(call.ranks, kMostBlocks)};
  check(launchKernel(idCountsKernel, ceilDiv(call.ranks, params.blockRanks), kThreads, sizeof(Counts), stream,
                     params),
        "launching a kernel");
}

}  // namespace epccl::gpu
