// A kernel's end of the links to other nodes (protocol/proxy_channel.h).
#pragma once

#include "gpu/step/timeout.cuh"

namespace epccl::gpu {

class Links {
 public:
  __device__ explicit Links(const Block& block) : block_(block), tiling_(block.call().tiling) {}

  __device__ uint32_t depth() const { return tiling_.linkDepth; }
  __device__ uint32_t slotFor(uint32_t item) const { return item % depth(); }

  __device__ bool hasRoom(int peer, uint32_t item) const {
    return item < depth() ||
           exceeds(port().credited(block_.step(), peer), peer, kCreditedCopy, item - depth());
  }
  __device__ std::byte* outbound(int share, uint32_t item) const {
    return block_.comm().linkRings + port().outbound(block_.step()) + tiling_.linkCell(share, slotFor(item));
  }

  __device__ bool hasArrived(int peer, uint32_t item) const {
    return exceeds(port().arrived(block_.step(), peer), peer, kArrivedCopy, item);
  }
  __device__ const std::byte* inbound(int share, uint32_t item) const {
    return block_.comm().linkRings + port().inbound(block_.step()) + tiling_.linkCell(share, slotFor(item));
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
           tiling_.linkCell(link.relayShare, slotFor(item));
  }

  // All threads of one block.
  __device__ void describeCall(uint32_t counts) const {
    if (threadIdx.x != 0) return;
    const uint32_t words[kCallWords] = {tiling_.recordBytes, depth(), static_cast<uint32_t>(tiling_.path),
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
  enum Copy : int { kArrivedCopy = 0, kCreditedCopy = 2 };  // each is followed by its lock

  __device__ ProxyMap port() const { return {block_.map()}; }
  __device__ uint64_t* wordAt(uint32_t offset) const {
    return reinterpret_cast<uint64_t*>(block_.comm().mailboxes + offset);
  }
  __device__ void tellProxy(uint32_t offset, uint32_t value) const {
    storeRelaxed(wordAt(offset), signalWord(block_.step(), value));
  }
  __device__ bool isCurrent(uint32_t offset) const {
    return stepOf(loadAcquire(wordAt(offset))) == block_.step();
  }

  // Whether one of the proxy's counts is above `least`. Reads of one host word queue up, a microsecond or
  // more each, so one thread at a time goes there and leaves a copy for the others.
  __device__ bool exceeds(uint32_t offset, int peer, Copy which, uint32_t least) const {
    const uint32_t step = block_.step();
    const auto suffices = [&](uint64_t word) { return stepOf(word) == step && valueOf(word) > least; };
    const uint32_t copy = block_.map().linkCopy(step, peer, which);
    const uint64_t known = block_.acquire(copy);
    if (suffices(known)) return true;

    auto* lock =
        reinterpret_cast<unsigned long long*>(block_.own() + block_.map().linkCopy(step, peer, which + 1));
    const unsigned long long taken = signalWord(step, 1);
    if (loadRelaxed(lock) == taken || atomicExch(lock, taken) == taken) return false;
    const uint64_t fresh = loadAcquire(wordAt(offset));
    if (fresh != known && stepOf(fresh) == step) {
      fenceSystem();  // hands on what that load acquired
      block_.post(block_.rank(), copy, valueOf(fresh));
    }
    atomicExch(lock, static_cast<unsigned long long>(signalWord(step, 0)));
    return suffices(fresh);
  }

  // The whole warp. A source that disagrees on the call may have sent other words than we expect.
  __device__ void forward(int source, uint32_t counts) const {
    constexpr int kBatch = 4;  // loads from the host in flight
    const uint32_t step = block_.step();
    const uint32_t each = kHeaderStride + counts;
    uint32_t difference = ~0U;  // our box's first field that is not as ours
    uint32_t theirs = 0;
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
        const bool isOurs = static_cast<int>((first + i * kLanes) / each) == block_.comm().member;
        if (isOurs && word < kHostFields && valueOf(words[i]) != block_.state().fields[word]) {
          difference = word;
          theirs = valueOf(words[i]);
        }
      }
    }
    // Ranks that differ in their routing send some headers where nobody looks, so a relay cannot wait for
    // all before it compares. With masking all route directly.
    if (difference == __reduce_min_sync(kAllLanes, difference) && difference != ~0U && !block_.masks()) {
      block_.fail(FaultKind::kMismatch, source, difference,
                  static_cast<int64_t>(uint64_t{block_.state().fields[difference]} << 32 | theirs));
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
