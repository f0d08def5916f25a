// The two directions of a mesh's socket. Each class serves one thread at a time.
#pragma once

#include <deque>

#include "net/tcp/rma_endpoint.h"

namespace epccl::net::tcp {

struct Outgoing {
  [[nodiscard]] size_t bytes() const { return sizeof frame + frame.bytes; }

  Frame frame;
  const char* data;  // Of a put.
  std::string text;
  bool isUrgent = false;
};

// All that is queued leaves in a single system call, up to a turn's worth.
class FrameWriter {
 public:
  struct Turn {
    size_t bytes;
    bool filledSocket;
  };

  void queue(Outgoing next);
  Turn write(const Socket& socket);
  // A frame that has begun must end. If it is a put, the note that would vouch for it is dropped.
  void dropUnbegun();
  // Of the frames that have not wholly left.
  [[nodiscard]] size_t queuedBytes() const { return queuedBytes_; }

 private:
  std::deque<Outgoing> queue_;
  size_t queuedBytes_ = 0;
  size_t sent_ = 0;  // Of the first in the queue.
};

// A put is read straight into its place.
class FrameReader {
 public:
  using TakeNote = std::function<void(std::string_view)>;

  explicit FrameReader(const RmaEndpoint& mesh);

  // Both read a turn's worth at most, and throw once the connection has ended. This gives the bytes read, and
  // stops at last words.
  size_t read(const Socket& socket, const TakeNote& takeNote);
  void discard(const Socket& socket);

  [[nodiscard]] const std::optional<std::string>& lastWords() const { return lastWords_; }

 private:
  void takeFrames(const Socket& socket, const TakeNote& takeNote);

  const RmaEndpoint& mesh_;
  std::string stage_;  // Bytes whose place was not known when they were read.
  size_t staged_ = 0;
  char* target_ = nullptr;  // Of the rest of a put.
  size_t missing_ = 0;
  std::optional<std::string> lastWords_;
};

}  // namespace epccl::net::tcp
