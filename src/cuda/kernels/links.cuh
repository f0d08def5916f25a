// A kernel's end of the links to other nodes (protocol/port.h).
#pragma once

#include "cuda/kernels/patience.cuh"

namespace epccl::gpu {

class Links {
 public:
  __device__ explicit Links(const Block& block) : block_(block), tiling_(block.call().tiling) {}

  __device__ uint32_t depth() const { return tiling_.linkDepth; }
  __device__ uint32_t slotFor(uint32_t item) const { return item % depth(); }

  __device__ bool hasRoom(int peer, uint32_t item) const {
    return item < depth() || counted(port().credited(block_.step(), peer)) > item - depth();
  }
  __device__ std::byte* outbound(int share, uint32_t item) const {
    return block_.comm().linkRings + port().outbound(block_.step()) + tiling_.linkSlot(share, slotFor(item));
  }

  __device__ bool hasArrived(int peer, uint32_t item) const {
    return counted(port().arrived(block_.step(), peer)) > item;
  }
  __device__ const std::byte* inbound(int share, uint32_t item) const {
    return block_.comm().linkRings + port().inbound(block_.step()) + tiling_.linkSlot(share, slotFor(item));
  }

  __device__ int members() const { return block_.comm().groupRanks; }
  __device__ int memberRank(int member) const {
    return members() == 1 ? block_.rank() : block_.comm().group[member];
  }
  __device__ bool relaysFor(int peer) const { return block_.link(peer).relay == block_.rank(); }
  // Where the relay for `source` hears from `member`.
  __device__ uint32_t relayed(int source, int member, uint32_t slot) const {
    return block_.map().relayed(block_.step(), relayPair(block_.link(source), members(), member), slot);
  }
  __device__ SignalAddress atRelay(int source, uint32_t slot) const {
    return SignalAddress::of(block_.link(source).relay, relayed(source, block_.comm().member, slot));
  }
  __device__ std::byte* relayRecord(int source, uint32_t item) const {
    const Link link = block_.link(source);
    return block_.workspaceOf(link.relay) + block_.map().relayRing(block_.step()) +
           tiling_.linkSlot(link.relayShare, slotFor(item));
  }

  // All threads of one block.
  __device__ void describeCall(uint32_t counts) const {
    if (threadIdx.x != 0) return;
    const uint32_t words[kCallWords] = {tiling_.recordBytes, depth(), static_cast<uint32_t>(tiling_.routing),
                                        counts, block_.call().operation() == Operation::kCombine};
#pragma unroll
    for (int word = 0; word < kCallWords; ++word) tellProxy(port().call(block_.step(), word), words[word]);
  }
  __device__ void evict(int peer) const { tellProxy(port().evict(peer), 1); }

  // One of the warps that hand our group the headers of the ranks that we relay for. It waits for all its
  // sources at once, or a late one would make the others look late.
  __device__ __noinline__ static void forwardHeaders(const Block block, Worker worker, uint32_t counts) {
    const Links links(block);
    const auto sourceOf = [&](int bit) {
      return static_cast<int>((bit * kLanes + laneId()) * worker.count + worker.index);
    };
    uint32_t pending = 0;
    for (int bit = 0; sourceOf(bit) < block.ranks(); ++bit)
      pending |= links.relaysFor(sourceOf(bit)) ? 1U << bit : 0;
    for (Patience patience;;) {
      int due = -1;
      for (uint32_t left = pending; left != 0 && due < 0; left &= left - 1) {
        const int source = sourceOf(firstLane(left));
        if (links.isCurrent(links.port().header(block.step(), source, kFieldHigh))) due = source;
        if (due >= 0 || block.isEvicted(source)) pending &= ~(1U << firstLane(left));
      }
      const uint32_t lanes = ballot(due >= 0);
      __syncwarp();
      forEachLane(lanes, [&](int lane) { links.forward(fromLane(due, lane), counts); });
      const uint32_t late = ballot(pending != 0);
      if (late == 0 || patience.runsOut(block, late, pending != 0 ? sourceOf(firstLane(pending)) : -1))
        return;
    }
  }

  // One warp, last in a call: the process may end as soon as the call has.
  __device__ void awaitFlush() const {
    await(block_, laneId() == 0, kProxyPeer, [&] { return isCurrent(port().flushed(block_.step())); });
  }

 private:
  __device__ PortMap port() const { return {block_.map()}; }
  __device__ uint64_t* wordAt(uint32_t offset) const {
    return reinterpret_cast<uint64_t*>(block_.comm().mailboxes + offset);
  }
  __device__ void tellProxy(uint32_t offset, uint32_t value) const {
    storeRelaxed(wordAt(offset), signalWord(block_.step(), value));
  }
  __device__ bool isCurrent(uint32_t offset) const {
    return stepOf(loadAcquire(wordAt(offset))) == block_.step();
  }
  __device__ uint32_t counted(uint32_t offset) const {
    const uint64_t word = loadAcquire(wordAt(offset));
    return stepOf(word) == block_.step() ? valueOf(word) : 0;
  }

  // The whole warp. A source that disagrees on the call may have sent other words than we expect.
  __device__ void forward(int source, uint32_t counts) const {
    constexpr int kBatch = 4;  // loads from the host in flight
    const uint32_t step = block_.step();
    const uint32_t each = kHeaderStride + counts;
#pragma unroll 1
    for (uint32_t first = laneId(); first < members() * each; first += kBatch * kLanes) {
      uint64_t words[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int member = (first + i * kLanes) / each;
        const int word = (first + i * kLanes) % each;
        const int box = member == block_.comm().member
                            ? source
                            : block_.ranks() + relayPair(block_.link(source), members(), member);
        const bool exists = member < members() && (word < kHeaderFields || word >= kHeaderStride);
        words[i] = exists ? loadRelaxed(wordAt(port().header(step, box, word))) : expiredWord(step);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (stepOf(words[i]) != step) continue;
        const int word = (first + i * kLanes) % each;
        block_.post(memberRank((first + i * kLanes) / each),
                    word < kHeaderStride ? block_.map().header(step, source, word)
                                         : block_.map().count(step, source, word - kHeaderStride),
                    valueOf(words[i]));
      }
    }
  }

  const Block& block_;
  const Tiling& tiling_;
};

// All threads, once the block's work is done. False if it gave up.
__device__ __forceinline__ bool finishTransfers(const Block& block) {
  if (block.hasGivenUp()) return false;
  if (block.spansNodes() && block.call().half != Half::kFirst && blockIdx.x == 0 && warpId() == 0) {
    Links(block).awaitFlush();
  }
  return true;
}

// The whole warp; each lane gives the rows that it read from other ranks, and over the network.
__device__ __forceinline__ void countRows(const Block& block, uint32_t peerRows, uint32_t netRows = 0) {
  if (block.isGeneral() && (block.call().fields[kFieldFlags] & kWeightsOnly) != 0) return;
  peerRows = __reduce_add_sync(kAllLanes, peerRows);
  if (laneId() == 0 && peerRows != 0) Block::add(&block.rankState().peerRows, peerRows);
  if (!block.spansNodes()) return;
  netRows = __reduce_add_sync(kAllLanes, netRows);
  if (laneId() == 0 && netRows != 0) Block::add(&block.rankState().netRows, netRows);
}

}  // namespace epccl::gpu
