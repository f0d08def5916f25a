#pragma once

#include "net/verbs/queue_pair.h"
#include "net/verbs/watcher.h"
#include "plugin/verbs/wire.h"

namespace epccl::plugin::verbs {

using net::verbs::ConnectionInfo;
using net::verbs::Port;
using net::verbs::QueuePair;

static_assert(sizeof(ClearToSend) * kLargestGroup <= QueuePair::kMostInlineBytes, "a row goes inline");

// What both ends of a verbs connection have: queue pairs on one completion queue, a clear-to-send table, and
// the means to notice that the connection is lost.
class QueuePairSet {
 public:
  // The sending end, which chooses the number of queue pairs and the class of service.
  QueuePairSet(const Port& port, const SocketAddress& peer, const Options& options);
  // The receiving end, connected at once.
  QueuePairSet(const Port& port, const SocketAddress& peer, const Options& options, const Details& sender);
  QueuePairSet(const QueuePairSet&) = delete;
  QueuePairSet& operator=(const QueuePairSet&) = delete;
  ~QueuePairSet();

  [[nodiscard]] Details describe() const;
  void connect(const Details& peer);
  void attach(Socket socket);

  [[nodiscard]] const ConnectionInfo& local() const { return local_; }
  [[nodiscard]] const ConnectionInfo& remote() const { return remote_; }
  [[nodiscard]] ClearToSendTable& table() const { return *table_; }
  [[nodiscard]] uint32_t tableKey() const { return tableRegion_->lkey; }
  [[nodiscard]] size_t qpCount() const { return local_.qpCount; }
  QueuePair& pair(size_t index) { return pairs_[index]; }
  // The pair that is connected to itself; null unless Options::flushes.
  QueuePair* loop() { return pairs_.size() > qpCount() ? &pairs_.back() : nullptr; }

  // Retires finished sends and returns the pieces that have arrived, valid until the next call. Throws once
  // nothing good is left to report and the connection is lost.
  std::span<const ibv_wc> poll();

  [[nodiscard]] bool closedByPeer() const { return socket_ && socket_.closedByPeer(); }

  // Throws an error that names device and peer.
  [[noreturn]] void failWith(std::string_view reason) const;

 private:
  QueuePairSet(const Port& port, const SocketAddress& peer);
  void createQueues(bool receives, bool withLoop);
  void checkHealth();
  [[noreturn]] void failCompletion() const;

  Port port_;
  SocketAddress peer_;
  net::verbs::Retries retries_;
  double timeout_;
  ConnectionInfo local_{};
  ConnectionInfo remote_{};

  Socket socket_;
  net::verbs::Watched watched_;
  std::shared_ptr<net::verbs::Watcher> watcher_;
  std::unique_ptr<ClearToSendTable> table_;
  net::verbs::Owned<ibv_mr> tableRegion_;
  net::verbs::Owned<ibv_cq> completions_;
  std::vector<QueuePair> pairs_;

  std::array<ibv_wc, 16> polled_{};
  ibv_wc_status failedStatus_ = IBV_WC_SUCCESS;
  uint32_t vendorError_ = 0;
  double waitingSince_ = 0;  // For a completion that the device owes; zero if none is.
};

}  // namespace epccl::plugin::verbs
