#include "health/departure_policy.h"

#include <utility>

#include "base/log.h"
#include "health/rank_state.h"

namespace epccl::health {
namespace {

// The first half of a split call, which waits for nobody, is hardly seen twice.
constexpr int kLooksAtAWait = 2;
// What a peer found, such as a disagreement, this rank's own call may be about to find and describe better.
constexpr int kLooksAfterAFailure = 12;

}  // namespace

void DeparturePolicy::apply(FailureDetector& detector) {
  const std::map<int, Departure>& departures = detector.departures();
  if (departures.empty()) return;
  const RankState own = reader_.progressOf(reader_.rank());
  if (std::exchange(busyAfter_, own.finished) != own.finished) busyLooks_ = 0;
  if (own.started != own.finished) ++busyLooks_;

  // Those that left of their own accord come first, as the others' failures may be only its echo.
  for (const bool echoes : {false, true}) {
    for (auto next = departures.begin(); next != departures.end();) {
      const auto& [peer, departure] = *next++;
      if (departure.hadFailed != echoes || own.finished < departure.finished) continue;
      if (reader_.map().masking) {
        gossip_.noteGone(peer, false);
        logWarn("rank {}: {}; it is masked", reader_.rank(), departure.message);
        detector.forget(peer);
      } else if (hasWaitedFor(departure)) {
        return failRank(departure.message, own);
      }
    }
  }
}

bool DeparturePolicy::hasWaitedFor(const Departure& departure) const {
  if (departure.state == PeerState::kAborted) return true;  // which also fails a rank that is idle
  return busyLooks_ >= (departure.state == PeerState::kFailed ? kLooksAfterAFailure : kLooksAtAWait);
}

// As the engine's own errors do, it names the call if one is running: the latest that this rank has begun.
void DeparturePolicy::failRank(const std::string& message, const RankState& own) {
  const int rank = reader_.rank();
  std::string call;
  const uint32_t next = nextStep(own);
  for (uint32_t step = next; own.started != own.finished && call.empty() && step != next - kBanks; --step) {
    const uint64_t word = reader_.ownSignal(reader_.map().header(step, rank, kFieldOperation));
    if (stepOf(word) != step) continue;
    const uint64_t flags = reader_.ownSignal(reader_.map().header(step, rank, kFieldFlags));
    call = nameCall(rank, namedOperation(valueOf(word), stepOf(flags) == step ? valueOf(flags) : 0), step) +
           ": ";
  }
  status_.end({ncclRemoteError, call + message});
}

}  // namespace epccl::health
