#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "base/listener.h"
#include "net/interface/device.h"

// One-sided communication (RMA): one rank's connections to many others, for ranks that have agreed in advance
// where data belongs. This is all that the library asks of a transport.
//
// A put copies bytes from this rank's block of memory into a peer's, which is not asked and not told. A
// control message is short, and arrives behind all earlier puts and control messages. Nothing that
// arrives waits for its receiver, so no traffic can block other traffic. Only connecting waits, and the work
// of a call to progress() follows the busy connections. An endpoint serves one thread at a time.
namespace epccl::net {

constexpr size_t kLargestPut = INT32_MAX;
constexpr size_t kLargestControlMessage = 64 << 10;

struct RmaConfig {
  int rank = 0;
  int ranks = 0;
  std::vector<int> peers;  // In rising order. Each must name this rank too.
  Memory memory;           // It must outlive the endpoint.
  // The target of peers' puts runs from here to the end of the memory, on all ranks alike. Connecting
  // overwrites the first 4 KiB.
  size_t targetOffset = 0;
  bool flushes = false;  // Whether a put is safe for the GPU to read only after a read through the NIC.
  int cores = 1;         // That it may keep busy: see coresForRma().
};

// Of the cores that a rank has to itself. Beside a GPU the caller needs one; without, its experts need them
// all.
constexpr int coresForRma(int ownCores, bool onGpu) { return onGpu ? ownCores - 1 : 1; }

class RmaEndpoint {
 public:
  class Handler {
   public:
    // An Error from here ends the connection.
    virtual void onControl(int peer, std::string_view message) = 0;
    // Once, after the peer's last control message, unless this end closed first.
    virtual void onClosed(int peer, const std::optional<std::string>& closeMessage,
                          const std::string& reason) = 0;

   protected:
    ~Handler() = default;
  };
  // Called while waiting, with what for. It throws to end the wait.
  using CancelCheck = std::function<void(const std::string& doing)>;

  RmaEndpoint(std::shared_ptr<Device> device, RmaConfig config);
  RmaEndpoint(const RmaEndpoint&) = delete;
  RmaEndpoint& operator=(const RmaEndpoint&) = delete;
  virtual ~RmaEndpoint() = default;

  [[nodiscard]] ListenHandle listenHandle() const { return listener_->listenHandle(); }
  // Once, on all ranks, with every rank's listen handle. None may put until all have returned.
  void connect(std::span<const ListenHandle> listenHandles, const CancelCheck& cancelCheck);

  // These only queue, and do nothing once the connection has ended. The source of a put must stay as it is
  // until the peer has it, or until drained().
  void put(int peer, size_t from, size_t to, size_t bytes);
  void sendControl(int peer, std::string_view message);
  // One that vouches for no put, and so may overtake what is queued, except others of its kind.
  void sendUrgentControl(int peer, std::string_view message);

  // Sends and receives what it can, and says whether that was anything.
  virtual bool progress(Handler& handler) = 0;
  // Whether everything queued has left, or never will.
  [[nodiscard]] virtual bool drained() const = 0;
  // What to poll() for input in order to sleep, after one more progress() that finds nothing. Some failures
  // do not wake it, so sleep a fraction of a second at most.
  virtual int prepareToSleep() = 0;

  // Drops what is queued, and tells the peer `closeMessage`. From now on the peer cannot write here.
  virtual void close(int peer, std::string_view closeMessage) = 0;
  // Whether a close message has yet to leave.
  [[nodiscard]] virtual bool closing() const = 0;

  [[nodiscard]] const DeviceInfo& deviceInfo() const { return device_->info(); }
  [[nodiscard]] const RmaConfig& config() const { return config_; }
  [[nodiscard]] bool isInTarget(uint64_t offset, uint64_t bytes) const;

  // What has been queued, with the endpoint's own framing but not the network's. For any thread.
  [[nodiscard]] uint64_t bytesSent() const { return bytesSent_.load(std::memory_order_relaxed); }
  [[nodiscard]] uint64_t messagesSent() const { return messagesSent_.load(std::memory_order_relaxed); }

 protected:
  void count(size_t bytes);

 private:
  struct Hello;

  // The steps of connecting, in order.
  virtual Details describe(int /*peer*/) { return {}; }
  virtual void join(int /*peer*/, const SocketAddress& /*address*/, const Details& /*theirs*/) {}
  virtual void attach(int peer, Socket socket) = 0;
  virtual void testPaths(const CancelCheck& /*cancelCheck*/) {}

  virtual void queuePut(int peer, size_t from, size_t to, size_t bytes) = 0;
  virtual void queueControl(int peer, std::string_view message) = 0;
  virtual void queueUrgentControl(int peer, std::string_view message) { queueControl(peer, message); }

  Hello helloFor(int peer);
  Hello hear(const Socket& socket, const CancelCheck& cancelCheck) const;

  std::shared_ptr<Device> device_;
  RmaConfig config_;
  std::optional<Listener> listener_;  // Until connected.
  std::atomic<uint64_t> bytesSent_ = 0;
  std::atomic<uint64_t> messagesSent_ = 0;
};

}  // namespace epccl::net
