#pragma once

#include "plugin/verbs/queue_pair_set.h"

namespace epccl::plugin::verbs {

class WriteSender final : public Sender {
 public:
  WriteSender(std::shared_ptr<Device> device, const Port& port, const SocketAddress& peer,
              const Options& options);

  [[nodiscard]] Details describe() const override { return queues_.describe(); }
  void join(const Details& receiver) override;
  bool pathsWork() override;
  void attach(Socket socket) override { queues_.attach(std::move(socket)); }

 private:
  struct Message {
    Request request;
    ibv_sge source{};
    uint64_t target = 0;
    uint32_t targetKey = 0;
    bool onHost = false;
    ImmData imm{};
    uint32_t pieceBytes = 0;
    uint32_t unposted = 0;    // Pieces.
    uint32_t unfinished = 0;  // Pieces.
  };

  Request* post(const Buffer& buffer) override;
  void progress() override;
  ClearToSend* findClearToSend(int tag);
  void takeClearToSend(ClearToSend& cts, Message& message);
  bool postPiece(Message& message);
  Message& message(uint64_t sequence) { return messages_[sequence % messages_.size()]; }

  QueuePairSet queues_;
  bool routesAdaptively_;
  uint32_t largestPiece_ = 0;
  uint32_t probes_ = 0;
  size_t nextPair_ = 0;

  uint64_t receive_ = 0;    // The oldest one with a clear-to-send left.
  uint32_t groupSize_ = 0;  // Of that receive; zero until it has been seen.
  uint32_t taken_ = 0;      // A bit for each of its clear-to-send entries.

  // finished_ <= issued_ <= accepted_: messages that are done, wholly with the device, and matched.
  std::array<Message, kMostSends> messages_;
  uint64_t accepted_ = 0;
  uint64_t issued_ = 0;
  uint64_t finished_ = 0;
};

}  // namespace epccl::plugin::verbs
