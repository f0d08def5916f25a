#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "health/liveness.h"
#include "health/remote_liveness.h"
#include "health/workspace_reader.h"
#include "status/status.h"

namespace epccl::health {

// A peer that has failed or gone.
struct Departure {
  PeerState state;
  bool hadFailed;
  uint64_t finished;  // as in RankState: the launches in which it has done all its part
  std::string message;
};

// Finds out which peers have gone, on this node and on others, and how far each came. For one thread.
class FailureDetector {
 public:
  // The arguments must outlive the detector. `remote` is null on one node.
  FailureDetector(WorkspaceReader& reader, Liveness& liveness, RemoteLiveness* remote, status::Status& status)
      : reader_(reader),
        liveness_(liveness),
        remote_(remote),
        status_(status),
        peerStates_(reader.map().ranks, PeerState::kPresent) {}

  // Adds what has happened since the last look, and notes it in the status.
  void look();

  [[nodiscard]] const std::map<int, Departure>& departures() const { return departures_; }  // by rank
  void forget(int peer) { departures_.erase(peer); }
  // With masking, a connection that has ended without a word is no departure: either end may be at fault.
  std::vector<RemoteLiveness::Loss> takeLosses() { return std::exchange(losses_, {}); }

 private:
  void lookAtNode();
  void lookAtOtherNodes();

  WorkspaceReader& reader_;
  Liveness& liveness_;
  RemoteLiveness* remote_;
  status::Status& status_;
  std::vector<PeerState> peerStates_;  // [R], at the last look
  std::map<int, Departure> departures_;
  std::vector<RemoteLiveness::Loss> losses_;  // until they are known to matter
};

}  // namespace epccl::health
