// The roles of a pipelined dispatch (dispatch.cu), to which a zero-copy one leaves the rows that it cannot
// write.
#pragma once

#include "gpu/channel/dispatch_outbound.cuh"
#include "gpu/pipelined/dispatch_relay.cuh"
#include "gpu/pipelined/quantizer.cuh"
#include "gpu/routing/router.cuh"

namespace epccl::gpu {

struct DispatchParams {
  StepParams step;
  Pipeline::Params pipeline;
  DispatchCall call;
  Router::Params router;
  DispatchChannel::Params channel;
  OutputLayout::Tables layout;
  SharedArray<float> warpMaxima;  // for the Quantizer

  // Last, since the stages take what is left of the arena. Gives the shared memory that a block needs.
  uint32_t place(const DeviceComm& comm, const DispatchCall& given, int blocks, SharedArena& arena,
                 bool needsEqualStages = false) {
    constexpr int kSenderWarps = 4;
    const Tiling& tiling = given.common.tiling;
    call = given;
    step = StepParams::make(comm, tiling, arena);
    pipeline.place(step.comm, kSenderWarps, arena);
    arena.place(warpMaxima, size_t{2} * kConsumerWarps);
    const uint32_t whileRouting = router.place(comm.map, call, blocks, arena);
    channel.place(comm.map, arena);
    layout.place(comm.map, call.plan, arena);
    // A row's tiles may be pinned to one consumer, which takes a single queue. A tile has a signal for each
    // of its slots, or at a relay for each member of the group.
    const int signals = max(call.plan.topk, step.comm.groupRanks);
    const uint32_t loadedBytes = max(tiling.tileBytes, tiling.recordBytes);
    const bool isSlowToFill = isMicroscaled(call.in.quantize) && tiling.tileBytes > kMaxTileBytes / 2;
    if (needsEqualStages || !isSlowToFill ||
        !pipeline.placeStagesByKind(loadedBytes, tiling.recordBytes, signals, arena))
      pipeline.placeStages(tiling.tiles > 1 ? kMaxTileBytes : tiling.tileBytes, loadedBytes, signals, arena);
    return max(arena.used(), whileRouting);
  }
};

// It holds only references. An object that points into itself must lie in local memory, and with it all that
// it refers to, so that the traits would no longer be constants.
class Dispatcher {
 public:
  __device__ Dispatcher(const DispatchChannel& channel, const Pipeline& pipeline,
                        const DispatchParams& params, const OutputLayout& layout, const Delivery& delivery)
      : step_(channel.step()),
        channel_(channel),
        pipeline_(pipeline),
        params_(params),
        call_(params.call),
        layout_(layout),
        delivery_(delivery) {}

  __device__ __forceinline__ void send(Worker worker, const Router& router) const {
    if (!movesRows()) return;
    const DispatchOutbound outbound(step_, topk(), router.routes(), router.linkIndices());
    const uint32_t end = outbound.endItem(router.tokens() * step_.tiling().tiles);
    for (uint32_t item = outbound.firstItem() + worker.index; item < end; item += worker.count) {
      const TokenTile tile = outbound.tileAt(item);
      float weights[kSlotRounds] = {};
      if ((call_.in.flags & EPCCL_WEIGHTED) != 0) {
        step_.forEachRound(topk(), [&](int round, int slot) {
          if (slot < topk()) weights[round] = call_.in.weights[tile.token * topk() + slot];
        });
      }
      const auto stage = [&](std::byte* cell, auto commit) {
        Job job = beginRecord(RecordWriter(step_, call_, cell), item, tile, weights);
        job.commit = pipeline_.reserveCommit(commit);
        pipeline_.push(1, job);
      };
      if (!outbound.forEachCopy(item, tile, stage)) return;
    }
  }

  __device__ __forceinline__ void read(Readers readers, bool hasCounts = false) const {
    if (!hasCounts && !layout_.receive(readers)) return;
    if (blockIdx.x == 0 && readers.isLast()) layout_.publish();
    if (!movesRows()) return;
    const Worker worker = pipeline_.workerOf(readers);
    pipeline_.isRelay(readers) ? DispatchRelay(channel_, pipeline_, delivery_).run(worker) : pull(worker);
  }

  __device__ __forceinline__ void consume() const {
    Quantizer<Floats<ncclBfloat16>> fromBfloat16(step_, pipeline_, call_, params_.warpMaxima.get());
    Quantizer<Floats<ncclFloat16>> fromFloat16(step_, pipeline_, call_, params_.warpMaxima.get());
    const Nvfp4Scaler scaler = scalerOf(step_, call_);
    pipeline_.serve([&](const Job& job, const std::byte* stage) {
      if ((job.flags & kJobReads) != 0) {
        if (warpId() == job.consumer) delivery_.deliver(job.source, job.item, stage);
      } else if (call_.in.quantize == epcclQuantizeNone || DispatchRelay::owns(channel_, job)) {
        pipeline_.copy(job, stage);
      } else if (microscales(step_, call_)) {
        microscale(step_, pipeline_, call_, scaler, job, stage);
      } else if (call_.in.type == ncclBfloat16) {
        fromBfloat16(job, stage);
      } else {
        fromFloat16(job, stage);
      }
    });
  }

  // All threads.
  __device__ __forceinline__ void finish() const {
    if (channel_.close() && movesRows() && call_.common.half != Half::kFirst) layout_.fillUnused();
  }

 private:
  __device__ int topk() const { return call_.plan.topk; }
  __device__ bool movesRows() const { return call_.common.operation() == Operation::kDispatch; }

  // Fills a record up to its data, and gives the job that fills that.
  __device__ __forceinline__ Job beginRecord(const RecordWriter& record, uint32_t item, const TokenTile& tile,
                                             const float* weights) const {
    step_.forEachRound(topk(), [&](int round, int slot) {
      if (slot < topk()) record.writeSlot(channel_, tile.token, slot, tile.slots[round], weights[round]);
    });
    record.copyScales(tile.token, tile.tile);

    const InputTile input = InputTile::at(call_, tile.token, tile.tile);
    Job job{};
    job.flags = kJobCommits;
    job.bytes = input.bytes;
    job.item = item;
    job.from = input.data;
    job.to = record.data();
    return job;
  }

  // One reader warp queues records as they are announced. Each is pulled once, however many rows want it.
  __device__ __forceinline__ void pull(Worker worker) const {
    const bool keepsRowsTogether = delivery_.needsRowsTogether();
    Arrival arrival;
    RowCounts rows;
    pipeline_.cursors(worker, keepsRowsTogether)
        .drain(
            step_, true, FromTheStart{},
            [&](int source) { return channel_.itemsFrom(source, layout_.pairsFrom(source)); },
            [&](int source, uint32_t item) { return (arrival = channel_.poll(source, item)).hasCome; },
            [&](uint32_t lanes, int source, uint32_t item) {
              lanes = channel_.keepOurs(lanes, source, item, arrival);
              if (lanes == 0) return;
              Job job{};
              job.flags = kJobReads | kJobCredits | kJobShared;
              job.bytes = delivery_.recordBytes(item);
              job.source = source;
              job.item = item;
              job.credit = channel_.release(source, item);
              job.from = channel_.inbound(source, item, arrival);
              if (keepsRowsTogether) {
                job.flags |= kJobPinned;
                job.consumer = laneId() % kConsumerWarps;
              }
              channel_.count(rows, source, (lanes >> laneId() & 1) != 0 && item % step_.byTiles() == 0);
              pipeline_.push(lanes, job);
            });
    channel_.publish(rows);
  }

  const StepContext& step_;
  const DispatchChannel& channel_;
  const Pipeline& pipeline_;
  const DispatchParams& params_;
  const DispatchCall& call_;
  const OutputLayout& layout_;
  const Delivery& delivery_;
};

// All threads enter the step and route, and block 0 sends the headers. False if the call must stop.
__device__ __forceinline__ bool beginDispatch(StepContext& step, const DispatchChannel& channel,
                                              const Pipeline& pipeline, Router& router,
                                              const DispatchParams& params, uint32_t lowField = 0) {
  const DispatchCall& call = params.call;
  const bool anew = routesAnew(call);
  const auto prepare = [&] {
    if (anew) router.readIds();
    pipeline.init();
  };
  if (!enterStep(step, anew ? nullptr : call.plan.state, prepare)) return false;
  if (!(anew ? router.route() : planIsUsable(step, call.plan, isWeightsOnly(step, call), call.in.tokens)))
    return false;

  if (blockIdx.x == 0 && call.common.half != Half::kSecond) {
    channel.sendCounts(params.layout.experts, router.counts(), router.linkCounts(), lowField);
    if (anew) router.save();
  }
  if (anew) {
    fenceSharedForTma();  // the router's tables lie where tiles will now land
    __syncthreads();
  }
  return true;
}

}  // namespace epccl::gpu
