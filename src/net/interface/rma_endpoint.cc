#include "net/interface/rma_endpoint.h"

#include <poll.h>

#include <algorithm>

#include "base/error.h"
#include "base/settings.h"

namespace epccl::net {
namespace {

constexpr double kSliceSeconds = 0.05;

void awaitEvent(int fd, short events, const RmaEndpoint::CancelCheck& cancelCheck, const std::string& doing) {
  while (!Deadline::after(kSliceSeconds).waitFor(fd, events)) cancelCheck(doing);
}

// The sockets are idle, so they have room.
template <class T>
void say(const Socket& socket, const T& value) {
  socket.sendAll(&value, sizeof value, Deadline::after(settings::seconds("EPCCL_TIMEOUT")));
}

template <class T>
T listen(const Socket& socket, const RmaEndpoint::CancelCheck& cancelCheck) {
  T value{};
  auto* bytes = reinterpret_cast<char*>(&value);
  for (size_t got = 0; (got += socket.receiveSome(bytes + got, sizeof value - got)) < sizeof value;) {
    awaitEvent(socket.fd(), POLLIN, cancelCheck, "waiting for " + socket.peer().toString());
  }
  return value;
}

}  // namespace

struct RmaEndpoint::Hello {
  int32_t rank;
  uint32_t transport;
  uint64_t targetOffset;
  uint64_t bytes;
  Details details;
};

RmaEndpoint::RmaEndpoint(std::shared_ptr<Device> device, RmaConfig config)
    : device_(std::move(device)), config_(std::move(config)), listener_(device_->listenAddress()) {
  config_.flushes |=
      config_.memory.onGpu && (deviceInfo().isDataDirect || settings::flag("EPCCL_FORCE_FLUSH"));
}

RmaEndpoint::Hello RmaEndpoint::helloFor(int peer) {
  return {config_.rank, static_cast<uint32_t>(deviceInfo().transport), config_.targetOffset,
          config_.memory.bytes, describe(peer)};
}

RmaEndpoint::Hello RmaEndpoint::hear(const Socket& socket, const CancelCheck& cancelCheck) const {
  const auto hello = listen<Hello>(socket, cancelCheck);
  if (hello.transport != static_cast<uint32_t>(deviceInfo().transport)) {
    fail(
        ncclInvalidUsage,
        "rank {} uses {} on {} but rank {} on {} uses {}; run epccl-info on both, or set EPCCL_TRANSPORT=tcp "
        "everywhere",
        config_.rank, nameOf(deviceInfo().transport), deviceInfo().name, hello.rank, socket.peer().host(),
        nameOf(static_cast<Transport>(hello.transport)));
  }
  if (hello.targetOffset != config_.targetOffset || hello.bytes != config_.memory.bytes) {
    fail(ncclInvalidUsage, "rank {} exposes {} bytes from offset {}, but rank {} exposes {} from {}",
         config_.rank, config_.memory.bytes, config_.targetOffset, hello.rank, hello.bytes,
         hello.targetOffset);
  }
  return hello;
}

// The lower rank of a pair calls and says hello, the higher answers, and the lower says that it is ready. The
// kernel takes calls for a rank that is still making its own, and the highest makes none, so this cannot jam.
void RmaEndpoint::connect(std::span<const ListenHandle> listenHandles, const CancelCheck& cancelCheck) {
  constexpr char kReady = 'R';
  const auto firstHigher = std::ranges::upper_bound(config_.peers, config_.rank);
  const std::span<const int> lower(config_.peers.begin(), firstHigher);
  const std::span<const int> higher(firstHigher, config_.peers.end());
  std::vector<Socket> sockets(config_.ranks);

  for (const int peer : higher) {
    const ListenHandle& listenHandle = listenHandles[peer];
    Socket& socket = sockets[peer] = Socket::startConnect(listenHandle.address);
    while (!socket.connected()) {
      awaitEvent(socket.fd(), POLLOUT, cancelCheck,
                 fmt::format("connecting to rank {} at {}", peer, listenHandle.address.toString()));
    }
    say(socket, listenHandle.token);
    prepare(peer);
    say(socket, helloFor(peer));
  }
  for (size_t awaited = lower.size(); awaited > 0;) {
    std::optional<Socket> socket = listener_->tryAccept();
    if (!socket) {
      awaitEvent(
          listener_->fd(), POLLIN, cancelCheck,
          fmt::format("waiting for {} ranks to connect to {}", awaited, listenHandle().address.toString()));
      continue;
    }
    const Hello hello = hear(*socket, cancelCheck);
    if (!std::ranges::binary_search(lower, hello.rank) || sockets[hello.rank]) {
      fail(ncclRemoteError, "{} called as rank {}, which was not expected", socket->peer().host(),
           hello.rank);
    }
    prepare(hello.rank);
    join(hello.rank, socket->peer(), hello.details, cancelCheck);
    say(*socket, helloFor(hello.rank));
    sockets[hello.rank] = std::move(*socket);
    --awaited;
  }
  listener_.reset();
  for (const int peer : higher) {
    join(peer, sockets[peer].peer(), hear(sockets[peer], cancelCheck).details, cancelCheck);
    say(sockets[peer], kReady);
  }
  for (const int peer : lower) listen<char>(sockets[peer], cancelCheck);

  const double timeout = settings::seconds("EPCCL_TIMEOUT");
  for (const int peer : config_.peers) {
    sockets[peer].keepAlive(timeout);
    attach(peer, std::move(sockets[peer]));
  }
  testPaths(cancelCheck);
}

void RmaEndpoint::PathTest::onPut(int /*peer*/, uint32_t /*tag*/) {
  if (probesDue == 0) fail(ncclRemoteError, "it sent a put too soon");
  --probesDue;
}

void RmaEndpoint::PathTest::onControl(int /*peer*/, std::string_view /*message*/) {
  fail(ncclRemoteError, "it sent a control message too soon");
}

void RmaEndpoint::PathTest::onClosed(int peer, const std::optional<std::string>& /*closeMessage*/,
                                     const std::string& reason) {
  fail(ncclRemoteError, "cannot reach rank {}: {}", peer, reason);
}

bool RmaEndpoint::put(int peer, const Put& put) {
  if (put.bytes > kLargestPut || !isInTarget(put.to, put.bytes) ||
      put.from > config_.memory.bytes - put.bytes) {
    fail(ncclInternalError, "a put of {} bytes from offset {} to offset {} is out of bounds", put.bytes,
         put.from, put.to);
  }
  return queuePut(peer, put);
}

void RmaEndpoint::sendControl(int peer, std::string_view message) {
  if (message.size() > kLargestControlMessage)
    fail(ncclInternalError, "a control message of {} bytes is too long", message.size());
  queueControl(peer, message);
}

}  // namespace epccl::net
