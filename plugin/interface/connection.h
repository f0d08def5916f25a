#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <span>
#include <string>

#include "net/interface/device.h"

// Two-sided communication, as NCCL wants it: sends that meet posted receives. handshake.h makes connections.
//
// A connection carries messages one way, in order. Nothing here waits: a null request means "try again", and
// work advances only inside send() and Request::test(). Posting and testing allocate nothing. A connection
// serves one thread at a time; a device serves any number.
namespace epccl::plugin {

using net::Details;
using net::Memory;
using net::Region;
using net::Transport;

constexpr size_t kMostReceives = 32;  // In flight on one connection.
constexpr size_t kLargestGroup = 8;   // Buffers in one receive.
constexpr size_t kMostSends = kMostReceives * kLargestGroup;
constexpr size_t kLargestMessage = INT32_MAX;

struct Buffer {
  void* data = nullptr;
  size_t bytes = 0;
  const Region* region = nullptr;  // Ignored for an empty buffer.
  int tag = 0;
};

struct Options {
  int trafficClass = -1;  // The sender's wish, which the settings override.
  bool flushes = false;   // Whether the receiver will call flush().
};

class Carrier;
class Connection;
class Device;
class Team;

// A posted operation. It belongs to its connection.
struct Request {
  // True once, when the operation is over. `sizes` is then valid until the next post, which may reuse this
  // object. Throws if the connection failed first.
  bool test();

  void start(Connection& owner, size_t buffers);

  Connection* connection = nullptr;
  bool busy = false;
  bool complete = false;
  size_t count = 0;
  std::array<size_t, kLargestGroup> sizes{};  // True lengths of the first `count` buffers.
};

class Connection {
 public:
  Connection(std::shared_ptr<Device> device, const SocketAddress& peer)
      : device_(std::move(device)), peer_(peer) {}
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  virtual ~Connection() = default;

  [[nodiscard]] Device& device() const { return *device_; }
  [[nodiscard]] const SocketAddress& peer() const { return peer_; }

  // For the handshake: what the peer must know, and at the end the socket that it was made over.
  [[nodiscard]] virtual Details describe() const { return {}; }
  virtual void attach(Socket socket) = 0;

 protected:
  // Moves posted work on. A failure is kept, not thrown, so that what did complete can still be collected.
  void advance() noexcept;
  void throwIfFailed() const;

 private:
  friend struct Request;
  virtual void progress() = 0;

  std::shared_ptr<Device> device_;
  SocketAddress peer_;
  std::exception_ptr failure_;
};

class Sender : public Connection {
 public:
  using Connection::Connection;

  // Fills the buffer with the same tag in the peer's oldest unfilled receive. It may be shorter, not longer.
  // Completion frees the buffer; it does not prove that a peer which has left ever read the message.
  Request* send(const Buffer& buffer);

  // For the handshake: takes in the receiver's details, then says whether the path has been shown to work.
  virtual void join(const Details& /*receiver*/) {}
  virtual bool pathsWork() { return true; }

 private:
  virtual Request* post(const Buffer& buffer) = 0;
};

class Receiver : public Connection {
 public:
  using Connection::Connection;

  // Up to Device::largestGroup() buffers, which complete together.
  Request* receive(std::span<const Buffer> group);

  // Makes what has been received into `buffer` visible to the GPU. Here null means that nothing is needed.
  virtual Request* flush(const Buffer& /*buffer*/) { return nullptr; }

 private:
  virtual Request* post(std::span<const Buffer> group) = 0;
};

// The plugin's use of one of the library's devices. Its connections keep it alive.
class Device : public std::enable_shared_from_this<Device> {
 public:
  explicit Device(std::shared_ptr<net::Device> nic);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  [[nodiscard]] const net::DeviceInfo& info() const { return nic_->info(); }
  [[nodiscard]] const SocketAddress& listenAddress() const { return nic_->listenAddress(); }
  // The PCI path of its card's first function, by which NCCL knows that two ports share a PCIe link.
  [[nodiscard]] const std::string& cardPath() const { return cardPath_; }
  // Buffers in one receive.
  [[nodiscard]] virtual size_t largestGroup() const = 0;
  // On these NICs a GPU can post NCCL's one-sided requests by itself.
  [[nodiscard]] virtual bool isConnectX() const { return false; }

  // Registering memory that a live region covers is cheap, and shares that region.
  virtual std::shared_ptr<const Region> registerMemory(const Memory& memory) = 0;

  // For the handshake.
  virtual std::unique_ptr<Sender> makeSender(const SocketAddress& peer, const Options& options) = 0;
  virtual std::unique_ptr<Receiver> makeReceiver(const SocketAddress& peer, const Options& options,
                                                 const Details& sender) = 0;

  // For one-sided use. Collective, and the team must outlive it.
  virtual std::unique_ptr<Carrier> makeCarrier(Team& team) = 0;

 private:
  std::shared_ptr<net::Device> nic_;
  std::string cardPath_;
};

// The error for a message that is longer than its buffer, which either end may be the one to notice.
[[noreturn]] void failOversized(const Connection& connection, size_t bytes, size_t room);

}  // namespace epccl::plugin
