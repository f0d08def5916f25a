// The two directions of an endpoint's socket. Each class serves one thread at a time.
#pragma once

#include <deque>

#include "net/tcp/rma_endpoint.h"

namespace epccl::net::tcp {

struct Outgoing {
  [[nodiscard]] size_t bytes() const { return sizeof frame + frame.bytes; }
  [[nodiscard]] bool isControl() const { return frame.kind == Frame::kControl; }

  Frame frame;
  const char* data;  // Of a put.
  std::string text;
};

// All that is queued leaves in a single system call, up to a turn's worth. Control messages go first.
class FrameWriter {
 public:
  struct Turn {
    size_t bytes;
    bool filledSocket;
  };

  void queue(Outgoing next);
  Turn write(const Socket& socket);
  // A frame that has begun must end. If it is a put, its tag is dropped.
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
  using Take = std::function<void(const Frame&, std::string_view text)>;  // A tag or a control message.

  explicit FrameReader(const RmaEndpoint& endpoint);

  // Both read a turn's worth at most, and throw once the connection has ended. This gives the bytes read, and
  // stops at a close message.
  size_t read(const Socket& socket, const Take& take);
  void discard(const Socket& socket);

  [[nodiscard]] const std::optional<std::string>& closeMessage() const { return closeMessage_; }

 private:
  void takeFrames(const Socket& socket, const Take& take);

  const RmaEndpoint& endpoint_;
  std::string stage_;  // Bytes whose place was not known when they were read.
  size_t staged_ = 0;
  char* target_ = nullptr;  // Of the rest of a put.
  size_t missing_ = 0;
  std::optional<std::string> closeMessage_;
};

}  // namespace epccl::net::tcp
