#pragma once

#include <string>

#include "health/failure_detector.h"
#include "health/gossip.h"

namespace epccl::health {

// Fails this rank soon after a peer has gone that it still needs, or with masking has the peer evicted. A
// peer's signals and rings outlive it, so the calls that it finished can still be finished here: only a later
// call needs it. For one thread.
class DeparturePolicy {
 public:
  // The arguments must outlive the policy.
  DeparturePolicy(WorkspaceReader& reader, Gossip& gossip, status::Status& status)
      : reader_(reader), gossip_(gossip), status_(status) {}

  // After each of the detector's looks, since those measure how long a call has waited.
  void apply(FailureDetector& detector);

 private:
  [[nodiscard]] bool hasWaitedFor(const Departure& departure) const;
  void failRank(const std::string& message, const RankState& own);

  WorkspaceReader& reader_;
  Gossip& gossip_;
  status::Status& status_;
  uint64_t busyAfter_ = 0;  // RankState::finished at the last look
  int busyLooks_ = 0;       // that have found the same call running
};

}  // namespace epccl::health
