// Combine's headers, which say whose rows are read where they lie instead of being staged, and the handshake
// that ends such reads.
#pragma once

#include "gpu/channel/finishing.cuh"
#include "gpu/rows/combine_rows.cuh"

namespace epccl::gpu {

class InPlaceRows {
 public:
  struct Tables {
    SharedArray<const std::byte*> rows;  // [R] our tokens' rows at each peer, or null if it stages them
    SharedArray<uint32_t> counts;        // [R]

    void place(const WorkspaceMap& map, SharedArena& arena) {
      arena.place(rows, map.ranks);
      arena.place(counts, map.ranks);
    }
  };

  __device__ InPlaceRows(const CombineChannel& channel, const CombineCall& call, const CombineRows& rows,
                         const Tables& tables, bool hasPushed = false)
      : step_(channel.step()),
        channel_(channel),
        call_(call),
        rows_(rows),
        tables_(tables),
        hasPushed_(hasPushed) {}

  // ---- At the experts. A rank that has pushed offers nothing.

  __device__ bool hasPushed() const { return hasPushed_; }
  __device__ bool areOffered() const { return !hasPushed() && call_.peersReadInPlace(); }

  __device__ bool areReadBy(int reader) const {
    // In a header, address 0 means staged.
    const bool isOffered = reader != step_.rank()
                               ? areOffered()
                               : !hasPushed() && call_.readableInPlace && call_.in.rows != nullptr;
    return isOffered && channel_.canReadInPlace(reader);
  }

  // All threads of all blocks.
  __device__ __forceinline__ void offer(uint32_t lowField = 0) const {
    if (call_.common.half == Half::kSecond || blockIdx.x != 0) return;
    if (areOffered()) fenceSystem();  // peers may read the rows as soon as they have the header
    sendHeaders<Channel>(channel_, 0, [&](int reader) {
      if (!areReadBy(reader)) {
        const uint32_t items = spansNodes(step_) ? rows_.leadTo(reader) + channel_.relayedItems(reader) : 0;
        return ReaderFields{rows_.leadTokensTo(reader), lowField, items};
      }
      const int32_t first = rows_.firstPairOf(reader);
      const uint64_t rows = reader == step_.rank() ? reinterpret_cast<uint64_t>(call_.in.rows)
                                                   : call_.registeredRows.addressFor(reader);
      return ReaderFields{static_cast<uint32_t>(max(0, step_.state().plan.keptTokens - first)),
                          rows + first * call_.rowBytes};
    });
    if (threadIdx.x == 0 && call_.common.half == Half::kFirst) call_.plan.state->splitStep = step_.number();
  }

  // ---- At the tokens.

  // Whether the field points to another rank's rows. Whoever takes one fences before they are read.
  __device__ __forceinline__ bool takeField(int peer, int field, uint32_t value) const {
    if (field == kFieldCount) {
      tables_.counts[peer] = value;
      if (rows_.takesTokenWeights()) rows_.takeLead(peer, value);
      return false;
    }
    if (field == kFieldLow) value &= ~(kPushedMask | kZeroCopy);
    takeWideField(&tables_.rows[peer], field, value);
    return value != 0 && peer != step_.rank();
  }

  // All readers wait for all headers.
  __device__ __forceinline__ bool learnOffers(Readers readers) const {
    bool readsPeers = false;
    receiveHeaders<Channel>(channel_, readers, 0, [&](int peer, int field, uint32_t value) {
      readsPeers |= takeField(peer, field, value);
    });
    if (readsPeers) fenceSystem();  // acquires the rows that those headers released
    return readers.mayGoOn(step_);
  }

  __device__ bool areOfferedBy(int peer) const { return tables_.rows[peer] != nullptr; }
  // Null if that rank dropped the row.
  __device__ const std::byte* tileOf(const SlotRoute& route, uint32_t tile) const {
    const int peer = rankOf(route.target);
    if (static_cast<uint32_t>(route.pairIndex) >= tables_.counts[peer]) return nullptr;
    return tables_.rows[peer] + rows_.offsetOf(route.pairIndex, tile);
  }

  // All threads, last.
  __device__ __forceinline__ void close() const {
    const bool mayBeInPlace = call_.plan.layout == epcclRankMajor && call_.common.half != Half::kFirst;
    if (channel_.close() && mayBeInPlace && warpId() == 0) {
      tellOwners();
      if (blockIdx.x == 0 && areOffered()) awaitReaders();
    }
    __syncwarp();
  }

 private:
  __device__ bool readsFrom(int peer) const { return peer != step_.rank() && areOfferedBy(peer); }

  // One warp of each block, once the block's loads have landed. The last block to come here does the telling.
  __device__ __forceinline__ void tellOwners() const {
    bool readPeers = false;
    for (int peer = laneId(); peer < step_.ranks(); peer += kLanes) {
      if (!readsFrom(peer)) continue;
      readPeers = true;
      if (hasStoppedWaiting(step_, peer)) channel_.loseRowsOf(peer);
    }
    if (ballot(readPeers) == 0) return;
    uint32_t& done = step_.rankState().readersDone;
    if (fromLane(laneId() == 0 ? atomicAdd(&done, 1U) : 0, 0) != gridDim.x - 1) return;
    if (laneId() == 0) done = 0;
    for (int peer = laneId(); peer < step_.ranks(); peer += kLanes) {
      if (readsFrom(peer)) channel_.postHeader(peer, kFieldFinished, 0);
    }
  }

  // Our stream may not go on to overwrite the rows before every reader has finished.
  __device__ __forceinline__ void awaitReaders() const {
    awaitFinished(channel_, [&](int peer) { return peer != step_.rank() && channel_.canReadInPlace(peer); });
  }

  const StepContext& step_;
  const CombineChannel& channel_;
  const CombineCall& call_;
  const CombineRows& rows_;
  const Tables& tables_;
  bool hasPushed_;
};

}  // namespace epccl::gpu
