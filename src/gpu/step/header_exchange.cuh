// The exchange of headers with which every call begins (protocol/header.h), over any channel.
#pragma once

#include "gpu/step/membership.cuh"

namespace epccl::gpu {

// The part of a header that differs for each reader.
struct ReaderFields {
  uint32_t count;
  uint64_t wide;           // kFieldLow and kFieldHigh
  uint32_t items = 0;      // that the link to a rank on another node will carry
  uint32_t lastBytes = 0;  // of the last of them; 0: all
};

// All threads of one block. `fieldsFor(peer)` gives the ReaderFields. The caller posts the `counts`.
template <class Channel, class FieldsFor>
__device__ __forceinline__ void sendHeaders(const Channel& channel, uint32_t counts, FieldsFor fieldsFor) {
  const Team team = Team::lastWarps();
  const StepContext& step = channel.step();
  channel.open(counts);
#pragma unroll 1
  for (uint32_t index = team.thread; index < step.byRanks().value() * kHeaderStride; index += team.threads) {
    const int peer = index / kHeaderStride;
    const int field = index % kHeaderStride;
    if (!channel.carriesField(peer, field)) continue;
    channel.postHeader(
        peer, field,
        field < kAgreedFields ? step.state().fields[field] : channel.valueOfField(fieldsFor(peer), field));
  }
}

// The warps of a block that receive headers and counts together.
struct Readers {
  int warp;
  int warps;

  __device__ uint32_t thread() const { return warp * kLanes + laneId(); }
  __device__ uint32_t threads() const { return warps * kLanes; }
  __device__ bool isLast() const { return warp == warps - 1; }
  __device__ void sync() const {
    __syncwarp();
    syncGroup(kReadersBarrier, warps * kLanes);
  }
  // Every reader gets the same answer.
  __device__ bool mayGoOn(const StepContext& step) const {
    __syncwarp();
    return !anyInGroup(kReadersBarrier, warps * kLanes, gaveUp(step));
  }
};

struct WordAddress {
  uint32_t peer;
  uint32_t offset;  // 0: there is no such word
};

// For all that an absent peer would have sent, its verdict stands in, whose value is 0.
__device__ __forceinline__ WordAddress wordFrom(const StepContext& step, uint32_t peer, uint32_t offset) {
  const bool standsIn = offset != 0 && peer < step.byRanks().value() && isAbsent(step, peer);
  return {peer, standsIn ? verdictOn(step, peer) : offset};
}

// Waits for `count` words, several loads at a time, and gives each to `take(index, value)`.
template <class Channel, class AddressOf, class Take>
__device__ __forceinline__ bool gather(const Channel& channel, Readers readers, uint32_t count,
                                       AddressOf addressOf, Take take) {
  constexpr int kBatch = 3;
  const StepContext& step = channel.step();
#pragma unroll 1
  for (uint32_t start = readers.warp * kLanes; start < count; start += kBatch * readers.threads()) {
    const uint32_t first = start + laneId();
    WordAddress addresses[kBatch];
    uint64_t words[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      addresses[i] = addressOf(first + i * readers.threads());
      if (first + i * readers.threads() >= count) addresses[i].offset = 0;
      words[i] = signalWord(step.number(), 0);
    }
    for (SpinTimeout timeout;;) {
      int missing = -1;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (addresses[i].offset != 0) words[i] = channel.peek(addresses[i].offset);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) missing = !isCurrent(step, words[i]) ? addresses[i].peer : missing;
      const uint32_t late = ballot(missing >= 0);
      if (late == 0) break;
      if (timeout.runsOut(step, late, missing)) return false;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (addresses[i].offset != 0) take(first + i * readers.threads(), valueOf(words[i]));
    }
  }
  return true;
}

// Whether this block compares a field of the headers. Only the one that sent a fresh routing's header knows
// the hash of its placement.
__device__ __forceinline__ bool checksField(int field) {
  return field < (blockIdx.x == 0 ? kAgreedFields : kFieldPlacement);
}

// The readers of each block check every peer's header, and give the rest of it to `take(peer, field, value)`.
template <class Channel, class Take>
__device__ __forceinline__ bool receiveHeaders(const Channel& channel, Readers readers, uint32_t counts,
                                               Take take) {
  const StepContext& step = channel.step();
  if (readers.warp != 0) {
    channel.forwardHeaders(Worker::of(readers.warp - 1, readers.warps - 1), counts);
  } else if ((step.call().waitNanoseconds != nullptr || masksRanks(step)) && blockIdx.x == 0) {
    if (!Membership<Channel>::decide(step, counts)) return false;
  }
  if (!awaitVerdicts(step)) return false;
  static_assert(kLanes % kHeaderStride == 0, "a lane reads the same field of every header");
  const int field = laneId() % kHeaderStride;
  const bool checks = checksField(field);
  const uint32_t ours = checks ? step.state().fields[field] : 0;
  uint32_t difference = ~0U;  // field << 16 | peer; the first field explains the later ones
  uint32_t theirs = 0;
  const auto addressOf = [&](uint32_t index) {
    const uint32_t peer = index / kHeaderStride;
    return wordFrom(step, peer, field < kHeaderFields ? step.map().header(step.number(), peer, field) : 0);
  };
  const auto check = [&](uint32_t index, uint32_t value) {
    if (field >= kAgreedFields) take(index / kHeaderStride, field, value);
    if (checks && value != ours && difference == ~0U && !isAbsent(step, index / kHeaderStride)) {
      difference = field << 16 | index / kHeaderStride;
      theirs = value;
    }
  };
  if (!gather(channel, readers, step.ranks() * kHeaderStride, addressOf, check)) return false;
  const uint32_t first = __reduce_min_sync(kAllLanes, difference);
  if (first == ~0U) return true;
  if (difference == first) failOnMismatch(step, first & 0xffff, field, ours, theirs);
  return false;
}

// Stores kFieldLow or kFieldHigh into its half of `wide`.
__device__ __forceinline__ void takeWideField(void* wide, int field, uint32_t value) {
  memcpy(static_cast<std::byte*>(wide) + (field - kFieldLow) * sizeof value, &value, sizeof value);
}

}  // namespace epccl::gpu
