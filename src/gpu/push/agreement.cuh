// The header exchange of a call that pushes, once something is out of the ordinary. It finds out whether all
// ranks have pushed alike; if not, they all stage their rows after all, and what they pushed is never read.
//
// With masking, block 0 judges who takes part, and the other blocks go by its verdicts. Two ranks may judge a
// third differently, and if only that one stages, they must still end alike. So a rank that has left somebody
// out, or that would stage, tells the others which it does. One that hears of a rank that does not stage
// knows that the ones that do are evicted already, and leaves them out too.
#pragma once

#include "gpu/channel/channel.cuh"

namespace epccl::gpu {

enum class Outcome : uint8_t { kAllPushed, kStage, kStop };

class Agreement {
 public:
  struct Params {
    SharedArray<uint32_t> standings;  // [R]
    uint32_t counts;                  // that follow each header
    Divisor byCounts;

    void place(const WorkspaceMap& map, uint32_t countsEach, SharedArena& arena) {
      counts = countsEach;
      byCounts = Divisor(max(counts, 1U));
      arena.place(standings, map.ranks);
    }
  };

  __device__ Agreement(const Channel& channel, const Params& params)
      : step_(channel.step()), channel_(channel), params_(params) {}

  // All threads, which get the same answer. The headers' last fields go to `takeField(peer, field, value)`
  // and the counts to `takeCount(place, value)`, as zeros for an absent peer.
  template <class TakeField, class TakeCount>
  __device__ __forceinline__ Outcome reach(Pushed pushed, TakeField takeField, TakeCount takeCount) const {
    for (int peer = threadIdx.x; peer < step_.ranks(); peer += kBlockThreads) params_.standings[peer] = 0;
    __syncthreads();
    if (blockIdx.x == 0 && warpId() == 0) {
      if (step_.call().waitNanoseconds != nullptr) timeArrivals(step_, params_);
      if (laneId() == 0) failIfEvicted(step_);
    }
#pragma unroll 1
    for (bool judges = masksRanks(step_) && blockIdx.x == 0;; judges = false) {
      const bool isOdd = gather(pushed, judges, takeField, takeCount);
      if (__syncthreads_or(isOdd || gaveUp(step_)) == 0) {
#pragma unroll 1
        for (int peer = threadIdx.x; judges && peer < step_.ranks(); peer += kBlockThreads)
          postToSelf(step_, verdictOn(step_, peer), 1);
        return Outcome::kAllPushed;
      }
      if (blockGaveUp(step_)) return Outcome::kStop;
      if (!judges) return conclude(step_, params_);
      if (warpId() == 0) judge(step_, params_);
      if (blockGaveUp(step_)) return Outcome::kStop;
    }
  }

  // After reach().
  __device__ bool lacks(int peer) const {
    return masksRanks(step_) && (params_.standings[peer] & kAbsent) != 0;
  }

 private:
  enum Standing : uint32_t { kAbsent = 1, kDiffers = 2, kStages = 4 };

  // Whether this thread has met anything that keeps the call from going straight on.
  template <class TakeField, class TakeCount>
  __device__ __forceinline__ bool gather(Pushed pushed, bool judges, TakeField takeField,
                                         TakeCount takeCount) const {
    const uint32_t fields = step_.ranks() * kHeaderStride;
    // No warp has both, since a wait for counts ends once a field has been seen to differ.
    const uint32_t firstCount = roundUp<uint32_t>(fields, kLanes);
    const uint32_t words = firstCount + step_.ranks() * params_.counts;
    bool isOdd = false;
#pragma unroll 1
    for (uint32_t first = (kBlockWarps - 1 - warpId()) * kLanes; first < words; first += kBlockThreads) {
      const uint32_t index = first + laneId();
      const bool isField = index < firstCount;
      const int field = index % kHeaderStride;
      const uint32_t place = isField ? 0 : index - firstCount;
      const int peer = isField ? index / kHeaderStride : place / params_.byCounts;
      const bool exists = isField ? index < fields && field < kHeaderFields : index < words;
      const uint32_t offset = isField ? step_.map().header(step_.number(), peer, field)
                                      : step_.map().count(step_.number(), peer, place % params_.byCounts);
      uint64_t word = 0;
      bool isAbsent = false;
      bool waits = exists;
      int awaited = peer;
      for (SpinTimeout timeout;;) {
        if (waits) {
          word = channel_.peek(offset);
          const Presence presence = presenceOf(peer, judges);
          awaited = presence == Presence::kUnknown ? -1 : peer;  // block 0 has yet to judge
          isAbsent = presence == Presence::kAbsent;
          // A rank that disagrees on the call may send fewer counts.
          waits = presence == Presence::kUnknown ||
                  (!isAbsent && !isCurrent(step_, word) && (isField || (standingOf(peer) & kDiffers) == 0));
        }
        const uint32_t late = ballot(waits);
        if (late == 0) break;
        if (timeout.runsOut(step_, late, awaited)) return true;
      }
      if (!exists) continue;
      const uint32_t value = isAbsent ? 0 : valueOf(word);
      uint32_t standing = isAbsent ? uint32_t{kAbsent} : 0;
      if (!isField) {
        takeCount(place, value);
      } else if (field >= kAgreedFields) {
        const bool readsInPlace = takeField(peer, field, value);
        const bool saysOtherwise =
            field == kFieldLow && (value & kPushedMask) != static_cast<uint32_t>(pushed);
        if (!isAbsent && (readsInPlace || saysOtherwise)) standing = kStages;
      } else if (!isAbsent && checksField(field) && value != step_.state().fields[field]) {
        standing = kDiffers;
      }
      if (standing == 0) continue;
      atomicOr(&params_.standings[peer], standing);
      isOdd |= judges || !isAbsent;
    }
    return isOdd;
  }

  __device__ uint32_t standingOf(int peer) const {
    return *static_cast<const volatile uint32_t*>(&params_.standings[peer]);
  }

  enum class Presence : uint8_t { kPresent, kAbsent, kUnknown };

  // A judge's kPresent holds only so far.
  __device__ __forceinline__ Presence presenceOf(int peer, bool judges) const {
    if (!masksRanks(step_)) return Presence::kPresent;
    if (!judges) {
      const uint64_t verdict = loadRelaxed(ownSignal(step_, verdictOn(step_, peer)));
      return !isCurrent(step_, verdict) ? Presence::kUnknown
             : valueOf(verdict) == 0    ? Presence::kAbsent
                                        : Presence::kPresent;
    }
    const bool isOut = loadRelaxed(maskOf(step_, peer)) != kMaskClear || (standingOf(peer) & kAbsent) != 0;
    return isOut ? Presence::kAbsent : Presence::kPresent;
  }

  // One warp.
  __device__ __noinline__ static void timeArrivals(const StepContext step, const Params params) {
    const auto found = Membership<Channel>::watch(step, params.counts);
    for (int peer = laneId(); peer < step.ranks(); peer += kLanes) {
      if (found.lacks(peer)) atomicOr(&params.standings[peer], kAbsent);
    }
    __syncwarp();
  }

  // The whole warp: the standings of all peers together. An absent one has no other.
  __device__ static uint32_t allStandings(const StepContext& step, const Params& params) {
    uint32_t all = 0;
    for (int peer = laneId(); peer < step.ranks(); peer += kLanes)
      all |= (params.standings[peer] & kAbsent) != 0 ? uint32_t{kAbsent} : params.standings[peer];
    return __reduce_or_sync(kAllLanes, all);
  }

  // One warp gives the verdicts, and clears the standings for the block to gather them again by those.
  __device__ __noinline__ static void judge(const StepContext step, const Params params) {
    const Channel channel(step);
    const uint32_t all = allStandings(step, params);
    // If our own header says that we stage, every rank that counts us in does too.
    const bool tells = (all & kDiffers) == 0 && params.standings[step.rank()] == 0;
    bool stages = (all & kStages) != 0;
    const auto isAlike = [&](int peer) {
      return tells && peer < step.ranks() && peer != step.rank() && params.standings[peer] == 0;
    };
    for (int peer = laneId(); peer < step.ranks(); peer += kLanes) {
      if (isAlike(peer)) channel.postHeader(peer, kFieldFinished, stages ? 1 : 0);
    }
    for (int first = 0; stages && first < step.ranks(); first += kLanes) {
      const int peer = first + laneId();
      uint64_t word = expiredWord(step.number());
      const auto hasTold = [&] {
        return isCurrent(step, word = channel.peek(step.map().header(step.number(), peer, kFieldFinished)));
      };
      if (!await(step, isAlike(peer), peer, hasTold)) return;
      stages = ballot(word == signalWord(step.number(), 0)) == 0;
    }
    const uint32_t leftOut = kAbsent | (stages ? 0 : uint32_t{kStages});
    // Without staging, nobody reads our memory, and no block goes by the masks.
    giveVerdicts(
        channel, [&](int peer) { return (params.standings[peer] & leftOut) != 0; }, stages);
    __syncwarp();
    for (int peer = laneId(); peer < step.ranks(); peer += kLanes) params.standings[peer] = 0;
  }

  // All threads, once some peer that is present has turned out to differ from us or to stage.
  __device__ __noinline__ static Outcome conclude(const StepContext step, const Params params) {
    if ((allStandings(step, params) & kDiffers) == 0) {
      fenceSystem();  // acquires the masks behind the verdicts, and the rows that headers offer in place
      return Outcome::kStage;
    }
    // The first field explains the later ones.
    for (int field = 0; threadIdx.x == 0 && checksField(field) && !gaveUp(step); ++field) {
      for (int peer = 0; peer < step.ranks() && !gaveUp(step); ++peer) {
        if ((params.standings[peer] & (kAbsent | kDiffers)) != kDiffers) continue;
        const uint32_t theirs =
            valueOf(loadRelaxed(ownSignal(step, step.map().header(step.number(), peer, field))));
        if (theirs != step.state().fields[field])
          failOnMismatch(step, peer, field, step.state().fields[field], theirs);
      }
    }
    return Outcome::kStop;
  }

  const StepContext& step_;
  const Channel& channel_;
  const Params& params_;
};

}  // namespace epccl::gpu
