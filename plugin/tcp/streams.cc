#include "plugin/tcp/streams.h"

#include <sys/epoll.h>

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "base/settings.h"

namespace epccl::plugin::tcp {
namespace {

// Rings are pinned, so they shrink as the team grows.
size_t ringBytesFor(size_t ranks) {
  return std::clamp<size_t>(std::bit_floor((8 << 20) / ranks), Streams::kSmallestRing, 2 << 20);
}

// A longer turn would keep the owner from its rings.
constexpr size_t kTurnBytes = 256 << 10;

int helpersFor(int ranks) {
  return std::min(static_cast<int>(settings::integer("EPCCL_SOCKET_THREADS")) - 1, 2 * (ranks - 1));
}

}  // namespace

Streams::Streams(Team& team)
    : rank_(team.rank()),
      ranks_(team.ranks()),
      mesh_(team.connectMesh()),
      events_(epoll_create1(EPOLL_CLOEXEC)),
      memory_(bytes()),
      ends_(2 * static_cast<size_t>(ranks_)),
      hasEnded_(ranks_),
      helpers_(helpersFor(ranks_), [this] { return takeTurns() != 0; }) {
  layOut(memory_);
  for (int peer = 0; peer < ranks_; ++peer) {
    epoll_event event{.events = EPOLLIN, .data = {.u32 = static_cast<uint32_t>(peer)}};
    if (!events_ || epoll_ctl(events_.get(), EPOLL_CTL_ADD, mesh_.from[peer].fd(), &event) != 0)
      failErrno("cannot watch a socket (the limit on descriptors is `ulimit -n`)");
  }
}

size_t Streams::bytes() const { return 2 * ringBytesFor(ranks_) * ranks_; }

void Streams::layOut(std::span<char> memory) {
  const size_t ringBytes = ringBytesFor(ranks_);
  for (size_t index = 0; index < ends_.size(); ++index)
    ends_[index].ring.memory = memory.subspan(index * ringBytes, ringBytes);
}

void Streams::moveInto(std::span<char> memory) {
  helpers_.dismiss();
  std::ranges::copy(std::exchange(memory_, {}), memory.begin());
  layOut(memory);
}

bool Streams::hasEnded(int peer) {
  if (!hasEnded_[peer]) return false;
  const std::lock_guard lock(ends_[peer].turn);  // A helper may have yet to count what it sent last.
  return true;
}

// Two helpers keep up with all that the owner can copy, so it leaves the sockets to them.
void Streams::serve() {
  if (helpers_.engaged() >= 2) return;
  if (takeTurns() >= net::tcp::WorkerPool::kWorthwhileBytes) helpers_.engage();
}

// Ranks count from their neighbour, so that no rank is everyone's first.
size_t Streams::takeTurns() {
  size_t bytes = 0;
  for (int step = 1; step < ranks_; ++step) bytes += send((rank_ + step) % ranks_);
  std::array<epoll_event, 64> events;  // Only the first `count` are set.
  const int count = epoll_wait(events_.get(), events.data(), events.size(), 0);
  for (const epoll_event& event : std::span(events.data(), std::max(count, 0)))
    bytes += receive(static_cast<int>(event.data.u32));
  return bytes;
}

size_t Streams::send(int peer) {
  auto& [ring, turn] = ends_[peer];
  if (ring.filled == ring.emptied) return 0;
  const std::unique_lock lock(turn, std::try_to_lock);
  if (!lock || hasEnded_[peer]) return 0;
  const std::span<char> next = ring.at(ring.emptied, std::min(ring.filled - ring.emptied, kTurnBytes));
  try {
    const size_t bytes = next.empty() ? 0 : mesh_.to[peer].sendSome(next.data(), next.size());
    ring.emptied += bytes;
    return bytes;
  } catch (const Error&) {
    hasEnded_[peer] = true;
    return 0;
  }
}

size_t Streams::receive(int peer) {
  auto& [ring, turn] = ends_[ranks_ + peer];
  const std::unique_lock lock(turn, std::try_to_lock);
  if (!lock) return 0;
  const size_t room = ring.memory.size() - (ring.filled - ring.emptied);
  const std::span<char> next = ring.at(ring.filled, std::min(room, kTurnBytes));
  try {
    const size_t bytes = next.empty() ? 0 : mesh_.from[peer].receiveSome(next.data(), next.size());
    ring.filled += bytes;
    return bytes;
  } catch (const Error&) {
    (void)epoll_ctl(events_.get(), EPOLL_CTL_DEL, mesh_.from[peer].fd(), nullptr);
    hasEnded_[peer] = true;
    return 0;
  }
}

}  // namespace epccl::plugin::tcp
