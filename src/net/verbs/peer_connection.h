#pragma once

#include <deque>

#include "net/interface/rma_endpoint.h"
#include "net/verbs/queue_pair.h"
#include "net/verbs/watcher.h"

namespace epccl::net::verbs {

// The queue pairs between two RMA endpoints. A put is an RDMA write, and a control message is one or more
// sends. Sends go round the pairs and are taken in that order, and a write uses the pair of the next send. So
// no control message overtakes a put.
class PeerConnection {
 public:
  static constexpr uint32_t kFragmentBytes = 512;

  struct Shared {
    Port port;
    ConnectionInfo info;  // Its memory is the endpoint's memory.
    uint32_t localKey;
    bool onGpu;
    Retries retries;
    uint32_t depth;  // Of each queue.
    ibv_cq* completions;
  };

  static constexpr int peerOf(const ibv_wc& completion) {
    return static_cast<int>(indexOf(completion) / kMostQueuePairs);
  }

  // `watched` is the pairs' context, and must outlive them.
  PeerConnection(const Shared& shared, int peer, Watched& watched);

  [[nodiscard]] const ConnectionInfo& local() const { return local_; }
  void connect(const ConnectionInfo& remote, const SocketAddress& address);
  // A full-size packet on every path finds a bad route or a switch's small MTU now, not in mid-run.
  void probe(size_t offset);

  void put(size_t from, size_t to, size_t bytes);
  void sendControl(std::string_view message);
  // Hands the device what it has room for, and says whether that was anything.
  bool issue();
  [[nodiscard]] bool isIdle() const { return backlog_.empty() && unfinished_ == 0; }

  // Takes a successful completion.
  void complete(const ibv_wc& completion);
  // Hands over the control messages that are whole.
  void deliver(int peer, RmaEndpoint::Handler& handler);

 private:
  struct Work {
    size_t from;
    size_t to;
    size_t bytes;  // Of a put; zero for a control message.
    std::string message;
  };
  struct Arrival {
    uint32_t bytes;
    bool endsMessage;
  };
  struct Qp {
    QueuePair pair;
    std::deque<Arrival> arrivals;
  };
  struct alignas(4096) Page {  // Fork protection works on pages.
    std::array<char, 4096> bytes;
  };

  static constexpr uint32_t indexOf(const ibv_wc& completion) {
    return static_cast<uint32_t>(completion.wr_id >> 32U);
  }
  [[nodiscard]] ibv_sge fragment(bool receives, uint64_t number) const;
  void postWrite(QueuePair& pair, size_t from, size_t to, uint32_t bytes, bool signal);
  bool issueOne(Work& work, QueuePair& pair);

  const Shared& shared_;
  ConnectionInfo local_;
  ConnectionInfo remote_{};
  std::vector<Page> pages_;
  Owned<ibv_mr> pagesRegion_;
  std::vector<Qp> qps_;

  std::deque<Work> backlog_;
  uint32_t unfinished_ = 0;
  uint64_t fragmentsSent_ = 0;
  uint64_t fragmentsTaken_ = 0;
  std::string arriving_;
};

}  // namespace epccl::net::verbs
