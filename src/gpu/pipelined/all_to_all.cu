// The all-to-all kernel: plain bytes through combine's rings, and a direct copy for a rank's own share.
#include "gpu/channel/pair_channel.cuh"
#include "gpu/launch/instances.cuh"
#include "gpu/pipelined/launch.h"
#include "gpu/pipelined/pipeline.cuh"
#include "gpu/step/step.cuh"

namespace epccl::gpu {
namespace {

struct AllToAllParams {
  StepParams step;
  Pipeline::Params pipeline;
  AllToAllCall call;
  Divisor tileGranules;              // a tile's bytes over kTileGranule
  SharedArray<int64_t> sendOffsets;  // [R + 1] in bytes
  SharedArray<int64_t> recvOffsets;  // [R + 1] in bytes
};

class Exchanger {
 public:
  __device__ Exchanger(const PairChannel& channel, const Pipeline& pipeline, const AllToAllParams& params)
      : step_(channel.step()), channel_(channel), pipeline_(pipeline), params_(params), call_(params.call) {}

  // One warp. Bad counts become zeros, and the result is what to report; 0 if they are good.
  __device__ __forceinline__ int64_t readSendCounts() const {
    int64_t negative = 0;
#pragma unroll 1
    for (int first = 0; first < step_.ranks(); first += kLanes) {
      const int peer = first + laneId();
      const int64_t count = peer < step_.ranks() ? call_.sendCounts[peer] : 0;
      const uint32_t negatives = ballot(count < 0);
      if (negative == 0 && negatives != 0) negative = fromLane(count, firstLane(negatives));
      const int64_t bounded = max<int64_t>(0, min<int64_t>(count, INT64_MAX / 8 / EPCCL_MAX_RANKS));
      if (peer < step_.ranks()) params_.sendOffsets[peer + 1] = bounded << elementShift();
    }
    sizesToOffsets(params_.sendOffsets.get(), step_.ranks());
    const int64_t sum = params_.sendOffsets[step_.ranks()] >> elementShift();
    if (negative == 0 && sum <= call_.sendCapacity) return 0;
    __syncwarp();
#pragma unroll 1
    for (int peer = laneId(); peer <= step_.ranks(); peer += kLanes) params_.sendOffsets[peer] = 0;
    return negative != 0 ? negative : sum;
  }

  __device__ __forceinline__ void sendSizes() const {
    sendHeaders<Channel>(channel_, 0, [&](int peer) {
      ReaderFields fields{0, static_cast<uint64_t>(bytesOf(params_.sendOffsets, peer))};
      if (step_.has(kNetwork) && fields.wide != 0) {
        fields.items = tilesOf(params_.sendOffsets, peer);
        fields.lastBytes = Tiling::share(bytesOf(params_.sendOffsets, peer), tileBytes(), fields.items - 1);
      }
      return fields;
    });
  }

  __device__ __forceinline__ void send(Worker worker) const {
    pipeline_.cursors(worker).drain(
        step_, false, FromTheStart{},
        [&](int peer) { return peer == step_.rank() ? 0 : tilesOf(params_.sendOffsets, peer); },
        [&](int peer, uint32_t item) { return channel_.reserve(peer, item); },
        [&](uint32_t lanes, int peer, uint32_t item) {
          Job job{};
          job.flags = kJobCommits;
          job.bytes = Tiling::share(bytesOf(params_.sendOffsets, peer), tileBytes(), item);
          job.from = call_.send + startOf(params_.sendOffsets, peer, item);
          job.to = channel_.outbound(peer, item);
          forEachLane(lanes, [&](int lane) {
            job.commit = pipeline_.reserveCommit(channel_.commit(peer, item), lane);
            pipeline_.push(1U << lane, job);
          });
        });
  }

  __device__ __forceinline__ void read(Readers readers) const {
    receiveHeaders<Channel>(channel_, readers, 0, [&](int peer, int field, uint32_t value) {
      if (field != kFieldCount) takeWideField(&params_.recvOffsets[peer + 1], field, value);
    });
    if (!readers.mayGoOn(step_)) return;
    if (readers.warp == 0) sizesToOffsets(params_.recvOffsets.get(), step_.ranks());
    readers.sync();
    if (blockIdx.x == 0 && readers.isLast()) publishCounts();
    pipeline_.cursors(Worker::of(readers.warp, readers.warps))
        .drain(
            step_, true, FromTheStart{}, [&](int peer) { return tilesOf(params_.recvOffsets, peer); },
            [&](int peer, uint32_t item) { return peer == step_.rank() || channel_.poll(peer, item); },
            [&](uint32_t lanes, int peer, uint32_t item) {
              // What does not fit is still credited, or its sender would wait for ever.
              const int64_t end = min(params_.recvOffsets[peer + 1], call_.recvCapacity * call_.elementBytes);
              Job job{};
              job.flags = kJobReads;
              job.bytes = Tiling::share(end - params_.recvOffsets[peer], tileBytes(), item);
              job.from = call_.send + startOf(params_.sendOffsets, peer, item);
              if (peer != step_.rank()) {
                job.flags |= kJobCredits;
                job.credit = channel_.release(peer, item);
                job.item = item;
                job.from = channel_.inbound(peer, item);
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

  __device__ __forceinline__ void publishCounts() const {
#pragma unroll 1
    for (int peer = laneId(); call_.recvCounts != nullptr && peer < step_.ranks(); peer += kLanes) {
      call_.recvCounts[peer] = bytesOf(params_.recvOffsets, peer) >> elementShift();
    }
    const int64_t bytes = params_.recvOffsets[step_.ranks()];
    if (laneId() == 0 && bytes > call_.recvCapacity * call_.elementBytes) {
      reportFault(step_, FaultKind::kOverflow, bytes >> elementShift(), call_.recvCapacity);
    }
  }

  const StepContext& step_;
  const PairChannel& channel_;
  const Pipeline& pipeline_;
  const AllToAllParams& params_;
  const AllToAllCall& call_;
};

template <Traits kTraits>
__global__ void __launch_bounds__(kBlockThreads, 1)
    pipelinedAllToAll(const __grid_constant__ AllToAllParams params) {
  StepContext step(params.step, params.call.common, kTraits);
  const PairChannel channel(step);
  const Pipeline pipeline(channel, params.pipeline);
  const Exchanger exchanger(channel, pipeline, params);
  int64_t badCount = 0;
  const auto prepare = [&] {
    pipeline.init();
    if (warpId() == 0) badCount = exchanger.readSendCounts();
  };
  if (enterStep(step, nullptr, prepare)) {
    if (blockIdx.x == 0) {
      if (threadIdx.x == 0 && badCount != 0)
        reportFault(step, FaultKind::kBadSendCounts, badCount, params.call.sendCapacity);
      exchanger.sendSizes();
    }
    pipeline.run(
        [&](Worker worker) { exchanger.send(worker); }, [&](Readers readers) { exchanger.read(readers); },
        [&] { pipeline.serve([&](const Job& job, const std::byte* stage) { pipeline.copy(job, stage); }); });
    channel.close();
  }
  __syncthreads();
  leaveStep(step);
}

struct AllToAllCode {
  template <Traits kTraits>
  static auto kernel() {
    return pipelinedAllToAll<kTraits>;
  }
};
using AllToAllKernels = Instances<Algorithm::kPipelinedAllToAll, AllToAllParams, AllToAllCode>;

}  // namespace

void preloadPipelinedAllToAll(uint32_t sharedBytes) { AllToAllKernels::preload(sharedBytes); }

void launchPipelined(KernelId kernel, const DeviceComm& comm, const AllToAllCall& call, const Launch& where) {
  constexpr int kSenderWarps = 4;
  const uint32_t tileBytes = call.common.tiling.tileBytes;
  SharedArena arena(comm.sharedBytes);
  AllToAllParams params{.step = StepParams::make(comm, call.common.tiling, arena),
                        .call = call,
                        .tileGranules = Divisor(tileBytes / kTileGranule)};
  params.pipeline.place(params.step.comm, kSenderWarps, arena);
  arena.place(params.sendOffsets, comm.map.ranks + 1);
  arena.place(params.recvOffsets, comm.map.ranks + 1);
  params.pipeline.placeStages(tileBytes, tileBytes, 1, arena);
  const int64_t tiles = max(call.sendCapacity, call.recvCapacity) * call.elementBytes / tileBytes;
  AllToAllKernels::launch(kernel, params, arena.used(), Grid::of(comm, where, tiles + comm.map.ranks),
                          where.stream);
}

}  // namespace epccl::gpu
