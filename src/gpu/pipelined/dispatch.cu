// Dispatch through the pipeline, which also serves epcclRoute.
//
//   all warps   route, unless the plan's routing is reused; block 0 sends headers and counts
//   senders     reserve a cell for a tile of a token, and queue the job that fills it
//   readers     wait for the counts, then queue the records that sources announce
//   relays      across nodes: queue what the links bring, for the group (dispatch_relay.cuh)
//   consumers   together copy or quantise a tile into a cell; one at a time deliver a record
#include "gpu/launch/instances.cuh"
#include "gpu/pipelined/dispatch.cuh"
#include "gpu/pipelined/launch.h"

namespace epccl::gpu {
namespace {

__device__ __forceinline__ void dispatch(StepContext& step, const DispatchParams& params) {
  const DispatchCall& call = params.call;
  const DispatchChannel channel(step, call.plan, params.channel);
  const Pipeline pipeline(channel, params.pipeline);
  Router router(channel, call, params.router);
  if (!beginDispatch(step, channel, pipeline, router, params)) return;

  const OutputLayout layout(channel, call, params.layout);
  const Delivery delivery(channel, call, layout);
  const Dispatcher dispatcher(channel, pipeline, params, layout, delivery);
  pipeline.run([&](Worker worker) { dispatcher.send(worker, router); },
               [&](Readers readers) { dispatcher.read(readers); }, [&] { dispatcher.consume(); });
  dispatcher.finish();
}

template <Traits kTraits>
__global__ void __launch_bounds__(kBlockThreads, 1)
    pipelinedDispatch(const __grid_constant__ DispatchParams params) {
  StepContext step(params.step, params.call.common, kTraits);
  dispatch(step, params);
  leaveStep(step);
}

struct DispatchCode {
  template <Traits kTraits>
  static auto kernel() {
    return pipelinedDispatch<kTraits>;
  }
};
using DispatchKernels = Instances<Algorithm::kPipelinedDispatch, DispatchParams, DispatchCode>;

}  // namespace

void preloadPipelinedDispatch(uint32_t sharedBytes) { DispatchKernels::preload(sharedBytes); }

void launchPipelined(KernelId kernel, const DeviceComm& comm, const DispatchCall& call, const Launch& where) {
  const Grid grid = Grid::of(comm, where, call.plan, call.common.tiling.tiles);
  SharedArena arena(comm.sharedBytes);
  DispatchParams params{};
  const uint32_t sharedBytes = params.place(comm, call, grid.blocks, arena);
  DispatchKernels::launch(kernel, params, sharedBytes, grid, where.stream);
}

}  // namespace epccl::gpu
