#include "health/rounds.h"

#include <array>

#include "base/error.h"

namespace epccl::health {
namespace {

const char* nameOf(Occasion occasion) {
  constexpr std::array kNames{"epcclCommAgree", "epcclCommAdmit", "epcclCommSuspend", "epcclCommResume"};
  return kNames[static_cast<uint32_t>(occasion) % kNames.size()];
}

}  // namespace

void Rounds::begin(Occasion occasion, bool objects, const Proposal& proposal) {
  vote_ = {.proposal = proposal, .round = decision_.round + 1, .occasion = occasion, .objects = objects};
}

void Rounds::heard(int peer, const Vote& vote, const Vote& decision) {
  if (vote.round != 0) votes_[peer] = vote;
  decisions_[peer] = decision;
}

bool Rounds::advance(const RankSet& out) {
  if (!isOpen()) return false;
  const Vote before = vote_;
  vote_.out = out;
  const std::vector<int> voters = ranksIn(all_ & ~out);
  for (const int peer : voters) {
    if (peer == rank_ || votes_[peer].round != vote_.round) continue;
    if (votes_[peer].occasion != vote_.occasion) {
      fail(ncclInvalidUsage, "rank {} called {}, but rank {} called {}", rank_, nameOf(vote_.occasion), peer,
           nameOf(votes_[peer].occasion));
    }
    vote_.objects |= votes_[peer].objects;
  }
  const bool hasChanged = vote_.out != before.out || vote_.objects != before.objects;

  bool isUnanimous = true;
  for (const int peer : voters) {
    if (peer == rank_) continue;
    if (decisions_[peer].round == vote_.round) {
      decision_ = decisions_[peer];
      vote_ = {};
      return true;
    }
    const Vote& theirs = votes_[peer];
    isUnanimous &= theirs.round == vote_.round && theirs.out == out && theirs.objects == vote_.objects;
  }
  if (!isUnanimous) return hasChanged;
  decision_ = vote_;
  if (voters.front() != rank_) decision_.proposal = votes_[voters.front()].proposal;
  vote_ = {};
  return true;
}

RankSet Rounds::lagging() const {
  RankSet found;
  if (!isOpen()) return found;
  for (const int peer : ranksIn(all_ & ~vote_.out)) {
    const Vote& theirs = votes_[peer];
    found[peer] = peer != rank_ &&
                  (theirs.round != vote_.round || theirs.out != vote_.out || theirs.objects != vote_.objects);
  }
  return found;
}

}  // namespace epccl::health
