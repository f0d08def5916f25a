// What both combine kernels know of a call: where rows lie, who reads them in place, and their weights.
#pragma once

#include "gpu/channel/pair_rings.cuh"

namespace epccl::gpu {

struct CombineTables {
  Divisor topk;
  SharedArray<int32_t> rankOffsets;           // [R + 1], the plan's
  SharedArray<const std::byte*> inPlaceRows;  // [R] our tokens' rows at each peer, or null if it stages them
  SharedArray<uint32_t> inPlaceCounts;        // [R]
};

EPCCL_HD bool isWindowed(const CombineCall& call) {
  return call.readableInPlace && call.registeredAddresses != nullptr;
}

class CombineRows {
 public:
  // One slot of a pair that we hold.
  struct Slot {
    int32_t row;  // -1: not ours
    float weight;
  };

  __device__ CombineRows(const Block& block, const CombineCall& call, const CombineTables& tables)
      : block_(block), call_(call), tables_(tables), tiling_(call.common.tiling) {}

  __device__ int topk() const { return call_.plan.topk; }
  __device__ bool hasFlag(unsigned flags) const { return (call_.in.flags & flags) != 0; }
  __device__ const std::byte* zeros() const { return block_.own() + block_.map().zerosOffset; }
  __device__ int32_t firstPairOf(int source) const { return tables_.rankOffsets[source]; }
  __device__ uint32_t pairsFrom(int source) const { return firstPairOf(source + 1) - firstPairOf(source); }

  // Rows are under 2 GiB, so one wide multiplication does it.
  __device__ uint64_t offsetOf(uint32_t row, uint32_t tile) const {
    return uint64_t{row} * static_cast<uint32_t>(call_.rowBytes) + tile * tiling_.tileBytes;
  }

  __device__ __forceinline__ Slot slotOf(uint32_t pair, int slot) const {
    if (slot >= topk() || pair >= static_cast<uint32_t>(call_.plan.maxRecvTokens)) return {-1, 1.0F};
    const uint32_t entry = pair * topk() + slot;
    return {call_.plan.recvRows[entry], hasFlag(EPCCL_WEIGHTED) ? call_.plan.recvWeights[entry] : 1.0F};
  }

  // Of the items for a ring this deep, those that the first half of a split call can stage.
  __device__ uint32_t stagedAtOnce(uint32_t depth) const { return hasFlag(EPCCL_TOKEN_WEIGHTS) ? 0 : depth; }

  // All threads, before Block::enter()'s __syncthreads().
  __device__ __forceinline__ void readOffsets() const {
#pragma unroll 1
    for (int peer = threadIdx.x; peer <= block_.ranks(); peer += kBlockThreads) {
      tables_.rankOffsets[peer] = call_.plan.rankOffsets[peer];
    }
  }

  // All threads of all blocks.
  __device__ __forceinline__ void greet() const {
    if (call_.common.half == Half::kSecond) return;
    if (hasFlag(EPCCL_TOKEN_WEIGHTS)) sendWeights();
    if (blockIdx.x != 0) return;
    // Peers may read the rows as soon as they have the header.
    if (isWindowed(call_)) fenceSystem();
    sendHeaders(block_, 0, [&](int reader) {
      if (block_.isRemote(reader) && Links(block_).relaysFor(reader))
        return ReaderFields{0, 0, linkItemsOf(reader)};
      if (!isReadInPlaceBy(reader)) return ReaderFields{0, 0};
      const int32_t first = firstPairOf(reader);
      const int32_t kept = min(block_.state().plan.keptTokens, call_.plan.maxRecvTokens);
      const uint64_t rows = reader == block_.rank()
                                ? reinterpret_cast<uint64_t>(call_.in.rows)
                                : call_.registeredAddresses[reader] + call_.registeredOffset;
      return ReaderFields{static_cast<uint32_t>(max(0, kept - first)), rows + first * call_.rowBytes};
    });
    if (threadIdx.x == 0 && call_.common.half == Half::kFirst) call_.plan.state->splitStep = block_.step();
  }

  __device__ uint32_t linkItemsOf(int source) const {
    return call_.plan.recvLinkCounts[source] * tiling_.tiles;
  }

  // The whole warp, with EPCCL_TOKEN_WEIGHTS. Sources send them before they wait for anything.
  __device__ __forceinline__ bool awaitWeight(int source, uint32_t pair, int slot, Slot& ours) const {
    const uint32_t entry = min((pair - firstPairOf(source)) * topk() + slot, block_.map().countsStride - 1);
    return await(block_, ours.row >= 0, source, [&] {
      const uint64_t word = block_.peek(block_.map().count(block_.step(), source, entry));
      ours.weight = __uint_as_float(valueOf(word));
      return stepOf(word) == block_.step();
    });
  }

  __device__ bool isReadInPlaceBy(int reader) const {
    if (reader != block_.rank()) return isWindowed(call_) && !block_.isRemote(reader);
    // Address 0 means staged; and the link-delay benchmark treats every source as remote.
    return call_.readableInPlace && call_.in.rows != nullptr && kLinkDelayNs == 0;
  }

  // All readers wait for all headers.
  __device__ __forceinline__ bool learnWhoIsInPlace(Readers readers) const {
    bool readsPeers = false;
    receiveHeaders(block_, readers, 0, [&](int peer, int field, uint32_t value) {
      if (field == kFieldCount) {
        tables_.inPlaceCounts[peer] = value;
      } else {
        takeWideField(&tables_.inPlaceRows[peer], field, value);
        readsPeers |= value != 0 && peer != block_.rank();
      }
    });
    if (readsPeers) fenceSystem();  // acquires the rows that those headers released
    return readers.mayGoOn(block_);
  }

  __device__ bool isInPlaceAt(int peer) const { return tables_.inPlaceRows[peer] != nullptr; }
  // Null if that rank dropped the row.
  __device__ const std::byte* inPlaceTile(const SlotRoute& route, uint32_t tile) const {
    const int peer = rankOf(route.target);
    if (static_cast<uint32_t>(route.pairIndex) >= tables_.inPlaceCounts[peer]) return nullptr;
    return tables_.inPlaceRows[peer] + offsetOf(route.pairIndex, tile);
  }

  // All threads, last.
  __device__ __forceinline__ void finish() const {
    const bool mayBeInPlace = call_.plan.layout == epcclRankMajor && call_.common.half != Half::kFirst;
    if (finishTransfers(block_) && mayBeInPlace && warpId() == 0) finishInPlace();
    __syncwarp();
  }

 private:
  __device__ bool readsInPlace(int peer) const { return peer != block_.rank() && isInPlaceAt(peer); }

  // They travel where a dispatch has its counts.
  __device__ __forceinline__ void sendWeights() const {
    const uint32_t slots = block_.state().plan.tokens * topk();
#pragma unroll 1
    for (uint32_t slot = (gridDim.x - 1 - blockIdx.x) * kBlockThreads + threadIdx.x; slot < slots;
         slot += gridDim.x * kBlockThreads) {
      const SlotRoute route = call_.plan.routes[slot];
      const float weight = call_.in.tokenWeights[slot];
      if (route.target == kUnrouted) continue;
      const uint32_t entry = route.pairIndex * topk() + slot % tables_.topk;
      block_.post(rankOf(route.target), block_.map().count(block_.step(), block_.rank(), entry),
                  __float_as_uint(weight));
    }
  }

  // One warp of each block, once the block's loads have landed. A rank whose rows are read in place may
  // not let its stream go on to overwrite them before every reader has finished.
  __device__ __forceinline__ void finishInPlace() const {
    bool readPeers = false;
    for (int peer = laneId(); peer < block_.ranks(); peer += kLanes) {
      if (!readsInPlace(peer)) continue;
      readPeers = true;
      // An owner that gave up waiting for us may have overwritten its rows while we read them.
      if (block_.hasFailed(peer))
        block_.masks() ? block_.noteLoss(peer) : block_.fail(FaultKind::kAborted, peer);
    }
    if (ballot(readPeers) != 0) {
      uint32_t& done = block_.rankState().readersDone;
      if (fromLane(laneId() == 0 ? atomicAdd(&done, 1U) : 0, 0) == gridDim.x - 1) {
        if (laneId() == 0) done = 0;
        for (int peer = laneId(); peer < block_.ranks(); peer += kLanes) {
          if (readsInPlace(peer))
            block_.post(peer, block_.map().header(block_.step(), block_.rank(), kFieldFinished), 0);
        }
      }
    }
    if (blockIdx.x != 0 || !isWindowed(call_)) return;
    for (int first = 0; first < block_.ranks(); first += kLanes) {
      const int peer = first + laneId();
      const bool waits = peer < block_.ranks() && peer != block_.rank() && !block_.isRemote(peer);
      const auto finished = [&] {
        return stepOf(block_.acquire(block_.map().header(block_.step(), peer, kFieldFinished))) ==
               block_.step();
      };
      if (!await(block_, waits, peer, finished)) return;
    }
  }

  const Block& block_;
  const CombineCall& call_;
  const CombineTables& tables_;
  const Tiling& tiling_;
};

}  // namespace epccl::gpu
