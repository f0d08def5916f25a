#include "health/remote_liveness.h"

#include "bootstrap/frames.h"
#include "proxy/proxy.h"

namespace epccl::comm {
namespace {

constexpr size_t kLongestRemoteReason = 1000;

struct Standing {
  uint64_t finished;
  uint32_t completions;
  uint16_t failed;
  uint16_t presence;
};

}  // namespace

void RemoteLiveness::announce(PeerState presence, const RankState& state, std::string_view reason) {
  const Standing standing{state.finished, state.completions, state.failed != 0,
                          static_cast<uint16_t>(presence)};
  proxy_.leave(toBytes(standing).append(reason.substr(0, kLongestRemoteReason)));
}

std::optional<RemoteLiveness::Farewell> RemoteLiveness::readFarewell(int peer, std::string_view words) {
  const Standing standing = words.size() >= sizeof(Standing) ? take<Standing>(words) : Standing{};
  const auto presence = static_cast<PeerState>(standing.presence);
  if (presence == PeerState::kPresent || presence >= PeerState::kDied) return std::nullopt;
  const RankState state{
      .finished = standing.finished, .completions = standing.completions, .failed = standing.failed};
  return Farewell{peer, presence, state, std::string(words)};
}

void RemoteLiveness::collect(std::vector<Farewell>& farewells, std::vector<Loss>& losses) {
  for (const proxy::Disconnect& disconnect : proxy_.takeDisconnects()) {
    if (std::optional<Farewell> farewell =
            readFarewell(disconnect.peer, disconnect.leaveMessage.value_or(""))) {
      farewells.push_back(std::move(*farewell));
    } else {
      losses.push_back({disconnect.peer, disconnect.reason});
    }
  }
}

std::optional<uint32_t> RemoteLiveness::missedStep(int peer) const { return proxy_.missedStep(peer); }
bool RemoteLiveness::isAwaited() const { return proxy_.isAwaited(); }

}  // namespace epccl::comm
