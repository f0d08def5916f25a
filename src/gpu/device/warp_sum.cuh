// One warp adds rows from global memory to global memory, through its registers.
#pragma once

#include "gpu/device/floats.cuh"

namespace epccl::gpu {

inline constexpr int kPieceRounds = 2;
inline constexpr uint32_t kPieceBytes = kPieceRounds * kLanes * kVectorBytes;

// The sum of one piece of the rows that lanes point to.
template <class Row>
class PieceSum {
 public:
  static constexpr int kBatch = 8;  // terms in flight

  // A vector beyond the rows' `bytes` repeats their last one, so that no load needs a predicate.
  __device__ __forceinline__ PieceSum(const std::byte* from, float weight, uint32_t start, uint32_t bytes)
      : from_(from), weight_(weight) {
#pragma unroll
    for (int round = 0; round < kPieceRounds; ++round)
      offsets_[round] = min(start + (round * kLanes + laneId()) * kVectorBytes, bytes - kVectorBytes);
  }

  // Up to kTerms lanes. Loads go out on the way down and are added on the way up, which is in lane order,
  // and no instruction runs for a term that is not there.
  template <int kTerms = kBatch>
  __device__ __forceinline__ void add(uint32_t lanes) {
    const int lane = lastLane(lanes);
    const std::byte* from = fromLane(from_, lane);
    uint4 vectors[kPieceRounds];
#pragma unroll
    for (int round = 0; round < kPieceRounds; ++round)
      vectors[round] = loadVector(from + offsets_[round], rowPolicy());
    if constexpr (kTerms > 1) {
      if (lanes != 1U << lane) add<kTerms - 1>(lanes ^ 1U << lane);
    }
    sum_.add(fromLane(weight_, lane), vectors);
  }

  __device__ __forceinline__ void store(std::byte* to) const {
#pragma unroll
    for (int round = 0; round < kPieceRounds; ++round)
      storeVector(to + offsets_[round], sum_.rounded(round), plainPolicy());
  }

 private:
  const std::byte* from_;
  float weight_;
  uint32_t offsets_[kPieceRounds];
  Accumulator<Row, kPieceRounds> sum_;
};

// Each of the `lanes`, of which there is at least one, gives a term. It is not inlined, so that both parts
// of a combine run one copy.
template <class Row>
__device__ __noinline__ void sumRows(uint32_t lanes, const std::byte* from, float weight, std::byte* to,
                                     uint32_t bytes) {
  const int batch = __popc(lanes & lanesBelow()) / PieceSum<Row>::kBatch;
#pragma unroll 1
  for (uint32_t start = 0; start < bytes; start += kPieceBytes) {
    PieceSum<Row> sum(from, weight, start, bytes);
#pragma unroll 1
    for (uint32_t left = lanes, turn = 0; left != 0; ++turn) {
      const uint32_t now = left & ballot(batch == static_cast<int>(turn));
      sum.add(now);
      left ^= now;
    }
    sum.store(to);
  }
}

}  // namespace epccl::gpu
