// Turns a rank's ids into SlotRoutes and counts. It needs no peer. A small batch is routed by every block
// for itself in shared memory, which saves two barriers between blocks; a large one is shared out in parts.
#pragma once

#include "gpu/routing/targets.cuh"
#include "gpu/step/timeout.cuh"

namespace epccl::gpu {

struct RoutingParams {
  bool shared;       // the routes fit `routes`
  Divisor parts;     // blocks that share the work; 1 if `shared`
  Divisor segments;  // warps of a block, each with consecutive slots and its own histogram
  Divisor topk;
  TargetParams targets;
  SharedArray<SlotRoute> routes;
  SharedArray<int32_t> linkIndices;  // beside them, across nodes
  SharedArray<int32_t> counts;       // [bins]: PlanView::sentCounts, then across nodes sentLinkCounts
  SharedArray<int32_t> histograms;   // [segments, bins]
};

class Router {
 public:
  __device__ Router(const Block& block, const DispatchCall& call, const RoutingParams& params)
      : block_(block),
        call_(call),
        params_(params),
        targets_(block, call, params.targets),
        places_(targets_.places()),
        bins_(places_ + block.ranks() * (block.spansNodes() ? 2 : 1)),
        part_(params.shared ? 0 : static_cast<int>(blockIdx.x)),
        routes_(params.shared ? params.routes.get() : call.plan.routes),
        linkIndices_(params.shared ? params.linkIndices.get() : call.plan.linkIndices) {}

  __device__ const SlotRoute* routes() const { return routes_; }
  __device__ const int32_t* linkIndices() const { return linkIndices_; }
  __device__ const int32_t* linkCounts() const { return &params_.counts[firstLinkBin()]; }
  __device__ int tokens() const { return tokens_; }

  // All threads, before the first __syncthreads(), so that these loads overlap those of Block::enter().
  __device__ __forceinline__ void readIds() {
    tokens_ = targets_.readTokens();
    const int64_t partTokens = static_cast<uint32_t>(tokens_) / params_.parts + (parts() > 1 ? 1 : 0);
    begin_ = static_cast<uint32_t>(min<int64_t>(tokens_, part_ * partTokens) * call_.plan.topk);
    end_ = static_cast<uint32_t>(min<int64_t>(tokens_, (part_ + 1) * partTokens) * call_.plan.topk);
    segmentSlots_ = roundUp<uint32_t>((end_ - begin_ + segments() - 1) / params_.segments, kLanes);
#pragma unroll 2
    for (uint32_t slot = begin_ + threadIdx.x; slot < end_; slot += kBlockThreads)
      routes_[slot].target = targets_.of(targets_.readId(slot), slot);
    auto* histograms = reinterpret_cast<uint4*>(params_.histograms.get());
#pragma unroll 1
    for (int quad = threadIdx.x; quad * 4 < segments() * bins_; quad += kBlockThreads)
      histograms[quad] = uint4{};
  }

  // All threads; ends with a __syncthreads(). False if the call must stop.
  __device__ __forceinline__ bool route() {
    if (blockIdx.x == 0 || !params_.shared) targets_.reportFault();
    if (blockIdx.x == 0 && call_.in.placement != nullptr) targets_.hashPlacement(Team::lastWarps());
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
#pragma unroll 1
    for (int bin = threadIdx.x; bin < bins_; bin += kBlockThreads) {
      const bool isLink = block_.spansNodes() && bin >= firstLinkBin();
      (isLink ? call_.plan.sentLinkCounts[bin - firstLinkBin()] : call_.plan.sentCounts[bin]) =
          params_.counts[bin];
    }
    if (threadIdx.x == 0) targets_.markRouted(tokens_);
  }

 private:
  __device__ int parts() const { return static_cast<int>(params_.parts.value()); }
  __device__ int segments() const { return static_cast<int>(params_.segments.value()); }
  __device__ int placeOf(int32_t target) const { return targets_.placeOf(target); }
  __device__ int firstLinkBin() const { return places_ + block_.ranks(); }
  // The rank that takes a slot to another node, or -1.
  __device__ int viaOf(int32_t target) const {
    return target != kUnrouted ? block_.link(rankOf(target)).via : Link::kLocal;
  }
  __device__ int32_t* histogram(int segment) const { return &params_.histograms[segment * bins_]; }

  struct Numbered {
    int32_t index;  // earlier tokens with a slot of the same key
    bool isLast;    // of its token's slots with that key
  };

  // The whole warp, for one slot a lane. `keyOf(target)` is a bin of `seen`, or -1.
  template <class KeyOf>
  __device__ __forceinline__ Numbered numberTokens(uint32_t slot, int32_t target, int32_t* seen,
                                                   KeyOf keyOf) const {
    const int key = keyOf(target);
    const uint32_t same = __match_any_sync(kAllLanes, key);
    // The token's later slots are on the next lanes, and may run on beyond the warp.
    const uint32_t tokenEnd = slot - slot % params_.topk + params_.topk.value();
    const uint32_t laterLanes = same >> laneId() >> 1;
    bool isLast = key >= 0 && (laterLanes == 0 || slot + 1 + firstLane(laterLanes) >= tokenEnd);
#pragma unroll 1
    for (uint32_t later = slot - laneId() + kLanes; isLast && later < tokenEnd; ++later) {
      isLast = keyOf(routes_[later].target) != key;
    }
    const uint32_t lasts = same & ballot(isLast);
    const int index = key >= 0 ? seen[key] + __popc(lasts & lanesBelow()) : 0;
    __syncwarp();
    if (isLast && laneId() == lastLane(lasts)) seen[key] = index + 1;
    return {index, isLast};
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
      const bool routed = target != kUnrouted;
      const uint32_t samePlace = __match_any_sync(kAllLanes, target);
      const int expertIndex = routed ? seen[placeOf(target)] + __popc(samePlace & lanesBelow()) : 0;
      const Numbered pair =
          numberTokens(slot, target, seen + places_, [](int32_t other) { return rankOf(other); });
      if (routed && laneId() == lastLane(samePlace)) seen[placeOf(target)] = expertIndex + 1;
      if (block_.spansNodes()) {
        const Numbered link =
            numberTokens(slot, target, seen + firstLinkBin(), [&](int32_t other) { return viaOf(other); });
        if (slot < end) linkIndices_[slot] = link.isLast ? link.index : -1;
      }
      if (slot < end) {
        routes_[slot].expertIndex = expertIndex;
        routes_[slot].pairIndex = pair.index;
        routes_[slot].isLast = pair.isLast;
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
    auto* partCounts = reinterpret_cast<int32_t*>(block_.own() + block_.map().scratchOffset);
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
        route.expertIndex += earlier[placeOf(route.target)];
        route.pairIndex += earlier[places_ + rankOf(route.target)];
      }
      routes_[slot] = route;
      if (params_.shared && blockIdx.x == 0) call_.plan.routes[slot] = route;
      if (!block_.spansNodes()) continue;
      if (linkIndices_[slot] >= 0) linkIndices_[slot] += earlier[firstLinkBin() + viaOf(route.target)];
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
        block_.post(block_.rank(), WorkspaceMap::barrier(phase, part_), 0);
      }
      await(block_, laneId() < parts(), -1,
            [&] { return stepOf(block_.acquire(WorkspaceMap::barrier(phase, laneId()))) == block_.step(); });
    }
    return !block_.hasGivenUp();
  }

  const Block& block_;
  const DispatchCall& call_;
  const RoutingParams& params_;
  Targets targets_;
  const int places_;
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
