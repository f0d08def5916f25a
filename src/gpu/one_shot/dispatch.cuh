// The two roles of a one-shot dispatch (dispatch.cu), to which one that has pushed may also fall back.
#pragma once

#include "gpu/device/tma.cuh"
#include "gpu/one_shot/roles.cuh"
#include "gpu/routing/single_pass_router.cuh"
#include "gpu/rows/delivery.cuh"

namespace epccl::gpu {

inline constexpr uint32_t kChunkBytes = kLanes * sizeof(Vectors);  // what a warp holds of a row at a time

struct OneShotDispatchParams {
  StepParams step;
  DispatchCall call;
  SinglePassRouter::Params router;
  DispatchChannel::Params channel;
  OutputLayout::Tables layout;
  WarpCursors cursors;
  Divisor chunks;                      // a tile
  SharedArray<PendingSignal> signals;  // [blockTokens, tiles, K]
  SharedArray<Mbarrier> full;          // [kReaderWarps]
  SharedArray<std::byte> stages;       // [pullers, recordBytes]
  int32_t pullers;                     // the readers that have a stage

  // Last, since the stages take what is left of the arena.
  static OneShotDispatchParams make(const DeviceComm& comm, const DispatchCall& call, int blocks,
                                    SharedArena& arena) {
    const Tiling& tiling = call.common.tiling;
    OneShotDispatchParams params{.step = StepParams::make(comm, tiling, arena),
                                 .call = call,
                                 .chunks = Divisor(ceilDiv(tiling.tileBytes, kChunkBytes))};
    params.router.place(comm.map, call, blocks, arena);
    params.channel.place(comm.map, arena);
    params.layout.place(comm.map, call.plan, arena);
    params.cursors.place(comm.map, arena);
    arena.place(params.signals, size_t{params.router.blockTokens} * tiling.tiles * call.plan.topk);
    arena.place(params.full, kReaderWarps);
    params.pullers = static_cast<int32_t>(arena.placeStages(params.stages, tiling.recordBytes, kReaderWarps));
    return params;
  }
};

// A unit is a chunk of one of the block's tiles.
class Stager {
 public:
  __device__ Stager(const DispatchChannel& channel, const OneShotDispatchParams& params,
                    const SinglePassRouter& router)
      : step_(channel.step()), channel_(channel), params_(params), call_(params.call), router_(router) {}

  // Each reader, first of all. Rows beyond a count in memory are staged too, and never announced.
  __device__ __forceinline__ void prefetch() {
    if (static_cast<uint32_t>(warpId()) < units()) next_ = load(warpId());
    scaler_ = scalerOf(step_, call_);
  }

  // All threads, once the block has entered.
  __device__ __forceinline__ void stage() {
    isSignalWarp() ? stageSlots() : stageRows();
    __syncthreads();
    if (!channel_.hasLinks()) return;
    copyToLinks();
    __syncthreads();
  }

  // The last warp, after stage().
  __device__ __forceinline__ void announce() const {
    if (signals() == 0) return;
    fenceSystem();  // orders the block's stores to our rings, seen through the barrier, before the signals
#pragma unroll 1
    for (uint32_t index = laneId(); index < signals(); index += kLanes) channel_.post(params_.signals[index]);
  }

 private:
  __device__ __forceinline__ void stageRows() {
#pragma unroll 1
    for (uint32_t unit = warpId(); unit < units(); unit += kReaderWarps) {
      Vectors chunk = next_;
      if (unit + kReaderWarps < units()) next_ = load(unit + kReaderWarps);
      if (microscales(step_, call_)) {
        const uint32_t cell = cellOfUnit(unit);
        recordAt(cell).writeMicroscaled(scaler_, threadIn(unit), inputFor(cell).bytes, chunk);
        continue;
      }
      Fp8Scale scale{};
      if (call_.in.quantize != epcclQuantizeNone) {
        scale = call_.in.type == ncclBfloat16 ? quantize<Floats<ncclBfloat16>>(unit, chunk)
                                              : quantize<Floats<ncclFloat16>>(unit, chunk);
      }
      store(unit, chunk, scale);
    }
  }

  __device__ __forceinline__ void stageSlots() const {
#pragma unroll 1
    for (uint32_t index = laneId(); index < signals(); index += kLanes) {
      const uint32_t cell = cellOfUnit(0) + index / params_.router.topk;
      const uint32_t token = cell / step_.byTiles();
      const int slot = index % params_.router.topk;
      const SinglePassRouter::Slot own = router_.slotAt(token, slot);
      recordAt(cell).writeSlot(channel_, token, slot, own.route, own.weight);
      params_.signals[index] = channel_.commit(own.route, cell % step_.byTiles(), cell);
    }
  }

  // A rank on another node reads its own copy of a record.
  __device__ __forceinline__ void copyToLinks() const {
#pragma unroll 1
    for (uint32_t index = warpId(); index < signals(); index += kBlockWarps) {
      const uint32_t cell = cellOfUnit(0) + index / params_.router.topk;
      const SlotRoute route = router_.slotAt(cell / step_.byTiles(), index % params_.router.topk).route;
      std::byte* to = channel_.linkCopyOf(route, cell % step_.byTiles());
      if (to != nullptr) copyVectors(to, SharedRing(step_).outbound(cell), step_.tiling().recordBytes);
    }
  }

  __device__ uint32_t tiles() const { return step_.tiling().tiles; }
  __device__ uint32_t signals() const {
    return router_.ownTokens(router_.tokens()) * tiles() * call_.plan.topk;
  }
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
      const uint32_t offset = microscales(step_, call_) ? twinnedOffset(threadIn(unit), round)
                                                        : groupedOffset(threadIn(unit), round);
      chunk.of[round] = offset < input.bytes ? loadVector(input.data + offset, rowPolicy()) : uint4{};
    }
    return chunk;
  }

  // Leaves each vector's result in its first half.
  template <class Row>
  __device__ __forceinline__ Fp8Scale quantize(uint32_t unit, Vectors& chunk) const {
    return quantizeToFp8<Row, kThreadVectors>(
        call_.in.scaleFormat, [&](int round) { return chunk.of[round]; },
        [&](float largest) {
          return quantizesPerToken(step_, call_)
                     ? largestOfToken<Row>(InputTile::at(call_, cellOfUnit(unit) / step_.byTiles(), 0),
                                           call_.inRowBytes)
                     : largestOfGroup(largest);
        },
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
      record.writeScale(threadIn(unit), quantizesPerToken(step_, call_) ? 1 : ceilDiv(bytes, kGroupBytes),
                        scale);
    } else if (unit % params_.chunks == 0) {
      record.copyScales(cell / step_.byTiles(), cell % step_.byTiles());
    }
  }

  const StepContext& step_;
  const DispatchChannel& channel_;
  const OneShotDispatchParams& params_;
  const DispatchCall& call_;
  const SinglePassRouter& router_;
  Vectors next_{};
  Nvfp4Scaler scaler_{};
};

// Each reader that has a stage. It watches all sources at once, so that all their ports are busy, and a
// source with a larger batch gets its credits whatever the others do.
class Puller {
 public:
  __device__ Puller(const DispatchChannel& channel, const OneShotDispatchParams& params,
                    const OutputLayout& layout)
      : step_(channel.step()),
        channel_(channel),
        params_(params),
        layout_(layout),
        delivery_(channel, params.call, layout) {}

  // Each reader, before it pulls.
  __device__ __forceinline__ void init() const {
    if (laneId() != 0 || !step_.usesTma()) return;
    params_.full[warpId()].init(1);
    fenceSharedForTma();  // TMA copies complete on this barrier
  }

  __device__ __forceinline__ void run() {
    if (warpId() >= params_.pullers) return;
    Arrival arrival;
    RowCounts rows;
    params_.cursors.of(step_, Worker::of(warpId(), params_.pullers))
        .drain(
            step_, true, FromTheStart{},
            [&](int source) { return channel_.itemsFrom(source, layout_.pairsFrom(source)); },
            [&](int source, uint32_t item) { return (arrival = channel_.poll(source, item)).hasCome; },
            [&](uint32_t lanes, int source, uint32_t item) {
              const std::byte* record = channel_.inbound(source, item, arrival);
              channel_.count(rows, source, (lanes >> laneId() & 1) != 0 && item % step_.byTiles() == 0);
              forEachLane(lanes, [&](int lane) {
                pull(fromLane(source, lane), fromLane(item, lane), fromLane(record, lane));
              });
            });
    channel_.publish(rows);
  }

 private:
  __device__ __forceinline__ void pull(int source, uint32_t item, const std::byte* record) {
    std::byte* stage = &params_.stages[warpId() * step_.tiling().recordBytes];
    const uint32_t bytes = roundUp(delivery_.recordBytes(item), kVectorBytes);
    Wire::Load load;
    load.start(step_, source, laneId() == 0 ? bytes : 0);
    if (step_.usesTma()) {
      Mbarrier& full = params_.full[warpId()];
      if (laneId() == 0) {
        fenceGlobalForTma();  // ordinary stores wrote the record, and an ordinary load acquired its signal
        full.tmaLoad(stage, record, bytes, rowPolicy());
        full.arrive();
      }
      full.wait(parity_);
      parity_ ^= 1;
    } else {
      copyVectors(stage, record, bytes);
      __syncwarp();
    }
    load.finish();
    // No fence: the copy has landed, so nothing that the peer writes next can change it.
    if (laneId() == 0) channel_.post(channel_.release(source, item), item);
    delivery_.deliver(source, item, stage);
    if (step_.usesTma()) fenceSharedForTma();  // TMA overwrites what we have just read
    __syncwarp();
  }

  const StepContext& step_;
  const DispatchChannel& channel_;
  const OneShotDispatchParams& params_;
  const OutputLayout& layout_;
  const Delivery delivery_;
  uint32_t parity_ = 0;
};

}  // namespace epccl::gpu
