#include "net/interface/rma_endpoint.h"

#include <poll.h>

#include <algorithm>

#include "base/error.h"
#include "base/settings.h"

namespace epccl::net {
namespace {

constexpr double kSliceSeconds = 0.05;

void awaitEvent(int fd, short events, const RmaEndpoint::Patience& patience, const std::string& doing) {
  while (!Deadline::after(kSliceSeconds).waitFor(fd, events)) patience(doing);
}

std::string_view checkedNote(std::string_view note) {
  if (note.size() > kLargestNote) fail(ncclInternalError, "a note of {} bytes is too long", note.size());
  return note;
}

// The sockets are idle, so they have room.
template <class T>
void say(const Socket& socket, const T& value) {
  socket.sendAll(&value, sizeof value, Deadline::after(settings::seconds("EPCCL_TIMEOUT")));
}

template <class T>
T listen(const Socket& socket, const RmaEndpoint::Patience& patience) {
  T value{};
  auto* bytes = reinterpret_cast<char*>(&value);
  for (size_t got = 0; (got += socket.receiveSome(bytes + got, sizeof value - got)) < sizeof value;) {
    awaitEvent(socket.fd(), POLLIN, patience, "waiting for " + socket.peer().toString());
  }
  return value;
}

}  // namespace

struct RmaEndpoint::Hello {
  int32_t rank;
  uint32_t transport;
  uint64_t windowOffset;
  uint64_t bytes;
  Details details;
};

RmaEndpoint::RmaEndpoint(std::shared_ptr<Device> device, RmaConfig shape)
    : device_(std::move(device)), shape_(std::move(shape)), listener_(device_->listenAddress()) {}

RmaEndpoint::Hello RmaEndpoint::helloFor(int peer) {
  return {shape_.rank, static_cast<uint32_t>(deviceInfo().transport), shape_.windowOffset,
          shape_.memory.bytes, describe(peer)};
}

RmaEndpoint::Hello RmaEndpoint::hear(const Socket& socket, const Patience& patience) const {
  const auto hello = listen<Hello>(socket, patience);
  if (hello.transport != static_cast<uint32_t>(deviceInfo().transport)) {
    fail(
        ncclInvalidUsage,
        "rank {} uses {} on {} but rank {} on {} uses {}; run epccl-info on both, or set EPCCL_TRANSPORT=tcp "
        "everywhere",
        shape_.rank, nameOf(deviceInfo().transport), deviceInfo().name, hello.rank, socket.peer().host(),
        nameOf(static_cast<Transport>(hello.transport)));
  }
  if (hello.windowOffset != shape_.windowOffset || hello.bytes != shape_.memory.bytes) {
    fail(ncclInvalidUsage, "rank {} offers {} bytes from offset {}, but rank {} offers {} from {}",
         shape_.rank, shape_.memory.bytes, shape_.windowOffset, hello.rank, hello.bytes, hello.windowOffset);
  }
  return hello;
}

// The lower rank of a pair calls and says hello, the higher answers, and the lower says that it is ready. The
// kernel takes calls for a rank that is still making its own, and the highest makes none, so this cannot jam.
void RmaEndpoint::connect(std::span<const Invitation> invitations, const Patience& patience) {
  constexpr char kReady = 'R';
  const auto firstHigher = std::ranges::upper_bound(shape_.peers, shape_.rank);
  const std::span<const int> lower(shape_.peers.begin(), firstHigher);
  const std::span<const int> higher(firstHigher, shape_.peers.end());
  std::vector<Socket> sockets(shape_.ranks);

  for (const int peer : higher) {
    const Invitation& invitation = invitations[peer];
    const Socket& socket = sockets[peer] = Socket::startConnect(invitation.address);
    while (!socket.connected()) {
      awaitEvent(socket.fd(), POLLOUT, patience,
                 fmt::format("connecting to rank {} at {}", peer, invitation.address.toString()));
    }
    say(socket, invitation.token);
    say(socket, helloFor(peer));
  }
  for (size_t awaited = lower.size(); awaited > 0;) {
    std::optional<Socket> socket = listener_->tryAccept();
    if (!socket) {
      awaitEvent(
          listener_->fd(), POLLIN, patience,
          fmt::format("waiting for {} ranks to connect to {}", awaited, invitation().address.toString()));
      continue;
    }
    const Hello hello = hear(*socket, patience);
    if (!std::ranges::binary_search(lower, hello.rank) || sockets[hello.rank]) {
      fail(ncclRemoteError, "{} called as rank {}, which was not expected", socket->peer().host(),
           hello.rank);
    }
    const Hello answer = helloFor(hello.rank);
    join(hello.rank, socket->peer(), hello.details);
    say(*socket, answer);
    sockets[hello.rank] = std::move(*socket);
    --awaited;
  }
  listener_.reset();
  for (const int peer : higher) {
    join(peer, sockets[peer].peer(), hear(sockets[peer], patience).details);
    say(sockets[peer], kReady);
  }
  for (const int peer : lower) listen<char>(sockets[peer], patience);

  const double timeout = settings::seconds("EPCCL_TIMEOUT");
  for (const int peer : shape_.peers) {
    sockets[peer].keepAlive(timeout);
    attach(peer, std::move(sockets[peer]));
  }
  prove(patience);
}

bool RmaEndpoint::isInWindow(uint64_t offset, uint64_t bytes) const {
  return offset >= shape_.windowOffset && offset <= shape_.memory.bytes &&
         bytes <= shape_.memory.bytes - offset;
}

void RmaEndpoint::count(size_t bytes) {
  bytesSent_.store(bytesSent() + bytes, std::memory_order_relaxed);
  messagesSent_.store(messagesSent() + 1, std::memory_order_relaxed);
}

void RmaEndpoint::put(int peer, size_t from, size_t to, size_t bytes) {
  if (bytes > kLargestMessage || !isInWindow(to, bytes) || from > shape_.memory.bytes - bytes) {
    fail(ncclInternalError, "a put of {} bytes from offset {} to offset {} is out of bounds", bytes, from,
         to);
  }
  if (bytes != 0) queuePut(peer, from, to, bytes);
}

void RmaEndpoint::note(int peer, std::string_view note) { queueNote(peer, checkedNote(note)); }

void RmaEndpoint::urgentNote(int peer, std::string_view note) { queueUrgentNote(peer, checkedNote(note)); }

}  // namespace epccl::net
