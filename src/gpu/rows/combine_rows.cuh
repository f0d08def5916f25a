// What every combine knows of its call: where the experts' rows lie, and their weights.
#pragma once

#include "gpu/channel/pair_channel.cuh"
#include "gpu/device/vectors.cuh"

namespace epccl::gpu {

class CombineRows {
 public:
  struct Tables {
    Divisor topk;
    SharedArray<int32_t> rankOffsets;  // [R + 1], the plan's

    void place(const WorkspaceMap& map, const PlanView& plan, SharedArena& arena) {
      topk = Divisor(plan.topk);
      arena.place(rankOffsets, map.ranks + 1);
    }
  };

  // One slot of a pair that we hold.
  struct Slot {
    int32_t row;  // -1: not ours
    float weight;
  };

  __device__ CombineRows(const CombineChannel& channel, const CombineCall& call, const Tables& tables)
      : step_(channel.step()), channel_(channel), call_(call), tables_(tables) {}

  __device__ int topk() const { return call_.plan.topk; }
  __device__ bool hasFlag(unsigned flags) const { return (call_.in.flags & flags) != 0; }
  __device__ bool carriesGrads() const { return step_.has(kRowOptions) && hasFlag(EPCCL_WEIGHT_GRADS); }
  __device__ bool takesTokenWeights() const {
    return step_.has(kTokenWeights) && hasFlag(EPCCL_TOKEN_WEIGHTS);
  }
  __device__ const std::byte* zeros() const { return step_.own() + step_.map().zerosOffset; }
  __device__ int32_t firstPairOf(int source) const { return tables_.rankOffsets[source]; }
  __device__ uint32_t pairsFrom(int source) const { return firstPairOf(source + 1) - firstPairOf(source); }

  // Rows are under 2 GiB, so one wide multiplication does it.
  __device__ uint64_t offsetOf(uint32_t row, uint32_t tile) const {
    return uint64_t{row} * static_cast<uint32_t>(call_.rowBytes) + tile * step_.tiling().tileBytes;
  }
  __device__ uint32_t bytesOf(uint32_t tile) const {
    return shareOf(call_.rowBytes, step_.tiling().tileBytes, tile);
  }

  __device__ __forceinline__ Slot slotOf(uint32_t pair, int slot) const {
    if (slot >= topk() || pair >= static_cast<uint32_t>(call_.plan.maxRecvTokens)) return {-1, 1.0F};
    const uint32_t entry = pair * topk() + slot;
    return {call_.plan.recvRows[entry], hasFlag(EPCCL_WEIGHTED) ? call_.plan.recvWeights[entry] : 1.0F};
  }

  // Of the items for a ring this deep, those that the first half of a split call can stage.
  __device__ uint32_t stagedAtOnce(uint32_t depth) const { return takesTokenWeights() ? 0 : depth; }

  // All threads, before enterStep()'s __syncthreads().
  __device__ __forceinline__ void readOffsets() const {
#pragma unroll 1
    for (int peer = threadIdx.x; peer <= step_.ranks(); peer += kBlockThreads) {
      tables_.rankOffsets[peer] = call_.plan.rankOffsets[peer];
    }
  }

  // All threads of all blocks, first in a call. The weights travel where a dispatch has its counts.
  __device__ __forceinline__ void sendWeights() const {
    if (!takesTokenWeights() || call_.common.half == Half::kSecond) return;
    const uint32_t slots = step_.state().plan.tokens * topk();
#pragma unroll 1
    for (uint32_t slot = (gridDim.x - 1 - blockIdx.x) * kBlockThreads + threadIdx.x; slot < slots;
         slot += gridDim.x * kBlockThreads) {
      const SlotRoute route = call_.plan.routes[slot];
      const float weight = call_.in.tokenWeights[slot];
      if (route.target == kUnrouted) continue;
      channel_.postCount(rankOf(route.target), route.pairIndex * topk() + slot % tables_.topk,
                         __float_as_uint(weight));
    }
  }

  // The whole warp, with EPCCL_TOKEN_WEIGHTS. Sources send them before they wait for anything.
  __device__ __forceinline__ bool awaitWeight(int source, uint32_t pair, int slot, Slot& ours) const {
    const uint32_t entry = min((pair - firstPairOf(source)) * topk() + slot, step_.map().countsStride - 1);
    return await(step_, ours.row >= 0, source, [&] {
      const uint64_t word = channel_.peek(step_.map().count(step_.number(), source, entry));
      ours.weight = __uint_as_float(valueOf(word));
      return isCurrent(step_, word);
    });
  }

 private:
  const StepContext& step_;
  const CombineChannel& channel_;
  const CombineCall& call_;
  const Tables& tables_;
};

}  // namespace epccl::gpu
