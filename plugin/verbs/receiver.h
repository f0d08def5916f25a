#pragma once

#include "net/verbs/flush_sink.h"
#include "plugin/verbs/queue_pair_set.h"

namespace epccl::plugin::verbs {

class WriteReceiver final : public Receiver {
 public:
  WriteReceiver(std::shared_ptr<Device> device, const Port& port, const SocketAddress& peer,
                const Options& options, const Details& sender);

  [[nodiscard]] Details describe() const override { return queues_.describe(); }
  void attach(Socket socket) override { queues_.attach(std::move(socket)); }
  Request* flush(const Buffer& buffer) override;

 private:
  struct Group {
    Request request;
    std::array<uint32_t, kLargestGroup> pieces{};  // As the first to come said.
    std::array<uint32_t, kLargestGroup> piecesSeen{};
    size_t unfilled = 0;  // Buffers.
  };
  struct Flush {
    Request request;
    ibv_sge source{};  // With the remote key.
    uint32_t unfinished = 0;
  };

  Request* post(std::span<const Buffer> group) override;
  void progress() override;
  void issue();
  void onPiece(const ibv_wc& completion);

  std::optional<net::verbs::FlushSink> sink_;  // First, so that it outlives the queues.
  QueuePairSet queues_;

  std::array<Group, kMostReceives> groups_;
  uint64_t posted_ = 0;
  uint64_t cleared_ = 0;

  std::array<Flush, kMostReceives> flushes_;
  uint64_t flushesPosted_ = 0;
  uint64_t flushesIssued_ = 0;
  uint64_t flushesFinished_ = 0;
};

}  // namespace epccl::plugin::verbs
