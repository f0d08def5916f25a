// The dispatch kernel, which also serves epcclRoute.
//
//   all warps   route, unless the plan's routing is reused; block 0 sends headers and counts
//   senders     wait for a ring slot and queue a token's tile (dispatch_send.cuh)
//   readers     wait for the counts (dispatch_layout.cuh), then queue the records that sources announce
//   relays      across nodes: queue what the links bring, for the group (dispatch_receive.cuh)
//   movers      together copy or quantise a tile into the ring; one at a time deliver a record
#pragma once

#include "gpu/pipelined/dispatch_receive.cuh"
#include "gpu/pipelined/dispatch_send.cuh"
#include "gpu/pipelined/quantizer.cuh"
#include "gpu/routing/router.cuh"

namespace epccl::gpu {

struct DispatchParams {
  BlockParams block;
  PipelineParams pipeline;
  DispatchCall call;
  RoutingParams routing;
  LayoutTables tables;
  SharedArray<uint32_t> cursors;  // for each reader
  SharedArray<float> warpMaxima;
};

__device__ __forceinline__ void moveDispatch(const Block& block, const Pipeline& pipeline,
                                             const DispatchParams& params, const Delivery& delivery) {
  const DispatchCall& call = params.call;
  Quantizer<Floats<ncclBfloat16>> fromBfloat16(block, pipeline, call, params.warpMaxima.get());
  Quantizer<Floats<ncclFloat16>> fromFloat16(block, pipeline, call, params.warpMaxima.get());
  pipeline.serve([&](const Job& job, const std::byte* stage) {
    if ((job.flags & kJobReads) != 0) {
      if (warpId() == job.mover) delivery.deliver(job.source, job.item, stage);
    } else if (call.in.quantize == epcclQuantizeNone ||
               (block.isRelayed() && (job.flags & kJobCredits) != 0)) {
      pipeline.copy(job, stage);
    } else if (call.in.type == ncclBfloat16) {
      fromBfloat16(job, stage);
    } else {
      fromFloat16(job, stage);
    }
  });
}

__device__ __forceinline__ void dispatch(Block& block, const DispatchParams& params) {
  const DispatchCall& call = params.call;
  const Pipeline pipeline(block, params.pipeline);
  Router router(block, call, params.routing);
  const bool anew = routesAnew(call);
  const auto prepare = [&] {
    if (anew) router.readIds();
    pipeline.init();
  };
  if (!block.enter(anew ? nullptr : call.plan.state, prepare)) return;
  if (!(anew ? router.route() : planIsUsable(block, call.plan, isWeightsOnly(block, call), call.in.tokens)))
    return;

  if (blockIdx.x == 0 && call.common.half != Half::kSecond) {
    sendCounts(block, call, params.tables.experts, anew ? params.routing.counts.get() : call.plan.sentCounts,
               anew ? router.linkCounts() : call.plan.sentLinkCounts);
    if (anew) router.save();
  }
  if (anew) {
    fenceSharedForBulk();  // the router's tables lie where tiles will now land
    __syncthreads();
  }

  const bool movesRows = call.common.operation() == Operation::kDispatch;
  const OutputLayout layout(block, call, params.tables);
  const Delivery delivery(block, call, layout);
  pipeline.run(
      [&](int sender, int senders) {
        if (!movesRows) return;
        DispatchSender(block, pipeline, call, anew ? router.routes() : call.plan.routes,
                       anew ? router.linkIndices() : call.plan.linkIndices)
            .send(Worker::of(sender, senders), anew ? router.tokens() : block.state().plan.tokens);
      },
      [&](Readers readers) {
        if (!layout.receive(readers)) return;
        if (blockIdx.x == 0 && readers.warp == readers.warps - 1) layout.publish();
        if (!movesRows) return;
        const DispatchReceiver receiver(block, pipeline, layout, delivery);
        uint32_t* cursors = &params.cursors[readers.warp * Streams::cursorsPerWarp(block.ranks())];
        if (readers.isRelay(block)) return receiver.relay(readers.worker(block), cursors);
        receiver.pull(readers.worker(block), cursors);
      },
      [&] { moveDispatch(block, pipeline, params, delivery); });

  if (finishTransfers(block) && movesRows && call.common.half != Half::kFirst) layout.fillUnused();
}

template <Variant kVariant>
__global__ void __launch_bounds__(kBlockThreads, 1)
    dispatchKernel(const __grid_constant__ DispatchParams params) {
  Block block(params.block, params.call.common, kVariant);
  dispatch(block, params);
  block.leave();
}

}  // namespace epccl::gpu
