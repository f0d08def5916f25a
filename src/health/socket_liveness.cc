#include "health/socket_liveness.h"

#include "base/deadline.h"
#include "base/error.h"

namespace epccl::health {

// A message is the state in one byte, and then the reason.
void SocketLiveness::announce(PeerState state, std::string_view reason) {
  constexpr size_t kLongestReason = 400;
  constexpr double kSendSeconds = 0.5;
  const std::lock_guard lock(mutex_);
  const std::string message = static_cast<char>(state) + std::string(reason.substr(0, kLongestReason));
  for (const int peer : connections_->peers()) connections_->sendControl(peer, message);
  for (const Deadline end = Deadline::after(kSendSeconds); !connections_->drained() && !end.expired();)
    connections_->progress(*this);
}

PeerState SocketLiveness::stateOf(int peer) {
  const std::lock_guard lock(mutex_);
  while (connections_->progress(*this)) continue;
  return peers_[peer].state;
}

std::string SocketLiveness::reasonOf(int peer) const {
  const std::lock_guard lock(mutex_);
  return peers_.at(peer).reason;
}

void SocketLiveness::onControl(int peer, std::string_view message) {
  const auto state = static_cast<PeerState>(message.empty() ? 0 : message.front());
  if (state == PeerState::kPresent || state > PeerState::kDied)
    fail(ncclRemoteError, "it announced an unknown state");
  Peer& theirs = peers_[peer];
  if (theirs.state == PeerState::kPresent) theirs.reason = message.substr(1);
  theirs.state = state;
}

void SocketLiveness::onClosed(int peer, const std::optional<std::string>& /*closeMessage*/,
                              const std::string& /*reason*/) {
  PeerState& state = peers_[peer].state;
  if (state == PeerState::kPresent || state == PeerState::kFailed) state = PeerState::kDied;
}

}  // namespace epccl::health
