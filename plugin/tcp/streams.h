#pragma once

#include <atomic>
#include <mutex>
#include <span>

#include "net/tcp/worker_pool.h"
#include "plugin/interface/team.h"

namespace epccl::plugin::tcp {

// Bytes on their way from one thread to another. A position counts all that have ever passed.
struct Ring {
  // The first `bytes` from a position, or fewer where they wrap around.
  [[nodiscard]] std::span<char> at(uint64_t position, size_t bytes) const {
    const std::span<char> rest = memory.subspan(position % memory.size());
    return rest.first(std::min(bytes, rest.size()));
  }

  std::span<char> memory;
  std::atomic<uint64_t> filled = 0;
  std::atomic<uint64_t> emptied = 0;
};

// A stream of bytes to each rank of a team and one from it, each with a ring at this end. Their owner fills
// and empties the rings, and takes turns at the sockets with the helpers that EPCCL_SOCKET_THREADS asks for.
class Streams {
 public:
  static constexpr size_t kSmallestRing = 512 << 10;

  // Collective.
  explicit Streams(Team& team);

  // The stream to the rank itself is its ring alone.
  Ring& to(int peer) { return ends_[peer].ring; }
  Ring& from(int peer) { return peer == rank_ ? to(peer) : ends_[ranks_ + peer].ring; }
  // Whether the peer has closed its sockets. Nothing more leaves for it then.
  [[nodiscard]] bool hasEnded(int peer);

  // Of all rings.
  [[nodiscard]] size_t bytes() const;
  // Moves the rings, with what they hold, into so many bytes that outlive the streams.
  void moveInto(std::span<char> memory);

  // Moves what it can without waiting.
  void serve();

 private:
  struct End {
    Ring ring;
    std::mutex turn;
  };

  void layOut(std::span<char> memory);
  // These give the bytes moved.
  size_t takeTurns();
  size_t send(int peer);
  size_t receive(int peer);

  int rank_;
  int ranks_;
  Mesh mesh_;
  Descriptor events_;
  std::vector<char> memory_;                 // Until the rings move.
  std::vector<End> ends_;                    // The sending ones by rank, and then the receiving ones.
  std::vector<std::atomic<bool>> hasEnded_;  // By rank.
  net::tcp::WorkerPool helpers_;             // Last, since its threads use the rest.
};

}  // namespace epccl::plugin::tcp
