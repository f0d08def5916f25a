#include "comm/remote_roll.h"

#include "comm/frames.h"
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

void RemoteRoll::announce(Presence presence, const RankState& state, std::string_view reason) {
  const Standing standing{state.finished, state.completions, state.failed != 0,
                          static_cast<uint16_t>(presence)};
  proxy_.leave(toBytes(standing).append(reason.substr(0, kLongestRemoteReason)));
}

void RemoteRoll::collect(std::vector<Farewell>& farewells, std::vector<Loss>& losses) {
  for (const proxy::Parting& parting : proxy_.takePartings()) {
    std::string_view words = parting.farewell ? std::string_view(*parting.farewell) : "";
    const Standing standing = words.size() >= sizeof(Standing) ? take<Standing>(words) : Standing{};
    const auto presence = static_cast<Presence>(standing.presence);
    if (presence == Presence::kPresent || presence >= Presence::kDied) {
      losses.push_back({parting.peer, parting.reason});
      continue;
    }
    farewells.push_back(
        {parting.peer,
         presence,
         {.finished = standing.finished, .completions = standing.completions, .failed = standing.failed},
         std::string(words)});
  }
}

std::optional<uint32_t> RemoteRoll::missedStep(int peer) const { return proxy_.missedStep(peer); }
bool RemoteRoll::isAwaited() const { return proxy_.isAwaited(); }

}  // namespace epccl::comm
