#include "health/failure_detector.h"

#include <algorithm>

#include "health/rank_state.h"

namespace epccl::health {
namespace {

Departure describeDeparture(int peer, PeerState state, const RankState& progress, const std::string& reason) {
  const char* what = state == PeerState::kFailed      ? "stopped"
                     : state == PeerState::kAborted   ? "aborted the communicator"
                     : state == PeerState::kDestroyed ? "is gone: it destroyed its communicator"
                                                      : "is gone: its process ended";
  // A failed rank counts the launches that it abandons too.
  return {state, !reason.empty(),
          progress.failed != 0 ? 0 : progress.finished >> kLaunchShift << kLaunchShift,
          fmt::format("rank {} {} after step {}{}{}", peer, what, nextStep(progress) - 1,
                      reason.empty() ? "" : ", having failed: ", reason)};
}

}  // namespace

void FailureDetector::look() {
  lookAtNode();
  if (remote_ != nullptr) lookAtOtherNodes();
}

void FailureDetector::lookAtNode() {
  for (int peer = 0; peer < std::ssize(peerStates_); ++peer) {
    if (peer == reader_.rank() || !reader_.isOnNode(peer)) continue;
    const PeerState state = liveness_.stateOf(peer);
    if (state == peerStates_[peer]) continue;
    departures_[peer] = describeDeparture(peer, state, reader_.progressOf(peer), liveness_.reasonOf(peer));
    peerStates_[peer] = state;
    status_.noteDeparture(peer);
  }
}

void FailureDetector::lookAtOtherNodes() {
  std::vector<RemoteLiveness::DisconnectReason> disconnects;
  remote_->collect(disconnects, losses_);
  for (const RemoteLiveness::Loss& loss : losses_) status_.noteDeparture(loss.peer);
  for (const auto& [peer, state, progress, reason] : disconnects) {
    departures_[peer] = describeDeparture(peer, state, progress, reason);
    status_.noteDeparture(peer);
  }
  if (reader_.map().masking) return;
  // A rank that hears from the lost one only through a relay misses nothing itself, but sees the relay fail.
  const bool echoed =
      std::ranges::any_of(departures_, [](const auto& entry) { return entry.second.hadFailed; });
  std::erase_if(losses_, [&](const RemoteLiveness::Loss& loss) {
    const std::optional<uint32_t> missed = remote_->missedStep(loss.peer);
    if (!missed && !echoed) return false;
    departures_[loss.peer] = {
        PeerState::kDied, false, 0,
        fmt::format("rank {} is gone: its process ended{}, or the connection to it broke ({})", loss.peer,
                    missed ? fmt::format(" after step {}", *missed - 1) : "", loss.reason)};
    return true;
  });
}

}  // namespace epccl::health
