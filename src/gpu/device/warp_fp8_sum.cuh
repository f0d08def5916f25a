// As warp_sum.cuh, for sums that travel as FP8. Such a sum is a tile's scales, and `codesOffset` behind them
// its codes.
#pragma once

#include "gpu/device/fp8.cuh"
#include "gpu/device/warp_sum.cuh"

namespace epccl::gpu {

// The bytes of a tile that one warp adds, from a multiple of kPieceBytes on.
struct Fp8Part {
  static constexpr int kGroupLanes = kGroupBytes / (kPieceRounds * kVectorBytes);

  uint32_t start;
  uint32_t end;
  uint32_t codesOffset;

  // A lane's vectors of the piece at `start` are all under one scale.
  __device__ uint32_t offsetOf(int round) const {
    return start + laneId() / kGroupLanes * kGroupBytes +
           (round * kGroupLanes + laneId() % kGroupLanes) * kVectorBytes;
  }
  __device__ uint32_t scaleAt(uint32_t offset) const {
    return offset / kGroupBytes * uint32_t{sizeof(float)};
  }
  __device__ uint32_t codesAt(uint32_t offset) const { return codesOffset + offset / kQuantizeInputBytes; }
};

// Each of the `lanes`, of which there is at least one, gives a tile of a row. `to` takes their quantised sum.
template <class Row>
__device__ __noinline__ void sumRowsToFp8(uint32_t lanes, const std::byte* from, float weight, std::byte* to,
                                          Fp8Part part) {
  static_assert(kPieceRounds == 2);
#pragma unroll 1
  for (; part.start < part.end; part.start += kPieceBytes) {
    // The last vector, which stands in for those beyond it, is in the same group as any that are stored.
    PieceSum<Row, kPieceRounds, 8> sum(from, weight, part.end,
                                       [&](int round) { return part.offsetOf(round); });
    sum.add(lanes);
    const uint4 vectors[kPieceRounds] = {sum.rounded(0), sum.rounded(1)};
    const float largest = reduce(largestOfPair<Row>(vectors[0], vectors[1]), Larger{}, Fp8Part::kGroupLanes);
    const Fp8Scale scale = fp8Scale(largest, epcclScaleFloat32);
#pragma unroll
    for (int round = 0; round < kPieceRounds; ++round) {
      const uint32_t offset = part.offsetOf(round);
      if (offset < part.end)
        *reinterpret_cast<uint2*>(to + part.codesAt(offset)) =
            toFp8(Row::unpack(vectors[round]), scale.multiplier);
    }
    if (laneId() % Fp8Part::kGroupLanes == 0 && part.offsetOf(0) < part.end)
      *reinterpret_cast<float*>(to + part.scaleAt(part.offsetOf(0))) = sumScale(scale, largest);
  }
}

// Up to kTerms of the `lanes`, as in PieceSum.
template <int kTerms, class Row>
__device__ __forceinline__ void addFp8Batch(uint32_t lanes, const std::byte* from, const Fp8Part& part,
                                            Accumulator<Row, kPieceRounds>& sum) {
  const int lane = lastLane(lanes);
  const std::byte* theirs = fromLane(from, lane);
  const auto offsetOf = [&](int round) { return min(part.offsetOf(round), part.end - kVectorBytes); };
  const float scale = *reinterpret_cast<const float*>(theirs + part.scaleAt(offsetOf(0)));
  uint2 codes[kPieceRounds];
#pragma unroll
  for (int round = 0; round < kPieceRounds; ++round)
    codes[round] = *reinterpret_cast<const uint2*>(theirs + part.codesAt(offsetOf(round)));
  if constexpr (kTerms > 1) {
    if (lanes != 1U << lane) addFp8Batch<kTerms - 1>(lanes ^ 1U << lane, from, part, sum);
  }
#pragma unroll
  for (int round = 0; round < kPieceRounds; ++round) sum.add(round, scale, fromFp8<Row>(codes[round]));
}

// Each of the `lanes`, of which there is at least one, gives a quantised sum. `to` is a tile of a row.
template <class Row>
__device__ __noinline__ void sumRowsFromFp8(uint32_t lanes, const std::byte* from, std::byte* to,
                                            Fp8Part part) {
  constexpr int kBatch = 8;
#pragma unroll 1
  for (; part.start < part.end; part.start += kPieceBytes) {
    Accumulator<Row, kPieceRounds> sum;
    forEachBatch<kBatch>(lanes, [&](uint32_t batch) { addFp8Batch<kBatch>(batch, from, part, sum); });
#pragma unroll
    for (int round = 0; round < kPieceRounds; ++round) {
      if (part.offsetOf(round) < part.end)
        storeVector(to + part.offsetOf(round), sum.rounded(round), plainPolicy());
    }
  }
}

}  // namespace epccl::gpu
