// A sum in the pipeline: loaders queue its terms as consecutive jobs, and the movers add them in registers.
#pragma once

#include "gpu/pipelined/pipeline.cuh"

namespace epccl::gpu {

// Each lane holds at most one term in each round, and they are added in the order of rounds, then lanes.
class Terms {
 public:
  struct Term {
    const std::byte* from;
    float weight = 1.0F;
    SignalAddress credit = {SignalAddress::kNobody};  // if it lies in a ring
    uint32_t item = 0;
  };
  static constexpr int kRounds = 1 + kSlotRounds;
  static_assert(kMaxGroupRanks <= kRounds * kLanes);

  // The whole warp.
  __device__ __forceinline__ void add(int round, bool counts, Term term) {
    lanes_[round] = ballot(counts);
    terms_[round] = term;
  }

  // An empty sum is what `blank` points to. The last term takes `lastFlags`.
  __device__ __forceinline__ void push(const Pipeline& pipeline, Job blank, uint8_t lastFlags) {
    if ((lanes_[0] | lanes_[1] | lanes_[2]) == 0) {
      lanes_[1] = 1;
      terms_[1] = {blank.from};
    }
    uint32_t left = __popc(lanes_[0]) + __popc(lanes_[1]) + __popc(lanes_[2]);
    uint32_t place = pipeline.reserve(left);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (lanes_[round] == 0) continue;
      const Term& term = terms_[round];
      Job job = blank;
      job.from = term.from;
      job.weight = term.weight;
      job.credit = term.credit;
      job.item = term.item;
      if (term.credit.exists()) job.flags |= kJobCredits;
      left -= __popc(lanes_[round]);
      if (left == 0 && laneId() == lastLane(lanes_[round])) job.flags |= lastFlags;
      pipeline.push(place, lanes_[round], job);
      place += __popc(lanes_[round]);
    }
  }

 private:
  Term terms_[kRounds] = {};
  uint32_t lanes_[kRounds] = {};
};

// All movers.
template <class Row>
__device__ __forceinline__ void addTerms(const Pipeline& pipeline) {
  Row sums[kTileRounds];
  const auto restart = [&] {
#pragma unroll
    for (int i = 0; i < kTileRounds * Row::kCount; ++i) sums[i / Row::kCount].values[i % Row::kCount] = -0.0F;
  };
  restart();
  bool isFirst = true;
  pipeline.serve([&](const Job& job, const std::byte* stage) {
    Vectors vectors = pipeline.load(job, stage);
    const bool isLast = (job.flags & kJobLast) != 0;
    // A rank-major row is its own sum.
    if (!(isFirst && isLast && job.weight == 1.0F)) {
#pragma unroll
      for (int round = 0; round < kTileRounds; ++round) {
        const Row term = Row::unpack(vectors.of[round]);
        float* sum = sums[round].values;
#pragma unroll
        for (int i = 0; i < Row::kCount; ++i) sum[i] = __fmaf_rn(job.weight, term.values[i], sum[i]);
      }
      isFirst = isLast;
      if (!isLast) return;
#pragma unroll
      for (int round = 0; round < kTileRounds; ++round) vectors.of[round] = sums[round].pack();
      restart();
    }
    pipeline.store(job, vectors);
  });
}

}  // namespace epccl::gpu
