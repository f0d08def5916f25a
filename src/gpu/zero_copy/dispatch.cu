// Dispatch into registered memory: senders write rows straight to their place.
//
//   1  route and exchange counts, as the pipeline does; each rank lays out its manifest
//   2  writers store each token to all its ranks; listers note the slots of the rows that come
//   3  in the expert layouts, writers copy a row to the token's other experts here
//
// If any rank takes no part, or declines, all rows take the pipeline after step 1. That rank's rows would
// take as long as a whole staged call in any case, and could only start once the others had been written.
//
// A peer writes into our output only between our Phase::kOpen and its Phase::kDone, which we wait for.
#include "gpu/channel/zero_copy.cuh"
#include "gpu/launch/instances.cuh"
#include "gpu/pipelined/dispatch.cuh"
#include "gpu/zero_copy/fan_out.cuh"
#include "gpu/zero_copy/launch.h"

namespace epccl::gpu {
namespace {

constexpr int kMostWriterWarps = 10;  // each takes a stage of the pipeline; the other warps are listers

struct ZeroCopyParams {
  DispatchParams staged;
  ZeroCopyChannel::Params channel;
  SharedArray<Mbarrier> full;            // [writers]
  SharedArray<OutputAddresses> outputs;  // [R]
  SharedArray<int32_t> firstRows;        // [R, L] our rows in those
  int32_t writers;
};

class ZeroCopyDispatcher {
 public:
  __device__ ZeroCopyDispatcher(const DispatchChannel& staged, const ZeroCopyChannel& channel,
                                const ZeroCopyParams& params, const Router& router,
                                const OutputLayout& layout)
      : step_(staged.step()),
        staged_(staged),
        channel_(channel),
        params_(params),
        call_(params.staged.call),
        router_(router),
        layout_(layout) {}

  // All threads of all blocks.
  __device__ __forceinline__ void listOurSlots() const {
    const uint32_t slots = router_.tokens() * topk();
#pragma unroll 2
    for (uint32_t slot = gridThread(); slot < slots; slot += gridDim.x * kBlockThreads) {
      const SlotRoute route = router_.routes()[slot];
      const auto token = static_cast<int32_t>(slot / byTopk());
      const float weight = (call_.in.flags & EPCCL_WEIGHTED) != 0 ? call_.in.weights[slot] : 0.0F;
      channel_.slotsIn(step_.rank())[slot] = {route.target, route.expertIndex, weight, token};
      if (route.isLast != 0) channel_.tokensIn(step_.rank(), rankOf(route.target))[route.pairIndex] = token;
    }
  }

  // All threads of all blocks, once they have the counts.
  __device__ __forceinline__ void offerOutput() const {
#pragma unroll 1
    for (int place = gridThread(); place < step_.ranks() * experts(); place += gridDim.x * kBlockThreads) {
      const int source = place / byExperts();
      const int expert = place % byExperts();
      channel_.firstRowsIn(step_.rank())[place] =
          layout_.rowOf(source, layout_.firstPairOf(source), {makeTarget(step_.rank(), expert), 0, 0.0F, 0});
      if (expert != 0) continue;
      channel_.outputsIn(step_.rank())[source] = {
          reinterpret_cast<std::byte*>(call_.registeredRows.addressFor(source)),
          reinterpret_cast<std::byte*>(call_.scaleCount != 0 ? call_.registeredScales.addressFor(source)
                                                             : 0)};
    }
  }

  // All threads; ends with a __syncthreads().
  __device__ __forceinline__ void learnOutputs() const {
#pragma unroll 1
    for (int place = threadIdx.x; place < step_.ranks() * experts(); place += kBlockThreads) {
      const int peer = place / byExperts();
      const int expert = place % byExperts();
      params_.firstRows[place] = channel_.firstRowsIn(peer)[step_.rank() * experts() + expert];
      if (expert == 0) params_.outputs[peer] = channel_.outputsIn(peer)[step_.rank()];
    }
    __syncthreads();
  }

  // A token's last slot for each rank takes the row there.
  __device__ __forceinline__ void write(Worker worker, FanOut& fanOut) const {
    const uint32_t items = router_.tokens() * step_.tiling().tiles;
    const auto routeAt = [&](uint32_t item) {
      return item < items && laneId() < topk() ? router_.routes()[item / step_.byTiles() * topk() + laneId()]
                                               : SlotRoute{kUnrouted, 0, 0, 0};
    };
    SlotRoute next = routeAt(worker.index);
#pragma unroll 1
    for (uint32_t item = worker.index; item < items; item += worker.count) {
      const SlotRoute route = next;
      next = routeAt(item + worker.count);
      const int peer = rankOf(route.target);
      OutputAddresses output{};
      int32_t row = kDropped;
      if (route.isLast != 0) {
        output = params_.outputs[peer];
        row = params_.firstRows[peer * experts() + localExpertOf(route.target)] +
              (layout_.isRankMajor() ? route.pairIndex : route.expertIndex);
      }
      if (ballot(row >= 0) != 0)
        fanOut.fromInput(item / step_.byTiles(), item % step_.byTiles(), output, row);
    }
    FanOut::finish();
  }

  // Ranks start at different sources, so that all ports are busy.
  __device__ __forceinline__ void noteSlots(Worker worker) const {
    RowCounts rows;
#pragma unroll 1
    for (int turn = 1; turn <= step_.ranks(); ++turn) {
      const int source = (step_.rank() + turn) % step_.byRanks();
      noteSlotsOf(source, worker);
      if (worker.index == 0 && laneId() == 0 && source != step_.rank())
        rows.peer += layout_.pairsFrom(source);
    }
    staged_.publish(rows);
  }

  // Once all rows have come, and all blocks have noted their slots.
  __device__ __forceinline__ void copyToOtherExperts(Worker worker, FanOut& fanOut) const {
#pragma unroll 1
    for (int source = 0; source < step_.ranks(); ++source) {
      const uint32_t end = layout_.firstPairOf(source + 1);
      const auto rowAt = [&](uint32_t pair) {
        return pair < end && laneId() < topk() ? call_.plan.recvRows[pair * topk() + laneId()] : kDropped;
      };
      uint32_t pair = layout_.firstPairOf(source) + worker.index;
#pragma unroll 1
      for (int32_t next = rowAt(pair); pair < end; pair += worker.count) {
        const int32_t row = next;
        next = rowAt(pair + worker.count);
        const uint32_t lanes = ballot(row >= 0);
#pragma unroll 1
        for (uint32_t tile = 0; __popc(lanes) > 1 && tile < step_.tiling().tiles; ++tile)
          fanOut.fromOutput(fromLane(row, lastLane(lanes)), tile,
                            laneId() != lastLane(lanes) ? row : kDropped);
      }
    }
    FanOut::finish();
  }

 private:
  __device__ static uint32_t gridThread() { return blockIdx.x * kBlockThreads + threadIdx.x; }
  __device__ int topk() const { return call_.plan.topk; }
  __device__ int experts() const { return call_.plan.localExperts; }
  __device__ const Divisor& byTopk() const { return params_.staged.router.topk; }
  __device__ const Divisor& byExperts() const { return params_.staged.layout.experts; }

  // A lane for each slot of each pair. Each takes two trips to the source, so several are under way at once.
  __device__ __forceinline__ void noteSlotsOf(int source, Worker worker) const {
    constexpr int kBatch = 6;
    const uint32_t slots = layout_.pairsFrom(source) * topk();
    const int32_t* tokens = channel_.tokensIn(source, step_.rank());
#pragma unroll 1
    for (uint32_t first = worker.index * kBatch * kLanes + laneId(); first < slots;
         first += worker.count * kBatch * kLanes) {
      const auto indexAt = [&](int i) { return min(first + i * kLanes, slots - 1); };
      int32_t token[kBatch];
      RecordSlot found[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) token[i] = tokens[indexAt(i) / byTopk()];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        found[i] = channel_.slotsIn(source)[token[i] * topk() + indexAt(i) % byTopk()];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kLanes >= slots) break;
        const auto pair = static_cast<int32_t>(layout_.firstPairOf(source) + indexAt(i) / byTopk());
        const int32_t row = staged_.isOurs(found[i]) ? layout_.rowOf(source, pair, found[i]) : kDropped;
        layout_.noteSlot(source, pair, indexAt(i) % byTopk(), found[i], row,
                         layout_.isRankMajor() ? pair : row);
      }
    }
  }

  const StepContext& step_;
  const DispatchChannel& staged_;
  const ZeroCopyChannel& channel_;
  const ZeroCopyParams& params_;
  const DispatchCall& call_;
  const Router& router_;
  const OutputLayout& layout_;
};

__device__ __forceinline__ void dispatch(StepContext& step, const ZeroCopyParams& params) {
  using Phase = ZeroCopyChannel::Phase;
  const DispatchCall& call = params.staged.call;
  const DispatchChannel staged(step, call.plan, params.staged.channel);
  const Pipeline pipeline(staged, params.staged.pipeline);
  Router router(staged, call, params.staged.router);
  if (!beginDispatch(step, staged, pipeline, router, params.staged, kZeroCopy)) return;

  const OutputLayout layout(staged, call, params.staged.layout);
  ZeroCopyChannel channel(staged, params.channel);
  const ZeroCopyDispatcher zeroCopy(staged, channel, params, router, layout);
  zeroCopy.listOurSlots();
  if (!layout.receive({warpId(), kBlockWarps})) return;
  // Only the pipeline drops rows.
  channel.learnWhoTakesPart(layout.holds(layout.findDemand()));
  zeroCopy.offerOutput();
  if (!channel.reach(Phase::kOpen)) return;

  const Delivery delivery(staged, call, layout);
  const Dispatcher dispatcher(staged, pipeline, params.staged, layout, delivery);
  if (!channel.allAccept()) {
    pipeline.run([&](Worker worker) { dispatcher.send(worker, router); },
                 [&](Readers readers) { dispatcher.read(readers, true); }, [&] { dispatcher.consume(); });
    return dispatcher.finish();
  }

  zeroCopy.learnOutputs();
  if (warpId() >= params.writers) {
    if (blockIdx.x == 0 && warpId() == kBlockWarps - 1) layout.publish();
    if (warpId() == params.writers) scrub(step);
    zeroCopy.noteSlots(Worker::of(warpId() - params.writers, kBlockWarps - params.writers));
  }
  const bool writes = warpId() < params.writers;
  const Worker writer = Worker::of(warpId(), params.writers);
  FanOut fanOut(step, call, pipeline.stageOf(writes ? warpId() : 0), params.full[warpId()]);
  if (writes) zeroCopy.write(writer, fanOut);
  if (!channel.reach(Phase::kDone)) return;
  if (writes && !layout.isRankMajor()) zeroCopy.copyToOtherExperts(writer, fanOut);
  dispatcher.finish();
}

template <Traits kTraits>
__global__ void __launch_bounds__(kBlockThreads, 1)
    zeroCopyDispatch(const __grid_constant__ ZeroCopyParams params) {
  static_assert((kTraits & ~(kWide | kAllFormats)) == 0, "a call that needs more is staged");
  StepContext step(params.staged.step, params.staged.call.common, kTraits);
  dispatch(step, params);
  leaveStep(step);
}

struct DispatchCode {
  template <Traits kTraits>
  static auto kernel() {
    return zeroCopyDispatch<kTraits>;
  }
};
using DispatchKernels = Instances<Algorithm::kZeroCopyDispatch, ZeroCopyParams, DispatchCode>;

}  // namespace

void preloadZeroCopyDispatch(uint32_t sharedBytes) { DispatchKernels::preload(sharedBytes); }

void launchZeroCopy(KernelId kernel, const DeviceComm& comm, const DispatchCall& call, const Launch& where) {
  const Grid grid = Grid::of(comm, where, call.plan, call.common.tiling.tiles);
  SharedArena arena(comm.sharedBytes);
  ZeroCopyParams params{};
  params.channel.place(comm.map, call.plan, arena);
  arena.place(params.full, kBlockWarps);
  arena.place(params.outputs, comm.map.ranks);
  arena.place(params.firstRows, static_cast<size_t>(comm.map.ranks) * call.plan.localExperts);
  const uint32_t sharedBytes = params.staged.place(comm, call, grid.blocks, arena, true);
  params.writers = min<int32_t>(kMostWriterWarps, params.staged.pipeline.stagesInAll());
  DispatchKernels::launch(kernel, params, sharedBytes, grid, where.stream);
}

}  // namespace epccl::gpu
