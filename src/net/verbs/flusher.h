#pragma once

#include <vector>

#include "net/verbs/flush_sink.h"
#include "net/verbs/peer_connection.h"

namespace epccl::net::verbs {

// Holds back the puts that have arrived in GPU memory until a flush has made them safe to read there. One
// flush covers all that came before it began, and the endpoint goes on with its other work meanwhile.
class Flusher {
 public:
  struct Arrival {
    int peer;
    uint32_t tag;
  };

  // It reads at `offset` of the endpoint's memory, and completes on the endpoint's queue.
  Flusher(const PeerConnection::Shared& shared, size_t offset, Watched& watched)
      : address_(shared.info.memoryAddress + offset),
        key_(shared.info.memoryKey),
        sink_(*shared.port.adapter),
        pair_(shared.port, shared.completions, &watched, {kIndex, 1, 1, IBV_ACCESS_REMOTE_READ}) {
    pair_.connect(shared.info, shared.info, pair_.number(), shared.retries);
  }

  static bool owns(const ibv_wc& completion) { return QueuePair::indexOf(completion) == kIndex; }

  void hold(Arrival arrival) { waiting_.push_back(arrival); }

  // Unless a flush is under way, or none is needed.
  void start() {
    if (isBusy() || waiting_.empty()) return;
    sink_.postRead(pair_, address_, key_, nullptr);
    covered_.swap(waiting_);
    began_ = coarseNow();
  }

  template <class Release>
  void finish(const ibv_wc& completion, Release release) {
    pair_.retire(completion.wr_id);
    for (const Arrival& arrival : covered_) release(arrival);
    covered_.clear();
  }

  [[nodiscard]] bool isBusy() const { return !covered_.empty(); }
  [[nodiscard]] double began() const { return began_; }

 private:
  static constexpr uint32_t kIndex = UINT32_MAX;

  uint64_t address_;
  uint32_t key_;
  FlushSink sink_;
  QueuePair pair_;
  std::vector<Arrival> waiting_;
  std::vector<Arrival> covered_;
  double began_ = 0;
};

}  // namespace epccl::net::verbs
