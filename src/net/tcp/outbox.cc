#include "net/tcp/outbox.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "base/error.h"

namespace epccl::net::tcp {

Outbox::Outbox(int ranks, bool ownThread)
    : lines_(ranks),
      writable_(epoll_create1(EPOLL_CLOEXEC)),
      bell_(ownThread ? eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK) : -1) {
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
  unsent_ -= line.queue.size();
  line.closing = true;
  line.queue.push_back({peer,
                        {Frame::kLastWords, static_cast<uint32_t>(lastWords.size()), 0},
                        nullptr,
                        std::string(lastWords)});
  unsentClosing_ += line.queue.size();
  if (!std::exchange(line.listed, true)) sending_.push_back(peer);
  send(peer);
  if (bell_) (void)eventfd_write(bell_.get(), 1);
}

void Outbox::handOver() {
  if (fresh_.empty()) return;
  unsent_ += fresh_.size();
  {
    const std::lock_guard lock(handing_);
    std::ranges::move(fresh_, std::back_inserter(handed_));
  }
  fresh_.clear();
  if (asleep_.exchange(false)) (void)eventfd_write(bell_.get(), 1);
}

bool Outbox::progress() {
  handOver();
  if (thread_.joinable()) return moved_.load(std::memory_order_relaxed) && moved_.exchange(false);
  if (unsent_ == 0 && unsentClosing_ == 0) return false;
  const std::lock_guard lock(pumping_);
  return pump();
}

void Outbox::run() {
  pthread_setname_np(pthread_self(), "epccl-send");
  const auto pumpOnce = [&] {
    if (unsent_ == 0 && unsentClosing_ == 0) return false;
    const std::lock_guard lock(pumping_);
    return pump();
  };
  for (std::chrono::steady_clock::time_point lastWork; !stopping_;) {
    const bool recent = std::chrono::steady_clock::now() - lastWork < kRecentWork;
    if (!recent) asleep_.exchange(true);
    if (pumpOnce()) {
      moved_ = true;
      lastWork = std::chrono::steady_clock::now();
    } else if (recent) {
      std::this_thread::yield();
    } else {
      std::array<pollfd, 2> watched{{{bell_.get(), POLLIN, 0}, {writable_.get(), POLLIN, 0}}};
      poll(watched.data(), watched.size(), -1);
      eventfd_t rings = 0;
      (void)eventfd_read(bell_.get(), &rings);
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
      --unsent_;
      continue;
    }
    if (!std::exchange(line.listed, true)) sending_.push_back(next.peer);
    line.queue.push_back(std::move(next));
  }
  taken_.clear();
}

bool Outbox::pump() {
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
  unsentOf(line) -= line.queue.size() - kept;
  line.queue.resize(kept);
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
  for (line.sent += taken; !line.queue.empty() && line.sent >= sizeof(Frame) + line.queue[0].frame.bytes;) {
    line.sent -= sizeof(Frame) + line.queue[0].frame.bytes;
    line.queue.pop_front();
    --unsentOf(line);
  }
  setBlocked(peer, taken < offered);
  return taken != 0;
}

}  // namespace epccl::net::tcp
