// Who has joined a call, and when. One warp of block 0 takes the roll, if the caller wants waiting times or
// masking is on. It watches all peers at once, or a late one would make those after it look late too.
#pragma once

#include "gpu/channel/proxy.cuh"

namespace epccl::gpu {

class RollCall {
 public:
  // `counts` follow each header. With masking, every block goes by the verdicts that this leaves.
  __device__ __noinline__ static bool take(const Block block, uint32_t counts) {
    return RollCall(block, counts).run();
  }

  __device__ static uint32_t verdictOn(const Block& block, int peer) {
    return block.map().header(block.step(), peer, kFieldVerdict);
  }
  // Each reader warp calls awaitVerdicts() before it asks.
  __device__ static bool isAbsent(const Block& block, int peer) {
    return block.masks() && valueOf(block.peek(verdictOn(block, peer))) == 0;
  }
  __device__ static bool awaitVerdicts(const Block& block) {
    for (int first = 0; block.masks() && first < block.ranks(); first += kLanes) {
      const int peer = first + laneId();
      const auto isGiven = [&] { return stepOf(block.acquire(verdictOn(block, peer))) == block.step(); };
      if (!await(block, peer < block.ranks(), -1, isGiven)) return false;
    }
    return true;
  }

 private:
  __device__ RollCall(const Block& block, uint32_t counts) : block_(block), counts_(counts) {}

  __device__ bool run() const {
    const uint64_t start = nanoseconds();
    uint32_t pending = 0;  // bit i: peer i * kLanes + lane
    uint32_t absent = 0;
    for (int peer = laneId(); peer < block_.ranks(); peer += kLanes) pending |= 1U << (peer / kLanes);
    for (Patience patience;;) {
      const uint64_t now = nanoseconds();
      const uint64_t waited = now > start ? now - start : 0;
      const bool isOverdue =
          block_.masks() && waited > kShortWaitNs && waited > loadRelaxed(&block_.comm().status->timeoutNs);
      for (uint32_t left = pending; left != 0; left &= left - 1) {
        const uint32_t bit = 1U << firstLane(left);
        const int peer = firstLane(left) * kLanes + laneId();
        const bool isMasked = block_.masks() && loadRelaxed(block_.maskOf(peer)) != kMaskClear;
        if (isMasked || !hasJoined(peer)) {
          if (!isMasked && (!isOverdue || peer == block_.rank())) continue;
          absent |= bit;
        }
        if (block_.call().waitNanoseconds != nullptr && peer != block_.rank() && !isMasked)
          block_.call().waitNanoseconds[peer] += static_cast<int64_t>(waited);
        pending &= ~bit;
      }
      const uint32_t late = ballot(pending != 0);
      if (late == 0) return !block_.masks() || giveVerdicts(absent);
      if (patience.runsOut(block_, late, firstLane(pending) * kLanes + laneId())) return false;
    }
  }

  // With masking, a peer that died halfway through its header must not count as present.
  __device__ bool hasJoined(int peer) const {
    const WorkspaceMap& map = block_.map();
    const uint32_t step = block_.step();
    const uint64_t operation = block_.peek(map.header(step, peer, kFieldOperation));
    if (stepOf(operation) != step || !block_.masks()) return stepOf(operation) == step;
    uint32_t stale = 0;
#pragma unroll
    for (int field = 0; field < kHeaderFields; ++field)
      stale |= stepOf(block_.peek(map.header(step, peer, field))) ^ step;
    if (stale != 0) return false;
    const uint32_t* ours = block_.state().fields;
    const bool sendsOurCounts =
        valueOf(operation) == ours[kFieldOperation] &&
        valueOf(block_.peek(map.header(step, peer, kFieldExperts))) == ours[kFieldExperts];
#pragma unroll 8
    for (uint32_t expert = 0; expert < (sendsOurCounts ? counts_ : 0); ++expert)
      stale |= stepOf(block_.peek(map.count(step, peer, expert))) ^ step;
    return stale == 0;
  }

  __device__ bool giveVerdicts(uint32_t absent) const {
    // A rank that slept through its own eviction finds everyone absent, and must evict nobody.
    if (ballot(laneId() == 0 && block_.failIfEvicted()) != 0) return false;
    for (uint32_t left = absent; left != 0; left &= left - 1) {
      const int peer = firstLane(left) * kLanes + laneId();
      storeRelaxed<int32_t>(block_.maskOf(peer), kMaskEvicted);
      if (block_.isRemote(peer)) {
        Links(block_).evict(peer);
      } else {
        storeRelaxed<uint32_t>(&reinterpret_cast<RankState*>(block_.workspaceOf(peer))->evictedBy,
                               block_.rank() + 1);
      }
    }
    __syncwarp();
    fenceSystem();  // the evicted can tell before we reuse anything that they may read
    for (int peer = laneId(); peer < block_.ranks(); peer += kLanes) {
      block_.post(block_.rank(), verdictOn(block_, peer), ~absent >> (peer / kLanes) & 1);
    }
    return true;
  }

  static constexpr uint64_t kShortWaitNs = 1'000'000;  // which need not read the time-out from the host

  const Block& block_;
  uint32_t counts_;
};

}  // namespace epccl::gpu
