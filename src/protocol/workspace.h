// The map of the one block of memory that each rank shares with its peers. It depends only on what is
// agreed at creation, so control words never move with a call's shape.
#pragma once

#include <cstddef>
#include <cstdint>

#include "epccl.h"
#include "protocol/header.h"
#include "protocol/inbox.h"
#include "protocol/signal.h"
#include "protocol/topology.h"

namespace epccl {

inline constexpr uint32_t kMaxMailboxDepth = 1U << kCellBits;
inline constexpr int kMaxRoutingParts = 32;  // blocks that share the routing of a large batch
inline constexpr int kLaunchShift = 16;      // the blocks of a launch add up to 1 << kLaunchShift

// Written only by its own rank. It lives here, not on the host, so that a graph replay is an ordinary call.
struct RankState {
  uint64_t started;         // launches << kLaunchShift
  uint64_t finished;        // the same, as blocks leave
  uint32_t completions;     // launches that were second halves: step = launches - completions
  uint32_t failed;          // a final fault happened
  uint32_t reportedLaunch;  // the latest launch that reported a recoverable fault
  uint32_t readersDone;     // blocks of this launch that have finished reading peers in place
  uint64_t peerRows;
  uint64_t netRows;
  uint32_t met;                // launch shares of the blocks that have come to a barrier of their grid
  uint32_t evictedBy;          // written by peers: 1 + a rank that has left this one out
  uint64_t portsBusyUntil[2];  // written by peers too, with a link delay: sending and receiving
};

// One int32 for each rank, in the workspace, when masking is on.
enum Mask : int32_t {
  kMaskClear,
  kMaskSet,     // by the caller, who may clear it again
  kMaskEvicted  // the rank has gone, or a call has left it out, and so it must be admitted anew
};

// What a map depends on. Ranks on one node leave `topology` null.
struct WorkspaceNeeds {
  int ranks;
  uint64_t ringBytes;
  int64_t splitTokens = 0;  // a bank grows to hold these
  int64_t splitRowBytes = 0;
  const Topology* topology = nullptr;
  uint64_t linkRingBytes = 0;
  bool masking = false;
  bool pushes = false;  // it then has an inbox; only on one node
};

// A workspace with an inbox has a budget, unless its user asks for more. Rings of this size leave it a third.
uint64_t mostRingBytesBesideInbox(int ranks);

// Byte offsets into a workspace. Signals lie with whoever polls them, indexed by the peer that writes.
struct WorkspaceMap {
  int32_t ranks;
  uint32_t mailboxDepth;  // entries a peer, a power of two; no ring is deeper
  uint32_t countsStride;  // the most local experts
  uint32_t bankSignals;
  uint64_t bankBytes;    // of ring
  uint64_t ringBytes;    // the part of it that calls other than split ones use
  uint64_t zerosOffset;  // a tile of them, which stands in for a dropped row
  uint64_t scratchOffset;
  uint64_t ringsOffset;
  uint64_t bytes;
  bool masking;
  uint32_t maskOffset;   // Mask[R]
  uint32_t splitTokens;  // for which the first half of a split call has room
  InboxMap inbox;

  // All 0 on one node.
  uint32_t relayPairs;     // above every relayPair(); 0 if no group has two ranks
  uint32_t linkShares[2];  // for each NetPath
  uint64_t linkBankBytes;  // of link rings, and of relay rings
  uint64_t relayRingsOffset;

  static constexpr uint32_t kSignalsOffset = 256;  // RankState comes first
  static constexpr uint32_t kLinkCopyWords = 4;
  static constexpr uint32_t kBarrierSignals = 2 * kMaxRoutingParts;

  static WorkspaceMap make(const WorkspaceNeeds& needs);

  EPCCL_HD bool spansNodes() const { return linkBankBytes != 0; }
  EPCCL_HD bool hasRelays(NetPath path) const { return path == NetPath::kRelay && relayPairs != 0; }
  EPCCL_HD uint32_t signalCount() const { return kBarrierSignals + kBanks * bankSignals; }
  EPCCL_HD static uint32_t signal(uint32_t index) {
    return kSignalsOffset + index * uint32_t{sizeof(Signal)};
  }
  EPCCL_HD static uint32_t barrier(int phase, int part) { return signal(phase * kMaxRoutingParts + part); }

  EPCCL_HD uint32_t header(uint32_t step, int peer, int field) const {
    return signal(bankStart(step) + peer * kHeaderStride + field);
  }
  // Slots that `peer` sends to one of this rank's experts.
  EPCCL_HD uint32_t count(uint32_t step, int peer, int localExpert) const {
    return signal(bankStart(step) + ranks * kHeaderStride + peer * countsStride + localExpert);
  }
  // `entry` is taken modulo the mailbox depth.
  EPCCL_HD uint32_t ready(uint32_t step, int peer, uint32_t entry) const {
    return mailbox(step, peer, entry);
  }
  EPCCL_HD uint32_t credit(uint32_t step, int peer, uint32_t entry) const {
    return mailbox(step, ranks + peer, entry);
  }

  // At a relay, from the member of its group that `pair` (a relayPair()) names: credits in dispatch, and
  // ready signals in combine.
  EPCCL_HD uint32_t relayed(uint32_t step, int pair, uint32_t entry) const {
    return mailbox(step, 2 * ranks + pair, entry);
  }
  // For a GPU, which keeps copies of a link's counts here (proxy_channel.h), so that few warps need poll the
  // host.
  EPCCL_HD uint32_t linkCopy(uint32_t step, int peer, int word) const {
    return signal(bankStart(step) + bankSignals - 1 - (peer * kLinkCopyWords + word));
  }
  // Where a relay stages again, for its group, what dispatch brings over each link. Add Tiling::linkCell().
  EPCCL_HD uint64_t relayRing(uint32_t step) const {
    return relayRingsOffset + step % kBanks * linkBankBytes;
  }

  // Dispatch uses a bank as one ring that all peers read; the other operations give each reader a share.
  EPCCL_HD uint64_t ring(uint32_t step) const { return ringsOffset + step % kBanks * bankBytes; }

 private:
  EPCCL_HD uint32_t bankStart(uint32_t step) const { return kBarrierSignals + step % kBanks * bankSignals; }
  EPCCL_HD uint32_t mailbox(uint32_t step, int box, uint32_t entry) const {
    return signal(bankStart(step) + ranks * (kHeaderStride + countsStride) + box * mailboxDepth +
                  (entry & (mailboxDepth - 1)));
  }
};

// Writes the first `map.scratchOffset` bytes of a new workspace to `image`. The inbox must be zero, and the
// rest needs no content.
void writeInitialImage(const WorkspaceMap& map, uint32_t firstStep, std::byte* image);

}  // namespace epccl
