// Combine from registered memory in the expert layouts: a token's rank reads its rows where the experts left
// them.
//
//   1  exchange headers; if any rank takes no part, all rows take the pipeline
//   2  each rank lists the row and the weight of every slot that it holds in its manifest
//   3  a warp for each tile of a token looks its slots up there, and adds their rows
//
// A peer reads our rows only between our Phase::kOpen and its Phase::kDone, which we wait for.
#include "gpu/channel/finishing.cuh"
#include "gpu/channel/zero_copy.cuh"
#include "gpu/launch/instances.cuh"
#include "gpu/pipelined/combine.cuh"
#include "gpu/zero_copy/launch.h"
#include "gpu/zero_copy/sum_of_sums.cuh"

namespace epccl::gpu {
namespace {

struct ZeroCopyParams {
  CombineParams staged;
  ZeroCopyChannel::Params channel;
};

class ZeroCopyCombiner {
 public:
  __device__ ZeroCopyCombiner(const CombineChannel& staged, const ZeroCopyChannel& channel,
                              const CombineCall& call, const CombineRows& rows)
      : step_(staged.step()), staged_(staged), channel_(channel), call_(call), rows_(rows) {}

  // All threads of all blocks.
  __device__ __forceinline__ void offerRows() const {
    const uint32_t thread = blockIdx.x * kBlockThreads + threadIdx.x;
    const uint32_t threads = gridDim.x * kBlockThreads;
    const auto keptBefore = [&](int source) {
      return static_cast<uint32_t>(min(rows_.firstPairOf(source), call_.plan.maxRecvTokens));
    };
#pragma unroll 1
    for (int reader = static_cast<int>(thread); reader < step_.ranks(); reader += threads) {
      channel_.offersIn(step_.rank())[reader] = {
          reinterpret_cast<const std::byte*>(call_.registeredRows.addressFor(reader)), keptBefore(reader),
          keptBefore(reader + 1) - keptBefore(reader)};
    }
    constexpr uint32_t kBatch = 8;  // loads in flight
    const uint32_t entries = keptBefore(step_.ranks()) * rows_.topk();
#pragma unroll 1
    for (uint32_t first = thread; first < entries; first += kBatch * threads) {
      const auto entryAt = [&](uint32_t turn) { return min(first + turn * threads, entries - 1); };
      CombineRows::Slot slots[kBatch];
#pragma unroll
      for (uint32_t turn = 0; turn < kBatch; ++turn)
        slots[turn] = rows_.slotOf(entryAt(turn) / rows_.byTopk(), entryAt(turn) % rows_.byTopk());
#pragma unroll
      for (uint32_t turn = 0; turn < kBatch && first + turn * threads < entries; ++turn)
        channel_.rowsIn(step_.rank())[entryAt(turn)] = {slots[turn].row, slots[turn].weight};
    }
  }

  __device__ __forceinline__ void read(Worker worker) const {
    const uint32_t items = step_.state().plan.tokens * step_.tiling().tiles;
    RowCounts counts;
#pragma unroll 1
    for (uint32_t item = worker.index; item < items; item += worker.count)
      collect(item / step_.byTiles(), item % step_.byTiles(), counts);
    staged_.publish(counts);
  }

  // All threads, once the block's loads have landed.
  __device__ __forceinline__ void checkOwners() const {
#pragma unroll 1
    for (int peer = static_cast<int>(threadIdx.x); peer < step_.ranks(); peer += kBlockThreads) {
      if (peer != step_.rank() && hasStoppedWaiting(step_, peer)) staged_.loseRowsOf(peer);
    }
  }

 private:
  __device__ __forceinline__ void collect(uint32_t token, uint32_t tile, RowCounts& counts) const {
    const SlotRoute route = rows_.routeOf(token);
    const int peer = rankOf(route.target);
    const OfferedRows offered = peer >= 0 ? channel_.offersIn(peer)[step_.rank()] : OfferedRows{};
    ListedRow listed{-1, 1.0F};
    if (static_cast<uint32_t>(route.pairIndex) < offered.pairs)
      listed = channel_.rowsIn(peer)[(offered.firstPair + route.pairIndex) * rows_.topk() + laneId()];
    const bool hasRow = listed.row >= 0;
    staged_.count(counts, peer, hasRow && tile == 0);

    // A rank that dropped all of the token's slots gives zeros, and so does a token that went nowhere.
    const uint32_t alike = __match_any_sync(kAllLanes, peer);
    const bool standsForNone = (ballot(hasRow) & alike) == 0 && route.isLast != 0;
    const bool standsForToken = ballot(peer >= 0) == 0 && laneId() == 0;
    const OrderedTerms terms =
        OrderedTerms::of(hasRow || standsForNone || standsForToken,
                         hasRow ? offered.rows + rows_.offsetOf(listed.row, tile) : rows_.zeros(),
                         hasRow ? listed.weight : 1.0F, lastLane(alike));
    Wire::Load load;
    load.start(step_, peer, hasRow ? rows_.bytesOf(tile) : 0);
    withFloats(call_.in.type, [&]<class Row>(Row) {
      sumOfSums<Row>(terms, static_cast<std::byte*>(call_.out.rows) + rows_.offsetOf(token, tile),
                     rows_.bytesOf(tile));
    });
    load.finish();
  }

  const StepContext& step_;
  const CombineChannel& staged_;
  const ZeroCopyChannel& channel_;
  const CombineCall& call_;
  const CombineRows& rows_;
};

__device__ __forceinline__ void combine(StepContext& step, const ZeroCopyParams& params) {
  using Phase = ZeroCopyChannel::Phase;
  const CombineCall& call = params.staged.call;
  const CombineChannel staged(step, call.plan);
  const Pipeline pipeline(staged, params.staged.pipeline);
  const CombineRows rows(staged, call, params.staged.rows);
  const InPlaceRows headers(staged, call, rows, params.staged.inPlace);
  const auto prepare = [&] {
    rows.readOffsets();
    pipeline.init();
  };
  if (!enterStep(step, call.plan.state, prepare) || !planIsUsable(step, call.plan, true, call.out.tokens))
    return;
  headers.offer(kZeroCopy);
  if (!headers.learnOffers({warpId(), kBlockWarps})) return;
  ZeroCopyChannel channel(staged, params.channel);
  channel.learnWhoTakesPart(true);
  __syncthreads();
  if (!channel.allTakePart()) {
    const Combiner combiner(staged, pipeline, params.staged, rows, headers);
    pipeline.run([&](Worker worker) { combiner.send(worker); },
                 [&](Readers readers) { combiner.read(readers, true); }, [&] { combiner.consume(); });
    return headers.close();
  }

  const ZeroCopyCombiner zeroCopy(staged, channel, call, rows);
  zeroCopy.offerRows();
  if (!channel.reach(Phase::kOpen)) return;
  if (warpId() == kBlockWarps - 1) scrub(step);
  zeroCopy.read(Worker::of(warpId(), kBlockWarps));
  __syncthreads();
  zeroCopy.checkOwners();
  channel.reach(Phase::kDone);
}

template <Traits kTraits>
__global__ void __launch_bounds__(kBlockThreads, 1)
    zeroCopyCombine(const __grid_constant__ ZeroCopyParams params) {
  static_assert((kTraits & ~kWide) == 0, "a call that needs more is staged");
  StepContext step(params.staged.step, params.staged.call.common, kTraits);
  combine(step, params);
  leaveStep(step);
}

struct CombineCode {
  template <Traits kTraits>
  static auto kernel() {
    return zeroCopyCombine<kTraits>;
  }
};
using CombineKernels = Instances<Algorithm::kZeroCopyCombine, ZeroCopyParams, CombineCode>;

}  // namespace

void preloadZeroCopyCombine(uint32_t sharedBytes) { CombineKernels::preload(sharedBytes); }

void launchZeroCopy(KernelId kernel, const DeviceComm& comm, const CombineCall& call, const Launch& where) {
  SharedArena arena(comm.sharedBytes);
  ZeroCopyParams params{};
  params.channel.place(comm.map, call.plan, arena);
  params.staged.place(comm, call, arena);
  CombineKernels::launch(kernel, params, arena.used(),
                         Grid::of(comm, where, call.plan, call.common.tiling.tiles), where.stream);
}

}  // namespace epccl::gpu
