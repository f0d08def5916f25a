#include "proxy/proxy.h"

#include <poll.h>
#include <sys/eventfd.h>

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
constexpr auto kLeavingPatience = 500ms;

// The first byte of last words.
constexpr char kFarewell = 'F';
constexpr char kEviction = 'E';

}  // namespace

Proxy::Proxy(Setup setup, net::RmaEndpoint& mesh)
    : setup_(std::move(setup)),
      mesh_(mesh),
      carrier_(setup_.rank, *setup_.topology, setup_.map, setup_.mailboxes, setup_.firstStep, mesh),
      bell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!bell_) failErrno("cannot open an event descriptor (the limit is `ulimit -n`)");
  thread_ = std::thread(&Proxy::run, this);
}

Proxy::~Proxy() { leave(std::nullopt); }

// Both sides exchange, so either the proxy's last look sees what was posted or this sees that it sleeps.
void Proxy::wake() {
  if (asleep_.exchange(false)) (void)eventfd_write(bell_.get(), 1);
}

void Proxy::leave(const std::optional<std::string>& farewell) {
  std::call_once(left_, [&] {
    farewell_ = farewell;
    leaving_ = true;
    wake();
    thread_.join();
  });
}

std::vector<Parting> Proxy::takePartings() {
  const std::lock_guard lock(mutex_);
  return std::exchange(partings_, {});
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
  guarded(&Proxy::sayFarewell);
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
  for (round(); !mesh_.drained() && Clock::now() - began < kLeavingPatience;) {
    if (!round()) std::this_thread::sleep_for(kDoze);
  }
}

bool Proxy::round() {
  if (setup_.map.masking) passEvictionsOn();
  bool moved = carrier_.collect();
  moved |= mesh_.progress(*this);
  moved |= carrier_.finishSteps();
  return moved;
}

void Proxy::idle(Clock::duration quiet) {
  if (quiet < kRecent && !setup_.crowded) return std::this_thread::yield();
  sleep(setup_.engineWakes ? kLongestSleep : quiet < kRecent ? kNap : Clock::duration(kDoze));
}

void Proxy::sleep(Clock::duration longest) {
  std::array<pollfd, 2> watched{{{bell_.get(), POLLIN, 0}, {mesh_.prepareToSleep(), POLLIN, 0}}};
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
  for (const int peer : mesh_.shape().peers) {
    if (carrier_.isDropped(peer) || !carrier_.isEvicted(peer)) continue;
    mesh_.close(peer, std::string(1, kEviction));
    part({peer, std::nullopt, "it was masked"});
  }
}

void Proxy::sayFarewell() {
  for (const int peer : mesh_.shape().peers) mesh_.close(peer, farewell_ ? kFarewell + *farewell_ : "");
  for (const Clock::time_point began = Clock::now();
       mesh_.closing() && Clock::now() - began < kLeavingPatience;) {
    if (!mesh_.progress(*this)) std::this_thread::sleep_for(kDoze);
  }
}

void Proxy::part(Parting parting) {
  carrier_.drop(parting.peer);
  const std::lock_guard lock(mutex_);
  partings_.push_back(std::move(parting));
}

void Proxy::onNote(int peer, std::string_view note) { carrier_.deliver(peer, parseNote(note)); }

void Proxy::onClosed(int peer, const std::optional<std::string>& lastWords, const std::string& reason) {
  const std::string words = lastWords.value_or("");
  // First, or this rank's call could take the lost link for a flushed one, and end as if all were well.
  if (words.starts_with(kEviction)) {
    setup_.onFailure(describe({.kind = FaultKind::kEvicted, .peer = peer}, setup_.rank));
  }
  part({peer, words.starts_with(kFarewell) ? std::optional(words.substr(1)) : std::nullopt, reason});
}

}  // namespace epccl::proxy
