#include "health/watchdog.h"

#include <algorithm>

#include "base/log.h"
#include "base/settings.h"
#include "health/rank_state.h"

namespace epccl::health {
namespace {

constexpr std::chrono::milliseconds kPeriod{100};
// The first half of a split call, which waits for nobody, is hardly seen twice.
constexpr int kLooksAtAWait = 2;
// What a peer found, such as a disagreement, this rank's own call may be about to find and describe better.
constexpr int kLooksAfterAFailure = 12;

}  // namespace

Watchdog::Watchdog(std::unique_ptr<Memory> livenessTable, int rank, Engine& engine, const WorkspaceMap& map,
                   std::span<std::byte* const> workspaces, status::Status& status, proxy::Proxy* proxy)
    : liveness_(std::move(livenessTable), rank),
      rank_(rank),
      engine_(engine),
      map_(map),
      workspaces_(workspaces),
      status_(status),
      reader_(engine, status.block(), rank, map, workspaces),
      peerStates_(workspaces.size(), PeerState::kPresent),
      retrySeconds_(settings::seconds("EPCCL_RETRY_TIMEOUT")),
      firstLaunch_(readRankState(engine, workspaces[rank]).started) {
  if (proxy != nullptr) remoteLiveness_.emplace(*proxy);
  std::promise<void> promise;
  std::future<void> locked = promise.get_future();
  thread_ = std::thread(&Watchdog::run, this, std::move(promise));
  try {
    locked.get();
  } catch (...) {
    thread_.join();
    throw;
  }
}

Watchdog::~Watchdog() {
  announce(PeerState::kDestroyed, true);
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void Watchdog::start() {
  const std::lock_guard lock(mutex_);
  started_ = true;
}

void Watchdog::announce(PeerState state, bool withReason) noexcept {
  const std::lock_guard lock(announcing_);
  if (announced_ != PeerState::kPresent && announced_ != PeerState::kFailed) return;
  if (std::exchange(announced_, state) == state) return;
  try {
    const std::optional<Error> failure = withReason ? status_.finalError() : std::nullopt;
    const char* reason = failure ? failure->what() : "";
    liveness_.announce(state, reason);
    if (remoteLiveness_) remoteLiveness_->announce(state, readRankState(engine_, workspaces_[rank_]), reason);
  } catch (const std::exception&) {
    liveness_.announce(state, "");  // other nodes see the connections close
  }
}

void Watchdog::abort(const Error& reason) {
  aborting_ = true;  // other nodes hear only the first announcement, which must not be of a mere failure
  status_.end(reason);
  announce(PeerState::kAborted);
}

void Watchdog::run(std::promise<void> locked) {
  try {
    liveness_.lockOwnEntry();
  } catch (...) {
    return locked.set_exception(std::current_exception());
  }
  locked.set_value();
  for (std::unique_lock lock(mutex_); !wake_.wait_for(lock, kPeriod, [&] { return stopping_; });) {
    try {
      if (started_) lookAround();
    } catch (const std::exception& error) {
      logTrace("rank {} cannot inspect its peers: {}", rank_,
               error.what());  // time-outs still bound its waits
    }
  }
  liveness_.unlockOwnEntry();
}

void Watchdog::lookAround() {
  if (status_.failed()) return aborting_ ? void() : announce(PeerState::kFailed, true);
  noteDepartures();
  if (remoteLiveness_) noteRemoteDepartures();
  inspectDepartures();
  inspectRejection();
}

Watchdog::Departure Watchdog::describeDeparture(int peer, PeerState state, const RankState& progress,
                                                const std::string& reason) {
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

void Watchdog::noteDepartures() {
  for (int peer = 0; peer < std::ssize(peerStates_); ++peer) {
    if (peer == rank_ || workspaces_[peer] == nullptr) continue;
    const PeerState state = liveness_.stateOf(peer);
    if (state == peerStates_[peer]) continue;
    departures_[peer] = describeDeparture(peer, state, reader_.stateOf(peer), liveness_.reasonOf(peer));
    peerStates_[peer] = state;
    status_.noteDeparture(peer);
  }
}

void Watchdog::noteRemoteDepartures() {
  std::vector<RemoteLiveness::DisconnectReason> disconnects;
  remoteLiveness_->collect(disconnects, losses_);
  for (const RemoteLiveness::Loss& loss : losses_) status_.noteDeparture(loss.peer);
  for (const auto& [peer, state, progress, reason] : disconnects) {
    departures_[peer] = describeDeparture(peer, state, progress, reason);
    status_.noteDeparture(peer);
  }
  // A rank that hears from the lost one only through a relay misses nothing itself, but sees the relay fail.
  const bool echoed = !map_.masking && std::ranges::any_of(departures_, [](const auto& entry) {
    return entry.second.hadFailed;
  });
  std::erase_if(losses_, [&](const RemoteLiveness::Loss& loss) {
    const std::optional<uint32_t> missed = remoteLiveness_->missedStep(loss.peer);
    if (!missed && !echoed) return false;
    departures_[loss.peer] = {
        PeerState::kDied, false, 0,
        fmt::format("rank {} is gone: its process ended{}, or the connection to it broke ({})", loss.peer,
                    missed ? fmt::format(" after step {}", *missed - 1) : "", loss.reason)};
    return true;
  });
}

void Watchdog::inspectDepartures() {
  if (departures_.empty()) return;
  const RankState own = reader_.stateOf(rank_);
  if (std::exchange(busyAfter_, own.finished) != own.finished) busyLooks_ = 0;
  if (own.started != own.finished) ++busyLooks_;

  // Those that left of their own accord come first, as the others' failures may be only its echo.
  for (const bool echoes : {false, true}) {
    for (auto next = departures_.begin(); next != departures_.end();) {
      const auto entry = next++;
      const auto& [peer, departure] = *entry;
      if (departure.hadFailed != echoes || own.finished < departure.finished) continue;
      if (map_.masking) {
        reader_.evict(peer);
        logWarn("rank {}: {}; it is masked", rank_, departure.message);
        departures_.erase(entry);
      } else if (departure.state == PeerState::kAborted ||  // which also fails a rank that is idle
                 busyLooks_ >=
                     (departure.state == PeerState::kFailed ? kLooksAfterAFailure : kLooksAtAWait)) {
        return end(departure.message, own);
      }
    }
  }
}

// As the engine's own errors do, it names the call if one is running: the latest that this rank has begun.
void Watchdog::end(const std::string& message, const RankState& own) {
  std::string call;
  const uint32_t next = nextStep(own);
  for (uint32_t step = next; own.started != own.finished && call.empty() && step != next - kBanks; --step) {
    const uint64_t word = reader_.ownSignal(map_.header(step, rank_, kFieldOperation));
    if (stepOf(word) == step) call = nameCall(rank_, static_cast<Operation>(valueOf(word)), step) + ": ";
  }
  status_.end({ncclRemoteError, call + message});
}

void Watchdog::inspectRejection() {
  const std::optional<status::RejectedCalls::Rejection> rejection = status_.rejectedCalls().unanswered();
  if (!rejection) return;
  const RankState own = reader_.stateOf(rank_);
  if (!awaitedRetry_ || awaitedRetry_->rejection != rejection->number) {
    // The stream may be far behind the host, and then peers wait for an earlier call.
    if (own.started != own.finished ||
        (own.finished - firstLaunch_) >> kLaunchShift < rejection->eagerLaunches)
      return;
    awaitedRetry_ = {rejection->number, own.started};
  }
  if (own.started != awaitedRetry_->started)
    return status_.rejectedCalls().dismiss(rejection->number);  // by a graph

  const uint32_t step = nextStep(own);
  for (int peer = 0; peer < map_.ranks && !awaitedRetry_->deadline; ++peer) {
    if ((remoteLiveness_ && remoteLiveness_->isAwaited()) ||
        stepOf(reader_.ownSignal(map_.header(step, peer, kFieldOperation))) == step) {
      awaitedRetry_->deadline = Deadline::after(retrySeconds_);
    }
  }
  if (!awaitedRetry_->deadline || !awaitedRetry_->deadline->expired()) return;
  status_.end(
      {ncclInvalidUsage,
       fmt::format("rank {} did not repeat its refused call of step {} within {} s (EPCCL_RETRY_TIMEOUT): {}",
                   rank_, step, retrySeconds_, rejection->message)});
  announce(PeerState::kAborted, true);
}

}  // namespace epccl::health
