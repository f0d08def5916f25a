#include "base/socket.h"

#include <netinet/tcp.h>
#include <poll.h>

#include <algorithm>

#include "base/error.h"

namespace epccl {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

UnsharedDescriptor openSocket(const SocketAddress& address) {
  if (!address.valid()) fail(ncclInvalidArgument, "not an IP address (family {})", address.family());
  UnsharedDescriptor descriptor([&] { return socket(address.family(), SOCK_STREAM | kSocketFlags, 0); });
  if (!descriptor) failErrno("cannot open a socket (the limit is `ulimit -n`)");
  return descriptor;
}

// Options only tune a connection, so one that a sandbox refuses is no failure.
void setOption(int fd, int level, int option, int value) {
  (void)setsockopt(fd, level, option, &value, sizeof value);
}

[[noreturn]] void failToConnect(const SocketAddress& peer, int error) {
  fail(ncclRemoteError,
       "cannot connect to {}: {}; check that the peer is running, and EPCCL_SOCKET_IFNAME on both ends",
       peer.toString(), errnoText(error));
}

msghdr messageOf(std::span<iovec> pieces) {
  msghdr message{};
  message.msg_iov = pieces.data();
  message.msg_iovlen = pieces.size();
  return message;
}

}  // namespace

Socket::Socket(UnsharedDescriptor descriptor, const SocketAddress& peer)
    : descriptor_(std::move(descriptor)), peer_(peer) {
  setOption(fd(), IPPROTO_TCP, TCP_NODELAY, 1);
}

Socket Socket::startConnect(const SocketAddress& peer) {
  Socket socket(openSocket(peer), peer);
  if (::connect(socket.fd(), peer.raw(), peer.rawBytes()) != 0 && errno != EINPROGRESS && errno != EINTR) {
    failToConnect(peer, errno);
  }
  return socket;
}

Socket Socket::connect(const SocketAddress& peer, const Deadline& deadline) {
  Socket socket = startConnect(peer);
  while (!socket.connected()) {
    if (!deadline.waitFor(socket.fd(), POLLOUT)) deadline.check("connecting to " + peer.toString());
  }
  return socket;
}

// When thousands of ranks connect at once, switches and ARP tables drop some first packets. A refusal is
// final, since an address is only handed out once something listens there.
bool Socket::connected() {
  constexpr int kMostAttempts = 6;
  pollfd watched{fd(), POLLOUT, 0};
  if (poll(&watched, 1, 0) <= 0) return false;
  int error = 0;
  socklen_t bytes = sizeof error;
  if (getsockopt(fd(), SOL_SOCKET, SO_ERROR, &error, &bytes) != 0) failErrno("getsockopt");
  if (error == 0) return true;
  if ((error != ETIMEDOUT && error != EHOSTUNREACH) || attempts_++ == kMostAttempts)
    failToConnect(peer_, error);
  descriptor_ = startConnect(peer_).descriptor_;
  return false;
}

size_t Socket::bytesMoved(ssize_t result) const {
  if (result >= 0) return static_cast<size_t>(result);
  const int error = errno;
  if (error == EAGAIN || error == EINTR) return 0;
  const bool local = error == EFAULT || error == EBADF || error == ENOMEM || error == ENOBUFS;
  fail(local ? ncclSystemError : ncclRemoteError, "the connection to {} failed: {}", peer_.toString(),
       errnoText(error));
}

size_t Socket::bytesReceived(ssize_t result) const {
  if (result == 0) fail(ncclRemoteError, "{} closed the connection", peer_.toString());
  return bytesMoved(result);
}

size_t Socket::sendSome(const void* data, size_t bytes) const {
  return bytesMoved(send(fd(), data, bytes, MSG_NOSIGNAL | MSG_DONTWAIT));
}

size_t Socket::receiveSome(void* data, size_t bytes) const {
  return bytes == 0 ? 0 : bytesReceived(recv(fd(), data, bytes, MSG_DONTWAIT));
}

size_t Socket::sendSome(std::span<iovec> pieces) const {
  const msghdr message = messageOf(pieces);
  return bytesMoved(sendmsg(fd(), &message, MSG_NOSIGNAL | MSG_DONTWAIT));
}

size_t Socket::receiveSome(std::span<iovec> pieces) const {
  if (std::all_of(pieces.begin(), pieces.end(), [](const iovec& p) { return p.iov_len == 0; })) return 0;
  msghdr message = messageOf(pieces);
  return bytesReceived(recvmsg(fd(), &message, MSG_DONTWAIT));
}

void Socket::sendAll(const void* data, size_t bytes, const Deadline& deadline) const {
  for (size_t sent = 0; (sent += sendSome(static_cast<const char*>(data) + sent, bytes - sent)) < bytes;) {
    if (!deadline.waitFor(fd(), POLLOUT)) deadline.check("sending to " + peer_.toString());
  }
}

void Socket::receiveAll(void* data, size_t bytes, const Deadline& deadline) const {
  for (size_t got = 0; (got += receiveSome(static_cast<char*>(data) + got, bytes - got)) < bytes;) {
    if (!deadline.waitFor(fd(), POLLIN)) deadline.check("waiting for " + peer_.toString());
  }
}

void Socket::keepAlive(double seconds) const {
  constexpr int kProbes = 5;
  constexpr double kLongestInterval = 32767;  // The kernel's limit.
  const int interval = static_cast<int>(std::clamp(seconds / (kProbes + 1), 1.0, kLongestInterval));
  setOption(fd(), IPPROTO_TCP, TCP_KEEPIDLE, interval);
  setOption(fd(), IPPROTO_TCP, TCP_KEEPINTVL, interval);
  setOption(fd(), IPPROTO_TCP, TCP_KEEPCNT, kProbes);
  setOption(fd(), SOL_SOCKET, SO_KEEPALIVE, 1);
}

bool Socket::closedByPeer() const {
  char byte = 0;
  return recv(fd(), &byte, 1, MSG_PEEK | MSG_DONTWAIT) == 0;
}

ListeningSocket::ListeningSocket(const SocketAddress& address) : descriptor_(openSocket(address)) {
  constexpr int kBacklog = 16384;  // The kernel trims it to net.core.somaxconn.
  setOption(fd(), SOL_SOCKET, SO_REUSEADDR,
            1);  // A fixed port is then free as soon as its last user has gone.
  sockaddr_storage bound{};
  socklen_t bytes = sizeof bound;
  if (bind(fd(), address.raw(), address.rawBytes()) != 0 || listen(fd(), kBacklog) != 0 ||
      getsockname(fd(), reinterpret_cast<sockaddr*>(&bound), &bytes) != 0) {
    const int error = errno;
    fail(ncclSystemError, "cannot listen on {}: {}", address.toString(), errnoText(error));
  }
  address_ = SocketAddress(reinterpret_cast<sockaddr*>(&bound));
}

std::optional<Socket> ListeningSocket::tryAccept() const {
  sockaddr_storage peer{};
  socklen_t bytes = sizeof peer;
  UnsharedDescriptor accepted(
      [&] { return accept4(fd(), reinterpret_cast<sockaddr*>(&peer), &bytes, kSocketFlags); });
  if (accepted) return Socket(std::move(accepted), SocketAddress(reinterpret_cast<sockaddr*>(&peer)));
  if (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS || errno == EBADF) {
    failErrno("cannot accept a connection (the limit on descriptors is `ulimit -n`)");
  }
  return std::nullopt;  // Nobody is waiting, or a caller gave up: not this end's failure.
}

}  // namespace epccl
