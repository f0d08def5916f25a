#include "bootstrap/ipc_socket.h"

#include <poll.h>
#include <sys/un.h>

#include <algorithm>

#include "base/random.h"
#include "base/rank_list.h"
#include "bootstrap/client.h"

namespace epccl::bootstrap {
namespace {

struct Datagram {
  Token token;
  int64_t sender;
  uint64_t value;
};

struct AbstractName {
  explicit AbstractName(const Token& name) {
    std::string text("\0epccl-", 7);
    for (const uint8_t byte : name) text += fmt::format("{:02x}", byte);
    address.sun_family = AF_UNIX;
    bytes = offsetof(sockaddr_un, sun_path) + text.copy(address.sun_path, sizeof address.sun_path);
  }
  sockaddr_un address{};
  socklen_t bytes;
};

// A datagram with room for one descriptor.
struct Packet {
  Packet() {
    message.msg_iov = &piece;
    message.msg_iovlen = 1;
    message.msg_control = control;
    message.msg_controllen = CMSG_LEN(sizeof(int));
  }
  Packet(const Packet&) = delete;

  Datagram datagram{};
  iovec piece{&datagram, sizeof datagram};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))]{};
  msghdr message{};
};

}  // namespace

IpcSocket::IpcSocket()
    : address_(randomValue<Address>()),
      socket_(socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)) {
  if (!socket_) failErrno("cannot open a Unix socket (the limit is `ulimit -n`)");
  const AbstractName name(address_.name);
  if (bind(socket_.get(), reinterpret_cast<const sockaddr*>(&name.address), name.bytes) != 0) {
    failErrno("cannot bind an abstract Unix socket");
  }
}

IpcSocket::Delivery IpcSocket::trySend(const Address& to, int sender, uint64_t value, int descriptor) const {
  AbstractName name(to.name);
  Packet packet;
  packet.datagram = {to.token, sender, value};
  packet.message.msg_name = &name.address;
  packet.message.msg_namelen = name.bytes;
  cmsghdr* rights = CMSG_FIRSTHDR(&packet.message);
  rights->cmsg_len = CMSG_LEN(sizeof descriptor);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
  packet.message.msg_controllen = descriptor < 0 ? 0 : sizeof packet.control;

  if (sendmsg(socket_.get(), &packet.message, MSG_NOSIGNAL) >= 0) return Delivery::kDone;
  // ETOOMANYREFS: this user has `ulimit -n` descriptors in flight, until their receivers take them.
  if (errno == EAGAIN || errno == EINTR || errno == ETOOMANYREFS) return Delivery::kRetry;
  if (errno == ECONNREFUSED || errno == ENOENT) return Delivery::kUnreachable;
  failErrno("cannot pass a descriptor to a peer");
}

std::optional<IpcSocket::Message> IpcSocket::tryReceive() const {
  Packet packet;
  const ssize_t bytes = recvmsg(socket_.get(), &packet.message, MSG_CMSG_CLOEXEC);
  if (bytes < 0 && errno != EAGAIN && errno != EINTR) failErrno("cannot receive a peer's descriptor");
  if (bytes < 0) return std::nullopt;

  int received = -1;
  const cmsghdr* rights = CMSG_FIRSTHDR(&packet.message);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS && rights->cmsg_len == CMSG_LEN(sizeof received)) {
    std::memcpy(&received, CMSG_DATA(rights), sizeof received);
  }
  Message message{static_cast<int>(packet.datagram.sender), packet.datagram.value, Descriptor(received)};
  if (bytes != sizeof(Datagram) || packet.datagram.token != address_.token) return std::nullopt;
  if (!message.descriptor && (packet.message.msg_flags & MSG_CTRUNC) != 0) {
    fail(ncclSystemError, "cannot receive a peer's descriptor (the limit is `ulimit -n`)");
  }
  return message;
}

std::vector<int> IpcSocket::exchange(Bootstrap& bootstrap, std::span<const Address> addresses,
                                     std::span<const uint64_t> values, int descriptor,
                                     const std::function<void(Message)>& receive) const try {
  const int rank = bootstrap.rank();
  const int ranks = bootstrap.ranks();
  const Deadline deadline = bootstrap.deadline();
  std::vector<int> awaited;
  for (int peer = 0; peer < ranks; ++peer) {
    if (peer != rank) awaited.push_back(peer);
  }
  std::vector<int> unreachable;

  // Each rank starts with its neighbour and empties its own socket between sends, so queues stay short.
  for (int distance = 1; distance < ranks || !awaited.empty();) {
    if (std::optional<Message> message = tryReceive()) {
      if (std::erase(awaited, message->sender) != 0) receive(std::move(*message));
      continue;
    }
    const int peer = (rank + distance) % ranks;
    const Delivery delivery =
        distance < ranks ? trySend(addresses[peer], rank, values[peer], descriptor) : Delivery::kRetry;
    if (delivery == Delivery::kRetry) {
      bootstrap.checkWhile(deadline, deadline.expired() ? "sharing memory with " + listRanks(awaited) : "");
      pollfd watched{socket_.get(), POLLIN, 0};
      poll(&watched, 1, distance < ranks ? 1 : deadline.pollMilliseconds());
      continue;
    }
    ++distance;
    if (delivery == Delivery::kUnreachable) {  // then it cannot reach this rank either
      std::erase(awaited, peer);
      unreachable.push_back(peer);
    }
  }
  std::ranges::sort(unreachable);
  return unreachable;
} catch (const std::exception& error) {
  bootstrap.quit(error.what());
  throw;
}

}  // namespace epccl::bootstrap
