#pragma once

#include <vector>

#include "base/listener.h"

namespace epccl::plugin {

// A socket from each rank to each, itself included.
struct Mesh {
  std::vector<Socket> to;  // By rank.
  std::vector<Socket> from;
};

// The ranks of a one-sided communicator, and the sockets by which they agree and notice a death.
class Team {
 public:
  // Collective.
  Team(Listener& listener, std::vector<ListenHandle> handles, int rank);
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team();  // It tells the others that this is no death.

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return static_cast<int>(handles_.size()); }
  [[nodiscard]] const SocketAddress& addressOf(int peer) const { return handles_[peer].address; }

  // Collective. Only while the listener lives.
  Mesh connectMesh();

  // Collective: gives each rank its part, and takes one from each.
  template <class T>
  std::vector<T> exchange(const std::vector<T>& parts) const {
    static_assert(std::has_unique_object_representations_v<T>);
    std::vector<T> taken(parts.size());
    exchangeBytes(parts.data(), taken.data(), sizeof(T));
    return taken;
  }
  template <class T>
  std::vector<T> gather(const T& part) const {
    return exchange(std::vector<T>(handles_.size(), part));
  }

  // Throws if a rank has died. It may be called beside a collective.
  void checkAlive() const;

 private:
  void exchangeBytes(const void* parts, void* taken, size_t bytes) const;

  Listener& listener_;
  std::vector<ListenHandle> handles_;
  int rank_;
  Mesh mesh_;
};

}  // namespace epccl::plugin
