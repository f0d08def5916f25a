#include "health/postbox.h"

#include <sys/un.h>

#include "base/error.h"
#include "bootstrap/frames.h"

namespace epccl::health {
namespace {

constexpr size_t kLongestLetter = 2048;
constexpr int kBufferBytes = 4 << 20;  // for a letter from every rank at once, where the system allows it

struct Envelope {
  Token token;
  bootstrap::Version version;
  Postbox::Kind kind;
  uint32_t rank;
  SocketAddress from;
};

// The abstract name that goes with a UDP address.
struct LocalName {
  explicit LocalName(const SocketAddress& udp) {
    const std::string text = std::string("\0epccl-", 7) + udp.toString();
    bytes = offsetof(sockaddr_un, sun_path) + text.copy(address.sun_path, sizeof address.sun_path);
  }
  [[nodiscard]] const sockaddr* raw() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{.sun_family = AF_UNIX};
  socklen_t bytes;
};

UnsharedDescriptor openDatagramSocket(int family) {
  UnsharedDescriptor opened([&] { return socket(family, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  if (!opened) failErrno("cannot open a datagram socket (the limit is `ulimit -n`)");
  return opened;
}

}  // namespace

Postbox::Postbox(const SocketAddress& address, int rank)
    : socket_(openDatagramSocket(address.family())), local_(openDatagramSocket(AF_UNIX)), rank_(rank) {
  setsockopt(socket_.get(), SOL_SOCKET, SO_RCVBUF, &kBufferBytes, sizeof kBufferBytes);
  sockaddr_in6 bound{};
  socklen_t bytes = sizeof bound;
  if (bind(socket_.get(), address.raw(), address.rawBytes()) != 0 ||
      getsockname(socket_.get(), reinterpret_cast<sockaddr*>(&bound), &bytes) != 0) {
    failErrno("cannot bind a UDP socket to {}", address.host());
  }
  address_ = SocketAddress(reinterpret_cast<sockaddr*>(&bound));
  const LocalName name(address_);
  if (bind(local_.get(), name.raw(), name.bytes) != 0) failErrno("cannot bind an abstract Unix socket");
}

// A failure is a loss like any other.
void Postbox::send(const SocketAddress& to, Kind kind, std::string_view body) const {
  if (!to.valid()) return;
  const Envelope envelope{
      .token = token_, .kind = kind, .rank = static_cast<uint32_t>(rank_), .from = address_};
  const std::string bytes = bootstrap::toBytes(envelope).append(body);
  if (to.host() == address_.host()) {
    const LocalName name(to);
    if (sendto(local_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL, name.raw(), name.bytes) >= 0) return;
  }
  sendto(socket_.get(), bytes.data(), bytes.size(), 0, to.raw(), to.rawBytes());
}

std::optional<Postbox::Letter> Postbox::tryReceive() const {
  std::array<char, kLongestLetter> buffer{};
  for (const int fd : fds()) {
    const ssize_t bytes = recv(fd, buffer.data(), buffer.size(), 0);
    if (bytes < ssize_t{sizeof(Envelope)}) continue;
    std::string_view body(buffer.data(), bytes);
    const auto envelope = bootstrap::take<Envelope>(body);
    if (sameToken(envelope.token, token_) && envelope.version == bootstrap::Version{} &&
        envelope.rank < EPCCL_MAX_RANKS) {
      return Letter{envelope.kind, static_cast<int>(envelope.rank), envelope.from, std::string(body)};
    }
  }
  return std::nullopt;
}

}  // namespace epccl::health
