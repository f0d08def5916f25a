// How the ranks that go on reach one verdict on who is out, although more may fail meanwhile. No rank leads.
//
// Each votes again and again for all whom it knows to be out, and so its vote only grows. It decides once
// every rank that is not in its vote has cast that same vote, or when such a rank has decided.
// tests/model/membership.pml checks this. It sends nothing itself, and is for one thread at a time.
#pragma once

#include <optional>

#include "base/listener.h"
#include "health/rank_set.h"

namespace epccl::health {

// The public function on whose behalf ranks hold a round.
enum class Occasion : uint32_t { kAgree, kAdmit, kSuspend, kResume };

// What the lowest rank that is not out proposes.
struct Proposal {
  RankSet joiners;
  ListenHandle root;  // where the ranks meet, if they are to set themselves up anew
  uint32_t firstStep = 0;
  uint64_t epoch = 0;  // their next, if some join; 0: there is no proposal
};

struct Vote {
  RankSet out;
  Proposal proposal;
  uint32_t round = 0;  // from 1; 0: none
  Occasion occasion{};
  uint64_t objects = 0;  // 1 if any rank is known to
};

class Rounds {
 public:
  Rounds(int rank, int ranks) : rank_(rank), all_(firstRanks(ranks)), votes_(ranks), decisions_(ranks) {}

  void begin(Occasion occasion, bool objects, const Proposal& proposal);
  void abandon() { vote_ = {}; }
  void heard(int peer, const Vote& vote, const Vote& decision);
  // With all whom this rank now knows to be out. Says whether the vote has changed. Throws if a rank is in
  // another function.
  bool advance(const RankSet& out);

  [[nodiscard]] bool isOpen() const { return vote_.round != 0; }
  [[nodiscard]] const Vote& vote() const { return vote_; }
  [[nodiscard]] const Vote& decision() const { return decision_; }  // the latest
  [[nodiscard]] RankSet lagging() const;  // whose vote in the open round is not yet ours

 private:
  int rank_;
  RankSet all_;
  Vote vote_;
  Vote decision_;
  std::vector<Vote> votes_;  // [R], the latest of each
  std::vector<Vote> decisions_;
};

}  // namespace epccl::health
