// Lays out each kernel's shared memory, and launches it.
#include <algorithm>

#include "gpu/launch.h"
#include "gpu/one_shot/combine.cuh"
#include "gpu/one_shot/dispatch.cuh"
#include "gpu/pipelined/all_to_all.cuh"
#include "gpu/pipelined/combine.cuh"
#include "gpu/pipelined/dispatch.cuh"
#include "gpu/runtime/check.h"
#include "gpu/step/masks.cuh"
#include "gpu/variants.cuh"

namespace epccl::gpu {
namespace {

constexpr int kDispatchSenders = 4;
constexpr int kCombineSenders = 5;
constexpr int kAllToAllSenders = 4;
constexpr int64_t kMaxSharedRouteSlots = 1024;
constexpr bool kEarly = true;  // for a kernel that begins with awaitEarlierKernels()
constexpr uint32_t kStageAlignment = 128;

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
Params begin(const DeviceComm& comm, const Call& call, SharedArena& arena) {
  Params params{};
  BlockParams& block = params.block;
  params.call = call;
  block.comm = comm;
  if (comm.map.spansNodes() && call.common.tiling.path == NetPath::kDirect) {
    block.comm.links += comm.map.ranks;
    block.comm.groupRanks = 1;
    block.comm.member = 0;
  }
  block.ranks = Divisor(comm.map.ranks);
  block.tiles = Divisor(call.common.tiling.tiles);
  block.depth = Divisor(call.common.tiling.depth);
  block.scrubRounds = Divisor(comm.map.signalCount() / kScrubbedPerStep);
  arena.place(block.state, 1);
  arena.place(block.workspaces, comm.map.ranks);
  arena.place(block.links, comm.map.spansNodes() ? comm.map.ranks : 0);
  return params;
}

template <class Params, class Call>
Params beginPipeline(const DeviceComm& comm, const Call& call, int senders, SharedArena& arena) {
  auto params = begin<Params>(comm, call, arena);
  params.pipeline.senders = senders - (params.block.comm.groupRanks > 1 ? kRelayWarps : 0);
  params.pipeline.postsPerNotice = Divisor(1);
  params.pipeline.stageBytes = call.common.tiling.tileBytes;
  arena.place(params.pipeline.state, 1);
  arena.place(params.cursors, size_t{kLoaderWarps} * Streams::cursorsPerWarp(comm.map.ranks));
  return params;
}

TargetParams targetsOf(const PlanView& plan, int ranks) {
  return {Divisor(plan.localExperts), Divisor(std::max(1, plan.experts / ranks)),
          Divisor(plan.experts / ranks + 1), plan.experts % ranks};
}

void placeTables(LayoutTables& tables, const DeviceComm& comm, const PlanView& plan, SharedArena& arena) {
  const size_t ranks = comm.map.ranks;
  tables.experts = Divisor(plan.localExperts);
  arena.place(tables.rankOffsets, ranks + 1);
  arena.place(tables.linkCounts, comm.map.spansNodes() ? ranks : 0);
  arena.place(tables.earlier, ranks * plan.localExperts);
  arena.place(tables.totals, plan.localExperts);
  arena.place(tables.starts, plan.localExperts + 1);
}

void placeTables(CombineTables& tables, const DeviceComm& comm, const PlanView& plan, SharedArena& arena) {
  tables.topk = Divisor(plan.topk);
  arena.place(tables.rankOffsets, comm.map.ranks + 1);
  arena.place(tables.inPlaceRows, comm.map.ranks);
  arena.place(tables.inPlaceCounts, comm.map.ranks);
}

// The stages take what is left.
void placeStages(PipelineParams& pipeline, SharedArena& arena) {
  arena.place(pipeline.posts, size_t{kNotices} * pipeline.postsPerNotice.value());
  arena.place(pipeline.stages, 0, kStageAlignment);
  pipeline.stageBytes = std::max(pipeline.stageBytes, kStageAlignment);
  pipeline.stageCount = Divisor(std::min(kMaxStages, arena.room(pipeline.stageBytes)));
  arena.place(pipeline.stages, size_t{pipeline.stageCount.value()} * pipeline.stageBytes, kStageAlignment);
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
void start(void (*kernel)(Params), const Params& params, uint32_t sharedBytes, Grid grid, cudaStream_t stream,
           bool early = false) {
  check(launchKernel(kernel, grid.blocks, kBlockThreads, sharedBytes, stream, params, grid.inPairs, early),
        "launching a kernel");
}

void launchPhases(const DeviceComm& comm, const DispatchCall& call, const Launch& where) {
  const Tiling& tiling = call.common.tiling;
  const Grid grid = gridFor(comm, where, busyBlocksOf(call.plan, tiling));
  SharedArena arena(where.sharedBytes);
  auto params = begin<PhasedDispatchParams>(comm, call, arena);
  PhasedRoutingParams& routing = params.routing;
  routing.targets = targetsOf(call.plan, comm.map.ranks);
  routing.topk = Divisor(call.plan.topk);
  routing.warpTokens = kLanes / call.plan.topk;
  routing.blockTokens = ceilDiv<int64_t>(call.in.tokens, grid.blocks);
  arena.place(routing.routes, size_t{routing.blockTokens} * call.plan.topk);
  arena.place(routing.weights, size_t{routing.blockTokens} * call.plan.topk);
  const size_t bins = static_cast<size_t>(comm.map.ranks) * (call.plan.localExperts + 1);
  arena.place(routing.counts, bins);
  arena.place(routing.earlier, bins);
  placeTables(params.tables, comm, call.plan, arena);
  params.chunks = Divisor(ceilDiv(tiling.tileBytes, kChunkBytes));
  arena.place(params.posts, size_t{routing.blockTokens} * tiling.tiles * call.plan.topk);
  arena.place(params.full, kPhaseReaders);
  arena.place(params.stages, 0, kStageAlignment);
  params.pullers = std::min<int>(kPhaseReaders, arena.room(tiling.recordBytes));
  arena.place(params.stages, size_t{tiling.recordBytes} * params.pullers, kStageAlignment);
  start(dispatchInPhasesKernel, params, arena.used(), grid, where.stream, kEarly);
}

void launchPhases(const DeviceComm& comm, const CombineCall& call, const Launch& where) {
  const Tiling& tiling = call.common.tiling;
  SharedArena arena(where.sharedBytes);
  auto params = begin<PhasedCombineParams>(comm, call, arena);
  placeTables(params.tables, comm, call.plan, arena);

  const Grid grid = gridFor(comm, where, busyBlocksOf(call.plan, tiling));
  params.blocks = Divisor(grid.blocks);

  params.tilePieces = ceilDiv(tiling.tileBytes, kPieceBytes);
  params.credits = !fitsRing(tokensOf(call), tiling);
  start(combineInPhasesKernel, params, arena.used(), grid, where.stream, kEarly);
}

}  // namespace

bool kernelsHaveBulkCopy() { return std::ranges::max(kCompiledArchitectures) >= 900; }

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
  check(loadKernel(dispatchInPhasesKernel, sharedBytes), "loading the dispatch kernel");
  check(loadKernel(combineInPhasesKernel, sharedBytes), "loading the combine kernel");
  check(loadKernel(maskKernel, 0), "loading the mask kernel");
}

void launch(const DeviceComm& comm, const DispatchCall& call, const Launch& where) {
  if (suitsPhases(comm, call)) return launchPhases(comm, call, where);
  const Grid grid = gridFor(comm, where, busyBlocksOf(call.plan, call.common.tiling));
  SharedArena arena(where.sharedBytes);
  auto params = beginPipeline<DispatchParams>(comm, call, kDispatchSenders, arena);
  const size_t ranks = comm.map.ranks;
  const size_t experts = call.plan.localExperts;
  const int64_t slots = call.in.tokens * call.plan.topk;
  RoutingParams& routing = params.routing;
  routing.shared = slots <= kMaxSharedRouteSlots;
  routing.parts = Divisor(routing.shared ? 1 : std::min(grid.blocks, kMaxRoutingParts));
  routing.topk = Divisor(call.plan.topk);
  routing.targets = targetsOf(call.plan, comm.map.ranks);
  params.pipeline.postsPerNotice = Divisor(std::max(call.plan.topk, params.block.comm.groupRanks));
  const bool keepsRoutes = routing.shared && routesAnew(call);
  arena.place(routing.routes, keepsRoutes ? slots : 0);
  arena.place(routing.linkIndices, keepsRoutes && comm.map.spansNodes() ? slots : 0);
  arena.place(params.warpMaxima, size_t{2} * kMoverWarps);

  // Routing is over before anything else needs its memory.
  SharedArena whileRouting = arena;
  if (routesAnew(call)) {
    const size_t bins = ranks * (experts + (comm.map.spansNodes() ? 2 : 1));
    whileRouting.place(routing.counts, bins);
    whileRouting.place(routing.histograms, 0);
    const auto chunks = static_cast<uint32_t>(
        std::max<int64_t>(1, ceilDiv<int64_t>(slots, int64_t{routing.parts.value()} * kLanes)));
    const uint32_t most = std::min<uint32_t>(kBlockWarps, whileRouting.room(bins * sizeof(int32_t)));
    routing.segments = Divisor(ceilDiv(chunks, ceilDiv(chunks, most)));
    whileRouting.place(routing.histograms, roundUp<size_t>(routing.segments.value() * bins, 4));
  }

  placeTables(params.tables, comm, call.plan, arena);
  params.pipeline.stageBytes = std::max(call.common.tiling.tileBytes, call.common.tiling.recordBytes);
  placeStages(params.pipeline, arena);
  start(suitsLeanKernel(comm, call) ? dispatchKernel<Variant::kLean> : dispatchKernel<Variant::kGeneral>,
        params, std::max(arena.used(), whileRouting.used()), grid, where.stream);
}

void launch(const DeviceComm& comm, const CombineCall& call, const Launch& where) {
  if (suitsPhases(comm, call)) return launchPhases(comm, call, where);
  SharedArena arena(where.sharedBytes);
  auto params = beginPipeline<CombineParams>(comm, call, kCombineSenders, arena);
  placeTables(params.tables, comm, call.plan, arena);
  placeStages(params.pipeline, arena);
  start(suitsLeanPipeline(comm, call) ? combineKernel<Variant::kLean> : combineKernel<Variant::kGeneral>,
        params, arena.used(), gridFor(comm, where, busyBlocksOf(call.plan, call.common.tiling)),
        where.stream);
}

void launch(const DeviceComm& comm, const AllToAllCall& call, const Launch& where) {
  SharedArena arena(where.sharedBytes);
  auto params = beginPipeline<AllToAllParams>(comm, call, kAllToAllSenders, arena);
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
