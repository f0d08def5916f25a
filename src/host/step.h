// What every call does alike: take a step number, exchange headers, signal, wait, and report faults.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <vector>

#include "protocol/calls.h"
#include "protocol/fault.h"
#include "protocol/workspace.h"

namespace epccl::host {

// The ranks that share memory, as one of them sees them.
struct Node {
  int rank = 0;
  WorkspaceMap map{};
  std::vector<std::byte*> workspaces;
  HostLink* link = nullptr;
  bool crowded = false;  // ranks outnumber cores

  std::atomic_ref<Mask> maskOf(int peer) const {
    return std::atomic_ref(reinterpret_cast<Mask*>(workspaces[rank] + map.maskOffset)[peer]);
  }
};

// What one round of an operation's work achieved.
struct Round {
  static constexpr int kNobody = -1;

  bool progressed = false;
  int awaited = kNobody;  // the first rank for which work remains

  void await(int peer) {
    if (awaited == kNobody) awaited = peer;
  }
};

// The header's fields beyond those that the host knows.
struct HeaderTail {
  uint32_t routing = 0;
  uint32_t placement = 0;
  uint32_t count = 0;
  uint64_t wide = 0;  // kFieldLow and kFieldHigh
};

class Step {
 public:
  // Runs `body` unless the communicator has failed. `plan` keeps the step between the halves of a call.
  static void run(const Node& node, const CallCommon& common, PlanState* plan,
                  const std::function<void(Step&)>& body);

  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

  uint32_t number() const { return number_; }
  int rank() const { return node_.rank; }
  int ranks() const { return node_.map.ranks; }
  const WorkspaceMap& map() const { return node_.map; }
  std::byte* ring(int owner) const { return node_.workspaces[owner] + map().ring(number_); }

  // A signal releases all that its writer has written or read before, and peeking acquires that.
  void post(int peer, uint64_t offset, uint32_t value) const {
    signal(peer, offset).store(signalWord(number_, value), std::memory_order_release);
  }
  uint64_t peek(uint64_t offset) const { return signal(rank(), offset).load(std::memory_order_acquire); }
  bool arrived(uint64_t offset) const { return stepOf(peek(offset)) == number_; }

  // Whatever was posted to `peer` before its header has arrived once the header has.
  void sendHeader(int peer, const HeaderTail& tail) const;
  void awaitHeaders();
  HeaderTail headerOf(int peer) const;

  // Calls `work(Round&)` until it awaits nobody. It must not block.
  template <class Work>
  void pump(Work work) {
    for (Wait wait;;) {
      Round round;
      work(round);
      if (round.awaited == Round::kNobody) return;
      if (round.progressed) {
        wait = {};
      } else {
        idle(wait, round.awaited);
      }
    }
  }

  void report(FaultKind kind, int64_t a, int64_t b);  // recoverable; only a call's first is kept
  [[noreturn]] void giveUp(FaultKind kind, int peer, int64_t a = 0, int64_t b = 0);
  // After reading a peer's rows in place: one that has given up may have reused them meanwhile.
  void requireAlive(int peer);
  void countPeerRow() { ++peerRows_; }

 private:
  using Clock = std::chrono::steady_clock;
  using Wait = Clock::time_point;  // when it began; zero if it has not
  struct GaveUp {};

  Step(const Node& node, const CallCommon& common);
  ~Step();

  std::atomic_ref<uint64_t> signal(int owner, uint64_t offset) const {
    return std::atomic_ref(reinterpret_cast<Signal*>(node_.workspaces[owner] + offset)->word);
  }
  uint32_t field(int peer, int index) const { return valueOf(peek(map().header(number_, peer, index))); }

  void begin(PlanState* plan);
  void scrub() const;
  void compareHeader(int peer);
  void idle(Wait& wait, int peer);
  bool failed() const;
  void write(Fault& fault, FaultKind kind, int peer, int64_t a, int64_t b) const;

  const Node& node_;
  const CallCommon& common_;
  RankState& state_;
  uint32_t number_ = 0;
  bool reported_ = false;
  uint64_t peerRows_ = 0;
};

}  // namespace epccl::host
