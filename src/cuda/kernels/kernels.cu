// Lays out each kernel's shared memory, and launches it.
#include <algorithm>

#include "cuda/check.h"
#include "cuda/kernels/all_to_all.cuh"
#include "cuda/kernels/combine.cuh"
#include "cuda/kernels/dispatch.cuh"
#include "cuda/kernels/masks.cuh"
#include "cuda/launch.h"

namespace epccl::gpu {
namespace {

constexpr int kDispatchSenders = 4;
constexpr int kCombineSenders = 5;
constexpr int kInPlaceSenders = 3;  // which have nothing to send, but more readers gain nothing
constexpr int kAllToAllSenders = 4;
constexpr int64_t kMaxSharedRouteSlots = 1024;

// Hands out a block's shared memory from the front.
class SharedArena {
 public:
  explicit SharedArena(uint32_t bytes) : bytes_(bytes) {}

  template <class T>
  void place(SharedArray<T>& array, size_t count, uint32_t alignment = 16) {
    array.offset = roundUp(used_, alignment);
    used_ = array.offset + static_cast<uint32_t>(count * sizeof(T));
  }

  // How many more things of this size fit; at least one must.
  uint32_t room(uint32_t thingBytes) const {
    if (used_ + thingBytes > bytes_) {
      check(cudaErrorLaunchOutOfResources, "fitting this many ranks and experts into shared memory");
    }
    return (bytes_ - used_) / thingBytes;
  }

  uint32_t used() const { return used_; }

 private:
  uint32_t bytes_;
  uint32_t used_ = 0;
};

template <class Params, class Call>
Params begin(const DeviceComm& comm, const Call& call, int senders, SharedArena& arena) {
  Params params{};
  params.block.comm = comm;
  params.call = call;
  params.pipeline.senders = senders;
  params.block.ranks = Divisor(comm.map.ranks);
  params.block.tiles = Divisor(call.common.tiling.tiles);
  params.block.depth = Divisor(call.common.tiling.depth);
  params.block.scrubRounds = Divisor(comm.map.signalCount() / kScrubbedPerStep);
  params.pipeline.postsPerNotice = Divisor(1);
  params.pipeline.stageBytes = call.common.tiling.tileBytes;
  arena.place(params.block.state, 1);
  arena.place(params.block.workspaces, comm.map.ranks);
  arena.place(params.pipeline.state, 1);
  arena.place(params.cursors, static_cast<size_t>(kLoaderWarps) * Streams::cursorsPerWarp(comm.map.ranks));
  return params;
}

// The stages take what is left.
void placeStages(PipelineParams& pipeline, SharedArena& arena) {
  constexpr uint32_t kAlignment = 128;
  arena.place(pipeline.posts, size_t{kNotices} * pipeline.postsPerNotice.value());
  arena.place(pipeline.stages, 0, kAlignment);
  pipeline.stageBytes = std::max(pipeline.stageBytes, kAlignment);
  pipeline.stageCount = Divisor(std::min(kMaxStages, arena.room(pipeline.stageBytes)));
  arena.place(pipeline.stages, size_t{pipeline.stageCount.value()} * pipeline.stageBytes, kAlignment);
}

bool suitsLeanKernel(const DeviceComm& comm) { return comm.bulkCopy && comm.map.ranks <= kLanes; }

template <class Call>
bool isLean(const DeviceComm& comm, const Call& call) {
  return suitsLeanKernel(comm) && call.plan.topk <= kLanes && gpu::suitsLeanKernel(call);
}

struct Grid {
  int blocks;
  bool inPairs;
};

// A block with nothing to move would only hold an SM, so there are at most `busyBlocks`.
//
// Neighbouring SMs share an instruction cache, which two processes' copies of a kernel overflow. So where
// ranks share a GPU, blocks start in pairs, unless they are so few that each can have a pair of SMs. Either
// way a rank takes no more pairs than its share, and cannot leave another rank without room.
Grid gridFor(const DeviceComm& comm, const Launch& where, int64_t busyBlocks) {
  const auto blocks = static_cast<int>(std::clamp<int64_t>(busyBlocks, 1, where.blocks));
  const bool inPairs = comm.bulkCopy && where.sharedGpuSms != 0 && 2 * blocks > where.sharedGpuSms;
  return {inPairs ? blocks / 2 * 2 : blocks, inPairs};
}

int64_t busyBlocksOf(const PlanView& plan, const Tiling& tiling) {
  return int64_t{std::max(plan.maxTokens, plan.maxRecvTokens)} * tiling.tiles;
}

template <class Params>
void start(void (*kernel)(Params), const Params& params, uint32_t sharedBytes, Grid grid,
           cudaStream_t stream) {
  check(launchKernel(kernel, grid.blocks, kBlockThreads, sharedBytes, stream, params, grid.inPairs),
        "launching a kernel");
}

}  // namespace

void preloadKernels(uint32_t sharedBytes) {
  for (auto* kernel : {dispatchKernel<Variant::kLean>, dispatchKernel<Variant::kGeneral>}) {
    check(loadKernel(kernel, sharedBytes), "loading the dispatch kernel");
  }
  for (auto* kernel : {combineKernel<Variant::kLean>, combineKernel<Variant::kGeneral>}) {
    check(loadKernel(kernel, sharedBytes), "loading the combine kernel");
  }
  for (auto* kernel : {allToAllKernel<Variant::kLeanAtAnyAddress>, allToAllKernel<Variant::kGeneral>}) {
    check(loadKernel(kernel, sharedBytes), "loading the all-to-all kernel");
  }
  check(loadKernel(maskKernel, 0), "loading the mask kernel");
}

void launch(const DeviceComm& comm, const DispatchCall& call, const Launch& where) {
  const Grid grid = gridFor(comm, where, busyBlocksOf(call.plan, call.common.tiling));
  SharedArena arena(where.sharedBytes);
  auto params = begin<DispatchParams>(comm, call, kDispatchSenders, arena);
  const size_t ranks = comm.map.ranks;
  const size_t experts = call.plan.localExperts;
  const int64_t slots = call.in.tokens * call.plan.topk;
  RoutingParams& routing = params.routing;
  routing.shared = slots <= kMaxSharedRouteSlots;
  routing.parts = Divisor(routing.shared ? 1 : std::min(grid.blocks, kMaxRoutingParts));
  routing.topk = params.pipeline.postsPerNotice = Divisor(call.plan.topk);
  routing.localExperts = params.tables.experts = Divisor(experts);
  routing.fewerExperts = Divisor(std::max(1, call.plan.experts / comm.map.ranks));
  routing.moreExperts = Divisor(call.plan.experts / comm.map.ranks + 1);
  routing.largerRanks = call.plan.experts % comm.map.ranks;
  arena.place(routing.routes, routing.shared && routesAnew(call) ? slots : 0);
  arena.place(params.warpMaxima, size_t{2} * kMoverWarps);

  // Routing is over before anything else needs its memory.
  SharedArena whileRouting = arena;
  if (routesAnew(call)) {
    const size_t bins = ranks * (experts + 1);
    whileRouting.place(routing.counts, bins);
    whileRouting.place(routing.histograms, 0);
    const auto chunks = static_cast<uint32_t>(
        std::max<int64_t>(1, ceilDiv<int64_t>(slots, int64_t{routing.parts.value()} * kLanes)));
    const uint32_t most = std::min<uint32_t>(kBlockWarps, whileRouting.room(bins * sizeof(int32_t)));
    routing.segments = Divisor(ceilDiv(chunks, ceilDiv(chunks, most)));
    whileRouting.place(routing.histograms, roundUp<size_t>(routing.segments.value() * bins, 4));
  }

  arena.place(params.tables.rankOffsets, ranks + 1);
  arena.place(params.tables.earlier, ranks * experts);
  arena.place(params.tables.totals, experts);
  arena.place(params.tables.starts, experts + 1);

  params.pipeline.stageBytes = std::max(call.common.tiling.tileBytes, call.common.tiling.recordBytes);
  placeStages(params.pipeline, arena);
  start(isLean(comm, call) ? dispatchKernel<Variant::kLean> : dispatchKernel<Variant::kGeneral>, params,
        std::max(arena.used(), whileRouting.used()), grid, where.stream);
}

void launch(const DeviceComm& comm, const CombineCall& call, const Launch& where) {
  const Grid grid = gridFor(comm, where, busyBlocksOf(call.plan, call.common.tiling));
  const bool inPlace = call.readableInPlace && call.windowAddresses != nullptr;
  SharedArena arena(where.sharedBytes);
  auto params = begin<CombineParams>(comm, call, inPlace ? kInPlaceSenders : kCombineSenders, arena);
  arena.place(params.rankOffsets, comm.map.ranks + 1);
  arena.place(params.inPlaceRows, comm.map.ranks);
  arena.place(params.inPlaceCounts, comm.map.ranks);
  placeStages(params.pipeline, arena);
  start(isLean(comm, call) ? combineKernel<Variant::kLean> : combineKernel<Variant::kGeneral>, params,
        arena.used(), grid, where.stream);
}

void launch(const DeviceComm& comm, const AllToAllCall& call, const Launch& where) {
  SharedArena arena(where.sharedBytes);
  auto params = begin<AllToAllParams>(comm, call, kAllToAllSenders, arena);
  arena.place(params.sendOffsets, comm.map.ranks + 1);
  arena.place(params.recvOffsets, comm.map.ranks + 1);
  placeStages(params.pipeline, arena);
  const uint32_t tileBytes = call.common.tiling.tileBytes;
  params.tileGranules = Divisor(tileBytes / kTileGranule);
  const int64_t tiles = std::max(call.sendCapacity, call.recvCapacity) * call.elementBytes / tileBytes;
  start(
      suitsLeanKernel(comm) ? allToAllKernel<Variant::kLeanAtAnyAddress> : allToAllKernel<Variant::kGeneral>,
      params, arena.used(), gridFor(comm, where, tiles + comm.map.ranks), where.stream);
}

void launch(const DeviceComm& comm, const MaskRequest& request, cudaStream_t stream) {
  check(launchKernel(maskKernel, 1, kLanes, 0, stream, MaskParams{comm, request}), "launching a kernel");
}

}  // namespace epccl::gpu
