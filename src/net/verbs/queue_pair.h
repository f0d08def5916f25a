#pragma once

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
  };

  QueuePair(const Port& port, ibv_cq* completions, void* context, const Shape& shape);

  [[nodiscard]] uint32_t number() const { return pair_->qp_num; }
  void connect(const ConnectionInfo& local, const ConnectionInfo& remote, uint32_t remoteNumber,
               const Retries& retries);

  [[nodiscard]] bool hasRoom() const { return posted_ - retired_ < owners_.size(); }
  // Whether the device owes a completion.
  [[nodiscard]] bool awaitsCompletion() const { return retired_ < signalled_; }

  // Posts inline if it fits and `mayInline`. Asks for a completion only if `signal`, or to free the queue.
  // `unfinished`, if given, is decremented when the work is known to be done.
  void post(ibv_send_wr& work, bool mayInline, bool signal, uint32_t* unfinished);
  // Takes a send completion, which also covers all earlier work.
  void retire(uint64_t workId);

  // Provides for `count` more immediates.
  void postReceives(uint32_t count);
  // Provides for one more send, or with null for one more immediate.
  void postReceive(ibv_sge* buffer);

 private:
  void modify(ibv_qp_attr& attributes, int mask, const char* what);

  Port port_;
  uint64_t idBase_;
  Owned<ibv_qp> pair_;
  uint32_t inlineBytes_ = 0;
  std::vector<uint32_t*> owners_;  // One for each place in the send queue.
  uint64_t posted_ = 0;
  uint64_t signalled_ = 0;
  uint64_t retired_ = 0;
};

}  // namespace epccl::net::verbs
