// How a running call and its host tell each other of trouble.
#pragma once

#include <cstdint>
#include <string>

#include "epccl.h"
#include "protocol/header.h"
#include "protocol/portable.h"

namespace epccl {

class Error;

enum class FaultKind : uint32_t {
  kNone,
  // The call completes and the communicator goes on.
  kBadId,           // a: the id, b: token * K + slot
  kBadPlacement,    // a: the table's entry, b: the expert
  kBadTokenCount,   // a: *deviceTokens, b: tokens; the call then sends nothing
  kBadGlobalScale,  // a: its bits
  kBadSendCounts,   // a: the first negative count, or else their sum, b: sendCapacity
  kOverflow,        // a: the demand, b: the capacity
  kPlanOverflow,    // a: pairs received, b: maxRecvTokens
  kRowsLost,        // a: the rank that an all-to-all has lost halfway
  kBadReplica,      // a: the table's entry, b: its index
  kBadQuota,        // a: the quota, b: the place
  kBadLoad,         // a: the load, b: the expert
  kSharedPlace,     // a: the place, b: the higher of its experts
  kOtherTable,      // a: the rank whose tables differ from ours
  kReplicaLost,     // a: the absent owner, b: the index of its replica in the table
  // Final.
  kTimeout,       // peer (-1: this rank's own blocks; or kProxyPeer); a: nanoseconds waited
  kMismatch,      // peer; a: the HeaderField, b: our value << 32 | theirs
  kOverlap,       // two calls ran at once
  kPlanNotReady,  // the plan's memory holds no routing, or no dispatch for a combine
  kPlanTokens,    // a: tokens that the plan was routed with, b: tokens that the call's buffers hold
  kAborted,       // peer: who aborted
  kEvicted        // peer: who masked this rank
};

inline constexpr int kProxyPeer = -2;
inline constexpr int kNoStep = -3;  // as the peer of a fault in epcclReroute, which takes none

// The first recoverable fault that some arithmetic has met, which its engine then reports.
struct FoundFault {
  FaultKind kind = FaultKind::kNone;
  int64_t a = 0;
  int64_t b = 0;

  EPCCL_HD bool found() const { return kind != FaultKind::kNone; }
  EPCCL_HD void note(FaultKind what, int64_t first, int64_t second) {
    if (!found()) *this = {what, first, second};
  }
};

struct Fault {
  FaultKind kind;  // written last, with release
  int32_t peer;
  Operation operation;  // a namedOperation(), as is that in Waits
  uint32_t step;
  int64_t a;
  int64_t b;
};

// An access to one 32-bit word of a workspace, which a waiting kernel makes for the host
// (health/workspace_reader.h).
struct HostRequest {
  static constexpr uint32_t kTickets = 255;

  enum class Access : uint8_t {
    kRead,
    kEvict,  // the word is a mask, to be set to kMaskEvicted
    kTell    // it is a RankState::evictedBy, to be set to name this rank
  };

  uint32_t offset;
  uint16_t rank;
  uint8_t ticket;  // from 1
  Access access;
};

// What an engine says of a wait that has lasted, again and again. The host clears each word that it reads.
// One rank cannot tell a peer that hangs from one that waits for a third, so only the hosts, which ask each
// other, evict for lateness (health/judge.h).
struct Waits {
  static constexpr uint64_t kLeastNs = 5'000'000;

  struct Marks {
    uint32_t awaited;
    uint32_t overdue;  // for longer than the time-out
  };

  // A rank, -1 for this rank's own blocks, or kProxyPeer.
  EPCCL_HD Marks& of(int peer) { return marks[peer - kProxyPeer]; }

  uint64_t call;  // a signalWord() of its step and its Operation
  Marks marks[EPCCL_MAX_RANKS - kProxyPeer];
};

// A counter that a combine has awaited for Waits::kLeastNs, and still does. Every wait of the call may stand
// behind it, on any rank, so the host names it in whichever error comes first.
struct LateCounter {
  uint32_t number;  // 1 + its index; 0: there is none
  int32_t expert;   // whose row waits for it; -1 in rank-major layout

  EPCCL_HD uint64_t word() const { return uint64_t{static_cast<uint32_t>(expert)} << 32 | number; }
  static LateCounter of(uint64_t word) {
    return {static_cast<uint32_t>(word), static_cast<int32_t>(word >> 32)};
  }
};

// One a communicator, in host memory that a GPU can reach. Waits read it only once they have lasted.
struct StatusBlock {
  Fault final;        // written once, by the engine
  Fault recoverable;  // written by the engine while its kind is kNone; cleared by the host
  uint64_t timeoutNs;
  uint32_t aborted;      // set by the host, which then knows the reason itself
  uint64_t request;      // an HostRequest as one word, or 0
  uint64_t answer;       // a signalWord() of its ticket and the word's value
  uint64_t lateCounter;  // a LateCounter::word()
  Waits waits;
};

// "rank 1, combine at step 7"
std::string nameCall(int rank, Operation operation, uint32_t step);
// The code and the message that the user sees.
Error describe(const Fault& fault, int rank, LateCounter late = {});
// The same error, and the counter that the rank was waiting for when it came, if any.
Error withLateCounter(const Error& error, LateCounter late);
// For a host that hears of it, whatever call is running.
Error describeEviction(int rank, int by);

}  // namespace epccl
