// Combine through the pipeline.
//
//   senders     at the experts: reserve a cell in a source's ring, and queue the rows of one of its tokens
//   relays      across nodes: queue their group's sums of a token for its link (combine_relay.cuh)
//   readers     at the source: wait for a token's partial sums, and queue them behind its biases
//   consumers   add up any of these lists (terms.cuh), and store the sum to a cell or to the output
//
// With counters, senders and readers both follow many tokens at once, and take them as they become ready.
#include "gpu/launch/instances.cuh"
#include "gpu/pipelined/combine.cuh"
#include "gpu/pipelined/launch.h"
#include "gpu/rows/token_weights.cuh"

namespace epccl::gpu {
namespace {

template <Traits kTraits>
__global__ void __launch_bounds__(kBlockThreads, 1)
    pipelinedCombine(const __grid_constant__ CombineParams params) {
  const CombineCall& call = params.call;
  StepContext step(params.step, call.common, kTraits);
  const CombineChannel channel(step, call.plan);
  const Pipeline pipeline(channel, params.pipeline);
  const CombineRows rows(channel, call, params.rows);
  const InPlaceRows inPlace(channel, call, rows, params.inPlace);
  const auto prepare = [&] {
    rows.readOffsets();
    pipeline.init();
  };
  if (enterStep(step, call.plan.state, prepare) && planIsUsable(step, call.plan, true, call.out.tokens)) {
    const Combiner combiner(channel, pipeline, params, rows, inPlace);
    inPlace.offer();
    static_assert(TokenWeights::kFirstWarp == kFirstProducerWarp, "it borrows their cursors");
    const TokenWeights::Outcome weights =
        TokenWeights(channel, call, rows)
            .exchange(
                call.common.half, [&](Readers readers) { return inPlace.learnOffers(readers); },
                [&](Worker worker) { return pipeline.cursors(worker); });
    if (weights != TokenWeights::Outcome::kStop) {
      pipeline.run(
          [&](Worker worker) { combiner.send(worker); },
          [&](Readers readers) { combiner.read(readers, weights == TokenWeights::Outcome::kHasHeaders); },
          [&] { combiner.consume(); });
    }
    inPlace.close();
  }
  leaveStep(step);
}

struct CombineCode {
  template <Traits kTraits>
  static auto kernel() {
    return pipelinedCombine<kTraits>;
  }
};
using CombineKernels = Instances<Algorithm::kPipelinedCombine, CombineParams, CombineCode>;

}  // namespace

void preloadPipelinedCombine(uint32_t sharedBytes) { CombineKernels::preload(sharedBytes); }

void launchPipelined(KernelId kernel, const DeviceComm& comm, const CombineCall& call, const Launch& where) {
  SharedArena arena(comm.sharedBytes);
  CombineParams params{};
  params.place(comm, call, arena);
  CombineKernels::launch(kernel, params, arena.used(),
                         Grid::of(comm, where, call.plan, call.common.tiling.tiles), where.stream);
}

}  // namespace epccl::gpu
