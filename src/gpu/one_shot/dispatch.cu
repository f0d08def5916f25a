// Dispatch without the pipeline, for a batch that fits the ring and so never waits for a credit.
//
// First the readers copy or quantise the block's rows into the ring, and the last warp their slots;
// a row's cell does not depend on its routing. One fence announces them all.
// Then each reader pulls and delivers whole records, through a stage of its own.
#include "gpu/launch/instances.cuh"
#include "gpu/one_shot/dispatch.cuh"
#include "gpu/one_shot/launch.h"
#include "gpu/step/scrubbing.cuh"
#include "gpu/step/step.cuh"

namespace epccl::gpu {
namespace {

constexpr int kFirstRoutingWarp = 3;

__device__ __forceinline__ void dispatch(StepContext& step, const OneShotDispatchParams& params) {
  const DispatchCall& call = params.call;
  const bool sends = call.common.half != Half::kSecond;
  const bool anew = routesAnew(call);
  const DispatchChannel channel(step, call.plan, params.channel);
  SinglePassRouter router(step, call, params.router, false);
  Stager stager(channel, params, router);
  const auto prepare = [&] {
    if (!sends || isSignalWarp()) return;
    stager.prefetch();
    if (warpId() >= kFirstRoutingWarp) router.route<kFirstRoutingWarp>(uniformWarpId());
  };
  if (!enterStep(step, anew ? nullptr : call.plan.state, prepare)) return;
  if (!anew && !planIsUsable(step, call.plan, false, call.in.tokens)) return;

  if (sends) {
    if (blockIdx.x == 0) {
      if (anew) router.finish();
      channel.sendCounts(params.layout.experts, router.counts(), router.pairCounts());
      if (anew) router.save(Team::lastWarps());
    }
    stager.stage();
  }

  const OutputLayout layout(channel, call, params.layout);
  if (isSignalWarp()) {
    if (sends) stager.announce();
    scrub(step);
  } else if (call.common.half != Half::kFirst) {
    Puller puller(channel, params, layout);
    puller.init();
    const Readers readers{warpId(), kReaderWarps};
    if (layout.receive(readers)) {
      if (blockIdx.x == 0 && readers.isLast()) layout.publish();
      puller.run();
    }
  }
  if (channel.close() && call.common.half != Half::kFirst) layout.fillUnused();
}

template <Traits kTraits>
__global__ void __launch_bounds__(kBlockThreads, 1)
    oneShotDispatch(const __grid_constant__ OneShotDispatchParams params) {
  static_assert((kTraits & (kUnaligned | kRowOptions)) == 0, "only the pipeline has these");
  pinSharedMemory();
  gridDependencyWait();
  StepContext step(params.step, params.call.common, kTraits);
  dispatch(step, params);
  leaveStep(step);
}

struct DispatchCode {
  template <Traits kTraits>
  static auto kernel() {
    return oneShotDispatch<kTraits>;
  }
};
using DispatchKernels = Instances<Algorithm::kOneShotDispatch, OneShotDispatchParams, DispatchCode>;

}  // namespace

void preloadOneShotDispatch(uint32_t sharedBytes) { DispatchKernels::preload(sharedBytes); }

void launchOneShot(KernelId kernel, const DeviceComm& comm, const DispatchCall& call, const Launch& where) {
  const Grid grid = Grid::of(comm, where, call.plan, call.common.tiling.tiles);
  SharedArena arena(comm.sharedBytes);
  const auto params = OneShotDispatchParams::make(comm, call, grid.blocks, arena);
  DispatchKernels::launch(kernel, params, arena.used(), grid, where.stream, earlyOn(comm));
}

}  // namespace epccl::gpu
