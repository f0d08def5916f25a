// The all-to-all kernel: plain bytes through combine's rings, and a direct copy for a rank's own share.
#pragma once

#include "gpu/channel/cursors.cuh"
#include "gpu/channel/pair_rings.cuh"

namespace epccl::gpu {

struct AllToAllParams {
  BlockParams block;
  PipelineParams pipeline;
  AllToAllCall call;
  Divisor tileGranules;              // a tile's bytes over kTileGranule
  SharedArray<uint32_t> cursors;     // for each loader
  SharedArray<int64_t> sendOffsets;  // [R + 1] in bytes
  SharedArray<int64_t> recvOffsets;  // [R + 1] in bytes
};

class Exchanger {
 public:
  __device__ Exchanger(const Block& block, const Pipeline& pipeline, const AllToAllParams& params)
      : block_(block), pipeline_(pipeline), params_(params), call_(params.call), rings_(block) {}

  // One warp. Bad counts become zeros, and the result is what to report; 0 if they are good.
  __device__ __forceinline__ int64_t readSendCounts() const {
    int64_t negative = 0;
#pragma unroll 1
    for (int first = 0; first < block_.ranks(); first += kLanes) {
      const int peer = first + laneId();
      const int64_t count = peer < block_.ranks() ? call_.sendCounts[peer] : 0;
      const uint32_t negatives = ballot(count < 0);
      if (negative == 0 && negatives != 0) negative = fromLane(count, firstLane(negatives));
      const int64_t bounded = max<int64_t>(0, min<int64_t>(count, INT64_MAX / 8 / EPCCL_MAX_RANKS));
      if (peer < block_.ranks()) params_.sendOffsets[peer + 1] = bounded << elementShift();
    }
    sizesToOffsets(params_.sendOffsets.get(), block_.ranks());
    const int64_t sum = params_.sendOffsets[block_.ranks()] >> elementShift();
    if (negative == 0 && sum <= call_.sendCapacity) return 0;
    __syncwarp();
#pragma unroll 1
    for (int peer = laneId(); peer <= block_.ranks(); peer += kLanes) params_.sendOffsets[peer] = 0;
    return negative != 0 ? negative : sum;
  }

  __device__ __forceinline__ void greet() const {
    sendHeaders(block_, 0, [&](int peer) {
      ReaderFields fields{0, static_cast<uint64_t>(bytesOf(params_.sendOffsets, peer))};
      if (block_.spansNodes() && fields.wide != 0) {
        fields.items = tilesOf(params_.sendOffsets, peer);
        fields.lastBytes = Tiling::share(bytesOf(params_.sendOffsets, peer), tileBytes(), fields.items - 1);
      }
      return fields;
    });
  }

  __device__ __forceinline__ void send(int sender, int senders) const {
    streams(sender, senders, sender)
        .drain(
            block_, false, FromTheStart{},
            [&](int peer) { return peer == block_.rank() ? 0 : tilesOf(params_.sendOffsets, peer); },
            [&](int peer, uint32_t item) { return rings_.hasRoom(peer, item); },
            [&](uint32_t lanes, int peer, uint32_t item) {
              Job job{};
              job.flags = kJobNotifies;
              job.bytes = Tiling::share(bytesOf(params_.sendOffsets, peer), tileBytes(), item);
              job.from = call_.send + startOf(params_.sendOffsets, peer, item);
              job.to = rings_.record(peer, item);
              forEachLane(lanes, [&](int lane) {
                job.notice = pipeline_.reserveNotice();
                if (laneId() == lane) pipeline_.postsOf(job.notice)[0] = rings_.announcement(peer, item);
                pipeline_.push(1U << lane, job);
              });
            });
  }

  __device__ __forceinline__ void read(Readers readers) const {
    receiveHeaders(block_, readers, 0, [&](int peer, int field, uint32_t value) {
      if (field != kFieldCount) takeWideField(&params_.recvOffsets[peer + 1], field, value);
    });
    if (!readers.mayGoOn(block_)) return;
    if (readers.warp == 0) sizesToOffsets(params_.recvOffsets.get(), block_.ranks());
    readers.sync();
    if (blockIdx.x == 0 && readers.warp == readers.warps - 1) publishCounts();
    streams(readers.warp, readers.warps, kLoaderWarps - 1 - readers.warp)
        .drain(
            block_, true, FromTheStart{}, [&](int peer) { return tilesOf(params_.recvOffsets, peer); },
            [&](int peer, uint32_t item) { return peer == block_.rank() || rings_.hasArrived(peer, item); },
            [&](uint32_t lanes, int peer, uint32_t item) {
              // What does not fit is still credited, or its sender would wait for ever.
              const int64_t end = min(params_.recvOffsets[peer + 1], call_.recvCapacity * call_.elementBytes);
              Job job{};
              job.flags = kJobReads;
              job.bytes = Tiling::share(end - params_.recvOffsets[peer], tileBytes(), item);
              job.from = call_.send + startOf(params_.sendOffsets, peer, item);
              if (peer != block_.rank()) {
                job.flags |= kJobCredits;
                job.credit = rings_.creditFor(peer, item);
                job.item = item;
                job.from = rings_.recordFrom(peer, item);
              }
              job.to = call_.recv + startOf(params_.recvOffsets, peer, item);
              pipeline_.push(lanes, job);
            });
  }

 private:
  __device__ int elementShift() const { return firstLane(call_.elementBytes); }  // sizes are powers of two
  __device__ uint32_t tileBytes() const { return call_.common.tiling.tileBytes; }
  __device__ static int64_t bytesOf(SharedArray<int64_t> offsets, int peer) {
    return offsets[peer + 1] - offsets[peer];
  }
  __device__ uint32_t tilesOf(SharedArray<int64_t> offsets, int peer) const {
    const uint64_t padded = bytesOf(offsets, peer) + tileBytes() - 1;
    return static_cast<uint32_t>(padded / kTileGranule) / params_.tileGranules;
  }
  __device__ int64_t startOf(SharedArray<int64_t> offsets, int peer, uint32_t item) const {
    return offsets[peer] + int64_t{item} * tileBytes();
  }
  __device__ Streams streams(int warp, int warps, int loader) const {
    return {Worker::of(warp, warps), &params_.cursors[loader * Streams::cursorsPerWarp(block_.ranks())],
            false};
  }

  __device__ __forceinline__ void publishCounts() const {
#pragma unroll 1
    for (int peer = laneId(); call_.recvCounts != nullptr && peer < block_.ranks(); peer += kLanes) {
      call_.recvCounts[peer] = bytesOf(params_.recvOffsets, peer) >> elementShift();
    }
    const int64_t bytes = params_.recvOffsets[block_.ranks()];
    if (laneId() == 0 && bytes > call_.recvCapacity * call_.elementBytes) {
      block_.report(FaultKind::kOverflow, bytes >> elementShift(), call_.recvCapacity);
    }
  }

  const Block& block_;
  const Pipeline& pipeline_;
  const AllToAllParams& params_;
  const AllToAllCall& call_;
  const PairRings rings_;
};

template <Variant kVariant>
__global__ void __launch_bounds__(kBlockThreads, 1)
    allToAllKernel(const __grid_constant__ AllToAllParams params) {
  Block block(params.block, params.call.common, kVariant);
  const Pipeline pipeline(block, params.pipeline);
  const Exchanger exchanger(block, pipeline, params);
  int64_t badCount = 0;
  const auto prepare = [&] {
    pipeline.init();
    if (warpId() == 0) badCount = exchanger.readSendCounts();
  };
  if (block.enter(nullptr, prepare)) {
    if (blockIdx.x == 0) {
      if (threadIdx.x == 0 && badCount != 0)
        block.report(FaultKind::kBadSendCounts, badCount, params.call.sendCapacity);
      exchanger.greet();
    }
    pipeline.run(
        [&](int sender, int senders) { exchanger.send(sender, senders); },
        [&](Readers readers) { exchanger.read(readers); },
        [&] { pipeline.serve([&](const Job& job, const std::byte* stage) { pipeline.copy(job, stage); }); });
    finishTransfers(block);
  }
  __syncthreads();
  block.leave();
}

}  // namespace epccl::gpu
