#include "plugin/interface/team.h"

#include <poll.h>

#include "base/error.h"
#include "base/settings.h"
#include "net/interface/close_message.h"
#include "plugin/interface/handshake.h"

namespace epccl::plugin {

Team::Team(Listener& listener, std::vector<ListenHandle> handles, int rank)
    : listener_(listener), handles_(std::move(handles)), rank_(rank), mesh_(connectMesh()) {}

// Against the flow of the collectives, so that it never follows a part that has yet to be read.
Team::~Team() {
  for (const Socket& socket : mesh_.from) net::sendCloseMessage(socket, {});
}

// The kernel takes calls for a rank that is still making its own.
Mesh Team::connectMesh() {
  const double timeout = settings::seconds("EPCCL_TIMEOUT");
  const Deadline deadline = Deadline::after(timeout);
  Mesh mesh{{}, std::vector<Socket>(handles_.size())};
  for (const ListenHandle& handle : handles_) {
    const Socket& socket = mesh.to.emplace_back(dial(handle, deadline));
    socket.keepAlive(timeout);
    socket.sendAll(&rank_, sizeof rank_, deadline);
  }
  for (size_t awaited = handles_.size(); awaited > 0; --awaited) {
    Socket socket = listener_.accept(deadline);
    int peer = -1;
    socket.receiveAll(&peer, sizeof peer, deadline);
    if (peer < 0 || peer >= ranks() || mesh.from[peer])
      fail(ncclRemoteError, "{} called as rank {}, which was not expected", socket.peer().host(), peer);
    socket.keepAlive(timeout);
    mesh.from[peer] = std::move(socket);
  }
  return mesh;
}

void Team::exchangeBytes(const void* parts, void* taken, size_t bytes) const {
  const Deadline deadline = Deadline::after(patienceSeconds());
  for (int peer = 0; peer < ranks(); ++peer)
    mesh_.to[peer].sendAll(static_cast<const char*>(parts) + peer * bytes, bytes, deadline);
  for (int peer = 0; peer < ranks(); ++peer)
    mesh_.from[peer].receiveAll(static_cast<char*>(taken) + peer * bytes, bytes, deadline);
}

void Team::checkAlive() const {
  std::vector<pollfd> sockets;
  for (const Socket& socket : mesh_.to) sockets.push_back({socket.fd(), POLLRDHUP, 0});
  if (poll(sockets.data(), sockets.size(), 0) <= 0) return;
  for (int peer = 0; peer < ranks(); ++peer) {
    char closeMessage = 0;
    if (sockets[peer].revents != 0 && recv(sockets[peer].fd, &closeMessage, 1, MSG_PEEK | MSG_DONTWAIT) != 1)
      fail(ncclRemoteError, "rank {} on {} has exited or vanished; see its log", peer,
           addressOf(peer).host());
  }
}

}  // namespace epccl::plugin
