#include "health/watchdog.h"

#include <algorithm>

#include "base/log.h"
#include "base/settings.h"
#include "health/rank_state.h"

namespace epccl::comm {
namespace {

constexpr std::chrono::milliseconds kPeriod{100};
// The first half of a split call, which waits for nobody, is hardly seen twice.
constexpr int kLooksAtAWait = 2;
// What a peer found, such as a disagreement, this rank's own call may be about to find and describe better.
constexpr int kLooksAfterAFailure = 12;

}  // namespace

Watchdog::Watchdog(std::unique_ptr<Memory> roll, int rank, Engine& engine, const WorkspaceMap& map,
                   std::span<std::byte* const> workspaces, Status& status, proxy::Proxy* proxy)
    : roll_(std::move(roll), rank),
      rank_(rank),
      engine_(engine),
      map_(map),
      workspaces_(workspaces),
      status_(status),
      probe_(engine, status.link(), rank, map, workspaces),
      presences_(workspaces.size(), PeerState::kPresent),
      retrySeconds_(settings::seconds("EPCCL_RETRY_TIMEOUT")),
      firstLaunch_(readRankState(engine, workspaces[rank]).started) {
  if (proxy != nullptr) remoteRoll_.emplace(*proxy);
  std::promise<void> promise;
  std::future<void> signedIn = promise.get_future();
  thread_ = std::thread(&Watchdog::run, this, std::move(promise));
  try {
    signedIn.get();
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

void Watchdog::announce(PeerState presence, bool withReason) noexcept {
  const std::lock_guard lock(announcing_);
  if (announced_ != PeerState::kPresent && announced_ != PeerState::kFailed) return;
  if (std::exchange(announced_, presence) == presence) return;
  try {
    const std::optional<Error> failure = withReason ? status_.finalError() : std::nullopt;
    const char* reason = failure ? failure->what() : "";
    roll_.announce(presence, reason);
    if (remoteRoll_) remoteRoll_->announce(presence, readRankState(engine_, workspaces_[rank_]), reason);
  } catch (const std::exception&) {
    roll_.announce(presence, "");  // other nodes see the connections close
  }
}

void Watchdog::abort(const Error& reason) {
  aborting_ = true;  // other nodes hear only the first announcement, which must not be of a mere failure
  status_.end(reason);
  announce(PeerState::kAborted);
}

void Watchdog::run(std::promise<void> signedIn) {
  try {
    roll_.signIn();
  } catch (...) {
    return signedIn.set_exception(std::current_exception());
  }
  signedIn.set_value();
  for (std::unique_lock lock(mutex_); !wake_.wait_for(lock, kPeriod, [&] { return stopping_; });) {
    try {
      if (started_) lookAround();
    } catch (const std::exception& error) {
      logTrace("rank {} cannot inspect its peers: {}", rank_,
               error.what());  // time-outs still bound its waits
    }
  }
  roll_.signOut();
}

void Watchdog::lookAround() {
  if (status_.failed()) return aborting_ ? void() : announce(PeerState::kFailed, true);
  noteDepartures();
  if (remoteRoll_) noteRemoteDepartures();
  inspectDepartures();
  inspectRefusal();
}

Watchdog::Departure Watchdog::describeDeparture(int peer, PeerState presence, const RankState& state,
                                                const std::string& reason) {
  const char* what = presence == PeerState::kFailed      ? "stopped"
                     : presence == PeerState::kAborted   ? "aborted the communicator"
                     : presence == PeerState::kDestroyed ? "is gone: it destroyed its communicator"
                                                         : "is gone: its process ended";
  // A failed rank counts the launches that it abandons too.
  return {presence, !reason.empty(), state.failed != 0 ? 0 : state.finished >> kLaunchShift << kLaunchShift,
          fmt::format("rank {} {} after step {}{}{}", peer, what, nextStep(state) - 1,
                      reason.empty() ? "" : ", having failed: ", reason)};
}

void Watchdog::noteDepartures() {
  for (int peer = 0; peer < std::ssize(presences_); ++peer) {
    if (peer == rank_ || workspaces_[peer] == nullptr) continue;
    const PeerState presence = roll_.presenceOf(peer);
    if (presence == presences_[peer]) continue;
    departures_[peer] = describeDeparture(peer, presence, probe_.stateOf(peer), roll_.reasonOf(peer));
    presences_[peer] = presence;
    status_.noteDeparture(peer);
  }
}

void Watchdog::noteRemoteDepartures() {
  std::vector<RemoteLiveness::Farewell> farewells;
  remoteRoll_->collect(farewells, losses_);
  for (const RemoteLiveness::Loss& loss : losses_) status_.noteDeparture(loss.peer);
  for (const auto& [peer, presence, state, reason] : farewells) {
    departures_[peer] = describeDeparture(peer, presence, state, reason);
    status_.noteDeparture(peer);
  }
  // A rank that hears from the lost one only through a relay misses nothing itself, but sees the relay fail.
  const bool echoed = !map_.masking && std::ranges::any_of(departures_, [](const auto& entry) {
    return entry.second.hadFailed;
  });
  std::erase_if(losses_, [&](const RemoteLiveness::Loss& loss) {
    const std::optional<uint32_t> missed = remoteRoll_->missedStep(loss.peer);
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
  const RankState own = probe_.stateOf(rank_);
  if (std::exchange(busyAfter_, own.finished) != own.finished) busyLooks_ = 0;
  if (own.started != own.finished) ++busyLooks_;

  // Those that left of their own accord come first, as the others' failures may be only its echo.
  for (const bool echoes : {false, true}) {
    for (auto next = departures_.begin(); next != departures_.end();) {
      const auto entry = next++;
      const auto& [peer, departure] = *entry;
      if (departure.hadFailed != echoes || own.finished < departure.finished) continue;
      if (map_.masking) {
        probe_.evict(peer);
        logWarn("rank {}: {}; it is masked", rank_, departure.message);
        departures_.erase(entry);
      } else if (departure.presence == PeerState::kAborted ||  // which also fails a rank that is idle
                 busyLooks_ >=
                     (departure.presence == PeerState::kFailed ? kLooksAfterAFailure : kLooksAtAWait)) {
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
    const uint64_t word = probe_.ownSignal(map_.header(step, rank_, kFieldOperation));
    if (stepOf(word) == step) call = nameCall(rank_, static_cast<Operation>(valueOf(word)), step) + ": ";
  }
  status_.end({ncclRemoteError, call + message});
}

void Watchdog::inspectRefusal() {
  const std::optional<RejectedCalls::Refusal> refusal = status_.refusals().unanswered();
  if (!refusal) return;
  const RankState own = probe_.stateOf(rank_);
  if (!awaitedRetry_ || awaitedRetry_->refusal != refusal->number) {
    // The stream may be far behind the host, and then peers wait for an earlier call.
    if (own.started != own.finished || (own.finished - firstLaunch_) >> kLaunchShift < refusal->eagerLaunches)
      return;
    awaitedRetry_ = {refusal->number, own.started};
  }
  if (own.started != awaitedRetry_->started)
    return status_.refusals().dismiss(refusal->number);  // by a graph

  const uint32_t step = nextStep(own);
  for (int peer = 0; peer < map_.ranks && !awaitedRetry_->patience; ++peer) {
    if ((remoteRoll_ && remoteRoll_->isAwaited()) ||
        stepOf(probe_.ownSignal(map_.header(step, peer, kFieldOperation))) == step) {
      awaitedRetry_->patience = Deadline::after(retrySeconds_);
    }
  }
  if (!awaitedRetry_->patience || !awaitedRetry_->patience->expired()) return;
  status_.end(
      {ncclInvalidUsage,
       fmt::format("rank {} did not repeat its refused call of step {} within {} s (EPCCL_RETRY_TIMEOUT): {}",
                   rank_, step, retrySeconds_, refusal->message)});
  announce(PeerState::kAborted, true);
}

}  // namespace epccl::comm
