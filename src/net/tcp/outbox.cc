#include "net/tcp/outbox.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "base/error.h"

namespace epccl::net::tcp {
namespace {

// Less than this leaves sooner from the thread that queued it.
constexpr size_t kLargeBacklogBytes = 384 << 10;
constexpr std::chrono::milliseconds kDelegation{10};  // After the last large backlog.

}  // namespace

Outbox::Outbox(int ranks, bool ownThread)
    : lines_(ranks),
      writable_(epoll_create1(EPOLL_CLOEXEC)),
      bell_(ownThread ? eventfd(0, EFD_CLOEXEC) : -1) {
  if (!writable_ || (ownThread && !bell_))
    failErrno("cannot open an event descriptor (the limit is `ulimit -n`)");
  if (ownThread) thread_ = std::thread(&Outbox::run, this);
}

Outbox::~Outbox() {
  if (!thread_.joinable()) return;
  stopping_ = true;
  (void)eventfd_write(bell_.get(), 1);
  thread_.join();
}

void Outbox::add(int peer, const Socket& socket) {
  const std::lock_guard lock(pumping_);
  lines_[peer] = std::make_unique<Line>(Line{.socket = &socket});
}

void Outbox::remove(int peer) {
  const std::lock_guard lock(pumping_);
  setBlocked(peer, false);
  dropFrom(*lines_[peer], 0);
  lines_[peer]->socket = nullptr;
}

void Outbox::queue(int peer, const Frame& frame, const char* data, std::string_view text) {
  fresh_.push_back({peer, frame, data, std::string(text)});
}

void Outbox::close(int peer, std::string_view lastWords) {
  handOver();
  const std::lock_guard lock(pumping_);
  takeOver();
  Line& line = *lines_[peer];
  if (line.socket == nullptr) return;
  // A frame that has begun must end. If it is a put, the note that would vouch for it is dropped.
  dropFrom(line, line.sent != 0 ? 1 : 0);
  for (const Outgoing& begun : line.queue) unsent_ -= begun.bytes();
  line.closing = true;
  line.queue.push_back({peer,
                        {Frame::kLastWords, static_cast<uint32_t>(lastWords.size()), 0},
                        nullptr,
                        std::string(lastWords)});
  for (const Outgoing& left : line.queue) unsentClosing_ += left.bytes();
  if (!std::exchange(line.listed, true)) sending_.push_back(peer);
  send(peer);
}

void Outbox::handOver() {
  if (fresh_.empty()) return;
  for (const Outgoing& next : fresh_) unsent_ += next.bytes();
  const std::lock_guard lock(handing_);
  std::ranges::move(fresh_, std::back_inserter(handed_));
  fresh_.clear();
}

bool Outbox::progress() {
  handOver();
  if (thread_.joinable() && unsent_ >= kLargeBacklogBytes) {
    delegatedUntil_ = Clock::now() + kDelegation;
    if (asleep_.exchange(false)) (void)eventfd_write(bell_.get(), 1);
  }
  const bool threadMoved = moved_.load(std::memory_order_relaxed) && moved_.exchange(false);
  return (hasWork() && !isDelegated() && pump()) || threadMoved;
}

void Outbox::run() {
  pthread_setname_np(pthread_self(), "epccl-send");
  while (!stopping_) {
    if (!isDelegated()) {
      asleep_ = true;
      eventfd_t rings = 0;
      if (!isDelegated()) (void)eventfd_read(bell_.get(), &rings);
    } else if (hasWork() && pump()) {
      moved_ = true;
    } else {
      std::this_thread::yield();
    }
  }
}

void Outbox::takeOver() {
  {
    const std::lock_guard lock(handing_);
    taken_.swap(handed_);
  }
  for (Outgoing& next : taken_) {
    Line& line = *lines_[next.peer];
    if (line.socket == nullptr) {
      unsent_ -= next.bytes();
      continue;
    }
    if (!std::exchange(line.listed, true)) sending_.push_back(next.peer);
    line.queue.push_back(std::move(next));
  }
  taken_.clear();
}

bool Outbox::pump() {
  const std::lock_guard lock(pumping_);
  takeOver();
  std::array<epoll_event, 64> events;  // Only the first `count` are set.
  const int count = blockedLines_ != 0 ? epoll_wait(writable_.get(), events.data(), events.size(), 0) : 0;
  for (const epoll_event& event : std::span(events.data(), std::max(count, 0)))
    setBlocked(static_cast<int>(event.data.u32), false);

  bool moved = false;
  for (const int peer : sending_) moved |= send(peer);
  std::erase_if(sending_, [&](int peer) {
    Line& line = *lines_[peer];
    line.listed = !line.queue.empty();
    return !line.listed;
  });
  return moved;
}

// A socket that cannot be watched is tried again in every round instead.
void Outbox::setBlocked(int peer, bool blocked) {
  Line& line = *lines_[peer];
  epoll_event event{.events = EPOLLOUT, .data = {.u32 = static_cast<uint32_t>(peer)}};
  if (line.blocked == blocked) return;
  if (epoll_ctl(writable_.get(), blocked ? EPOLL_CTL_ADD : EPOLL_CTL_DEL, line.socket->fd(), &event) != 0 &&
      blocked)
    return;
  line.blocked = blocked;
  blocked ? ++blockedLines_ : --blockedLines_;
}

void Outbox::dropFrom(Line& line, size_t kept) {
  for (; line.queue.size() > kept; line.queue.pop_back()) unsentOf(line) -= line.queue.back().bytes();
}

bool Outbox::send(int peer) {
  Line& line = *lines_[peer];
  if (line.blocked || line.queue.empty()) return false;
  std::array<iovec, 64> pieces;  // Only the first `count` are set.
  size_t count = 0;
  size_t offered = 0;
  size_t skip = line.sent;
  const auto add = [&](const void* data, size_t bytes) {
    const size_t skipped = std::min(skip, bytes);
    skip -= skipped;
    offered += bytes - skipped;
    if (skipped < bytes)
      pieces[count++] = {const_cast<char*>(static_cast<const char*>(data)) + skipped, bytes - skipped};
  };
  for (const Outgoing& next : line.queue) {
    add(&next.frame, sizeof next.frame);
    add(next.data != nullptr ? next.data : next.text.data(), next.frame.bytes);
    if (count + 2 > pieces.size() || (offered >= kTurnBytes && next.data == nullptr)) break;
  }

  size_t taken = 0;
  try {
    taken = line.socket->sendSome(std::span(pieces.data(), count));
  } catch (const Error&) {
    // What the peer sent before can still be read. Then reading ends too, and reports it.
    shutdown(std::exchange(line.socket, nullptr)->fd(), SHUT_RDWR);
    dropFrom(line, 0);
    return true;
  }
  for (line.sent += taken; !line.queue.empty() && line.sent >= line.queue[0].bytes();) {
    line.sent -= line.queue[0].bytes();
    unsentOf(line) -= line.queue[0].bytes();
    line.queue.pop_front();
  }
  setBlocked(peer, taken < offered);
  return taken != 0;
}

}  // namespace epccl::net::tcp
