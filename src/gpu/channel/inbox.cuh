// The channel for pushed rows: a source stores them straight into its share of a peer's inbox, where they
// are their own signal (protocol/inbox.h).
#pragma once

#include "gpu/channel/wire.cuh"
#include "gpu/device/vectors.cuh"

namespace epccl::gpu {

static_assert(kStripLanes == kLanes && kPacketBytes == kVectorBytes);

// What a lane holds of kRounds consecutive rounds of a strip.
template <int kRounds = kStripRounds>
struct Strip {
  uint4 of[kRounds];
};

// Where those lie in a row.
struct StripPlace {
  uint32_t strip;
  uint32_t firstRound = 0;

  __device__ uint32_t offsetOf(int round) const {
    return strip * kStripBytes + (firstRound + round) * kRoundBytes + laneId() * kPacketBytes;
  }
};

// From a row of `bytes`. A vector beyond it repeats its last one, so that no load needs a predicate.
__device__ __forceinline__ Strip<> loadStrip(const std::byte* row, uint32_t bytes, StripPlace place) {
  Strip<> strip;
#pragma unroll
  for (int round = 0; round < kStripRounds; ++round)
    strip.of[round] = loadVector(row + min(place.offsetOf(round), bytes - kVectorBytes), rowPolicy());
  return strip;
}

// The same as it travels.
template <int kRounds = kStripRounds>
struct TaggedStrip {
  uint4 packets[kRounds];
  uint2 word;  // the upper 16 bits of each round's vector, and the tag

  __device__ __forceinline__ bool hasCome(uint32_t tag) const {
    uint32_t difference = word.y ^ tag;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) difference |= packets[round].w ^ tag;
    return hasTag(difference, 0);
  }
};

// The lower half of one word, under the upper half of another.
__device__ __forceinline__ uint32_t halves(uint32_t lower, uint32_t upper) {
  return (lower & ~kTagMask) | (upper & kTagMask);
}

__device__ __forceinline__ TaggedStrip<> tagged(const Strip<>& strip, uint32_t tag) {
  TaggedStrip<> result;
  result.word = make_uint2(halves(strip.of[0].w >> 16, strip.of[1].w), halves(strip.of[2].w >> 16, tag));
#pragma unroll
  for (int round = 0; round < kStripRounds; ++round) {
    result.packets[round] = strip.of[round];
    result.packets[round].w = halves(strip.of[round].w, tag);
  }
  return result;
}

// One cell of some rank's inbox.
class InboxCell {
 public:
  // From the start of the inbox.
  struct Offsets {
    uint32_t packets;
    uint32_t words;
  };

  // Where we push to `peer`, and where `source` pushes to us.
  __device__ static InboxCell at(const StepContext& step, const InboxCells& cells, int peer, uint32_t cell) {
    return {step, cells, step.workspaceOf(peer), step.rank(), cell};
  }
  __device__ static InboxCell from(const StepContext& step, const InboxCells& cells, int source,
                                   uint32_t cell) {
    return {step, cells, step.own(), source, cell};
  }

  __device__ Offsets offsets() const { return offsets_; }

  // The whole warp.
  __device__ __forceinline__ void push(int peer, StripPlace place, const TaggedStrip<>& strip) const {
    std::byte* packets = inbox_ + (offsets_.packets + place.offsetOf(0));
#pragma unroll
    for (int round = 0; round < kStripRounds; ++round)
      storePacket(packets + round * kRoundBytes, strip.packets[round],
                  place.offsetOf(round) < cells_.rowBytes);
    storeWord(wordAt(place.strip * kStripWords + laneId()), strip.word);
    const uint32_t bytes = shareOf(cells_.rowBytes, kStripBytes, place.strip) + kStripLanes * kWordBytes;
    Wire::notePush(step_, peer, bytes, wordAt(place.strip * kStripWords + kStripLanes), tag());
  }

  // A packet's `w` has 16 bits.
  __device__ void pushExtraPacket(uint32_t index, uint4 packet, bool wanted) const {
    packet.w |= tag();
    storePacket(extraPacket(index), packet, wanted);
  }
  __device__ uint4 peekExtraPacket(uint32_t index) const { return loadPacket(extraPacket(index)); }

  // The value is a word's `x`.
  __device__ void pushExtraWord(uint32_t index, uint32_t value, bool wanted = true) const {
    storeWord(extraWord(wanted ? index : 0), make_uint2(value, tag()), wanted);
  }
  __device__ uint2 peekExtraWord(uint32_t index) const { return loadWord(extraWord(index)); }

 private:
  __device__ InboxCell(const StepContext& step, const InboxCells& cells, std::byte* workspace, int source,
                       uint32_t cell)
      : step_(step), cells_(cells), inbox_(workspace + step.map().inbox.offset) {
    const uint32_t share = InboxMap::shareOf(step.number(), source);
    offsets_ = {step.map().inbox.packetsOf(share) + cell * cells.packetBytes,
                step.map().inbox.wordsOf(share) + cell * cells.wordBytes};
  }

  __device__ uint32_t tag() const { return tagOf(step_.number()); }
  __device__ std::byte* wordAt(uint32_t index) const {
    return inbox_ + (offsets_.words + index * kWordBytes);
  }
  __device__ std::byte* extraWord(uint32_t index) const {
    return wordAt(cells_.strips * kStripWords + index);
  }
  __device__ std::byte* extraPacket(uint32_t index) const {
    return inbox_ + (offsets_.packets + cells_.rowBytes + index * kPacketBytes);
  }

  const StepContext& step_;
  const InboxCells& cells_;
  std::byte* inbox_;
  Offsets offsets_;
};

// Reads one place of any cell of our inbox. A packet beyond the row repeats its last one, so that no load
// needs a predicate.
template <int kRounds = kStripRounds>
class StripReader {
 public:
  __device__ StripReader(const StepContext& step, const InboxCells& cells, StripPlace place)
      : step_(step), firstRound_(kRounds == kStripRounds ? 0 : place.firstRound) {
    const std::byte* inbox = step.own() + step.map().inbox.offset;
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      packets_[round] = inbox + min(place.offsetOf(round), cells.rowBytes - kPacketBytes);
    word_ = inbox + (place.strip * kStripWords + laneId()) * kWordBytes;
  }

  __device__ __forceinline__ TaggedStrip<kRounds> peek(InboxCell::Offsets cell) const {
    TaggedStrip<kRounds> strip;
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      strip.packets[round] = loadPacket(packets_[round] + cell.packets);
    strip.word = loadWord(word_ + cell.words);
    if (!Wire::isPushDue(word_ + cell.words + (kStripLanes - laneId()) * kWordBytes, tagOf(step_.number())))
      strip.word.y = 0;
    return strip;
  }

  __device__ __forceinline__ Strip<kRounds> untagged(const TaggedStrip<kRounds>& from) const {
    Strip<kRounds> strip;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const uint32_t which = firstRound_ + round;
      const uint32_t displaced = (which == 2 ? from.word.y : from.word.x) << (which == 1 ? 0 : 16);
      strip.of[round] = from.packets[round];
      strip.of[round].w = halves(from.packets[round].w, displaced);
    }
    return strip;
  }

 private:
  const StepContext& step_;
  uint32_t firstRound_;
  const std::byte* packets_[kRounds];
  const std::byte* word_;
};

}  // namespace epccl::gpu
