#include "proxy/proxy.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "protocol/fault.h"

namespace epccl::proxy {
namespace {

using namespace std::chrono_literals;

// Longer than the gaps between the layers of a model, so that only its first call finds the proxy asleep.
constexpr auto kRecent = 250ms;
// Sleeps, when the engine cannot end them: beside recent work on a crowded machine, and when idle.
constexpr auto kNap = 20us;
constexpr auto kDoze = 1ms;
constexpr auto kLongestSleep = 100ms;
constexpr auto kStallCheck = 10ms;
constexpr auto kLeaveTimeout = 500ms;

// The first byte of a close message.
constexpr char kLeft = 'F';
constexpr char kEviction = 'E';

}  // namespace

Proxy::Proxy(Setup setup, net::Rma& endpoint)
    : setup_(std::move(setup)),
      endpoint_(endpoint),
      progress_(setup_.rank, *setup_.topology, setup_.map, setup_.signals, setup_.firstStep, endpoint),
      headways_(setup_.map.ranks, {0, Clock::now()}),
      bell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!bell_) failErrno("cannot open an event descriptor (the limit is `ulimit -n`)");
  for (int peer = 0; peer < setup_.map.ranks; ++peer) {
    if (setup_.topology->nodeOf(peer) != setup_.topology->nodeOf(setup_.rank) &&
        !std::ranges::binary_search(endpoint.peers(), peer)) {
      progress_.drop(peer);
    }
  }
  thread_ = std::thread(&Proxy::run, this);
}

Proxy::~Proxy() { leave(std::nullopt); }

// Both sides exchange, so either the proxy's last look sees what was posted or this sees that it sleeps.
void Proxy::wake() {
  if (asleep_.exchange(false)) (void)eventfd_write(bell_.get(), 1);
}

void Proxy::leave(const std::optional<std::string>& leaveMessage) {
  std::call_once(left_, [&] {
    leaveMessage_ = leaveMessage;
    leaving_ = true;
    wake();
    thread_.join();
  });
}

void Proxy::evict(int peer) {
  progress_.markEvicted(peer);
  wake();
}

std::vector<Disconnect> Proxy::takeDisconnects() {
  const std::lock_guard lock(mutex_);
  return std::exchange(disconnects_, {});
}

void Proxy::run() {
  pthread_setname_np(pthread_self(), "epccl-proxy");
  const auto guarded = [&](void (Proxy::*work)()) {
    try {
      (this->*work)();
    } catch (const std::exception& error) {
      const auto* known = dynamic_cast<const Error*>(&error);
      setup_.onFailure({known != nullptr ? known->code() : ncclInternalError,
                        fmt::format("the proxy of rank {} failed: {}", setup_.rank, error.what())});
    }
  };
  guarded(&Proxy::serve);
  while (!leaving_) std::this_thread::sleep_for(kDoze);
  guarded(&Proxy::closeAll);
}

void Proxy::serve() {
  if (setup_.onStart) setup_.onStart();
  while (!leaving_) {
    if (round()) {
      lastWork_ = Clock::now();
    } else {
      idle(Clock::now() - lastWork_);
    }
  }
  const Clock::time_point began = Clock::now();
  for (round(); !endpoint_.drained() && Clock::now() - began < kLeaveTimeout;) {
    if (!round()) std::this_thread::sleep_for(kDoze);
  }
}

bool Proxy::round() {
  if (setup_.map.masking) passEvictionsOn();
  bool moved = progress_.collect();
  moved |= endpoint_.progress(*this);
  moved |= progress_.finishSteps();
  if (!moved) reportStalls();
  return moved;
}

void Proxy::idle(Clock::duration quiet) {
  if (quiet < kRecent && !setup_.crowded) return std::this_thread::yield();
  sleep(setup_.engineWakes ? kLongestSleep : quiet < kRecent ? kNap : Clock::duration(kDoze));
}

void Proxy::sleep(Clock::duration longest) {
  std::array<pollfd, 2> watched{{{bell_.get(), POLLIN, 0}, {endpoint_.prepareToSleep(), POLLIN, 0}}};
  asleep_.exchange(true);
  const bool moved = round();
  if (!moved && !leaving_) {
    const timespec time{0, std::chrono::nanoseconds(longest).count()};
    ppoll(watched.data(), watched.size(), &time, nullptr);
  }
  // A GPU's call was only enqueued when it woke the proxy, so that counts as work.
  if (!asleep_.exchange(false) || moved) lastWork_ = Clock::now();
  eventfd_t rings = 0;
  if (watched[0].revents != 0) (void)eventfd_read(bell_.get(), &rings);
}

void Proxy::passEvictionsOn() {
  for (const int peer : endpoint_.peers()) {
    if (progress_.isDropped(peer) || !progress_.isEvicted(peer)) continue;
    endpoint_.close(peer, std::string(1, kEviction));
    recordDisconnect({peer, std::nullopt, "it was masked"});
  }
}

// A peer may send its whole part and then vanish before it has taken ours. The engine then waits only for the
// proxy, and cannot say who is at fault.
void Proxy::reportStalls() {
  const Clock::time_point now = Clock::now();
  if (now - lastStallCheck_ < kStallCheck) return;
  lastStallCheck_ = now;
  for (const int peer : endpoint_.peers()) {
    if (progress_.isDropped(peer)) continue;
    Headway& headway = headways_[peer];
    if (headway.queued != progress_.queuedFor(peer) || endpoint_.drainedFor(peer)) {
      headway = {progress_.queuedFor(peer), now};
    } else {
      setup_.onStall(peer, std::chrono::duration<double>(now - headway.since).count());
    }
  }
}

void Proxy::closeAll() {
  for (const int peer : endpoint_.peers()) endpoint_.close(peer, leaveMessage_ ? kLeft + *leaveMessage_ : "");
  for (const Clock::time_point began = Clock::now();
       endpoint_.closing() && Clock::now() - began < kLeaveTimeout;) {
    if (!endpoint_.progress(*this)) std::this_thread::sleep_for(kDoze);
  }
}

void Proxy::recordDisconnect(Disconnect disconnect) {
  progress_.drop(disconnect.peer);
  const std::lock_guard lock(mutex_);
  disconnects_.push_back(std::move(disconnect));
}

void Proxy::onControl(int peer, std::string_view message) { progress_.deliver(peer, parseControl(message)); }

void Proxy::onClosed(int peer, const std::optional<std::string>& closeMessage, const std::string& reason) {
  const std::string message = closeMessage.value_or("");
  // First, or this rank's call could take the lost link for a flushed one, and end as if all were well.
  if (message.starts_with(kEviction)) setup_.onFailure(describeEviction(setup_.rank, peer));
  recordDisconnect(
      {peer, message.starts_with(kLeft) ? std::optional(message.substr(1)) : std::nullopt, reason});
}

}  // namespace epccl::proxy
