// Counts a rank's slots by expert, and later gives each the place that its number falls to. Each warp has a
// run of consecutive slots, so the numbers do not depend on the grid.
#pragma once

#include "gpu/routing/routing.cuh"
#include "protocol/balancing/place_table.h"

namespace epccl::gpu {

class SlotPlacer {
 public:
  static constexpr int kBatch = 4;  // ids that a lane loads at once

  struct Params {
    SharedArray<int32_t> counts;  // [warps, E]
    uint32_t warps;               // of a block, as many as have room for their counts
    uint32_t runSlots;

    // Last.
    void place(const BalanceCall& call, int blocks, SharedArena& arena) {
      const uint32_t experts = call.replicas.experts;
      warps = min<uint32_t>(kBlockWarps, arena.room(roundUp<uint32_t>(experts * sizeof(int32_t), 16)));
      arena.place(counts, size_t{warps} * experts);
      runSlots = roundUp<uint32_t>(ceilDiv<uint32_t>(call.in.tokens * call.topk, blocks * warps), kLanes);
    }
  };

  __device__ SlotPlacer(const BalanceCall& call, const Params& params, FoundFault& fault)
      : call_(call), params_(params), fault_(fault), slots_(tokensToRoute(call.in, fault) * call.topk) {}

  // All threads. A __syncthreads() must follow.
  __device__ __forceinline__ void count() const {
    if (!hasRun()) return;
#pragma unroll 1
    for (int expert = laneId(); expert < call_.replicas.experts; expert += kLanes) ownCounts()[expert] = 0;
    __syncwarp();
    forEachSlot([&](uint32_t /*slot*/, bool /*exists*/, int expert) {
      if (expert != kUnrouted) atomicAdd(&ownCounts()[expert], 1);
    });
  }

  // One thread for each expert. Leaves each warp the number of its first slot, and gives the block's count.
  __device__ __forceinline__ uint32_t sumOverWarps(int expert) const {
    int32_t sum = 0;
    int32_t* count = &params_.counts[expert];
#pragma unroll 1
    for (uint32_t warp = 0; warp < params_.warps; ++warp, count += call_.replicas.experts) {
      const int32_t before = sum;
      sum += *count;
      *count = before;
    }
    return sum;
  }

  // All threads. `firstRow(expert)` is the number of the block's first slot for it.
  template <class FirstRow>
  __device__ __forceinline__ void place(const PlaceTable& table, FirstRow firstRow) const {
    if (!hasRun()) return;
    forEachSlot([&](uint32_t slot, bool exists, int expert) {
      // Matching is slow with many keys, and most experts have one place.
      const bool isSplit = expert != kUnrouted && table.hasReplicas(expert);
      const int32_t row = SameKey::of(isSplit ? expert : -1).number(isSplit, ownCounts());
      __syncwarp();
      if (exists) call_.setPlace(slot, table.placeOfRow(expert, isSplit ? firstRow(expert) + row : 0));
    });
  }

 private:
  __device__ bool hasRun() const { return static_cast<uint32_t>(warpId()) < params_.warps; }
  __device__ int32_t* ownCounts() const { return &params_.counts[warpId() * call_.replicas.experts]; }

  // The whole warp, in order.
  template <class Visit>
  __device__ __forceinline__ void forEachSlot(Visit visit) const {
    const uint32_t begin = (blockIdx.x * params_.warps + warpId()) * params_.runSlots;
    const uint32_t end = min(begin + params_.runSlots, slots_);
#pragma unroll 1
    for (uint32_t first = begin; first < end; first += kBatch * kLanes) {
      int64_t ids[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) ids[i] = idAt(call_.in, min(first + i * kLanes + laneId(), end - 1));
        // The code runs once, and so is fetched for as long as it runs. Hence the loop.
#pragma unroll 1
      for (uint32_t start = first; start < min(first + kBatch * kLanes, end); start += kLanes) {
        const uint32_t slot = start + laneId();
        visit(slot, slot < end, slot < end ? call_.expertOf(ids[0], slot, fault_) : kUnrouted);
#pragma unroll
        for (int i = 1; i < kBatch; ++i) ids[i - 1] = ids[i];
      }
    }
  }

  const BalanceCall& call_;
  const Params& params_;
  FoundFault& fault_;
  const uint32_t slots_;
};

}  // namespace epccl::gpu
