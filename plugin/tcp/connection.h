#pragma once

#include "plugin/interface/connection.h"

// Messages as header and payload on one socket. System calls are the cost that can be saved, so a header
// travels in the same call as its payload, and a short message is also read in one.
namespace epccl::plugin::tcp {

struct Header {
  uint64_t bytes;
  int32_t tag;
  uint32_t sequence;  // Catches a connection that has lost its framing.
};

class SocketSender final : public Sender {
 public:
  using Sender::Sender;
  void attach(Socket socket) override { socket_ = std::move(socket); }

 private:
  struct Message {
    Request request;
    Header header{};
    void* data = nullptr;
  };

  Request* post(const Buffer& buffer) override;
  void progress() override;
  Message& message(uint64_t sequence) { return messages_[sequence % messages_.size()]; }

  Socket socket_;
  std::array<Message, kMostReceives> messages_;
  uint64_t posted_ = 0;
  uint64_t finished_ = 0;
  size_t sent_ = 0;  // Of the oldest unfinished message, header included.
};

class SocketReceiver final : public Receiver {
 public:
  using Receiver::Receiver;
  void attach(Socket socket) override { socket_ = std::move(socket); }

 private:
  struct Message {
    Request request;
    Buffer buffer;
  };

  Request* post(std::span<const Buffer> group) override;
  void progress() override;
  bool readHeader(Message& message);
  bool readPayload(Message& message);
  [[nodiscard]] size_t staged() const { return stageEnd_ - stageBegin_; }

  Socket socket_;
  std::array<Message, kMostReceives> messages_;
  uint64_t posted_ = 0;
  uint64_t finished_ = 0;
  bool inPayload_ = false;
  size_t received_ = 0;  // Of the current payload.

  // Bytes that were read along with a header, before it was known where they belong.
  std::array<char, 8192 + sizeof(Header)> stage_{};
  size_t stageBegin_ = 0;
  size_t stageEnd_ = 0;
};

}  // namespace epccl::plugin::tcp
