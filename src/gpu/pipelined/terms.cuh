// A sum in the pipeline: producers queue its terms as consecutive jobs, and the consumers add them in
// registers.
#pragma once

#include "gpu/device/fp8.cuh"
#include "gpu/pipelined/pipeline.cuh"

namespace epccl::gpu {

// What the jobs of a sum have in common. `zeros` stands in if it has no term.
__device__ __forceinline__ Job blankJob(uint8_t flags, uint32_t bytes, const std::byte* zeros,
                                        std::byte* to) {
  Job job{};
  job.flags = flags;
  job.bytes = bytes;
  job.from = zeros;
  job.to = to;
  return job;
}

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

  // A term that lies in a ring has `ringBytes`, which differ from the tile's if sums are quantised.
  __device__ explicit Terms(uint32_t ringBytes) : ringBytes_(ringBytes) {}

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
    Pipeline::Place place = pipeline.reserve(left);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (lanes_[round] == 0) continue;
      const Term& term = terms_[round];
      Job job = blank;
      job.from = term.from;
      job.weight = term.weight;
      job.credit = term.credit;
      job.item = term.item;
      if (term.credit.exists()) {
        job.flags |= kJobCredits;
        job.bytes = ringBytes_;
      }
      left -= __popc(lanes_[round]);
      if (left == 0 && laneId() == lastLane(lanes_[round])) job.flags |= lastFlags;
      pipeline.push(place, lanes_[round], job);
      place.index += __popc(lanes_[round]);
    }
  }

  // The same for a sum that goes to a ring, and is then announced.
  __device__ __forceinline__ void pushForRing(const Pipeline& pipeline, Job blank, PendingSignal commit) {
    blank.commit = pipeline.reserveCommit(commit, 0);
    push(pipeline, blank, kJobLast | kJobCommits);
  }

 private:
  Term terms_[kRounds] = {};
  uint32_t lanes_[kRounds] = {};
  uint32_t ringBytes_;
};

// All consumers.
template <class Row>
__device__ __forceinline__ void addTerms(const Pipeline& pipeline, Team team) {
  Accumulator<Row, kThreadVectors> sum;
  bool isFirst = true;
  pipeline.serve([&](const Job& job, const std::byte* stage) {
    Vectors vectors = pipeline.load(team, job, stage);
    const bool isLast = (job.flags & kJobLast) != 0;
    // A rank-major row is its own sum.
    if (!(isFirst && isLast && job.weight == 1.0F)) {
      sum.add(job.weight, vectors.of);
      isFirst = isLast;
      if (!isLast) return;
#pragma unroll
      for (int round = 0; round < kThreadVectors; ++round) vectors.of[round] = sum.rounded(round);
      sum.clear();
    }
    pipeline.store(team, job, vectors);
  });
}

// The same where sums are quantised. What lies in a ring is then a tile's scales, and `codesOffset` behind
// them its FP8. A thread's vectors are all under one scale.
template <class Row>
__device__ __forceinline__ void addFp8Terms(const Pipeline& pipeline, uint32_t codesOffset) {
  const uint32_t thread = pipeline.consumers().thread;
  const uint32_t group = thread / kGroupThreads;
  const auto offsetOf = [&](int round) { return groupedOffset(thread, round); };
  const auto codesOf = [&](int round) { return codesOffset + offsetOf(round) / kQuantizeInputBytes; };
  Accumulator<Row, kThreadVectors> sum;
  bool isFirst = true;
  pipeline.serve([&](Job job, const std::byte* stage) {
    const bool isLast = (job.flags & kJobLast) != 0;
    const bool isQuantized = (job.flags & kJobCredits) != 0;
    const bool isOwnSum = isFirst && isLast && !isQuantized && job.weight == 1.0F;
    Vectors vectors;
    if (isQuantized) {
      job.bytes = (job.bytes - codesOffset) * kQuantizeInputBytes;
      const float scale =
          group * kGroupBytes < job.bytes ? reinterpret_cast<const float*>(stage)[group] : 0.0F;
#pragma unroll
      for (int round = 0; round < kThreadVectors; ++round) {
        const uint2 codes =
            offsetOf(round) < job.bytes ? *reinterpret_cast<const uint2*>(stage + codesOf(round)) : uint2{};
        sum.add(round, scale, fromFp8<Row>(codes));
      }
    } else {
#pragma unroll
      for (int round = 0; round < kThreadVectors; ++round)
        vectors.of[round] = pipeline.vectorAt(job, stage, offsetOf(round));
      if (!isOwnSum) sum.add(job.weight, vectors.of);
    }
    isFirst = isLast;
    if (!isLast) return;
    if (!isOwnSum) {
#pragma unroll
      for (int round = 0; round < kThreadVectors; ++round) vectors.of[round] = sum.rounded(round);
      sum.clear();
    }
    if ((job.flags & kJobReads) != 0) return pipeline.store(job, vectors, offsetOf);
    float largest = 0.0F;
    const Fp8Scale scale = quantizeToFp8<Row, kThreadVectors>(
        epcclScaleFloat32, [&](int round) { return vectors.of[round]; },
        [&](float own) { return largest = largestOfGroup(own); },
        [&](int round, uint2 codes) {
          if (offsetOf(round) < job.bytes) *reinterpret_cast<uint2*>(job.to + codesOf(round)) = codes;
        });
    if (thread % kGroupThreads == 0 && group * kGroupBytes < job.bytes)
      reinterpret_cast<float*>(job.to)[group] = sumScale(scale, largest);
  });
}

}  // namespace epccl::gpu
