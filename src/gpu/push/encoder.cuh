// Dispatch at the source: one warp turns a strip of a token's row into what it pushes, in its registers.
#pragma once

#include "gpu/channel/inbox.cuh"
#include "gpu/rows/records.cuh"

namespace epccl::gpu {

// A row's scales travel as 32-bit words, of which each strip takes its part.
struct ScaleWords {
  uint32_t total;
  uint32_t perStrip;

  static ScaleWords make(const DispatchCall& call, uint32_t total, uint32_t strips) {
    const QuantFormat format = quantFormat(call.in.quantize, call.in.scaleFormat);
    if (!format.quantizes() || format.groupElements == 0) return {total, ceilDiv(total, strips)};
    const uint32_t scales = 8 * kStripBytes / format.elementBits / format.elementsPerScale();
    return {total, scales * format.scaleBytes / kScaleWordBytes};
  }

  // Which is the strip's `nth`, or kNone.
  static constexpr uint32_t kNone = ~0U;
  __device__ uint32_t indexOf(uint32_t strip, uint32_t nth) const {
    const uint32_t index = strip * perStrip + nth;
    return nth < perStrip && index < total ? index : kNone;
  }
};

class Encoder {
 public:
  // A lane has the strip's scale word of its own number.
  struct Output {
    Strip<> strip;
    uint32_t scaleWord;
    uint32_t laterScaleWord;  // with NVFP4, the one kLanes further on
  };

  __device__ Encoder(const StepContext& step, const DispatchCall& call, const ScaleWords& scaleWords)
      : step_(step), call_(call), scaleWords_(scaleWords) {}

  __device__ __forceinline__ Output encode(uint32_t token, StripPlace place) const {
    if (microscales(step_, call_)) {
      Output output{};
      withHalves(call_.in.type, [&]<class Row>(Row) {
        call_.in.quantize == epcclQuantizeMxfp8 ? encodeMxfp8<Row>(token, place, output)
                                                : encodeNvfp4<Row>(token, place, output);
      });
      return output;
    }
    if (call_.in.quantize != epcclQuantizeNone) {
      return call_.in.type == ncclBfloat16 ? quantize<Floats<ncclBfloat16>>(token, place)
                                           : quantize<Floats<ncclFloat16>>(token, place);
    }
    return {loadStrip(rowOf(token), rowBytes(), place),
            givenScaleWord(token, scaleWords_.indexOf(place.strip, laneId()))};
  }

  // Of the scales that the caller gave.
  __device__ __forceinline__ uint32_t givenScaleWord(uint32_t token, uint32_t index) const {
    const epcclDispatchIn_t& in = call_.in;
    const int bytes = scaleBytesOf(step_, call_);
    uint32_t word = 0;
#pragma unroll
    for (int byte = 0; byte < 4; ++byte) {
      const uint32_t scale = (4 * index + byte) >> bytes / 2;
      if (index == ScaleWords::kNone || (byte & (bytes - 1)) != 0 || scale >= call_.scaleCount) continue;
      word |= loadScale(in.scales, token * in.scaleStrides[0] + scale * in.scaleStrides[1], bytes)
              << 8 * byte;
    }
    return word;
  }

 private:
  static constexpr int kGroupLanes = quantFormat(epcclQuantizeFp8Per128).groupElements / kPacketBytes;
  static constexpr int kRoundGroups = kLanes / kGroupLanes;

  __device__ const std::byte* rowOf(uint32_t token) const { return InputTile::at(call_, token, 0).data; }
  __device__ uint32_t rowBytes() const { return static_cast<uint32_t>(call_.outRowBytes); }

  // A vector of codes comes from kVectors of the input. They go through the L1, since they share their
  // sectors.
  template <int kVectors>
  __device__ __forceinline__ void load(uint32_t token, StripPlace place,
                                       uint4 (&input)[kStripRounds][kVectors]) const {
#pragma unroll
    for (int round = 0; round < kStripRounds; ++round) {
      const uint32_t offset = min(place.offsetOf(round), rowBytes() - kVectorBytes);
      const auto* vectors = reinterpret_cast<const uint4*>(rowOf(token) + kVectors * offset);
#pragma unroll
      for (int i = 0; i < kVectors; ++i) input[round][i] = vectors[i];
    }
  }

  // Two lanes hold a group, and eight a word of scales.
  template <class Row>
  __device__ __forceinline__ void encodeMxfp8(uint32_t token, StripPlace place, Output& output) const {
    constexpr int kWordLanes = 8;
    constexpr int kRoundWords = kLanes / kWordLanes;
    uint4 input[kStripRounds][2];
    load(token, place, input);
#pragma unroll
    for (int round = 0; round < kStripRounds; ++round) {
      const Microscaled<uint4> result = toMxfp8<Row>(input[round][0], input[round][1]);
      output.strip.of[round] = result.codes;
      uint32_t word = place.offsetOf(round) < rowBytes() ? result.scale << laneId() % kWordLanes / 2 * 8 : 0;
#pragma unroll
      for (int distance = 2; distance < kWordLanes; distance *= 2)
        word |= __shfl_xor_sync(kAllLanes, word, distance);
      word = fromLane(word, laneId() % kRoundWords * kWordLanes);
      if (laneId() / kRoundWords == round) output.scaleWord = word;
    }
  }

  // A lane holds two groups, and two lanes a word of scales. A round is several hundred instructions, so the
  // loop stays rolled, and moves the rounds through its registers.
  template <class Row>
  __device__ __forceinline__ void encodeNvfp4(uint32_t token, StripPlace place, Output& output) const {
    constexpr int kRoundWords = kLanes / 2;
    uint4 input[kStripRounds][4];
    load(token, place, input);
    const Nvfp4Scaler scaler(call_.in);
#pragma unroll 1
    for (int round = 0; round < kStripRounds; ++round) {
      const Microscaled<uint2> low = toNvfp4<Row>(input[0][0], input[0][1], scaler);
      const Microscaled<uint2> high = toNvfp4<Row>(input[0][2], input[0][3], scaler);
#pragma unroll
      for (int later = 1; later < kStripRounds; ++later) {
        output.strip.of[later - 1] = output.strip.of[later];
#pragma unroll
        for (int i = 0; i < 4; ++i) input[later - 1][i] = input[later][i];
      }
      output.strip.of[kStripRounds - 1] = make_uint4(low.codes.x, low.codes.y, high.codes.x, high.codes.y);
      const uint32_t scales = place.offsetOf(round) < rowBytes() ? low.scale | high.scale << 8 : 0;
      const int holder = laneId() % kRoundWords * 2;
      output.laterScaleWord = fromLane(scales, holder) | fromLane(scales, holder + 1) << 16;
      if (laneId() / kRoundWords == round) output.scaleWord = output.laterScaleWord;
    }
  }

  // Divisions are slow, so each of a group's first lanes works out the scale of one round.
  template <class Row>
  __device__ __forceinline__ Output quantize(uint32_t token, StripPlace place) const {
    uint4 input[kStripRounds][2];
    load(token, place, input);
    const int ownRound = laneId() % kGroupLanes;
    const bool perToken = quantizesPerToken(step_, call_);
    float largest = 0.0F;
#pragma unroll
    for (int round = 0; round < kStripRounds; ++round) {
      const float own = largestOfPair<Row>(input[round][0], input[round][1]);
      const float ofGroup = reduce(own, Larger{}, kGroupLanes);
      if (round == ownRound) largest = ofGroup;
    }
    if (perToken) largest = largestOfToken<Row>(InputTile::at(call_, token, 0), call_.inRowBytes);
    const Fp8Scale scale = fp8Scale(largest, call_.in.scaleFormat);

    Output output{};
#pragma unroll
    for (int round = 0; round < kStripRounds; ++round) {
      const float multiplier = fromLane(scale.multiplier, laneId() - ownRound + round);
      const uint2 low = toFp8(Row::unpack(input[round][0]), multiplier);
      const uint2 high = toFp8(Row::unpack(input[round][1]), multiplier);
      output.strip.of[round] = make_uint4(low.x, low.y, high.x, high.y);
    }
    if (call_.in.scaleFormat != epcclScalePackedUe8m0) {
      const int holder = laneId() % kRoundGroups * kGroupLanes + laneId() / kRoundGroups;
      output.scaleWord = fromLane(__float_as_uint(scale.scale), holder);
      return output;
    }
    // A round's groups make one word.
    const int group = laneId() / kGroupLanes;
    const uint32_t start =
        place.strip * kStripBytes + ownRound * kRoundBytes + group * kGroupLanes * kPacketBytes;
    const bool exists = perToken ? group == 0 : start < rowBytes();
    output.scaleWord = exists ? uint32_t{scale.exponent} << 8 * group : 0;
#pragma unroll
    for (int distance = kGroupLanes; distance < kLanes; distance *= 2)
      output.scaleWord |= __shfl_xor_sync(kAllLanes, output.scaleWord, distance);
    return output;
  }

  const StepContext& step_;
  const DispatchCall& call_;
  const ScaleWords& scaleWords_;
};

}  // namespace epccl::gpu
