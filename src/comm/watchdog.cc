#include "comm/watchdog.h"

#include "base/log.h"
#include "comm/rank_state.h"

namespace epccl::comm {
namespace {

constexpr std::chrono::milliseconds kPeriod{100};

}  // namespace

Watchdog::Watchdog(std::unique_ptr<Memory> roll, int rank, Engine& engine,
                   std::span<std::byte* const> workspaces, Status& status)
    : roll_(std::move(roll), rank), rank_(rank), engine_(engine), workspaces_(workspaces), status_(status) {
  for (int peer = 0; peer < std::ssize(workspaces); ++peer) {
    if (peer != rank && workspaces[peer] != nullptr) present_.push_back(peer);
  }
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
  announce(Presence::kDestroyed);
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

void Watchdog::announce(Presence presence) noexcept {
  if (announced_.exchange(true)) return;
  try {
    const std::optional<Error> failure =
        presence == Presence::kDestroyed ? status_.finalError() : std::nullopt;
    roll_.announce(presence, failure ? failure->what() : "");
  } catch (const std::bad_alloc&) {
    roll_.announce(presence, "");
  }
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
      if (started_ && !status_.failed()) inspect();
    } catch (const std::exception& error) {
      logTrace("rank {} cannot inspect its peers: {}", rank_,
               error.what());  // time-outs still bound its waits
    }
  }
  roll_.signOut();
}

Watchdog::Departure Watchdog::describeDeparture(int peer, Presence presence) const {
  const RankState state = readRankState(engine_, workspaces_[peer]);
  const uint64_t launches = state.finished >> kLaunchShift;
  const std::string reason = roll_.reasonOf(peer);
  const char* what = presence == Presence::kAborted     ? "aborted the communicator"
                     : presence == Presence::kDestroyed ? "is gone: it destroyed its communicator"
                                                        : "is gone: its process ended";
  // A failed rank counts the launches that it abandons too.
  return {presence == Presence::kAborted, state.failed != 0 ? 0 : launches << kLaunchShift,
          fmt::format("rank {} {} after step {}{}{}", peer, what,
                      static_cast<uint32_t>(launches) - state.completions - 1,
                      reason.empty() ? "" : ", having failed: ", reason)};
}

void Watchdog::inspect() {
  for (size_t index = present_.size(); index-- > 0;) {
    const int peer = present_[index];
    const Presence presence = roll_.presenceOf(peer);
    if (presence == Presence::kPresent) continue;
    departures_.push_back(describeDeparture(peer, presence));
    present_.erase(present_.begin() + static_cast<ptrdiff_t>(index));
    status_.noteDeparture(peer);
  }
  if (departures_.empty()) return;

  // Seen twice in the same call, which the first half of a split call, waiting for nobody, hardly is.
  const RankState own = readRankState(engine_, workspaces_[rank_]);
  const bool busy = own.started != own.finished;
  const bool waiting = busy && busyAfter_ == own.finished;
  busyAfter_ = busy ? std::optional(own.finished) : std::nullopt;

  for (const Departure& departure : departures_) {
    // An abort also fails a rank that is idle, once it has caught up.
    if (departure.aborted ? own.finished >= departure.finished
                          : waiting && own.started > departure.finished) {
      return status_.end({ncclRemoteError, departure.message});
    }
  }
}

}  // namespace epccl::comm
