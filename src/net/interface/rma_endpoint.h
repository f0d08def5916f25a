#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include "base/listener.h"
#include "net/interface/device.h"
#include "net/interface/rma.h"

namespace epccl::net {

struct RmaConfig {
  int rank = 0;
  int ranks = 0;
  std::vector<int> peers;  // In rising order. Each must name this rank too.
  Memory memory;           // It must outlive the endpoint.
  // The target of peers' puts runs from here to the end of the memory, on all ranks alike. Connecting
  // may overwrite the first 4 KiB.
  size_t targetOffset = 0;
  bool flushes = false;  // Whether a put is safe for the GPU to read only after a read through the NIC.
  int cores = 1;         // That it may keep busy: see coresForRma().
  bool evicts = false;   // Whether it may close one connection and go on with the others.
};

// Of the cores that a rank has to itself. Beside a GPU the caller needs one; without, its experts need them
// all.
constexpr int coresForRma(int ownCores, bool onGpu) { return onGpu ? ownCores - 1 : 1; }

// One rank's connections through one device: what a transport implements.
class RmaEndpoint : public Rma {
 public:
  // Called while waiting, with what for. It throws to end the wait.
  using CancelCheck = std::function<void(const std::string& doing)>;

  RmaEndpoint(std::shared_ptr<Device> device, RmaConfig config);

  [[nodiscard]] ListenHandle listenHandle() const { return listener_->listenHandle(); }
  // Once, on all ranks, with every rank's listen handle. None may put until all have returned.
  void connect(std::span<const ListenHandle> listenHandles, const CancelCheck& cancelCheck);

  [[nodiscard]] std::span<const int> peers() const final { return config_.peers; }
  bool put(int peer, const Put& put) final;
  void sendControl(int peer, std::string_view message) final;

  [[nodiscard]] const DeviceInfo& deviceInfo() const { return device_->info(); }
  [[nodiscard]] const RmaConfig& config() const { return config_; }
  [[nodiscard]] bool isInTarget(uint64_t offset, uint64_t bytes) const {
    return offset >= config_.targetOffset && offset <= config_.memory.bytes &&
           bytes <= config_.memory.bytes - offset;
  }

  // What has been queued, with the endpoint's own framing but not the network's. For any thread.
  [[nodiscard]] uint64_t bytesSent() const { return bytesSent_.load(std::memory_order_relaxed); }
  [[nodiscard]] uint64_t messagesSent() const { return messagesSent_.load(std::memory_order_relaxed); }

 protected:
  // While the paths are tested, nothing may come but the probes that are due.
  struct PathTest final : Handler {
    void onPut(int peer, uint32_t tag) override;
    void onControl(int peer, std::string_view message) override;
    void onClosed(int peer, const std::optional<std::string>& closeMessage,
                  const std::string& reason) override;

    size_t probesDue = 0;
  };

  void count(size_t bytes) {
    bytesSent_.store(bytesSent() + bytes, std::memory_order_relaxed);
    messagesSent_.store(messagesSent() + 1, std::memory_order_relaxed);
  }

 private:
  struct Hello;

  // The steps of connecting. The end that is called describes itself after it has joined, and so can answer.
  virtual void prepare(int /*peer*/) {}
  virtual Details describe(int /*peer*/) { return {}; }
  virtual void join(int /*peer*/, const SocketAddress& /*address*/, const Details& /*theirs*/,
                    const CancelCheck& /*cancelCheck*/) {}
  virtual void attach(int peer, Socket socket) = 0;
  virtual void testPaths(const CancelCheck& /*cancelCheck*/) {}

  virtual bool queuePut(int peer, const Put& put) = 0;
  virtual void queueControl(int peer, std::string_view message) = 0;

  Hello helloFor(int peer);
  Hello hear(const Socket& socket, const CancelCheck& cancelCheck) const;

  std::shared_ptr<Device> device_;
  RmaConfig config_;
  std::optional<Listener> listener_;  // Until connected.
  std::atomic<uint64_t> bytesSent_ = 0;
  std::atomic<uint64_t> messagesSent_ = 0;
};

}  // namespace epccl::net
