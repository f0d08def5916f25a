// One warp adds a token's rows from all its experts, and rounds as a staged combine does: first each rank's
// sum, and then the sum of those.
#pragma once

#include "gpu/device/warp_sum.cuh"

namespace epccl::gpu {

// Lane i holds the term that is added i-th.
struct OrderedTerms {
  const std::byte* from;
  float weight;
  int count;          // at least 1
  uint32_t lastOnes;  // the lanes whose term ends a rank's sum

  // From the terms of the lanes that have one. Those with the same `turn` make one sum, in the order of
  // lanes, and the sums are added in the order of their turns.
  __device__ __forceinline__ static OrderedTerms of(bool hasTerm, const std::byte* from, float weight,
                                                    int turn) {
    const uint32_t lanes = ballot(hasTerm);
    const int key = turn * kLanes + laneId();
    int place = 0;
    forEachLane(lanes, [&](int lane) { place += fromLane(key, lane) < key ? 1 : 0; });
    int holder = 0;
    forEachLane(lanes, [&](int lane) { holder = fromLane(place, lane) == laneId() ? lane : holder; });
    const int count = __popc(lanes);
    const int ownTurn = fromLane(turn, holder);
    const bool isLast = fromLane(ownTurn, (laneId() + 1) % kLanes) != ownTurn || laneId() == count - 1;
    return {fromLane(from, holder), fromLane(weight, holder), count, ballot(isLast)};
  }
};

template <class Row>
__device__ __forceinline__ void sumOfSums(const OrderedTerms& terms, std::byte* to, uint32_t bytes) {
  constexpr int kBatch = 8;  // terms in flight
#pragma unroll 1
  for (uint32_t start = 0; start < bytes; start += kPieceBytes) {
    // A vector beyond the rows' `bytes` repeats their last one, so that no load needs a predicate.
    const auto offsetOf = [&](int round) {
      return min(start + (round * kLanes + laneId()) * kVectorBytes, bytes - kVectorBytes);
    };
    Accumulator<Row, kPieceRounds> total;
    Accumulator<Row, kPieceRounds> ranksSum;
#pragma unroll 1
    for (int first = 0; first < terms.count; first += kBatch) {
      uint4 vectors[kBatch][kPieceRounds] = {};
#pragma unroll
      for (int term = 0; term < kBatch; ++term) {
        if (first + term >= terms.count) break;
        const std::byte* from = fromLane(terms.from, first + term);
#pragma unroll
        for (int round = 0; round < kPieceRounds; ++round)
          vectors[term][round] = loadVector(from + offsetOf(round), rowPolicy());
      }
#pragma unroll
      for (int term = 0; term < kBatch; ++term) {
        if (first + term >= terms.count) break;
        ranksSum.add(fromLane(terms.weight, first + term), vectors[term]);
        if ((terms.lastOnes >> (first + term) & 1) == 0) continue;
#pragma unroll
        for (int round = 0; round < kPieceRounds; ++round) vectors[term][round] = ranksSum.rounded(round);
        total.add(1.0F, vectors[term]);
        ranksSum.clear();
      }
    }
#pragma unroll
    for (int round = 0; round < kPieceRounds; ++round)
      storeVector(to + offsetOf(round), total.rounded(round), plainPolicy());
  }
}

}  // namespace epccl::gpu
