#pragma once

#include <deque>

#include "net/interface/marks.h"
#include "net/interface/rma.h"
#include "net/verbs/queue_pair.h"
#include "net/verbs/watcher.h"

namespace epccl::net::verbs {

// The queue pairs between two RMA endpoints. A put is an RDMA write with its tag as immediate data, and puts
// go round the data pairs. A control message is one or more sends on a pair of its own, so that it never
// queues behind rows.
class PeerConnection {
 public:
  static constexpr uint32_t kFragmentBytes = 512;

  struct Depths {
    uint32_t writes;     // That a data pair may have in flight,
    uint32_t arrivals;   // and that it takes before the endpoint has looked.
    uint32_t fragments;  // Both, of the control pair.
  };
  struct Shared {
    Port port;
    ConnectionInfo info;  // Its memory is the endpoint's memory.
    uint32_t localKey;
    bool onGpu;
    Retries retries;
    Depths depths;
    ibv_cq* completions;
    bool routesAdaptively = false;
    QueuePair::Load inFlight{};  // Over all connections.
    Marks marks{};
  };

  static constexpr int peerOf(const ibv_wc& completion) {
    return static_cast<int>(QueuePair::indexOf(completion) / kIndicesAPeer);
  }

  // `watched` is the pairs' context, and must outlive them.
  PeerConnection(Shared& shared, int peer, Watched& watched);
  PeerConnection(const PeerConnection&) = delete;
  PeerConnection& operator=(const PeerConnection&) = delete;
  ~PeerConnection();

  [[nodiscard]] const ConnectionInfo& local() const { return local_; }
  void connect(const ConnectionInfo& remote, const SocketAddress& address,
               const QueuePair::WhileRetrying& whileRetrying = {});
  // A full-size packet on every path finds a bad route or a switch's small MTU now, not in mid-run.
  void probe();

  // False if the next pair has no room.
  bool put(const Put& put);
  void sendControl(std::string_view message) {
    messages_.push_back({std::string(message), shared_.marks.addRequest()});
  }
  // Hands the device what it has room for, with one doorbell a pair, and says whether that was anything.
  bool issue();
  [[nodiscard]] bool hasBacklog() const { return !messages_.empty(); }
  [[nodiscard]] bool isIdle() const { return !hasBacklog() && inFlight_.requests == 0; }

  // Takes a successful completion.
  void complete(const ibv_wc& completion, Rma::Handler& handler);

 private:
  static constexpr uint32_t kControlIndex = kMostQueuePairs;
  static constexpr uint32_t kIndicesAPeer = 2 * kMostQueuePairs;

  struct DataPair {
    QueuePair pair;
    uint32_t usedReceives = 0;
  };
  struct Message {
    std::string bytes;
    uint32_t* unfinished;
  };
  struct alignas(4096) Page {  // Fork protection works on pages.
    std::array<char, 4096> bytes;
  };

  [[nodiscard]] ibv_sge fragment(bool receives, uint64_t number) const;
  void add(QueuePair& pair, const QueuePair::Request& request);
  [[nodiscard]] QueuePair::Request writeOf(const Put& put, ibv_wr_opcode opcode) const;
  void addFragments();
  void takeFragment(const ibv_wc& completion, Rma::Handler& handler);

  Shared& shared_;
  std::vector<DataPair> data_;
  size_t nextPair_ = 0;
  uint64_t remoteAddress_ = 0;
  uint32_t remoteKey_ = 0;
  QueuePair::Load inFlight_{};

  std::deque<Message> messages_;
  size_t sentOfFirst_ = 0;
  uint64_t fragmentsSent_ = 0;
  uint64_t fragmentsTaken_ = 0;
  std::string arriving_;
  std::vector<Page> pages_;  // The fragments, and one for probes to read to.
  Owned<ibv_mr> pagesRegion_;
  QueuePair control_;  // After the pages, which it may write to until it is gone.

  ConnectionInfo local_;
};

}  // namespace epccl::net::verbs
