// Combine at the tokens: one warp adds up what the ranks have pushed for a part of a token.
#pragma once

#include "gpu/device/floats.cuh"
#include "gpu/push/turns.cuh"

namespace epccl::gpu {

// A rank's terms make a group, which is added up and rounded before it joins the others. Only a rank that has
// pushed its rows as they are has more than one term, or a weight.
struct alignas(16) TokenTerm {
  InboxCell::Offsets cell;
  float weight;
  uint16_t peer;
  uint16_t endsGroup;
};

// Whole strips take only groups of one term.
template <class Row, int kRounds>
class TokenSum {
 public:
  // `terms` lie in shared memory, in order. A rank that gives zeros has none, which shows only in a zero's
  // sign.
  __device__ TokenSum(const StepContext& step, const InboxCells& cells, StripPlace place,
                      const TokenTerm* terms, bool hasZeros)
      : step_(step), reader_(step, cells, place), terms_(terms) {
    total_.clear(hasZeros ? 0.0F : -0.0F);
  }

  // Leaves in `late` the peer that it last waited for.
  __device__ __forceinline__ Wait add(int count, int& late) {
    for (SpinTimeout timeout; added_ < count;) {
      if (addThrough<kBatch>(min(added_ + kBatch, count) - 1)) continue;
      late = terms_[added_].peer;
      if (const Wait wait = afterMiss(step_, late, timeout); wait != Wait::kGoesOn) return wait;
    }
    return Wait::kCame;
  }

  __device__ uint4 rounded(int round) const { return total_.rounded(round); }

 private:
  static constexpr int kBatch = kRounds == 1 ? 8 : 4;  // terms in flight

  // Loads go out on the way down and are added on the way up, as far as they have come.
  template <int kTerms>
  __device__ __forceinline__ bool addThrough(int last) {
    const TaggedStrip<kRounds> tagged = reader_.peek(terms_[last].cell);
    if constexpr (kTerms > 1) {
      if (last > added_ && !addThrough<kTerms - 1>(last - 1)) return false;
    }
    if (ballot(!tagged.hasCome(tagOf(step_.number()))) != 0) return false;
    ++added_;
    Strip<kRounds> strip = reader_.untagged(tagged);
    if constexpr (kRounds == 1) {
      group_.add(terms_[last].weight, strip.of);
      if (terms_[last].endsGroup == 0) return true;
      strip.of[0] = group_.rounded(0);
      group_.clear();
    }
    total_.add(1.0F, strip.of);
    return true;
  }

  const StepContext& step_;
  const StripReader<kRounds> reader_;
  const TokenTerm* terms_;
  int added_ = 0;
  Accumulator<Row, kRounds> total_;
  Accumulator<Row, 1> group_;
};

}  // namespace epccl::gpu
