// The channel of a zero-copy call: the manifests (protocol/manifest.h), and the word with which each rank
// that takes part tells the others how far it has come.
#pragma once

#include "gpu/channel/channel.cuh"
#include "gpu/step/step.cuh"
#include "protocol/manifest.h"

namespace epccl::gpu {

class ZeroCopyChannel {
 public:
  struct Params {
    ManifestMap manifest;
    SharedArray<bool> takePart;  // [R] whose header says so
    SharedArray<bool> accept;    // [R] those of them that have room for all their rows

    void place(const WorkspaceMap& map, const PlanView& plan, SharedArena& arena) {
      manifest = ManifestMap::make(map, plan.topk, plan.localExperts);
      arena.place(takePart, map.ranks);
      arena.place(accept, map.ranks);
    }
  };

  // In the order in which a rank reaches them.
  enum class Phase : uint32_t {
    kOpen,  // its manifest is whole, and it accepts rows or declines them
    kDone,  // its stores and loads have landed, and it has finished with the others' manifests
  };

  __device__ ZeroCopyChannel(const Channel& channel, const Params& params)
      : step_(channel.step()), channel_(channel), params_(params) {}

  // All threads, once the block has all headers. A __syncthreads() must follow.
  __device__ __forceinline__ void learnWhoTakesPart(bool accepts) {
    accepts_ = accepts;
#pragma unroll 1
    for (int peer = threadIdx.x; peer < step_.ranks(); peer += kBlockThreads) {
      const uint64_t word = channel_.peek(step_.map().header(step_.number(), peer, kFieldLow));
      params_.takePart[peer] = valueOf(word) == kZeroCopy;
    }
  }

  // The whole warp, after that.
  __device__ __forceinline__ bool allTakePart() const {
    return mostOfPeers(step_, [&](int peer) { return !params_.takePart[peer]; }) == 0;
  }

  // All threads of all blocks, once they have done their part of the phase: until every rank that takes part
  // has reached it. False if the call must stop.
  __device__ __forceinline__ bool reach(Phase phase) const {
    if (!meetAllBlocks(step_)) return false;
    const uint32_t reached = static_cast<uint32_t>(phase) * 2;
    const bool posts = blockIdx.x == 0;
#pragma unroll 1
    for (int first = warpId() * kLanes; posts && first < step_.ranks(); first += kBlockThreads) {
      const int peer = first + laneId();
      fenceSystem();  // orders what all blocks did, seen through their meeting, before the posts
      if (takesPart(peer)) channel_.postHeader(peer, kFieldFinished, reached + (accepts_ ? 1 : 0));
    }
#pragma unroll 1
    for (int first = warpId() * kLanes; first < step_.ranks(); first += kBlockThreads) {
      const int peer = first + laneId();
      uint64_t word = 0;
      const auto hasReached = [&] {
        word = channel_.acquire(step_.map().header(step_.number(), peer, kFieldFinished));
        return isCurrent(step_, word) && valueOf(word) >= reached;
      };
      if (!await(step_, takesPart(peer), peer, hasReached)) break;
      if (phase == Phase::kOpen && peer < step_.ranks()) params_.accept[peer] = valueOf(word) % 2 != 0;
    }
    return !blockGaveUp(step_);
  }

  // The whole warp, after Phase::kOpen. All ranks that take part get the same answer.
  __device__ __forceinline__ bool allAccept() const {
    return mostOfPeers(step_, [&](int peer) { return !params_.accept[peer]; }) == 0;
  }

  // The parts of a rank's manifest. Only its owner writes there.
  __device__ OutputAddresses* outputsIn(int owner) const { return partOf<OutputAddresses>(owner, 0); }
  __device__ int32_t* firstRowsIn(int owner) const {
    return partOf<int32_t>(owner, params_.manifest.firstRows);
  }
  __device__ RecordSlot* slotsIn(int owner) const {
    return partOf<RecordSlot>(owner, params_.manifest.slots);
  }
  __device__ int32_t* tokensIn(int owner, int reader) const {
    return partOf<int32_t>(owner, params_.manifest.tokens) + size_t{params_.manifest.maxTokens} * reader;
  }
  __device__ OfferedRows* offersIn(int owner) const { return partOf<OfferedRows>(owner, 0); }
  __device__ ListedRow* rowsIn(int owner) const {
    return partOf<ListedRow>(owner, step_.ranks() * sizeof(OfferedRows));
  }

 private:
  __device__ bool takesPart(int peer) const { return peer < step_.ranks() && params_.takePart[peer]; }

  template <class T>
  __device__ T* partOf(int owner, uint64_t offset) const {
    return reinterpret_cast<T*>(step_.workspaceOf(owner) + step_.map().ring(step_.number()) + offset);
  }

  const StepContext& step_;
  const Channel& channel_;
  const Params& params_;
  bool accepts_ = false;
};

}  // namespace epccl::gpu
