// Tells a rank that hangs from the ones that only wait for it. It goes by what this rank waits for, and by
// what the others say that they do. It keeps no clock and sends nothing. For one thread at a time.
#pragma once

#include <algorithm>
#include <chrono>
#include <optional>

#include "health/rank_set.h"

namespace epccl::health {

// What a rank says of its waits.
struct Standing {
  RankSet awaited;
  RankSet accused;        // for longer than the time-out, or over a connection that has broken
  float idleSeconds = 0;  // since it last waited for a peer
  uint32_t failed = 0;
};

class Judge {
 public:
  using Seconds = std::chrono::duration<double>;
  using Time = std::chrono::time_point<std::chrono::steady_clock, Seconds>;

  // This rank's waits since the last look.
  struct Look {
    RankSet awaited;        // by its engine
    RankSet lagging;        // awaited by its host
    RankSet overdue;        // of either
    bool isActive = false;  // it waits for these, or for something that is no fault of its own
  };
  struct Ruling {
    RankSet hung;
    RankSet dead;  // their connections have ended, and they do not answer
  };

  Judge(int rank, int ranks, Time now) : rank_(rank), peers_(ranks), now_(now), activeAt_(now) {}

  void observe(const Look& look, Time now, Seconds timeout);
  // This rank has been stopped, which its waits must not hold against the others. They start their time-out
  // anew.
  void excuse(Time now);
  void asked(int peer, Time now);
  void heard(int peer, const Standing& standing, Time now);
  void noteLost(int peer);
  void forgetLosses() { lost_.reset(); }

  [[nodiscard]] Standing standing(Time now) const;
  [[nodiscard]] bool hasHeard(int peer) const { return peers_[peer].heardAt != kNever; }
  [[nodiscard]] bool hasFailed(int peer) const { return peers_[peer].standing.failed != 0; }
  [[nodiscard]] bool isUnreachable(int peer) const { return silenceOf(peer) > kAnswerTime; }
  [[nodiscard]] bool isUrgent() const { return accused().any() || (lost_ & look_.lagging).any(); }
  [[nodiscard]] bool isIdle() const;
  [[nodiscard]] bool isExcused() const { return now_ < excusedUntil_; }

  // Whether a wait that is overdue is not the one that was `gap` ago. A GPU that takes turns with others says
  // so seldom, but a new wait needs a whole time-out to become overdue.
  static bool isAnotherWait(Seconds gap, Seconds timeout) { return gap > std::max(kMemory, timeout * 3 / 4); }

  // After each observe(). `members` are the ranks that are not out.
  Ruling rule(const RankSet& members);
  // The ranks at the far end of this one's waits, the silent ones if there are any.
  [[nodiscard]] RankSet culprits() const;

 private:
  static constexpr Time kNever{Seconds(-1e9)};
  static constexpr Seconds kAnswerTime{0.3};  // in which a healthy host answers one of several questions
  static constexpr Seconds kMemory{0.25};     // a wait that is still on shows again within it

  struct Peer {
    Standing standing;
    Time heardAt = kNever;
    Time activeAt = kNever;
    std::optional<Time> unansweredSince;
    Time awaitedAt = kNever;  // by this rank
    Time accusedAt = kNever;
    Time accusedSince = kNever;
  };

  [[nodiscard]] Seconds silenceOf(int peer) const;
  [[nodiscard]] bool isSilent(int peer) const { return silenceOf(peer) >= timeout_ / 2; }
  [[nodiscard]] RankSet recent(Time Peer::*when) const;
  [[nodiscard]] RankSet accused() const { return recent(&Peer::accusedAt); }
  [[nodiscard]] RankSet findHung(const RankSet& members) const;
  [[nodiscard]] RankSet findDeadlock(const RankSet& members) const;
  [[nodiscard]] RankSet breakDeadlock(const RankSet& members) const;

  int rank_;
  std::vector<Peer> peers_;
  RankSet lost_;
  Look look_;
  Time now_;
  Seconds timeout_{};
  Time activeAt_;
  Time excusedUntil_ = kNever;
  RankSet deadlock_;
  Time deadlockSince_ = kNever;
};

}  // namespace epccl::health
