#pragma once

#include <atomic>
#include <thread>

#include "base/listener.h"

namespace epccl::bootstrap {

// The centre of a bootstrap: a thread that admits ranks and then, round after round, gives each of them the
// parts that all have sent. The first thing to go wrong is told to every rank, latecomers included. It ends
// by itself once its ranks have come and gone.
class BootstrapRoot {
 public:
  explicit BootstrapRoot(const SocketAddress& address);
  ~BootstrapRoot();

  [[nodiscard]] const ListenHandle& listenHandle() const { return listenHandle_; }
  [[nodiscard]] bool ended() const { return ended_; }

 private:
  ListenHandle listenHandle_;
  Descriptor wake_;
  std::atomic<bool> stop_ = false;
  std::atomic<bool> ended_ = false;
  std::thread thread_;
};

}  // namespace epccl::bootstrap
