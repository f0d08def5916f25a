// Dispatch without the pipeline, for a batch that fits the ring and so never waits for a credit. It speaks
// the same protocol, so ranks may differ in which they run.
//
// First the readers copy or quantise the block's rows into the ring, while some count the routes and the last
// warp numbers their slots; a row's slot there does not depend on its routing. One fence announces them all.
// Then each reader pulls and delivers whole records, through a stage of its own.
#pragma once

#include "gpu/one_shot/router.cuh"
#include "gpu/pipelined/dispatch_send.cuh"
#include "gpu/pipelined/quantizer.cuh"
#include "gpu/rows/delivery.cuh"

namespace epccl::gpu {

// What a warp holds of a row at a time.
inline constexpr uint32_t kChunkBytes = kTileRounds * kLanes * kVectorBytes;

struct PhasedDispatchParams {
  BlockParams block;
  DispatchCall call;
  PhasedRoutingParams routing;
  LayoutTables tables;
  Divisor chunks;                  // a tile
  SharedArray<Post> posts;         // [blockTokens, tiles, K]
  SharedArray<PhaseBarrier> full;  // [kPhaseReaders]
  SharedArray<std::byte> stages;   // [pullers, recordBytes]
  int32_t pullers;                 // the readers that have a stage
};

class PhasedSender {
 public:
  __device__ PhasedSender(const Block& block, const PhasedDispatchParams& params, const PhasedRouter& router)
      : block_(block), params_(params), call_(params.call), tiling_(call_.common.tiling), router_(router) {}

  // Each reader, first of all. Rows beyond a count in memory are staged too, and never announced.
  __device__ __forceinline__ void prefetch() {
    if (static_cast<uint32_t>(warpId()) < units()) next_ = load(warpId());
  }

  // Each reader, after Block::enter().
  __device__ __forceinline__ void stageRows() {
#pragma unroll 1
    for (uint32_t unit = warpId(); unit < units(); unit += kPhaseReaders) {
      Vectors chunk = next_;
      if (unit + kPhaseReaders < units()) next_ = load(unit + kPhaseReaders);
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
      for (uint32_t tile = 0; tile < tiling_.tiles; ++tile) {
        const uint32_t ringSlot = token * tiling_.tiles + tile;
        const uint32_t item = route.pairIndex * tiling_.tiles + tile;
        reinterpret_cast<RecordSlot*>(recordOf(ringSlot))[slot] = {route.target, route.expertIndex, weight,
                                                                   static_cast<int32_t>(token)};
        params_.posts[(ringSlot - itemOf(0)) * call_.plan.topk + slot] = {
            route.isLast != 0 ? block_.readyAt(rankOf(route.target), item)
                              : SignalAddress{SignalAddress::kNobody},
            readyValue(item, ringSlot)};
      }
    });
  }

  // The last warp, after a __syncthreads().
  __device__ __forceinline__ void announce() const {
    const uint32_t posts = router_.ownTokens(router_.tokens()) * tiling_.tiles * call_.plan.topk;
    if (posts == 0) return;
    fenceSystem();  // orders the block's stores to our ring, seen through the barrier, before the posts
#pragma unroll 1
    for (uint32_t index = laneId(); index < posts; index += kLanes) {
      const Post post = params_.posts[index];
      if (post.to.exists()) block_.post(post.to, post.value);
    }
  }

 private:
  __device__ uint32_t units() const {
    return router_.ownTokens(call_.in.tokens) * tiling_.tiles * params_.chunks.value();
  }
  __device__ uint32_t itemOf(uint32_t unit) const {
    return router_.firstToken() * tiling_.tiles + unit / params_.chunks;
  }
  __device__ uint32_t threadIn(uint32_t unit) const { return unit % params_.chunks * kLanes + laneId(); }
  __device__ uint32_t bytesOf(uint32_t unit) const {
    return shareOf(call_.inRowBytes, tiling_.tileBytes, itemOf(unit) % block_.byTiles());
  }
  __device__ std::byte* recordOf(uint32_t item) const {
    return block_.ownRing() + uint64_t{item} * tiling_.recordBytes;
  }

  __device__ __forceinline__ Vectors load(uint32_t unit) const {
    const uint32_t item = itemOf(unit);
    const std::byte* tile = static_cast<const std::byte*>(call_.in.rows) +
                            uint64_t{item / block_.byTiles()} * static_cast<uint32_t>(call_.inRowBytes) +
                            item % block_.byTiles() * tiling_.tileBytes;
    const uint32_t bytes = bytesOf(unit);
    Vectors chunk;
#pragma unroll
    for (int round = 0; round < kTileRounds; ++round) {
      const uint32_t offset = groupedOffset(threadIn(unit), round);
      chunk.of[round] = offset < bytes ? loadVector(tile + offset, rowPolicy()) : uint4{};
    }
    return chunk;
  }

  // Leaves each vector's result in its first half.
  template <class Row>
  __device__ __forceinline__ Fp8Scale quantize(Vectors& chunk) const {
    Row rows[kTileRounds];
    float largest = 0.0F;
#pragma unroll
    for (int round = 0; round < kTileRounds; ++round) {
      rows[round] = Row::unpack(chunk.of[round]);
      largest = fmaxf(largest, largestOf(rows[round]));
    }
    const Fp8Scale scale = fp8Scale(reduce(largest, Larger{}, kGroupThreads), call_.in.scaleFormat);
#pragma unroll
    for (int round = 0; round < kTileRounds; ++round) {
      const uint2 quantized = toFp8(rows[round], scale.multiplier);
      chunk.of[round].x = quantized.x;
      chunk.of[round].y = quantized.y;
    }
    return scale;
  }

  __device__ __forceinline__ void store(uint32_t unit, const Vectors& chunk, const Fp8Scale& scale) const {
    const uint32_t item = itemOf(unit);
    const uint32_t bytes = bytesOf(unit);
    const bool quantizes = call_.in.quantize != epcclQuantizeNone;
    std::byte* record = recordOf(item);
#pragma unroll
    for (int round = 0; round < kTileRounds; ++round) {
      const uint32_t offset = groupedOffset(threadIn(unit), round);
      const uint4& vector = chunk.of[round];
      if (offset < bytes && quantizes)
        *reinterpret_cast<uint2*>(record + tiling_.dataOffset + offset / 2) = make_uint2(vector.x, vector.y);
      if (offset < bytes && !quantizes)
        storeVector(record + tiling_.dataOffset + offset, vector, rowPolicy());
    }
    if (quantizes) {
      stageScale(call_, record, threadIn(unit), ceilDiv(bytes, kGroupBytes), scale);
    } else if (call_.scaleCount != 0 && unit % params_.chunks == 0) {
      stageScales(block_, call_, item / block_.byTiles(), item % block_.byTiles(), record);
    }
  }

  const Block& block_;
  const PhasedDispatchParams& params_;
  const DispatchCall& call_;
  const Tiling& tiling_;
  const PhasedRouter& router_;
  Vectors next_{};
};

// Each reader that has a stage. All ranks read their sources in one order, so sources with larger batches,
// which wait for these credits, cannot wait in a circle.
__device__ __forceinline__ void pullRecords(const Block& block, const PhasedDispatchParams& params,
                                            const OutputLayout& layout) {
  const Tiling& tiling = params.call.common.tiling;
  const Delivery delivery(block, params.call, layout);
  const Worker worker = Worker::of(warpId(), params.pullers);
  PhaseBarrier& full = params.full[warpId()];
  std::byte* stage = &params.stages[warpId() * tiling.recordBytes];
  uint32_t parity = 0;
  uint32_t peerRows = 0;
#pragma unroll 1
  for (uint32_t number = worker.index; number < layout.firstPairOf(block.ranks()) * tiling.tiles;
       number += worker.count) {
    const int source = sourceOf(block, params.tables.rankOffsets.get(), number / block.byTiles());
    const uint32_t item = number - layout.firstPairOf(source) * tiling.tiles;
    const uint32_t bytes = roundUp(delivery.recordBytes(item), kVectorBytes);
    uint64_t ready = 0;
    const auto isAnnounced = [&] {
      ready = block.acquire(block.map().ready(block.step(), source, item));
      return isReady(ready, block.step(), item);
    };
    if (!await(block, laneId() == 0, source, isAnnounced)) break;
    if (laneId() == 0) {
      fenceGlobalForBulk();  // ordinary stores wrote the record, and an ordinary load acquired its signal
      full.bulkLoad(stage, block.ringOf(source) + uint64_t{cellOf(ready)} * tiling.recordBytes, bytes,
                    rowPolicy());
      full.arrive();
      peerRows += source != block.rank() && item % block.byTiles() == 0;
    }
    full.wait(parity);
    parity ^= 1;
    // No fence: the copy has landed, so nothing that the peer writes next can change it.
    if (laneId() == 0) block.post(block.creditAt(source, item), item);
    delivery.deliver(source, item, stage);
  }
  countRows(block, peerRows);
}

__device__ __forceinline__ void dispatchInPhases(Block& block, const PhasedDispatchParams& params) {
  const DispatchCall& call = params.call;
  const bool sends = call.common.half != Half::kSecond;
  const bool isReader = warpId() != kPhaseSignalWarp;
  const bool anew = routesAnew(call);
  PhasedRouter router(block, call, params.routing);
  PhasedSender sender(block, params, router);
  const auto prepare = [&] {
    if (anew) router.readTokens();
    if (sends && router.isCounter()) router.prepare();
    if (sends && isReader) sender.prefetch();
  };
  if (!block.enter(anew ? nullptr : call.plan.state, prepare)) return;
  if (!anew && !planIsUsable(block, call.plan, false, call.in.tokens)) return;

  if (sends) {
    if (anew && (router.isCounter() || !isReader)) router.count();
    if (blockIdx.x == 0 && router.isCounter()) {
      sendCounts(block, call, params.tables.experts, router.counts(), nullptr, router.counters());
      if (anew) router.save();
    }
    isReader ? sender.stageRows() : sender.stageSlots();
    __syncthreads();
  }

  const OutputLayout layout(block, call, params.tables);
  if (!isReader) {
    if (sends) sender.announce();
    if (blockIdx.x == 0) block.scrubSignals();
  } else if (call.common.half != Half::kFirst) {
    if (laneId() == 0) {
      params.full[warpId()].init(1);
      fenceSharedForBulk();  // bulk copies complete on this barrier
    }
    if (layout.receive(Readers{warpId(), kPhaseReaders})) {
      if (blockIdx.x == 0 && warpId() == kPhaseReaders - 1) layout.publish();
      if (warpId() < params.pullers) pullRecords(block, params, layout);
    }
  }
  if (!block.hasGivenUp() && call.common.half != Half::kFirst) layout.fillUnused();
}

__global__ void __launch_bounds__(kBlockThreads, 1)
    dispatchInPhasesKernel(const __grid_constant__ PhasedDispatchParams params) {
  awaitEarlierKernels();
  Block block(params.block, params.call.common, Variant::kLean);
  dispatchInPhases(block, params);
  block.leave();
}

}  // namespace epccl::gpu
