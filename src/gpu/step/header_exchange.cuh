// The exchange of headers with which every call begins (protocol/header.h).
#pragma once

#include "gpu/step/membership.cuh"

namespace epccl::gpu {

struct ReaderFields {
  uint32_t count;
  uint64_t wide;           // kFieldLow and kFieldHigh
  uint32_t items = 0;      // of the stream to a rank on another node
  uint32_t lastBytes = 0;  // of its last record; 0: all
};

// A team of one block. `fieldsFor(peer)` gives the ReaderFields. The caller posts the `counts`.
template <class FieldsFor>
__device__ __forceinline__ void sendHeaders(const Block& block, uint32_t counts, FieldsFor fieldsFor,
                                            Team team = Team::lastWarps()) {
  if (block.spansNodes()) Links(block).describeCall(counts);
#pragma unroll 1
  for (uint32_t index = team.thread; index < block.byRanks().value() * kHeaderStride; index += team.threads) {
    const int peer = index / kHeaderStride;
    const int field = index % kHeaderStride;
    if (field >= kHeaderFields && !block.isRemote(peer)) continue;
    uint32_t value = 0;
    if (field < kAgreedFields) {
      value = block.state().fields[field];
    } else {
      const ReaderFields own = fieldsFor(peer);
      value = field == kFieldCount ? own.count
                                   : static_cast<uint32_t>(own.wide >> (field == kFieldHigh ? 32 : 0));
      if (block.spansNodes() && field == kLinkItems) value = own.items;
      if (block.spansNodes() && field == kLinkLastBytes)
        value = own.lastBytes != 0 ? own.lastBytes : block.call().tiling.recordBytes;
    }
    block.post(peer, block.map().header(block.step(), block.boxAt(peer), field), value);
  }
}

// The reader warps of a block, which receive headers and counts together.
struct Readers {
  int warp;
  int warps;

  __device__ uint32_t thread() const { return warp * kLanes + laneId(); }
  __device__ uint32_t threads() const { return warps * kLanes; }
  __device__ void sync() const {
    __syncwarp();
    syncGroup(kReadersBarrier, warps * kLanes);
  }
  // In a relayed call the first readers go on as relays, and the rest as readers.
  __device__ int relays(const Block& block) const { return block.isRelayed() ? kRelayWarps : 0; }
  __device__ bool isRelay(const Block& block) const { return warp < relays(block); }
  __device__ Worker worker(const Block& block) const {
    return isRelay(block) ? Worker::of(warp, kRelayWarps)
                          : Worker::of(warp - relays(block), warps - relays(block));
  }
  // Every reader gets the same answer.
  __device__ bool mayGoOn(const Block& block) const {
    __syncwarp();
    return !anyInGroup(kReadersBarrier, warps * kLanes, block.gaveUp());
  }
};

struct WordAddress {
  uint32_t peer;
  uint32_t offset;  // 0: there is no such word
};

// For all that an absent peer would have sent, its verdict stands in, whose value is 0.
__device__ __forceinline__ WordAddress wordFrom(const Block& block, uint32_t peer, uint32_t offset) {
  const bool isAbsent = offset != 0 && peer < block.byRanks().value() && RollCall::isAbsent(block, peer);
  return {peer, isAbsent ? RollCall::verdictOn(block, peer) : offset};
}

// Waits for `count` words, several loads at a time, and gives each to `take(index, value)`.
template <class AddressOf, class Take>
__device__ __forceinline__ bool gather(const Block& block, Readers readers, uint32_t count,
                                       AddressOf addressOf, Take take) {
  constexpr int kBatch = 3;
#pragma unroll 1
  for (uint32_t start = readers.warp * kLanes; start < count; start += kBatch * readers.threads()) {
    const uint32_t first = start + laneId();
    WordAddress addresses[kBatch];
    uint64_t words[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      addresses[i] = addressOf(first + i * readers.threads());
      if (first + i * readers.threads() >= count) addresses[i].offset = 0;
      words[i] = signalWord(block.step(), 0);
    }
    for (Patience patience;;) {
      int missing = -1;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (addresses[i].offset != 0) words[i] = block.peek(addresses[i].offset);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        missing = stepOf(words[i]) != block.step() ? addresses[i].peer : missing;
      const uint32_t late = ballot(missing >= 0);
      if (late == 0) break;
      if (patience.runsOut(block, late, missing)) return false;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (addresses[i].offset != 0) take(first + i * readers.threads(), valueOf(words[i]));
    }
  }
  return true;
}

// The readers of each block check every peer's header, and give the rest of it to `take(peer, field, value)`.
template <class Take>
__device__ __forceinline__ bool receiveHeaders(const Block& block, Readers readers, uint32_t counts,
                                               Take take) {
  if (readers.warp != 0) {
    if (block.spansNodes())
      Links::forwardHeaders(block, Worker::of(readers.warp - 1, readers.warps - 1), counts);
  } else if ((block.call().waitNanoseconds != nullptr || block.masks()) && blockIdx.x == 0) {
    if (!RollCall::take(block, counts)) return false;
  }
  if (!RollCall::awaitVerdicts(block)) return false;
  static_assert(kLanes % kHeaderStride == 0, "a lane reads the same field of every header");
  const int field = laneId() % kHeaderStride;
  // Only the block that sent a fresh routing's header knows the hash of its placement.
  const bool checks = field < (blockIdx.x == 0 ? kAgreedFields : kFieldPlacement);
  const uint32_t ours = checks ? block.state().fields[field] : 0;
  uint32_t difference = ~0U;  // field << 16 | peer; the first field explains the later ones
  uint32_t theirs = 0;
  const auto addressOf = [&](uint32_t index) {
    const uint32_t peer = index / kHeaderStride;
    return wordFrom(block, peer, field < kHeaderFields ? block.map().header(block.step(), peer, field) : 0);
  };
  const auto check = [&](uint32_t index, uint32_t value) {
    if (field >= kAgreedFields) take(index / kHeaderStride, field, value);
    if (checks && value != ours && difference == ~0U && !RollCall::isAbsent(block, index / kHeaderStride)) {
      difference = field << 16 | index / kHeaderStride;
      theirs = value;
    }
  };
  if (!gather(block, readers, block.ranks() * kHeaderStride, addressOf, check)) return false;
  const uint32_t first = __reduce_min_sync(kAllLanes, difference);
  if (first == ~0U) return true;
  if (difference == first) {
    block.fail(FaultKind::kMismatch, first & 0xffff, field,
               static_cast<int64_t>(uint64_t{ours} << 32 | theirs));
  }
  return false;
}

// Stores kFieldLow or kFieldHigh into its half of `wide`.
__device__ __forceinline__ void takeWideField(void* wide, int field, uint32_t value) {
  memcpy(static_cast<std::byte*>(wide) + (field - kFieldLow) * sizeof value, &value, sizeof value);
}

}  // namespace epccl::gpu
