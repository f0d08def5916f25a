#pragma once

#include "net/interface/held_puts.h"
#include "net/verbs/flush_sink.h"
#include "net/verbs/peer_connection.h"

namespace epccl::net::verbs {

// Flushes the puts that it holds, while the endpoint goes on with its other work.
class Flusher {
 public:
  // It reads at `offset` of the endpoint's memory, and completes on the endpoint's queue.
  Flusher(const PeerConnection::Shared& shared, size_t offset, Watched& watched)
      : address_(shared.info.memoryAddress + offset),
        key_(shared.info.memoryKey),
        sink_(*shared.port.adapter),
        pair_(shared.port, shared.completions, &watched, {kIndex, 1, 1, IBV_ACCESS_REMOTE_READ}) {
    pair_.connect(shared.info, shared.info, pair_.number(), shared.retries);
  }

  static bool owns(const ibv_wc& completion) { return QueuePair::indexOf(completion) == kIndex; }

  void hold(HeldPuts::Arrival arrival) { held_.hold(arrival); }

  // Unless a flush is under way, or none is needed.
  void start() {
    if (!held_.wantsFlush()) return;
    sink_.postRead(pair_, address_, key_, nullptr);
    held_.beginFlush();
    began_ = coarseNow();
  }

  template <class Release>
  void finish(const ibv_wc& completion, Release release) {
    pair_.retire(completion.wr_id);
    held_.endFlush(release);
  }

  [[nodiscard]] bool isBusy() const { return held_.isFlushing(); }
  [[nodiscard]] double began() const { return began_; }

 private:
  static constexpr uint32_t kIndex = UINT32_MAX;

  uint64_t address_;
  uint32_t key_;
  FlushSink sink_;
  QueuePair pair_;
  HeldPuts held_;
  double began_ = 0;
};

}  // namespace epccl::net::verbs
