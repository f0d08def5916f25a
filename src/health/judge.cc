#include "health/judge.h"

#include <algorithm>
#include <utility>

namespace epccl::health {

void Judge::observe(const Look& look, Time now, Seconds timeout) {
  look_ = look;
  now_ = now;
  timeout_ = timeout;
  if (look.isActive) activeAt_ = now;
  for (const int rank : ranksIn(look.awaited | look.lagging)) peers_[rank].awaitedAt = now;
  for (const int rank : ranksIn(look.overdue | (look.awaited & lost_))) {
    Peer& peer = peers_[rank];
    if (isAnotherWait(now - peer.accusedAt, timeout)) peer.accusedSince = now;
    peer.accusedAt = now;
  }
  // A question is not repeated once the wait is over, so a lost one must not count.
  if (isIdle()) {
    for (Peer& peer : peers_) peer.unansweredSince.reset();
  }
}

void Judge::excuse(Time now) {
  excusedUntil_ = now + timeout_;
  for (Peer& peer : peers_) peer.unansweredSince.reset();
}

void Judge::asked(int peer, Time now) {
  if (!peers_[peer].unansweredSince) peers_[peer].unansweredSince = now;
}

void Judge::heard(int peer, const Standing& standing, Time now) {
  Peer& theirs = peers_[peer];
  theirs.standing = standing;
  theirs.heardAt = now;
  theirs.activeAt = now - Seconds(standing.idleSeconds);
  theirs.unansweredSince.reset();
}

void Judge::noteLost(int peer) {
  lost_.set(peer);
  peers_[peer].unansweredSince.reset();
}

Standing Judge::standing(Time now) const {
  return {recent(&Peer::awaitedAt), accused(), static_cast<float>((now - activeAt_).count())};
}

bool Judge::isIdle() const { return now_ - activeAt_ > std::clamp(timeout_ / 2, kMemory, 8 * kMemory); }

Judge::Seconds Judge::silenceOf(int peer) const { return now_ - peers_[peer].unansweredSince.value_or(now_); }

RankSet Judge::recent(Time Peer::*when) const {
  RankSet found;
  for (size_t rank = 0; rank < peers_.size(); ++rank) found[rank] = now_ - peers_[rank].*when <= kMemory;
  return found;
}

Judge::Ruling Judge::rule(const RankSet& members) {
  Ruling ruling;
  for (const int peer : ranksIn(lost_ & members & (look_.awaited | look_.lagging)))
    ruling.dead[peer] = isUnreachable(peer) || hasFailed(peer);
  if (isExcused()) return ruling;
  ruling.hung = findHung(members);

  const RankSet deadlock = findDeadlock(members);
  if (std::exchange(deadlock_, deadlock) != deadlock) deadlockSince_ = now_;
  // Longer than what a rank says stays true after the fact.
  const Seconds settled = std::clamp(timeout_ / 4, 2 * kMemory, 8 * kMemory);
  if (ruling.hung.none() && deadlock.any() && now_ - deadlockSince_ > settled)
    ruling.hung = breakDeadlock(members);
  return ruling;
}

// A rank that has waited for another has a whole time-out again from the end of that wait.
RankSet Judge::findHung(const RankSet& members) const {
  RankSet idle;
  RankSet silent;
  Seconds longestAccused{};
  for (const int rank : ranksIn(look_.overdue & members)) {
    const Peer& peer = peers_[rank];
    if (now_ - peer.activeAt < timeout_) continue;
    if (isSilent(rank)) {
      silent.set(rank);
      longestAccused = std::max(longestAccused, now_ - peer.accusedSince);
    } else if (peer.heardAt - peer.activeAt >= timeout_ && now_ - peer.heardAt < timeout_ / 4) {
      idle.set(rank);
    }
  }
  if (silent.none()) return idle;
  // A cut takes many ranks at once. The side that would lose lets the other decide first, in case it heals.
  RankSet doubtful = silent;
  for (const int rank : ranksIn(members)) {
    if (silenceOf(rank) >= timeout_ / 4) doubtful.set(rank);
    if (silenceOf(rank) >= timeout_ * 3 / 4) silent.set(rank);
  }
  return prevails(doubtful, members & ~doubtful) && longestAccused < timeout_ / 2 ? idle : idle | silent;
}

// All whom this rank's accusations lead to, if each of them accuses somebody in turn. No rank is at fault
// then, but a link between them.
RankSet Judge::findDeadlock(const RankSet& members) const {
  RankSet reached;
  for (RankSet next = accused() & members; next.any();) {
    reached |= next;
    RankSet further;
    for (const int rank : ranksIn(next)) {
      if (rank == rank_) continue;
      const RankSet theirs = peers_[rank].standing.accused & members;
      if (theirs.none() || isUnreachable(rank)) return {};
      further |= theirs;
    }
    next = further & ~reached;
  }
  return reached;
}

// A rank whose NIC has failed is accused by all of the other nodes.
RankSet Judge::breakDeadlock(const RankSet& members) const {
  RankSet victims;
  for (const int rank : ranksIn(members)) victims[rank] = isSilent(rank);
  if (victims.any()) return victims;
  std::vector<int> accusers(peers_.size());
  for (const int rank : ranksIn(members)) {
    for (const int other : ranksIn((rank == rank_ ? accused() : peers_[rank].standing.accused) & deadlock_))
      ++accusers[other];
  }
  const auto most = std::max_element(accusers.rbegin(), accusers.rend());
  return victims.set(accusers.rend() - most - 1).reset(rank_);  // the others see to this rank
}

RankSet Judge::culprits() const {
  const RankSet others = firstRanks(static_cast<int>(peers_.size())).reset(rank_);
  RankSet reached;
  RankSet silent;
  RankSet idle;
  for (RankSet next = recent(&Peer::awaitedAt); next.any();) {
    reached |= next;
    RankSet further;
    for (const int rank : ranksIn(next)) {
      const Peer& peer = peers_[rank];
      silent[rank] = isSilent(rank);
      idle[rank] = hasHeard(rank) && !hasFailed(rank) && peer.heardAt - peer.activeAt >= timeout_ / 2;
      if (!silent[rank]) further |= peer.standing.awaited;
    }
    next = further & others & ~reached;
  }
  return silent.any() ? silent : idle;
}

}  // namespace epccl::health
