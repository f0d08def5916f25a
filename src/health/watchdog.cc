#include "health/watchdog.h"

#include <utility>

#include "base/log.h"
#include "health/rank_state.h"

namespace epccl::health {
namespace {

constexpr std::chrono::milliseconds kPeriod{100};

}  // namespace

Watchdog::Watchdog(std::unique_ptr<Liveness> liveness, int rank, const RankSet& members, Engine& engine,
                   const WorkspaceMap& map, std::span<std::byte* const> workspaces, status::Status& status,
                   Gossip& gossip, proxy::Proxy* proxy)
    : liveness_(std::move(liveness)),
      remoteLiveness_(proxy != nullptr ? std::make_unique<RemoteLiveness>(*proxy) : nullptr),
      rank_(rank),
      engine_(engine),
      workspace_(workspaces[rank]),
      status_(status),
      gossip_(gossip),
      reader_(engine, status.block(), rank, map, workspaces),
      detector_(reader_, *liveness_, remoteLiveness_.get(), status),
      policy_(reader_, gossip, status),
      retryTimer_(reader_, remoteLiveness_.get(), gossip, status.rejectedCalls(),
                  readRankState(engine, workspace_)),
      enforced_(~members) {
  std::promise<void> promise;
  std::future<void> locked = promise.get_future();
  thread_ = std::thread(&Watchdog::run, this, std::move(promise));
  try {
    locked.get();
  } catch (...) {
    thread_.join();
    throw;
  }
  gossip_.onEviction([this] {
    hasNews_ = true;
    wake_.notify_one();  // without the lock, which a copy may hold up; a missed call costs one period
  });
}

Watchdog::~Watchdog() {
  gossip_.onEviction(nullptr);
  if (!retired_) announce(PeerState::kDestroyed, true);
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

void Watchdog::retire() {
  const std::lock_guard lock(mutex_);
  retired_ = true;
}

RankSet Watchdog::masked() {
  const std::lock_guard lock(mutex_);
  return reader_.masked();
}

void Watchdog::enforceNow() {
  const std::lock_guard lock(mutex_);
  enforce();
}

void Watchdog::announce(PeerState state, bool withReason) noexcept {
  const std::lock_guard lock(announcing_);
  if (announced_ != PeerState::kPresent && announced_ != PeerState::kFailed) return;
  if (std::exchange(announced_, state) == state) return;
  try {
    const std::optional<Error> failure = withReason ? status_.finalError() : std::nullopt;
    const char* reason = failure ? failure->what() : "";
    liveness_->announce(state, reason);
    if (remoteLiveness_) remoteLiveness_->announce(state, readRankState(engine_, workspace_), reason);
  } catch (const std::exception&) {
    liveness_->announce(state, "");  // other nodes see the connections close
  }
}

void Watchdog::abort(const Error& reason) {
  aborting_ = true;  // other nodes hear only the first announcement, which must not be of a mere failure
  status_.end(reason);
  announce(PeerState::kAborted);
}

void Watchdog::run(std::promise<void> locked) {
  try {
    liveness_->enter();
  } catch (...) {
    return locked.set_exception(std::current_exception());
  }
  locked.set_value();
  for (std::unique_lock lock(mutex_); !stopping_;) {
    wake_.wait_for(lock, kPeriod, [&] { return stopping_ || hasNews_.exchange(false); });
    try {
      if (started_ && !retired_ && !stopping_) lookAround();
    } catch (const std::exception& error) {
      // Time-outs still bound its waits.
      logTrace("rank {} cannot inspect its peers: {}", rank_, error.what());
    }
  }
  liveness_->leave();
}

void Watchdog::lookAround() {
  if (status_.failed()) {
    if (!aborting_) announce(PeerState::kFailed, true);
    // A graph that waits for nobody would go on as if all were well.
    if (reader_.map().masking && !enforced_[rank_]) reader_.tell(rank_);
    enforced_.set(rank_);
    return;
  }
  detector_.look();
  policy_.apply(detector_);
  if (reader_.map().masking) {
    for (const RemoteLiveness::Loss& loss : detector_.takeLosses())
      remoteLiveness_->isEvicted(loss.peer) ? gossip_.noteGone(loss.peer, true) : gossip_.noteLost(loss.peer);
    enforce();
  }
  if (const std::optional<Error> expired = retryTimer_.check()) {
    status_.end(*expired);
    announce(PeerState::kAborted, true);
  }
}

void Watchdog::enforce() {
  for (const int peer : ranksIn(gossip_.out() & ~enforced_)) {
    if (status_.failed()) return;  // a rank that is out itself must evict nobody
    reader_.evict(peer);
    if (!reader_.isOnNode(peer)) remoteLiveness_->evict(peer);
    status_.noteDeparture(peer);
    enforced_.set(peer);
  }
}

}  // namespace epccl::health
