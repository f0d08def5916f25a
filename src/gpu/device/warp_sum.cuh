// One warp adds rows from global memory to global memory, through its registers.
#pragma once

#include "gpu/device/floats.cuh"

namespace epccl::gpu {

inline constexpr int kPieceRounds = 2;
inline constexpr uint32_t kPieceBytes = kPieceRounds * kLanes * kVectorBytes;

// The whole warp calls `visit(batch)` with up to kBatch of the `lanes` at a time, in order.
template <int kBatch, class Visit>
__device__ __forceinline__ void forEachBatch(uint32_t lanes, Visit visit) {
  const int batch = __popc(lanes & lanesBelow()) / kBatch;
#pragma unroll 1
  for (uint32_t left = lanes, turn = 0; left != 0; ++turn) {
    const uint32_t now = left & ballot(batch == static_cast<int>(turn));
    visit(now);
    left ^= now;
  }
}

// The sum of one piece of the rows that lanes point to, with up to kBatch terms in flight.
template <class Row, int kRounds, int kBatch>
class PieceSum {
 public:
  // A vector beyond the rows' `bytes` repeats their last one, so that no load needs a predicate.
  __device__ __forceinline__ PieceSum(const std::byte* from, float weight, uint32_t start, uint32_t bytes)
      : PieceSum(from, weight, bytes,
                 [=](int round) { return start + (round * kLanes + laneId()) * kVectorBytes; }) {}

  // The same for vectors that lie at `offsetOf(round)`.
  template <class OffsetOf>
  __device__ __forceinline__ PieceSum(const std::byte* from, float weight, uint32_t bytes, OffsetOf offsetOf)
      : from_(from), weight_(weight) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      offsets_[round] = min(offsetOf(round), bytes - kVectorBytes);
  }

  __device__ __forceinline__ void add(uint32_t lanes) {
    forEachBatch<kBatch>(lanes, [&](uint32_t batch) { addBatch<kBatch>(batch); });
  }

  __device__ __forceinline__ uint4 rounded(int round) const { return sum_.rounded(round); }

  __device__ __forceinline__ void store(std::byte* to) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      storeVector(to + offsets_[round], rounded(round), plainPolicy());
  }

 private:
  // Up to kTerms lanes. Loads go out on the way down and are added on the way up, which is in lane order,
  // and no instruction runs for a term that is not there.
  template <int kTerms>
  __device__ __forceinline__ void addBatch(uint32_t lanes) {
    const int lane = lastLane(lanes);
    uint4 vectors[kRounds];
    const std::byte* from = fromLane(from_, lane);
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      vectors[round] = loadVector(from + offsets_[round], rowPolicy());
    if constexpr (kTerms > 1) {
      if (lanes != 1U << lane) addBatch<kTerms - 1>(lanes ^ 1U << lane);
    }
    sum_.add(fromLane(weight_, lane), vectors);
  }

  const std::byte* from_;
  float weight_;
  uint32_t offsets_[kRounds];
  Accumulator<Row, kRounds> sum_;
};

// Each of the `lanes`, of which there is at least one, gives a term. It is not inlined, so that both parts
// of a combine run one copy.
template <class Row>
__device__ __noinline__ void sumRows(uint32_t lanes, const std::byte* from, float weight, std::byte* to,
                                     uint32_t bytes) {
#pragma unroll 1
  for (uint32_t start = 0; start < bytes; start += kPieceBytes) {
    PieceSum<Row, kPieceRounds, 8> sum(from, weight, start, bytes);
    sum.add(lanes);
    sum.store(to);
  }
}

}  // namespace epccl::gpu
