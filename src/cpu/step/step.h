// What every call does alike: take a step number, signal, wait, go on without masked ranks, and report
// faults.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "cpu/step/peers.h"
#include "cpu/step/signals.h"
#include "protocol/calls.h"

namespace epccl::cpu {

// What one round of an operation's work achieved.
struct Round {
  static constexpr int kNobody = -1;

  bool progressed = false;
  int awaited = kNobody;  // the first rank for which work remains

  void await(int peer) {
    if (awaited == kNobody) awaited = peer;
  }
};

struct TimeOut {
  int peer;
  int64_t nanoseconds;
};

class Step {
 public:
  // Runs `body` unless the communicator has failed. `plan` keeps the step between the halves of a call.
  static void run(const Peers& peers, const CallCommon& common, PlanState* plan,
                  const std::function<void(Step&)>& body);

  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

  uint32_t number() const { return number_; }
  int rank() const { return peers_.rank; }
  int ranks() const { return peers_.map.ranks; }
  const Peers& peers() const { return peers_; }
  const WorkspaceMap& map() const { return peers_.map; }
  const CallCommon& common() const { return common_; }
  const Tiling& tiling() const { return common_.tiling; }

  std::byte* ring(int owner) const { return peers_.workspaces[owner] + map().ring(number_); }
  Signals signals(int owner, uint64_t offset) const { return {peers_.workspaces[owner] + offset, number_}; }
  void post(int peer, uint64_t offset, uint32_t value) const { signals(peer, offset).post(0, value); }
  uint64_t peek(uint64_t offset) const { return signals(rank(), offset).peek(0); }

  // ---- Other nodes, by this call's path.
  const Link& link(int peer) const { return peers_.linkTo(peer, tiling().path); }
  bool isRemote(int peer) const { return link(peer).isRemote(); }
  std::span<const int> group() const { return peers_.proxy.topology->groupOf(rank(), tiling().path); }
  int member() const { return peers_.proxy.topology->memberIndex(rank(), tiling().path); }
  bool isAlone() const { return group().size() == 1; }
  ProxyMap proxyMap() const { return {map()}; }
  Signals proxySignals(uint64_t offset) const { return {peers_.proxy.signals + offset, number_}; }
  void wakeProxy() const { peers_.proxy.wake(); }

  // ---- Waiting. Both call `work(Round&)`, which must not block, until it awaits nobody.
  template <class Work>
  void pump(Work work) {
    // With masking, a peer may itself spend a time-out on a rank that is absent.
    if (const std::optional<TimeOut> timeOut = tryPump(work, map().masking ? 2 : 1)) {
      giveUp(FaultKind::kTimeout, timeOut->peer, timeOut->nanoseconds);
    }
  }

  template <class Work>
  std::optional<TimeOut> tryPump(Work work, int timeOuts) {
    for (Wait wait;;) {
      Round round;
      work(round);
      if (round.awaited == Round::kNobody) return std::nullopt;
      if (round.progressed) {
        wait = {};
      } else if (wait.isOver) {
        return TimeOut{round.awaited, wait.lasted.count()};
      } else {
        idle(wait, timeOuts);
      }
    }
  }

  // ---- Masking.
  bool isMasked(int peer) const { return map().masking && peers_.maskOf(peer).load() != kMaskClear; }
  bool isEvicted(int peer) const { return map().masking && peers_.maskOf(peer).load() == kMaskEvicted; }
  bool isAbsent(int peer) const { return !absent_.empty() && absent_[peer]; }
  void leaveOut(int peer);  // of the whole call, which is then complete without it
  // Whether a wait for the peer ends. The call is then incomplete, unless the peer was absent.
  bool givesUpOn(int peer) {
    if (!isEvicted(peer)) return false;
    if (!isAbsent(peer)) lose(peer);
    return true;
  }
  // A rank that has evicted this one no longer keeps its rings still for it. Passing proves that all that was
  // read before is sound.
  void requireMembership();

  // ---- Faults and counters.
  void report(FaultKind kind, int64_t a, int64_t b);  // recoverable; only a call's first is kept
  void report(const FoundFault& fault) {
    if (fault.found()) report(fault.kind, fault.a, fault.b);
  }
  [[noreturn]] void giveUp(FaultKind kind, int peer, int64_t a = 0, int64_t b = 0);
  // After reading a peer's rows in place: one that has given up may have reused them meanwhile.
  void requireAlive(int peer);
  void countPeerRow() { ++peerRows_; }
  void countNetRow() { ++netRows_; }

 private:
  using Clock = std::chrono::steady_clock;
  struct Wait {
    Clock::time_point began;  // zero if it has not
    std::chrono::nanoseconds lasted{};
    bool isOver = false;  // one more round follows, since this thread may have been the slow one
  };
  struct GaveUp {};

  Step(const Peers& peers, const CallCommon& common);
  ~Step();

  void begin(PlanState* plan);
  void scrub() const;
  void awaitFlush();
  void idle(Wait& wait, int timeOuts);
  void lose(int peer);
  void evict(int peer);
  bool failed() const;
  void write(Fault& fault, FaultKind kind, int peer, int64_t a, int64_t b) const;

  const Peers& peers_;
  const CallCommon& common_;
  RankState& state_;
  uint32_t number_ = 0;
  bool reported_ = false;
  std::vector<bool> absent_;  // empty if none is
  bool lostPeer_ = false;     // one that had joined the call
  uint64_t peerRows_ = 0;
  uint64_t netRows_ = 0;
};

}  // namespace epccl::cpu
