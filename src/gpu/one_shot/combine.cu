// Combine without the pipeline, for a rank whose batch fits the rings, or whose rows peers read in place.
//
// First all warps stage sums, and one fence announces them all. Then the warps add up our tokens' sums. In
// either part a warp takes a part of a tile from the loads to the stores, with no queue in between.
#include "gpu/launch/instances.cuh"
#include "gpu/one_shot/combine.cuh"
#include "gpu/one_shot/launch.h"
#include "gpu/step/scrubbing.cuh"

namespace epccl::gpu {
namespace {

template <Traits kTraits>
__global__ void __launch_bounds__(kBlockThreads, 1)
    oneShotCombine(const __grid_constant__ OneShotCombineParams params) {
  static_assert((kTraits & (kUnaligned | kRowOptions)) == 0, "only the pipeline has these");
  const CombineCall& call = params.call;
  pinSharedMemory();
  gridDependencyWait();
  StepContext step(params.step, call.common, kTraits);
  const CombineChannel channel(step, call.plan);
  const CombineRows rows(channel, call, params.rows);
  const InPlaceRows inPlace(channel, call, rows, params.inPlace);
  const auto prepare = [&] {
    rows.prefetchPlan();
    rows.readOffsets();
  };
  if (enterStep(step, call.plan.state, prepare) && planIsUsable(step, call.plan, true, call.out.tokens)) {
    inPlace.offer();
    OneShotCombiner(channel, params, rows, inPlace, call.common.half).run();
    if (isSignalWarp()) scrub(step);
    inPlace.close();
  }
  leaveStep(step);
}

struct CombineCode {
  template <Traits kTraits>
  static auto kernel() {
    return oneShotCombine<kTraits>;
  }
};
using CombineKernels = Instances<Algorithm::kOneShotCombine, OneShotCombineParams, CombineCode>;

}  // namespace

void preloadOneShotCombine(uint32_t sharedBytes) { CombineKernels::preload(sharedBytes); }

void launchOneShot(KernelId kernel, const DeviceComm& comm, const CombineCall& call, const Launch& where) {
  const Grid grid = Grid::of(comm, where, call.plan, call.common.tiling.tiles);
  SharedArena arena(comm.sharedBytes);
  const auto params = OneShotCombineParams::make(comm, call, grid.blocks, arena);
  CombineKernels::launch(kernel, params, arena.used(), grid, where.stream, earlyOn(comm));
}

}  // namespace epccl::gpu
