#include "base/listener.h"

#include <poll.h>
#include <sys/epoll.h>

#include "base/error.h"
#include "base/log.h"
#include "base/random.h"

namespace epccl {

bool sameToken(const Token& a, const Token& b) {
  unsigned difference = 0;
  for (size_t i = 0; i < a.size(); ++i) difference |= static_cast<unsigned>(a[i] ^ b[i]);
  return difference == 0;
}

Listener::Listener(const SocketAddress& address) : Listener(address, randomValue<Token>()) {}

Listener::Listener(const SocketAddress& address, const Token& token, double patienceSeconds)
    : socket_(address),
      token_(token),
      patienceSeconds_(patienceSeconds),
      events_(epoll_create1(EPOLL_CLOEXEC)) {
  if (!events_) failErrno("epoll_create1");
  watch(socket_.fd());
}

void Listener::watch(int fd) const {
  epoll_event event{};
  event.events = EPOLLIN;
  if (epoll_ctl(events_.get(), EPOLL_CTL_ADD, fd, &event) != 0) failErrno("epoll_ctl");
}

Socket Listener::dismiss(size_t index) {
  Socket socket = std::move(unproven_[index].socket);
  unproven_.erase(unproven_.begin() + static_cast<ptrdiff_t>(index));
  (void)epoll_ctl(events_.get(), EPOLL_CTL_DEL, socket.fd(), nullptr);
  return socket;
}

Listener::Verdict Listener::examine(Caller& caller) const {
  try {
    caller.received +=
        caller.socket.receiveSome(caller.presented.data() + caller.received, sizeof(Token) - caller.received);
  } catch (const Error&) {
    return Verdict::kDrop;
  }
  if (caller.received < sizeof(Token))
    return caller.patience.expired() ? Verdict::kDrop : Verdict::kUndecided;
  return sameToken(caller.presented, token_) ? Verdict::kAdmit : Verdict::kDrop;
}

std::optional<Socket> Listener::tryAccept() {
  // Known callers first, then new ones; a bounded number of those, so that a flood cannot hold this thread.
  size_t arrivals = 0;
  for (size_t index = 0;;) {
    if (index == unproven_.size()) {
      std::optional<Socket> arrived = arrivals++ < kMostUnproven ? socket_.tryAccept() : std::nullopt;
      if (!arrived) return std::nullopt;
      watch(arrived->fd());
      unproven_.push_back({std::move(*arrived), Deadline::after(patienceSeconds_)});
    }
    const Verdict verdict = examine(unproven_[index]);
    if (verdict == Verdict::kAdmit) return dismiss(index);
    if (verdict == Verdict::kUndecided && unproven_.size() <= kMostUnproven) {
      ++index;
      continue;
    }
    const Socket stranger = dismiss(verdict == Verdict::kDrop ? index : 0);
    logInfo("dropped a connection from {} that did not present the token", stranger.peer().toString());
  }
}

Socket Listener::accept(const Deadline& deadline) {
  for (;;) {
    if (std::optional<Socket> admitted = tryAccept()) return std::move(*admitted);
    deadline.check("waiting for a peer to connect to " + socket_.address().toString());
    (void)deadline.waitFor(fd(), POLLIN);
  }
}

Dialer::Dialer(const ListenHandle& listenHandle)
    : socket_(Socket::startConnect(listenHandle.address)), token_(listenHandle.token) {}

std::optional<Socket> Dialer::tryFinish() {
  if (!socket_.connected()) return std::nullopt;
  sent_ += socket_.sendSome(token_.data() + sent_, sizeof(Token) - sent_);
  if (sent_ < sizeof(Token)) return std::nullopt;
  return std::move(socket_);
}

Socket dial(const ListenHandle& listenHandle, const Deadline& deadline) {
  Socket socket = Socket::connect(listenHandle.address, deadline);
  socket.sendAll(listenHandle.token.data(), sizeof(Token), deadline);
  return socket;
}

}  // namespace epccl
