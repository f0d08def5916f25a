// The thread that joins a rank's engine to the ranks of other nodes. It makes no CUDA call.
#pragma once

#include <chrono>
#include <mutex>
#include <thread>

#include "base/descriptor.h"
#include "base/error.h"
#include "proxy/progress.h"

namespace epccl::proxy {

struct Setup {
  int rank;
  const Topology* topology;
  WorkspaceMap map;
  uint32_t firstStep;
  std::byte* signals;
  bool engineWakes;  // the engine calls wake() after all that it posts, which a GPU cannot
  bool crowded;      // the thread has no core to itself
  // These run on the proxy's thread.
  std::function<void()> onStart;
  std::function<void(const Error&)> onFailure;  // this rank cannot go on
  // Again and again: the peer has taken nothing of what is queued for it for so many seconds.
  std::function<void(int peer, double seconds)> onStall;
};

// The end of the connection to a peer.
struct Disconnect {
  int peer;
  std::optional<std::string> leaveMessage;  // what it passed to leave()
  std::string reason;                       // without that: how the connection ended
};

class Proxy final : private net::Rma::Handler {
 public:
  // `endpoint` is connected, and its memory is the link rings. It and what `setup` points to must outlive the
  // proxy. A rank of another node that is not among its peers counts as gone.
  Proxy(Setup setup, net::Rma& endpoint);
  ~Proxy();

  // All of these are for any thread.
  void wake();
  // Sends what is still queued and then `leaveMessage`, and ends the thread. A stopped peer delays that by a
  // second at most. Only the first call counts.
  void leave(const std::optional<std::string>& leaveMessage);

  void evict(int peer);  // as the engine does
  [[nodiscard]] bool isEvicted(int peer) const { return progress_.isEvicted(peer); }

  std::vector<Disconnect> takeDisconnects();
  // A step that has begun here and cannot end, because the peer disconnected before it had sent its part. No
  // step waits for a peer that this rank has evicted.
  [[nodiscard]] std::optional<uint32_t> missedStep(int peer) const {
    return progress_.isEvicted(peer) ? std::nullopt : progress_.missedStep(peer);
  }
  [[nodiscard]] bool isAwaited() const { return progress_.isAwaited(); }

 private:
  using Clock = std::chrono::steady_clock;
  struct Headway {  // towards one peer
    uint32_t queued;
    Clock::time_point since;
  };

  void run();
  void serve();
  bool round();
  void idle(Clock::duration quiet);
  void sleep(Clock::duration longest);
  void passEvictionsOn();
  void reportStalls();
  void closeAll();
  void recordDisconnect(Disconnect disconnect);

  void onPut(int peer, uint32_t tag) override { progress_.deliverRun(peer, tag); }
  void onControl(int peer, std::string_view message) override;
  void onClosed(int peer, const std::optional<std::string>& closeMessage, const std::string& reason) override;

  Setup setup_;
  net::Rma& endpoint_;
  ProxyProgress progress_;
  Clock::time_point lastWork_;
  Clock::time_point lastStallCheck_;
  std::vector<Headway> headways_;  // by rank

  Descriptor bell_;
  alignas(64) std::atomic<bool> asleep_ = false;
  alignas(64) std::atomic<bool> leaving_ = false;
  std::optional<std::string> leaveMessage_;  // set before leaving_
  std::once_flag left_;
  std::mutex mutex_;
  std::vector<Disconnect> disconnects_;
  std::thread thread_;
};

}  // namespace epccl::proxy
