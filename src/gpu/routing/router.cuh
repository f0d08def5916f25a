// Routes a batch of any size. A small one is routed by every block for itself in shared memory, which saves
// two barriers between blocks; a large one is shared out in parts.
#pragma once

#include "gpu/channel/dispatch_channel.cuh"
#include "gpu/routing/routing.cuh"

namespace epccl::gpu {

class Router {
 public:
  struct Params {
    bool shared;       // the routes fit `routes`
    Divisor parts;     // blocks that share the work; 1 if `shared`
    Divisor segments;  // warps of a block, each with consecutive slots and its own histogram
    Divisor topk;
    Placement<Divisor> placement;
    SharedArray<SlotRoute> routes;
    SharedArray<int32_t> linkIndices;  // beside them, across nodes
    SharedArray<int32_t> counts;       // [bins]: PlanView::sentCounts, then across nodes sentLinkCounts
    SharedArray<int32_t> histograms;   // [segments, bins]

    // The routes stay in `arena`. The rest lies behind them only until routing is over, and ends at the
    // offset that this returns.
    uint32_t place(const WorkspaceMap& map, const DispatchCall& call, int blocks, SharedArena& arena) {
      constexpr int64_t kMaxSharedSlots = 1024;
      const int64_t slots = call.in.tokens * call.plan.topk;
      shared = slots <= kMaxSharedSlots;
      parts = Divisor(shared ? 1 : min(blocks, kMaxRoutingParts));
      topk = Divisor(call.plan.topk);
      placement = placementOf(call.plan, map.ranks);
      if (!routesAnew(call)) return arena.used();
      arena.place(routes, shared ? slots : 0);
      arena.place(linkIndices, shared && map.spansNodes() ? slots : 0);

      SharedArena meanwhile = arena;
      const size_t bins = placement.places + map.ranks * (map.spansNodes() ? 2 : 1);
      meanwhile.place(counts, bins);
      meanwhile.place(histograms, 0);
      const auto chunks =
          static_cast<uint32_t>(max<int64_t>(1, ceilDiv<int64_t>(slots, int64_t{parts.value()} * kLanes)));
      const uint32_t most = min<uint32_t>(kBlockWarps, meanwhile.room(bins * sizeof(int32_t)));
      segments = Divisor(ceilDiv(chunks, ceilDiv(chunks, most)));
      meanwhile.place(histograms, roundUp<size_t>(segments.value() * bins, 4));
      return meanwhile.used();
    }
  };

  __device__ Router(const DispatchChannel& channel, const DispatchCall& call, const Params& params)
      : step_(channel.step()),
        channel_(channel),
        call_(call),
        params_(params),
        routing_(step_, call, params.placement),
        bins_(routing_.bins() + (channel.hasLinks() ? step_.ranks() : 0)),
        part_(params.shared ? 0 : static_cast<int>(blockIdx.x)),
        routes_(params.shared ? params.routes.get() : call.plan.routes),
        linkIndices_(params.shared ? params.linkIndices.get() : call.plan.linkIndices) {}

  // The call's routing, whether it is new or the plan's. The counts are whole only in block 0.
  __device__ const SlotRoute* routes() const { return routesAnew(call_) ? routes_ : call_.plan.routes; }
  __device__ const int32_t* linkIndices() const {
    return routesAnew(call_) ? linkIndices_ : call_.plan.linkIndices;
  }
  __device__ const int32_t* counts() const {
    return routesAnew(call_) ? params_.counts.get() : call_.plan.sentCounts;
  }
  __device__ const int32_t* linkCounts() const {
    return routesAnew(call_) ? &params_.counts[firstLinkBin()] : call_.plan.sentLinkCounts;
  }
  __device__ int tokens() const { return routesAnew(call_) ? tokens_ : step_.state().plan.tokens; }

  // All threads, before the first __syncthreads(), so that these loads overlap those of enterStep().
  __device__ __forceinline__ void readIds() {
    tokens_ = routing_.readTokens();
    const int64_t partTokens = static_cast<uint32_t>(tokens_) / params_.parts + (parts() > 1 ? 1 : 0);
    begin_ = static_cast<uint32_t>(min<int64_t>(tokens_, part_ * partTokens) * call_.plan.topk);
    end_ = static_cast<uint32_t>(min<int64_t>(tokens_, (part_ + 1) * partTokens) * call_.plan.topk);
    segmentSlots_ = roundUp<uint32_t>((end_ - begin_ + segments() - 1) / params_.segments, kLanes);
#pragma unroll 2
    for (uint32_t slot = begin_ + threadIdx.x; slot < end_; slot += kBlockThreads)
      routes_[slot].target = routing_.targetOf(idAt(call_.in, slot), slot);
    auto* histograms = reinterpret_cast<uint4*>(params_.histograms.get());
#pragma unroll 1
    for (int quad = threadIdx.x; quad * 4 < segments() * bins_; quad += kBlockThreads)
      histograms[quad] = uint4{};
  }

  // All threads; ends with a __syncthreads(). False if the call must stop.
  __device__ __forceinline__ bool route() {
    if (blockIdx.x == 0 || !params_.shared) routing_.reportBadInput();
    if (blockIdx.x == 0) routing_.hashPlacement(Team::lastWarps());
    if (part_ < parts()) {
      if (warpId() < segments()) numberSegment();
      __syncthreads();
      sumSegments();
      if (parts() > 1 && !sumParts()) return false;
      __syncthreads();
      addEarlierSegments();
    }
    if (!params_.shared) return meet(1);
    __syncthreads();
    return true;
  }

  // All threads of block 0, after route().
  __device__ __forceinline__ void save() const {
    routing_.save({threadIdx.x, kBlockThreads}, params_.counts.get(), tokens_);
#pragma unroll 1
    for (int peer = threadIdx.x; channel_.hasLinks() && peer < step_.ranks(); peer += kBlockThreads)
      call_.plan.sentLinkCounts[peer] = params_.counts[firstLinkBin() + peer];
  }

 private:
  __device__ int parts() const { return static_cast<int>(params_.parts.value()); }
  __device__ int segments() const { return static_cast<int>(params_.segments.value()); }
  __device__ int firstLinkBin() const { return routing_.bins(); }
  __device__ int linkBin(int32_t target) const {
    const int link = channel_.linkOf(target);
    return link >= 0 ? firstLinkBin() + link : -1;
  }
  __device__ int32_t* histogram(int segment) const { return &params_.histograms[segment * bins_]; }

  // Whether no later slot of the same token has this one's key, which is `keyOf(target)`.
  template <class KeyOf>
  __device__ __forceinline__ bool isLastOfToken(uint32_t slot, SameKey same, KeyOf keyOf) const {
    // The token's later slots are on the next lanes, and may run on beyond the warp.
    const uint32_t tokenEnd = slot - slot % params_.topk + params_.topk.value();
    const uint32_t laterLanes = same.lanes >> laneId() >> 1;
    bool isLast = same.key >= 0 && (laterLanes == 0 || slot + 1 + firstLane(laterLanes) >= tokenEnd);
#pragma unroll 1
    for (uint32_t later = slot - laneId() + kLanes; isLast && later < tokenEnd; ++later) {
      isLast = keyOf(routes_[later].target) != same.key;
    }
    return isLast;
  }

  // Numbers the segment's slots, pairs and tokens for each link as if nothing came before it.
  __device__ __forceinline__ void numberSegment() const {
    int32_t* seen = histogram(warpId());

    const uint32_t begin = begin_ + warpId() * segmentSlots_;
    const uint32_t end = min(end_, begin + segmentSlots_);
#pragma unroll 1
    for (uint32_t first = begin; first < end; first += kLanes) {
      const uint32_t slot = first + laneId();
      const int32_t target = slot < end ? routes_[slot].target : kUnrouted;
      const SameKey samePair = SameKey::of(routing_.pairBin(target));
      const bool isLast =
          isLastOfToken(slot, samePair, [&](int32_t other) { return routing_.pairBin(other); });
      const SlotRoute route = routing_.number(target, isLast, samePair, seen);
      if (channel_.hasLinks()) {
        const SameKey sameLink = SameKey::of(linkBin(target));
        const bool endsLink = isLastOfToken(slot, sameLink, [&](int32_t other) { return linkBin(other); });
        const int32_t index = sameLink.number(endsLink, seen);
        if (slot < end) linkIndices_[slot] = endsLink ? index : -1;
      }
      if (slot < end) {  // all but the target, which other warps are reading
        routes_[slot].expertIndex = route.expertIndex;
        routes_[slot].pairIndex = route.pairIndex;
        routes_[slot].isLast = route.isLast;
      }
      __syncwarp();
    }
  }

  // Leaves in each histogram what came before its segment.
  __device__ __forceinline__ void sumSegments() const {
#pragma unroll 1
    for (int bin = threadIdx.x; bin < bins_; bin += kBlockThreads) {
      constexpr int kBatch = 4;  // loads in flight
      int32_t sum = 0;
#pragma unroll 1
      for (int first = 0; first < segments(); first += kBatch) {
        int32_t counts[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) counts[i] = first + i < segments() ? histogram(first + i)[bin] : 0;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (first + i < segments()) histogram(first + i)[bin] = sum;
          sum += counts[i];
        }
      }
      params_.counts[bin] = sum;
    }
  }

  __device__ __forceinline__ bool sumParts() const {
    auto* partCounts = reinterpret_cast<int32_t*>(step_.own() + step_.map().scratchOffset);
#pragma unroll 1
    for (int bin = threadIdx.x; bin < bins_; bin += kBlockThreads)
      partCounts[part_ * bins_ + bin] = params_.counts[bin];
    if (!meet(0)) return false;
#pragma unroll 1
    for (int bin = threadIdx.x; bin < bins_; bin += kBlockThreads) {
      int32_t earlier = 0;
      int32_t all = 0;
#pragma unroll 8
      for (int part = 0; part < parts(); ++part) {
        const int32_t count = partCounts[part * bins_ + bin];
        earlier += part < part_ ? count : 0;
        all += count;
      }
#pragma unroll 1
      for (int segment = 0; segment < segments(); ++segment) histogram(segment)[bin] += earlier;
      params_.counts[bin] = all;
    }
    return true;
  }

  __device__ __forceinline__ void addEarlierSegments() const {
    const int32_t* earlier = histogram(warpId());
    const uint32_t begin = begin_ + warpId() * segmentSlots_;
#pragma unroll 1
    for (uint32_t slot = begin + laneId(); slot < min(end_, begin + segmentSlots_); slot += kLanes) {
      SlotRoute route = routes_[slot];
      if (route.target != kUnrouted) {
        route.expertIndex += earlier[routing_.placeBin(route.target)];
        route.pairIndex += earlier[routing_.pairBin(route.target)];
      }
      routes_[slot] = route;
      if (params_.shared && blockIdx.x == 0) call_.plan.routes[slot] = route;
      if (!channel_.hasLinks()) continue;
      if (linkIndices_[slot] >= 0) linkIndices_[slot] += earlier[linkBin(route.target)];
      if (params_.shared && blockIdx.x == 0) call_.plan.linkIndices[slot] = linkIndices_[slot];
    }
  }

  // Until every part has come this far.
  __device__ __forceinline__ bool meet(int phase) const {
    static_assert(kMaxRoutingParts <= kLanes);
    __syncthreads();
    if (warpId() == 0) {
      if (laneId() == 0 && part_ < parts()) {
        fenceSystem();  // orders this block's routes and counts before its arrival
        postToSelf(step_, WorkspaceMap::barrier(phase, part_), 0);
      }
      await(step_, laneId() < parts(), -1, [&] {
        return isCurrent(step_, loadAcquire(ownSignal(step_, WorkspaceMap::barrier(phase, laneId()))));
      });
    }
    return !blockGaveUp(step_);
  }

  const StepContext& step_;
  const DispatchChannel& channel_;
  const DispatchCall& call_;
  const Params& params_;
  Routing routing_;
  const int bins_;
  const int part_;
  SlotRoute* const routes_;
  int32_t* const linkIndices_;
  int tokens_ = 0;
  uint32_t begin_ = 0;  // this part's slots
  uint32_t end_ = 0;
  uint32_t segmentSlots_ = 0;
};

}  // namespace epccl::gpu
