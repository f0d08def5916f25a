#include "health/retry_timer.h"

#include "base/settings.h"
#include "health/rank_state.h"

namespace epccl::health {

RetryTimer::RetryTimer(WorkspaceReader& reader, const RemoteLiveness* remote, Gossip& gossip,
                       status::RejectedCalls& rejectedCalls, const RankState& initial)
    : reader_(reader),
      remote_(remote),
      gossip_(gossip),
      rejectedCalls_(rejectedCalls),
      seconds_(settings::seconds("EPCCL_RETRY_TIMEOUT")),
      firstLaunch_(initial.started) {}

std::optional<Error> RetryTimer::check() {
  const std::optional<status::RejectedCalls::Rejection> rejection = rejectedCalls_.unanswered();
  if (!rejection) return std::nullopt;
  const RankState own = reader_.progressOf(reader_.rank());
  if (!awaited_ || awaited_->rejection != rejection->number) {
    // The stream may be far behind the host, and then peers wait for an earlier call.
    const uint64_t launches = (own.finished - firstLaunch_) >> kLaunchShift;
    if (own.started != own.finished || launches < rejection->eagerLaunches) return std::nullopt;
    awaited_ = {rejection->number, own.started};
  }
  if (own.started != awaited_->started) {
    rejectedCalls_.dismiss(rejection->number);  // a graph has made the call
    return std::nullopt;
  }

  const uint32_t step = nextStep(own);
  const bool hasAsked = awaited_->deadline.has_value();
  if (!hasAsked && !isPeerWaitingIn(step)) return std::nullopt;
  if (!hasAsked) awaited_->deadline = Deadline::after(seconds_);
  if (gossip_.allHadRefusal()) {
    rejectedCalls_.dismiss(rejection->number);
    return std::nullopt;
  }
  if (!hasAsked || !awaited_->deadline->expired()) return std::nullopt;
  return Error(
      ncclInvalidUsage,
      fmt::format("rank {} did not repeat its refused call of step {} within {} s (EPCCL_RETRY_TIMEOUT): {}",
                  reader_.rank(), step, seconds_, rejection->message));
}

bool RetryTimer::isPeerWaitingIn(uint32_t step) {
  if (remote_ != nullptr && remote_->isAwaited()) return true;
  const WorkspaceMap& map = reader_.map();
  for (int peer = 0; peer < map.ranks; ++peer) {
    if (stepOf(reader_.ownSignal(map.header(step, peer, kFieldOperation))) == step) return true;
  }
  return false;
}

}  // namespace epccl::health
