// The thread that joins a rank's engine to the ranks of other nodes. It makes no CUDA call.
#pragma once

#include <chrono>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "proxy/progress.h"

namespace epccl::proxy {

struct Setup {
  int rank;
  const Topology* topology;
  WorkspaceMap map;
  uint32_t firstStep;
  std::byte* mailboxes;
  bool engineWakes;  // the engine calls wake() after all that it posts, which a GPU cannot
  bool crowded;      // the thread has no core to itself
  // These run on the proxy's thread.
  std::function<void()> onStart;
  std::function<void(const Error&)> onFailure;  // this rank cannot go on
};

// The end of the connection to a peer.
struct Parting {
  int peer;
  std::optional<std::string> farewell;  // what it passed to leave()
  std::string reason;                   // without a farewell: how the connection ended
};

class Proxy final : private net::RmaEndpoint::Handler {
 public:
  // `mesh` is connected, and its memory is the link rings. It and what `setup` points to must outlive the
  // proxy.
  Proxy(Setup setup, net::RmaEndpoint& mesh);
  ~Proxy();

  // All of these are for any thread.
  void wake();
  // Sends what is still queued and then the farewell, and ends the thread. A stopped peer delays that by a
  // second at most. Only the first call counts.
  void leave(const std::optional<std::string>& farewell);

  std::vector<Parting> takePartings();
  // A step that has begun here and cannot end, because the peer parted before it had sent its part. No step
  // waits for a peer that this rank has evicted.
  [[nodiscard]] std::optional<uint32_t> missedStep(int peer) const {
    return carrier_.isEvicted(peer) ? std::nullopt : carrier_.missedStep(peer);
  }
  [[nodiscard]] bool isAwaited() const { return carrier_.isAwaited(); }

 private:
  using Clock = std::chrono::steady_clock;

  void run();
  void serve();
  bool round();
  void idle(Clock::duration quiet);
  void sleep(Clock::duration longest);
  void passEvictionsOn();
  void sayFarewell();
  void part(Parting parting);

  void onNote(int peer, std::string_view note) override;
  void onClosed(int peer, const std::optional<std::string>& lastWords, const std::string& reason) override;

  Setup setup_;
  net::RmaEndpoint& mesh_;
  ProxyProgress carrier_;
  Clock::time_point lastWork_;

  Descriptor bell_;
  alignas(64) std::atomic<bool> asleep_ = false;
  alignas(64) std::atomic<bool> leaving_ = false;
  std::optional<std::string> farewell_;  // set before leaving_
  std::once_flag left_;
  std::mutex mutex_;
  std::vector<Parting> partings_;
  std::thread thread_;
};

}  // namespace epccl::proxy
