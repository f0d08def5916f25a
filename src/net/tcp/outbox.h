#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <thread>

#include "net/tcp/mesh.h"

namespace epccl::net::tcp {

// The sending half of a mesh. All that is queued for one peer leaves in a single system call.
//
// TCP costs a copy and much of the kernel's work in each direction. So while the backlog is large, and given
// a core to spare, a thread of its own sends as the mesh's thread receives. Only the latter calls these
// functions.
class Outbox {
 public:
  Outbox(int ranks, bool ownThread);
  ~Outbox();

  // The socket must stay open until remove().
  void add(int peer, const Socket& socket);
  void remove(int peer);

  void queue(int peer, const Frame& frame, const char* data, std::string_view text);
  // Replaces what has not begun to leave with last words, after which nothing may be queued.
  void close(int peer, std::string_view lastWords);

  // Sends what it can, or hands that to the thread. Says whether anything has left since the last call.
  bool progress();
  [[nodiscard]] bool drained() const { return fresh_.empty() && unsent_ == 0; }
  [[nodiscard]] bool closing() const { return unsentClosing_ != 0; }
  // Readable when a full socket has room again.
  [[nodiscard]] int descriptor() const { return writable_.get(); }

  // A peer's answer shows that the kernel has read what it answers. ThreadSanitizer needs to be told.
  void noteAnswer() {
#ifdef __SANITIZE_THREAD__
    const std::lock_guard lock(pumping_);
#endif
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Outgoing {
    [[nodiscard]] size_t bytes() const { return sizeof frame + frame.bytes; }

    int peer;
    Frame frame;
    const char* data;  // Of a put.
    std::string text;
  };
  struct Line {
    const Socket* socket = nullptr;  // Null once sending has failed or ended.
    std::deque<Outgoing> queue;
    size_t sent = 0;       // Of the first in the queue.
    bool listed = false;   // In sending_.
    bool blocked = false;  // The socket is full, and in writable_.
    bool closing = false;
  };

  void run();
  void handOver();
  [[nodiscard]] bool hasWork() const { return unsent_ != 0 || closing(); }
  [[nodiscard]] bool isDelegated() const { return Clock::now() < delegatedUntil_.load(); }
  bool pump();

  // These need pumping_.
  void takeOver();
  bool send(int peer);
  void setBlocked(int peer, bool blocked);
  void dropFrom(Line& line, size_t kept);
  std::atomic<size_t>& unsentOf(const Line& line) { return line.closing ? unsentClosing_ : unsent_; }

  std::vector<Outgoing> fresh_;  // The mesh's thread's own.
  std::mutex handing_;
  std::vector<Outgoing> handed_;

  std::mutex pumping_;
  std::vector<Outgoing> taken_;
  std::vector<std::unique_ptr<Line>> lines_;  // By rank.
  std::vector<int> sending_;                  // Includes every peer whose queue holds anything.
  size_t blockedLines_ = 0;
  Descriptor writable_;

  std::atomic<size_t> unsent_ = 0;  // Bytes of frames that have been handed over.
  std::atomic<size_t> unsentClosing_ = 0;
  std::atomic<Clock::time_point> delegatedUntil_{};
  std::atomic<bool> moved_ = false;
  std::atomic<bool> asleep_ = false;
  std::atomic<bool> stopping_ = false;
  Descriptor bell_;
  std::thread thread_;
};

}  // namespace epccl::net::tcp
