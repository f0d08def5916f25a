#pragma once

#include <functional>

#include "net/verbs/adapter.h"
#include "net/verbs/connection_info.h"

namespace epccl::net::verbs {

// The settings for resending.
struct Retries {
  static Retries fromSettings();
  // Until the device gives up.
  [[nodiscard]] double seconds() const;

  uint8_t timeout;
  uint8_t count;
};

// A reliable connection, and the count of what its send queue holds.
class QueuePair {
 public:
  static constexpr uint32_t kMostInlineBytes = 256;

  struct Shape {
    uint32_t index;  // Comes back in the upper half of each completion's wr_id.
    uint32_t sendDepth;
    uint32_t receiveDepth;
    unsigned remoteAccess;
    uint8_t readDepth = 1;  // Reads and atomics in flight; the same at both ends.
  };

  struct Request {
    ibv_wr_opcode opcode;
    ibv_sge local;
    uint64_t remoteAddress = 0;
    uint32_t remoteKey = 0;
    uint32_t immediate = 0;
    bool mayInline = false;          // The CPU may read `local`.
    bool signal = false;             // Otherwise it gets a completion only to free the queue.
    uint32_t* unfinished = nullptr;  // Decremented when the request is known to be done.
    uint64_t addend = 0;             // Of an atomic add.
  };

  struct Load {
    void operator+=(const Load& more) { *this = {requests + more.requests, bytes + more.bytes}; }
    void operator-=(const Load& less) { *this = {requests - less.requests, bytes - less.bytes}; }

    uint64_t requests;
    uint64_t bytes;
  };

  // It throws to end the wait.
  using WhileRetrying = std::function<void(const std::string& doing)>;

  static constexpr uint32_t indexOf(const ibv_wc& completion) {
    return static_cast<uint32_t>(completion.wr_id >> 32U);
  }

  QueuePair(const Port& port, ibv_cq* completions, void* context, const Shape& shape);

  [[nodiscard]] uint32_t number() const { return pair_->qp_num; }
  // What it offers, or once connected what was agreed.
  [[nodiscard]] Ece ece() const;
  void connect(const ConnectionInfo& local, const ConnectionInfo& remote, uint32_t remoteNumber,
               const Retries& retries, const WhileRetrying& whileRetrying = {});

  [[nodiscard]] bool hasRoom(uint32_t requests = 1) const { return posted_ + requests - retired_ <= depth_; }
  // Whether the device owes a completion.
  [[nodiscard]] bool awaitsCompletion() const { return retired_ < signalled_; }

  // Requests gather in a chain, which takes one doorbell. postChain() says whether there were any.
  void add(const Request& request);
  bool postChain(bool signalLast = false) { return !chain_.empty() && ringDoorbell(signalLast); }
  void post(const Request& request) {
    add(request);
    postChain();
  }
  // Takes a send completion, which also covers all earlier requests, and gives their sum.
  Load retire(uint64_t workId);
  // Counts all requests as done, before the pair is destroyed.
  void abandon() { retire(posted_); }

  // Provides for `count` more immediates.
  void postReceives(uint32_t count);
  // Provides for one more send.
  void postReceive(ibv_sge buffer);

 private:
  struct Place {  // In the send queue.
    uint32_t* unfinished;
    uint32_t bytes;
  };

  void modify(ibv_qp_attr& attributes, int mask, const std::string& what,
              const WhileRetrying& whileRetrying = {});
  bool ringDoorbell(bool signalLast);
  void postReceiveChain(ibv_recv_wr* first);
  Place& placeOf(uint64_t request) { return places_[request & (places_.size() - 1)]; }

  Port port_;
  Owned<ibv_qp> pair_;
  uint64_t idBase_;
  uint32_t depth_;
  uint8_t readDepth_;
  uint32_t inlineBytes_ = 0;
  uint64_t posted_ = 0;  // The chain included.
  uint64_t signalled_ = 0;
  uint64_t retired_ = 0;
  std::vector<Place> places_;  // A power of two.
  std::vector<Request> chain_;
};

}  // namespace epccl::net::verbs
