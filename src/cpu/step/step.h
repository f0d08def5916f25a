// What every call does alike: take a step number, signal and wait.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "cpu/step/membership.h"
#include "cpu/step/timeout.h"

namespace epccl::cpu {

// What one round of an operation's work achieved.
struct Round {
  static constexpr int kNobody = -1;

  bool progressed = false;
  int awaited = kNobody;              // the first rank for which work remains
  const SpinTimeout* wait = nullptr;  // which tells the host of them all

  void await(int peer) {
    if (awaited == kNobody) awaited = peer;
    wait->tellHost(peer);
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

  uint32_t number() const { return call_.step; }
  int rank() const { return call_.peers.rank; }
  int ranks() const { return call_.peers.map.ranks; }
  const Peers& peers() const { return call_.peers; }
  const WorkspaceMap& map() const { return call_.peers.map; }
  const CallCommon& common() const { return call_.common; }
  const Tiling& tiling() const { return call_.common.tiling; }
  Faults& faults() { return faults_; }
  Membership& membership() { return membership_; }
  const Membership& membership() const { return membership_; }

  std::byte* ring(int owner) const { return call_.peers.workspaces[owner] + map().ring(call_.step); }
  Signals signals(int owner, uint64_t offset) const {
    return {call_.peers.workspaces[owner] + offset, call_.step};
  }
  void post(int peer, uint64_t offset, uint32_t value) const { signals(peer, offset).post(0, value); }
  uint64_t peek(uint64_t offset) const { return signals(rank(), offset).peek(0); }

  // ---- Other nodes, by this call's path.
  const Link& link(int peer) const { return call_.link(peer); }
  bool isRemote(int peer) const { return link(peer).isRemote(); }
  std::span<const int> group() const { return call_.peers.proxy.topology->groupOf(rank(), tiling().path); }
  int member() const { return call_.peers.proxy.topology->memberIndex(rank(), tiling().path); }
  bool isAlone() const { return group().size() == 1; }
  ProxyMap proxyMap() const { return {map()}; }
  Signals proxySignals(uint64_t offset) const { return call_.proxySignals(offset); }
  void wakeProxy() const { call_.peers.proxy.wake(); }

  // ---- Waiting. Both call `work(Round&)`, which must not block, until it awaits nobody.
  template <class Work>
  void pump(Work work) {
    if (const std::optional<TimeOut> timeOut = tryPump(work)) {
      faults_.giveUp(FaultKind::kTimeout, timeOut->peer, timeOut->nanoseconds);
    }
  }

  template <class Work>
  std::optional<TimeOut> tryPump(Work work) {
    for (SpinTimeout wait(call_);;) {
      Round round{.wait = &wait};
      work(round);
      if (round.awaited == Round::kNobody) return std::nullopt;
      if (round.progressed) {
        wait = SpinTimeout(call_);
      } else if (wait.isOver() && !map().masking) {  // with masking the host ends it, by evicting or failing
        return TimeOut{round.awaited, wait.nanoseconds()};
      } else {
        idle(wait);
      }
    }
  }

  // ---- Statistics.
  void countPeerRow() { ++peerRows_; }
  void countNetRow() { ++netRows_; }

 private:
  Step(const Peers& peers, const CallCommon& common);
  ~Step();

  void begin(PlanState* plan);
  void scrub() const;
  void awaitFlush();
  void idle(SpinTimeout& wait) const;

  RunningCall call_;
  Faults faults_{call_};
  Membership membership_{call_, faults_};
  uint64_t peerRows_ = 0;
  uint64_t netRows_ = 0;
};

}  // namespace epccl::cpu
