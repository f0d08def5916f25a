#include "health/remote_liveness.h"

#include "bootstrap/frames.h"
#include "proxy/proxy.h"

namespace epccl::health {
namespace {

constexpr size_t kLongestRemoteReason = 1000;

struct WireState {
  uint64_t finished;
  uint32_t completions;
  uint16_t failed;
  uint16_t state;
};

}  // namespace

void RemoteLiveness::announce(PeerState state, const RankState& progress, std::string_view reason) {
  const WireState wire{progress.finished, progress.completions, progress.failed != 0,
                       static_cast<uint16_t>(state)};
  proxy_.leave(bootstrap::toBytes(wire).append(reason.substr(0, kLongestRemoteReason)));
}

std::optional<RemoteLiveness::DisconnectReason> RemoteLiveness::parseDisconnectReason(
    int peer, std::string_view bytes) {
  const WireState wire = bytes.size() >= sizeof(WireState) ? bootstrap::take<WireState>(bytes) : WireState{};
  const auto state = static_cast<PeerState>(wire.state);
  if (state == PeerState::kPresent || state >= PeerState::kDied) return std::nullopt;
  const RankState progress{.finished = wire.finished, .completions = wire.completions, .failed = wire.failed};
  return DisconnectReason{peer, state, progress, std::string(bytes)};
}

void RemoteLiveness::collect(std::vector<DisconnectReason>& disconnects, std::vector<Loss>& losses) {
  for (const proxy::Disconnect& disconnect : proxy_.takeDisconnects()) {
    if (std::optional<DisconnectReason> given =
            parseDisconnectReason(disconnect.peer, disconnect.leaveMessage.value_or(""))) {
      disconnects.push_back(std::move(*given));
    } else {
      losses.push_back({disconnect.peer, disconnect.reason});
    }
  }
}

std::optional<uint32_t> RemoteLiveness::missedStep(int peer) const { return proxy_.missedStep(peer); }
void RemoteLiveness::evict(int peer) { proxy_.evict(peer); }
bool RemoteLiveness::isEvicted(int peer) const { return proxy_.isEvicted(peer); }
bool RemoteLiveness::isAwaited() const { return proxy_.isAwaited(); }

}  // namespace epccl::health
