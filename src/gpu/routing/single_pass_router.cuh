// Routes a small batch in one pass. A block needs the routes of its own tokens only, which are consecutive,
// so a team of warps counts the slots before those, and one warp numbers the few that remain.
#pragma once

#include "gpu/device/vectors.cuh"
#include "gpu/routing/routing.cuh"

namespace epccl::gpu {

// For at most a warp's lanes of slots a token, on one node.
class SinglePassRouter {
 public:
  // The warps before the last count and send the headers. Those before them can stage 14 KiB meanwhile.
  static constexpr int kCountingWarps = 8;

  struct Params {
    Placement<Divisor> placement;
    Divisor topk;
    uint32_t warpTokens;            // whole tokens that lie across a warp
    uint32_t blockTokens;           // a block's own
    SharedArray<SlotRoute> routes;  // [blockTokens, K]
    SharedArray<float> weights;     // the same
    // [R * L + R], as PlanView::sentCounts: all slots, and those before the block's own.
    SharedArray<int32_t> counts;
    SharedArray<int32_t> earlier;

    void place(const WorkspaceMap& map, const DispatchCall& call, int blocks, SharedArena& arena) {
      placement = placementOf(call.plan, map.ranks);
      topk = Divisor(call.plan.topk);
      warpTokens = kLanes / call.plan.topk;
      blockTokens = ceilDiv<int64_t>(call.in.tokens, blocks);
      arena.place(routes, size_t{blockTokens} * call.plan.topk);
      arena.place(weights, size_t{blockTokens} * call.plan.topk);
      arena.place(counts, placement.places + map.ranks);
      arena.place(earlier, placement.places + map.ranks);
    }
  };

  __device__ SinglePassRouter(const StepContext& step, const DispatchCall& call, const Params& params)
      : step_(step), call_(call), params_(params), routing_(step, call, params.placement) {}

  // Block 0 sends the headers, so it is the last to be given tokens.
  __device__ uint32_t firstToken() const { return (gridDim.x - 1 - blockIdx.x) * params_.blockTokens; }
  __device__ uint32_t ownTokens(uint32_t tokens) const {
    return shareOf(tokens, params_.blockTokens, gridDim.x - 1 - blockIdx.x);
  }
  __device__ uint32_t tokens() const { return routesAnew(call_) ? tokens_ : step_.state().plan.tokens; }
  __device__ const int32_t* counts() const {
    return routesAnew(call_) ? params_.counts.get() : call_.plan.sentCounts;
  }

  __device__ static Team counters() { return Team::lastWarps(kCountingWarps); }
  __device__ static bool isCounter() { return counters().thread < counters().threads; }

  // The counters, while the block enters.
  __device__ __forceinline__ void prepare() {
    if (routesAnew(call_)) id_ = idOf(firstRound());
    const uint32_t first = firstToken() * topk();
#pragma unroll 1
    for (uint32_t slot = counters().threads - 1 - counters().thread; slot < ownSlots();
         slot += counters().threads) {
      params_.weights[slot] = (call_.in.flags & EPCCL_WEIGHTED) != 0 ? call_.in.weights[first + slot] : 0.0F;
      if (!routesAnew(call_)) params_.routes[slot] = call_.plan.routes[first + slot];
    }
    if (!routesAnew(call_)) return;
#pragma unroll 1
    for (int bin = counters().thread; bin < routing_.bins(); bin += counters().threads)
      params_.counts[bin] = params_.earlier[bin] = 0;
  }
  __device__ __forceinline__ void readTokens() { tokens_ = routing_.readTokens(); }

  // The counters and the last warp, after enterStep(), if the call routes.
  __device__ __forceinline__ void count() {
    if (isCounter()) countSlots();
    __syncwarp();
    syncGroup(kCountersBarrier, (kCountingWarps + 1) * kLanes);
  }

  // The counters of block 0, after count().
  __device__ __forceinline__ void save() const { routing_.save(counters(), params_.counts.get(), tokens_); }

  // The last warp, after count(), gives each of the block's slots to `take(token, slot, route, weight)`.
  template <class Take>
  __device__ __forceinline__ void number(Take take) const {
    const uint32_t own = ownTokens(tokens());
#pragma unroll 1
    for (uint32_t round = 0; round * params_.warpTokens < own; ++round) {
      const bool exists = tokenOf(round) < own;
      SlotRoute route = exists ? params_.routes[slotOf(round)] : SlotRoute{kUnrouted, 0, 0, 0};
      if (routesAnew(call_)) {
        route = routing_.number(route.target, route.isLast != 0, SameKey::of(routing_.pairBin(route.target)),
                                params_.earlier.get());
        if (exists)
          params_.routes[slotOf(round)] = call_.plan.routes[firstToken() * topk() + slotOf(round)] = route;
        __syncwarp();
      }
      if (exists)
        take(firstToken() + tokenOf(round), laneId() % params_.topk, route, params_.weights[slotOf(round)]);
    }
  }

 private:
  static constexpr uint32_t kNoToken = 0x7fff;

  __device__ uint32_t topk() const { return params_.topk.value(); }

  __device__ static uint32_t firstRound() { return counters().thread / kLanes; }
  __device__ uint32_t ownSlots() const {
    return ownTokens(min<int64_t>(call_.in.tokens, call_.plan.maxTokens)) * topk();
  }

  // This lane's, in a round of warpTokens tokens.
  __device__ uint32_t tokenOf(uint32_t round) const {
    const uint32_t token = laneId() / params_.topk;
    return token < params_.warpTokens ? round * params_.warpTokens + token : kNoToken;
  }
  __device__ uint32_t slotOf(uint32_t round) const { return round * params_.warpTokens * topk() + laneId(); }
  __device__ int64_t idOf(uint32_t round) const {
    return tokenOf(round) < static_cast<uint32_t>(call_.in.tokens) ? idAt(call_.in, slotOf(round))
                                                                   : kUnrouted;
  }

  __device__ __forceinline__ void countSlots() {
    const uint32_t first = firstToken() * topk();
#pragma unroll 1
    for (uint32_t round = firstRound(); round * params_.warpTokens < tokens_; round += kCountingWarps) {
      const int64_t id = id_;
      id_ = idOf(round + kCountingWarps);
      const uint32_t token = tokenOf(round);
      const uint32_t slot = slotOf(round);
      const int32_t target = token < tokens_ ? routing_.targetOf(id, slot) : kUnrouted;
      const bool isLast = laneId() == lastLane(__match_any_sync(kAllLanes, token << 16 ^ rankOf(target))) &&
                          target != kUnrouted;
      if (token < tokens_ && slot - first < ownSlots()) params_.routes[slot - first] = {target, 0, 0, isLast};
      if (target != kUnrouted && token < firstToken()) add(params_.earlier, target, isLast);
      if (target != kUnrouted && blockIdx.x == 0) add(params_.counts, target, isLast);
    }
    if (blockIdx.x != 0) return;
    routing_.reportBadInput();
    routing_.hashPlacement(counters());
  }

  __device__ void add(SharedArray<int32_t> bins, int32_t target, bool isLast) const {
    atomicAdd(&bins[routing_.placeBin(target)], 1);
    if (isLast) atomicAdd(&bins[routing_.pairBin(target)], 1);
  }

  const StepContext& step_;
  const DispatchCall& call_;
  const Params& params_;
  Routing routing_;
  uint32_t tokens_ = 0;
  int64_t id_ = kUnrouted;  // of this warp's next round
};

}  // namespace epccl::gpu
