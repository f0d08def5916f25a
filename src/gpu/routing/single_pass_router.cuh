// Routes a small batch in one pass. A block needs the routes of its own tokens only, which are consecutive,
// so some warps count the slots before those, and one warp numbers the few that remain. Block 0 has the last
// tokens, and so ends with the counts of the whole batch. None of this needs the step's number.
#pragma once

#include "gpu/channel/peers.cuh"
#include "gpu/device/vectors.cuh"
#include "gpu/routing/routing.cuh"

namespace epccl::gpu {

// For at most a warp's lanes of slots a token, and no relays: each link then serves one rank.
class SinglePassRouter {
 public:
  static constexpr int kNumberingWarp = kBlockWarps - 2;  // those before it count

  struct alignas(16) Slot {
    SlotRoute route;
    float weight;
    int32_t slotIndex;  // as in PlanView::slotIndices
  };

  struct Params {
    Placement<Divisor> placement;
    Divisor topk;
    uint32_t warpTokens;      // whole tokens that lie across a warp
    uint32_t blockTokens;     // a block's own
    SharedArray<Slot> slots;  // [blockTokens, K]
    // [R * L + 2 R + 1]: as PlanView::sentCounts, then slots for each rank, then all tokens.
    SharedArray<int32_t> counts;

    void place(const WorkspaceMap& map, const DispatchCall& call, int blocks, SharedArena& arena) {
      placement = placementOf(call.plan, map.ranks);
      topk = Divisor(call.plan.topk);
      warpTokens = kLanes / call.plan.topk;
      blockTokens = ceilDiv<int64_t>(call.in.tokens, blocks);
      arena.place(slots, size_t{blockTokens} * call.plan.topk);
      arena.place(counts, placement.places + 2 * map.ranks + 1);
    }
  };

  // A call that `pushes` also numbers each rank's slots.
  __device__ SinglePassRouter(const StepContext& step, const DispatchCall& call, const Params& params,
                              bool pushes)
      : step_(step), call_(call), params_(params), routing_(step, call, params.placement), pushes_(pushes) {}

  __device__ uint32_t firstToken() const { return (gridDim.x - 1 - blockIdx.x) * params_.blockTokens; }
  __device__ uint32_t ownTokens(uint32_t tokens) const {
    return shareOf(tokens, params_.blockTokens, gridDim.x - 1 - blockIdx.x);
  }

  // The warps from kFirstWarp to kNumberingWarp, while the block enters. The plan may yet prove unusable.
  template <int kFirstWarp>
  __device__ __forceinline__ void route(int warp) {
    constexpr int kCountingWarps = kNumberingWarp - kFirstWarp;
    const Team team{static_cast<uint32_t>((warp - kFirstWarp) * kLanes + laneId()),
                    (kCountingWarps + 1) * kLanes};
    if (!routesAnew(call_)) return reuse(team);
    const uint32_t tokens = routing_.readTokens();
    const bool numbers = warp == kNumberingWarp;
    const uint32_t first = min(firstToken(), tokens);
    const uint32_t end = numbers ? first + ownTokens(tokens) : first;
    uint32_t token = numbers ? first : (warp - kFirstWarp) * params_.warpTokens;
    Round round = load(token, end, numbers);
    if (numbers) {
      params_.counts[tokensBin()] = static_cast<int32_t>(tokens);
    } else {
#pragma unroll 1
      for (int bin = team.thread; bin < tokensBin(); bin += kCountingWarps * kLanes) params_.counts[bin] = 0;
      __syncwarp();
      syncGroup(kCountersBarrier, kCountingWarps * kLanes);
    }
#pragma unroll 1
    for (bool hasMet = false;; hasMet = true) {
      const uint32_t now = token;
      token += (numbers ? 1 : kCountingWarps) * params_.warpTokens;
      const Round next = load(token, end, numbers);
      const Resolved slot = resolve(now, round);
      if (!numbers) count(slot);
      if (numbers ? !hasMet : token >= end) {
        __syncwarp();
        syncGroup(kNumberingBarrier, team.threads);
      }
      if (numbers) number(now, round, slot);
      if (token >= end) return;
      round = next;
    }
  }

  // ---- The rest holds after the block's next barrier.

  __device__ uint32_t tokens() const { return params_.counts[tokensBin()]; }
  __device__ Slot slotAt(uint32_t token, int slot) const {
    return params_.slots[(token - firstToken()) * topk() + slot];
  }
  // In block 0.
  __device__ const int32_t* counts() const { return params_.counts.get(); }
  __device__ const int32_t* pairCounts() const { return counts() + routing_.firstPairBin(); }
  __device__ int32_t slotsFor(int peer) const { return params_.counts[routing_.bins() + peer]; }

  // All threads of block 0, if the call routes. The header is whole afterwards.
  __device__ __forceinline__ void finish() const {
    routing_.reportBadInput();
    if (call_.in.placement == nullptr) return;
    routing_.hashPlacement({threadIdx.x, kBlockThreads});
    __syncthreads();
  }

  // A team of block 0, after finish().
  __device__ __forceinline__ void save(Team team) const {
    routing_.save(team, counts(), tokens());
#pragma unroll 1
    for (int peer = team.thread; spansNodes(step_) && peer < step_.ranks(); peer += team.threads)
      call_.plan.sentLinkCounts[peer] = isRemote(step_, peer) ? pairCounts()[peer] : 0;
  }

 private:
  // One lane's slot, of the warpTokens tokens that a warp takes at a time.
  struct Round {
    int64_t id;
    float weight;
    bool exists;
  };
  struct Resolved {
    int32_t target;
    bool isLast;
    SameKey samePair;
  };

  __device__ uint32_t topk() const { return params_.topk.value(); }
  __device__ int tokensBin() const { return routing_.bins() + step_.ranks(); }
  __device__ float weightAt(uint32_t slot) const {
    return (call_.in.flags & EPCCL_WEIGHTED) != 0 ? call_.in.weights[slot] : 0.0F;
  }

  __device__ __forceinline__ Round load(uint32_t first, uint32_t end, bool withWeight) const {
    const uint32_t token = laneId() / params_.topk;
    const bool exists = token < params_.warpTokens && first + token < end;
    const uint32_t slot = first * topk() + laneId();
    return {exists ? idAt(call_.in, slot) : kUnrouted, exists && withWeight ? weightAt(slot) : 0.0F, exists};
  }

  __device__ __forceinline__ Resolved resolve(uint32_t first, const Round& round) {
    const int32_t target = routing_.targetOf(round.id, first * topk() + laneId());
    const SameKey samePair = SameKey::of(routing_.pairBin(target));
    const uint32_t later = topk() - 1 - laneId() % params_.topk;  // slots of the same token
    return {target, target != kUnrouted && (samePair.lanes >> laneId() >> 1 & ((1U << later) - 1)) == 0,
            samePair};
  }

  __device__ __forceinline__ void count(const Resolved& slot) const {
    if (slot.target == kUnrouted) return;
    atomicAdd(&params_.counts[routing_.placeBin(slot.target)], 1);
    if (slot.isLast) atomicAdd(&params_.counts[slot.samePair.key], 1);
    if (pushes_) atomicAdd(&params_.counts[slot.samePair.key + step_.ranks()], 1);
  }

  __device__ __forceinline__ void number(uint32_t first, const Round& round, const Resolved& slot) const {
    int32_t* counts = params_.counts.get();
    const SlotRoute route = routing_.number(slot.target, slot.isLast, slot.samePair, counts);
    const int32_t slotIndex =
        pushes_ ? slot.samePair.number(slot.target != kUnrouted, counts + step_.ranks()) : 0;
    __syncwarp();
    if (!round.exists) return;
    const uint32_t index = first * topk() + laneId();
    params_.slots[index - firstToken() * topk()] = {route, round.weight, slotIndex};
    call_.plan.routes[index] = route;
    if (pushes_) call_.plan.slotIndices[index] = slotIndex;
    if (spansNodes(step_)) {
      const bool endsLink = slot.isLast && step_.comm().links[rankOf(slot.target)].isRemote();
      call_.plan.linkIndices[index] = endsLink ? route.pairIndex : -1;
    }
  }

  __device__ __forceinline__ void reuse(Team team) const {
    const uint32_t first = firstToken() * topk();
#pragma unroll 1
    for (uint32_t slot = team.thread; slot < ownTokens(call_.in.tokens) * topk(); slot += team.threads)
      params_.slots[slot] = {call_.plan.routes[first + slot], weightAt(first + slot), 0};
#pragma unroll 1
    for (int bin = team.thread; blockIdx.x == 0 && bin < tokensBin(); bin += team.threads)
      params_.counts[bin] = bin < routing_.bins() ? call_.plan.sentCounts[bin] : 0;
    if (team.thread == team.threads - 1) params_.counts[tokensBin()] = call_.plan.state->tokens;
  }

  const StepContext& step_;
  const DispatchCall& call_;
  const Params& params_;
  Routing routing_;
  bool pushes_;
};

}  // namespace epccl::gpu
