// Where an engine meets its proxy, when the ranks span nodes. The engine writes to a remote peer as it does
// to a local one, but into its own proxy channel, and the proxy carries that over.
//
// Every step, the engine posts the call's words and, for every remote rank, a header, the counts, and the
// words that describe the items which it will stage for that rank. Item i of a link lies in cell i % depth
// of the link's share of a bank, both in the sender's outbound ring and in the receiver's inbound ring.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "protocol/topology.h"
#include "protocol/workspace.h"

namespace epccl {

enum CallWord : int {
  kCallRecordBytes,
  kCallDepth,
  kCallPath,        // a NetPath. Headers travel to `via`, for its whole group.
  kCallCounts,      // words that travel with each header: L, or 0
  kCallFromRelays,  // 1 in combine: items go from a relayShare to a viaShare. Else the other way.
  kCallWords
};

// They follow a header's fields, in the outbox only.
enum LinkWord : int {
  kLinkItems = kHeaderFields,  // 0 for a rank that gets no items from this one
  kLinkLastBytes               // of the last record that hold anything
};
static_assert(int{kLinkLastBytes} < int{kHeaderStride});

// Byte offsets of signals in a proxy channel. They lie in host memory.
struct ProxyMap {
  WorkspaceMap map;

  // ---- Written by the engine. The outbox is laid out as a workspace's signals, with `peer` the rank that
  // a word is for: map.header(), map.count(), map.ready() = readyValue(item, cell) once the outbound cell is
  // filled, and map.credit() = item once the inbound cell has been read. Entries are cells. Items come in
  // any order. The words of a header come in any order too.
  EPCCL_HD uint32_t call(uint32_t step, int word) const { return own(step, word); }
  // Any step's word of value 1: `peer` has been masked. The proxy tells it, and sends it nothing more.
  EPCCL_HD uint32_t evict(int peer) const { return signal(kBanks * bankSignals() + peer); }

  // ---- Written by the proxy, each with release.
  // All that this step's call staged has left, so that the process may end. A call waits for it.
  EPCCL_HD uint32_t flushed(uint32_t step) const { return own(step, kCallWords); }
  // So many items from `peer` have landed, and may be read.
  EPCCL_HD uint32_t arrived(uint32_t step, int peer) const { return own(step, kOwnWords + peer); }
  // So many items for `peer` have been read there, or will never be needed, so their cells are free.
  EPCCL_HD uint32_t credited(uint32_t step, int peer) const {
    return own(step, kOwnWords + map.ranks + peer);
  }
  // Headers and counts that the engine is to pass on, into the workspaces of its group. `box` is the source
  // for the engine's own, whatever the path, and R + relayPair() for another member's. kFieldHigh is
  // written last, and stands for the whole box.
  EPCCL_HD uint32_t header(uint32_t step, int box, int field) const {
    return own(step, kOwnWords + 2 * map.ranks + box * boxSignals() + field);
  }
  EPCCL_HD uint32_t count(uint32_t step, int box, int localExpert) const {
    return header(step, box, kHeaderStride + localExpert);
  }

  EPCCL_HD uint32_t bytes() const { return evict(map.ranks); }

  // Offsets into the link rings. Add Tiling::linkCell().
  EPCCL_HD uint64_t outbound(uint32_t step) const { return step % kBanks * map.linkBankBytes; }
  EPCCL_HD uint64_t inbound(uint32_t step) const { return (kBanks + step % kBanks) * map.linkBankBytes; }
  EPCCL_HD uint64_t ringBytes() const { return 2 * kBanks * map.linkBankBytes; }

 private:
  static constexpr int kOwnWords = 16;

  EPCCL_HD uint32_t boxSignals() const { return kHeaderStride + map.countsStride; }
  EPCCL_HD uint32_t bankSignals() const {
    return kOwnWords + 2 * map.ranks + (map.ranks + map.relayPairs) * boxSignals();
  }
  EPCCL_HD uint32_t signal(uint32_t index) const { return WorkspaceMap::signal(map.signalCount() + index); }
  EPCCL_HD uint32_t own(uint32_t step, uint32_t index) const {
    return signal(step % kBanks * bankSignals() + index);
  }
};

// What an engine is given. The proxy starts every signal as expiredWord(), and keeps them from going
// stale. The memory outlives the engine's calls.
struct ProxyChannel {
  const Topology* topology = nullptr;  // null on one node
  std::byte* signals = nullptr;        // Allocator::allocateHost()
  std::byte* rings = nullptr;          // the same, or memory of the GPU that the NIC can reach
  // Called by the CPU engine after it has posted, and by the GPU engine when it enqueues a call. It is a hint
  // for a sleeping proxy, and cheap when that is awake. A graph replay cannot call it.
  std::function<void()> wake;
};

}  // namespace epccl
