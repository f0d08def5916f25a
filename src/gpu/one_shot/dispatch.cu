// Dispatch without the pipeline, for a batch that fits the ring and so never waits for a credit.
//
// First the readers copy or quantise the block's rows into the ring, while some count the routes and the last
// warp numbers their slots; a row's cell does not depend on its routing. One fence announces them all.
// Then each reader pulls and delivers whole records, through a stage of its own.
#include "gpu/device/tma.cuh"
#include "gpu/launch/instances.cuh"
#include "gpu/one_shot/launch.h"
#include "gpu/one_shot/roles.cuh"
#include "gpu/routing/single_pass_router.cuh"
#include "gpu/rows/delivery.cuh"
#include "gpu/step/step.cuh"

namespace epccl::gpu {
namespace {

constexpr uint32_t kChunkBytes = kLanes * sizeof(Vectors);  // what a warp holds of a row at a time

struct DispatchParams {
  StepParams step;
  DispatchCall call;
  SinglePassRouter::Params router;
  DispatchChannel::Params channel;
  OutputLayout::Tables layout;
  Divisor chunks;                      // a tile
  SharedArray<PendingSignal> signals;  // [blockTokens, tiles, K]
  SharedArray<Mbarrier> full;          // [kReaderWarps]
  SharedArray<std::byte> stages;       // [pullers, recordBytes]
  int32_t pullers;                     // the readers that have a stage
};

// A unit is a chunk of one of the block's tiles.
class Sender {
 public:
  __device__ Sender(const DispatchChannel& channel, const DispatchParams& params,
                    const SinglePassRouter& router)
      : step_(channel.step()), channel_(channel), params_(params), call_(params.call), router_(router) {}

  // Each reader, first of all. Rows beyond a count in memory are staged too, and never announced.
  __device__ __forceinline__ void prefetch() {
    if (static_cast<uint32_t>(warpId()) < units()) next_ = load(warpId());
  }

  // Each reader, after enterStep().
  __device__ __forceinline__ void stageRows() {
#pragma unroll 1
    for (uint32_t unit = warpId(); unit < units(); unit += kReaderWarps) {
      Vectors chunk = next_;
      if (unit + kReaderWarps < units()) next_ = load(unit + kReaderWarps);
      Fp8Scale scale{};
      if (call_.in.quantize != epcclQuantizeNone) {
        scale = call_.in.type == ncclBfloat16 ? quantize<Floats<ncclBfloat16>>(chunk)
                                              : quantize<Floats<ncclFloat16>>(chunk);
      }
      store(unit, chunk, scale);
    }
  }

  // The last warp, meanwhile.
  __device__ __forceinline__ void stageSlots() const {
    router_.number([&](uint32_t token, uint32_t slot, const SlotRoute& route, float weight) {
#pragma unroll 1
      for (uint32_t tile = 0; tile < tiles(); ++tile) {
        const uint32_t cell = token * tiles() + tile;
        recordAt(cell).writeSlot(channel_, token, slot, route, weight);
        params_.signals[(cell - cellOfUnit(0)) * call_.plan.topk + slot] =
            SharedRing(step_).commit(route, tile, cell);
      }
    });
  }

  // The last warp, after a __syncthreads().
  __device__ __forceinline__ void announce() const {
    const uint32_t signals = router_.ownTokens(router_.tokens()) * tiles() * call_.plan.topk;
    if (signals == 0) return;
    fenceSystem();  // orders the block's stores to our ring, seen through the barrier, before the signals
#pragma unroll 1
    for (uint32_t index = laneId(); index < signals; index += kLanes) channel_.post(params_.signals[index]);
  }

 private:
  __device__ uint32_t tiles() const { return step_.tiling().tiles; }
  __device__ uint32_t units() const {
    return router_.ownTokens(call_.in.tokens) * tiles() * params_.chunks.value();
  }
  __device__ uint32_t cellOfUnit(uint32_t unit) const {
    return router_.firstToken() * tiles() + unit / params_.chunks;
  }
  __device__ uint32_t threadIn(uint32_t unit) const { return unit % params_.chunks * kLanes + laneId(); }
  __device__ InputTile inputFor(uint32_t cell) const {
    return InputTile::at(call_, cell / step_.byTiles(), cell % step_.byTiles());
  }
  __device__ RecordWriter recordAt(uint32_t cell) const {
    return {step_, call_, SharedRing(step_).outbound(cell)};
  }

  __device__ __forceinline__ Vectors load(uint32_t unit) const {
    const InputTile input = inputFor(cellOfUnit(unit));
    Vectors chunk;
#pragma unroll
    for (int round = 0; round < kThreadVectors; ++round) {
      const uint32_t offset = groupedOffset(threadIn(unit), round);
      chunk.of[round] = offset < input.bytes ? loadVector(input.data + offset, rowPolicy()) : uint4{};
    }
    return chunk;
  }

  // Leaves each vector's result in its first half.
  template <class Row>
  __device__ __forceinline__ Fp8Scale quantize(Vectors& chunk) const {
    return quantizeToFp8<Row, kThreadVectors>(
        call_.in.scaleFormat, [&](int round) { return chunk.of[round]; },
        [](float largest) { return largestOfGroup(largest); },
        [&](int round, uint2 bytes) {
          chunk.of[round].x = bytes.x;
          chunk.of[round].y = bytes.y;
        });
  }

  __device__ __forceinline__ void store(uint32_t unit, const Vectors& chunk, const Fp8Scale& scale) const {
    const uint32_t cell = cellOfUnit(unit);
    const uint32_t bytes = inputFor(cell).bytes;
    const bool quantizes = call_.in.quantize != epcclQuantizeNone;
    const RecordWriter record = recordAt(cell);
#pragma unroll
    for (int round = 0; round < kThreadVectors; ++round) {
      const uint32_t offset = groupedOffset(threadIn(unit), round);
      const uint4& vector = chunk.of[round];
      if (offset < bytes && quantizes) record.writeFp8(offset, make_uint2(vector.x, vector.y));
      if (offset < bytes && !quantizes) storeVector(record.data() + offset, vector, rowPolicy());
    }
    if (quantizes) {
      record.writeScale(threadIn(unit), ceilDiv(bytes, kGroupBytes), scale);
    } else if (unit % params_.chunks == 0) {
      record.copyScales(cell / step_.byTiles(), cell % step_.byTiles());
    }
  }

  const StepContext& step_;
  const DispatchChannel& channel_;
  const DispatchParams& params_;
  const DispatchCall& call_;
  const SinglePassRouter& router_;
  Vectors next_{};
};

// Each reader that has a stage. All ranks read their sources in one order, so sources with larger batches,
// which wait for these credits, cannot wait in a circle.
__device__ __forceinline__ void pullRecords(const DispatchChannel& channel, const DispatchParams& params,
                                            const OutputLayout& layout) {
  const StepContext& step = channel.step();
  const Tiling& tiling = step.tiling();
  const Delivery delivery(channel, params.call, layout);
  const Worker worker = Worker::of(warpId(), params.pullers);
  Mbarrier& full = params.full[warpId()];
  std::byte* stage = &params.stages[warpId() * tiling.recordBytes];
  uint32_t parity = 0;
  RowCounts rows;
#pragma unroll 1
  for (uint32_t number = worker.index; number < layout.firstPairOf(step.ranks()) * tiling.tiles;
       number += worker.count) {
    const int source = sourceOf(step, params.layout.rankOffsets.get(), number / step.byTiles());
    const uint32_t item = number - layout.firstPairOf(source) * tiling.tiles;
    const uint32_t bytes = roundUp(delivery.recordBytes(item), kVectorBytes);
    Arrival arrival;
    if (!await(step, laneId() == 0, source, [&] { return (arrival = channel.poll(source, item)).hasCome; }))
      break;
    Wire::Load load;
    load.start(true);
    if (laneId() == 0) {
      fenceGlobalForTma();  // ordinary stores wrote the record, and an ordinary load acquired its signal
      full.tmaLoad(stage, channel.inbound(source, item, arrival), bytes, rowPolicy());
      full.arrive();
      channel.count(rows, source, item % step.byTiles() == 0);
    }
    full.wait(parity);
    load.finish();
    parity ^= 1;
    // No fence: the copy has landed, so nothing that the peer writes next can change it.
    if (laneId() == 0) channel.post(channel.release(source, item), item);
    delivery.deliver(source, item, stage);
  }
  channel.publish(rows);
}

__device__ __forceinline__ void dispatch(StepContext& step, const DispatchParams& params) {
  const DispatchCall& call = params.call;
  const bool sends = call.common.half != Half::kSecond;
  const bool anew = routesAnew(call);
  const DispatchChannel channel(step, call.plan, params.channel);
  SinglePassRouter router(step, call, params.router);
  Sender sender(channel, params, router);
  const auto prepare = [&] {
    if (anew) router.readTokens();
    if (sends && router.isCounter()) router.prepare();
    if (sends && !isSignalWarp()) sender.prefetch();
  };
  if (!enterStep(step, anew ? nullptr : call.plan.state, prepare)) return;
  if (!anew && !planIsUsable(step, call.plan, false, call.in.tokens)) return;

  if (sends) {
    if (anew && (router.isCounter() || isSignalWarp())) router.count();
    if (blockIdx.x == 0 && router.isCounter()) {
      channel.sendCounts(params.layout.experts, router.counts(), nullptr, router.counters());
      if (anew) router.save();
    }
    isSignalWarp() ? sender.stageSlots() : sender.stageRows();
    __syncthreads();
  }

  const OutputLayout layout(channel, call, params.layout);
  if (isSignalWarp()) {
    if (sends) sender.announce();
    if (blockIdx.x == 0) scrubSignals(step);
  } else if (call.common.half != Half::kFirst) {
    if (laneId() == 0) {
      params.full[warpId()].init(1);
      fenceSharedForTma();  // TMA copies complete on this barrier
    }
    const Readers readers{warpId(), kReaderWarps};
    if (layout.receive(readers)) {
      if (blockIdx.x == 0 && readers.isLast()) layout.publish();
      if (warpId() < params.pullers) pullRecords(channel, params, layout);
    }
  }
  if (channel.close() && call.common.half != Half::kFirst) layout.fillUnused();
}

template <Traits kTraits>
__global__ void __launch_bounds__(kBlockThreads, 1)
    oneShotDispatch(const __grid_constant__ DispatchParams params) {
  static_assert(kTraits == 0, "it has none");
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
using DispatchKernels = Instances<Algorithm::kOneShotDispatch, DispatchParams, DispatchCode>;

}  // namespace

void preloadOneShotDispatch(uint32_t sharedBytes) { DispatchKernels::preload(sharedBytes); }

void launchOneShot(KernelId kernel, const DeviceComm& comm, const DispatchCall& call, const Launch& where) {
  const Tiling& tiling = call.common.tiling;
  const Grid grid = Grid::of(comm, where, call.plan, tiling);
  SharedArena arena(where.sharedBytes);
  DispatchParams params{.step = StepParams::make(comm, tiling, arena),
                        .call = call,
                        .chunks = Divisor(ceilDiv(tiling.tileBytes, kChunkBytes))};
  params.router.place(comm.map, call, grid.blocks, arena);
  params.channel.place(comm.map, arena);
  params.layout.place(comm.map, call.plan, arena);
  arena.place(params.signals, size_t{params.router.blockTokens} * tiling.tiles * call.plan.topk);
  arena.place(params.full, kReaderWarps);
  params.pullers = static_cast<int32_t>(arena.placeStages(params.stages, tiling.recordBytes, kReaderWarps));
  DispatchKernels::launch(kernel, params, arena.used(), grid, where.stream, Start::kEarly);
}

}  // namespace epccl::gpu
