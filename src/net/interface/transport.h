#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <span>
#include <string>

#include "base/socket.h"

// Messages between processes, over verbs or TCP. devices.h finds devices and handshake.h connects them.
//
// A connection carries messages one way, in order. Nothing here waits: a null request means "try again", and
// work advances only inside send() and Request::test(). Posting and testing allocate nothing. A connection
// serves one thread at a time; a device serves any number.
namespace epccl::net {

constexpr size_t kMostReceives = 32;  // In flight on one connection.
constexpr size_t kLargestGroup = 8;   // Buffers in one receive.
constexpr size_t kMostSends = kMostReceives * kLargestGroup;
constexpr size_t kLargestMessage = INT32_MAX;

enum class Transport : uint8_t { kTcp = 1, kVerbs = 2 };
const char* nameOf(Transport transport);

struct DeviceInfo {
  Transport transport = Transport::kTcp;
  std::string name;     // Unique in this process.
  std::string pciPath;  // In sysfs, ending in the bus id; empty for a virtual device.
  uint64_t guid = 0;
  int port = 0;
  int megabitsPerSecond = 0;
  size_t largestGroup = 1;
  bool gpuByPeerMemory = false;
  bool gpuByDmaBuf = false;
};

struct Memory {
  void* data = nullptr;
  size_t bytes = 0;
  bool onGpu = false;
  int dmaBuf = -1;  // A descriptor for the same memory, which the caller may close after registering.
  uint64_t dmaBufOffset = 0;
};

// Registered memory, good for every connection of the device that registered it.
struct Region {
  uintptr_t begin = 0;
  uintptr_t end = 0;
  uint32_t localKey = 0;
  uint32_t remoteKey = 0;
  bool onGpu = false;
};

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

// What one end tells the other while they connect; each transport has its own layout.
using Details = std::array<std::byte, 640>;

class Connection;
class Device;
class RmaEndpoint;
struct RmaConfig;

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

  // Up to DeviceInfo::largestGroup buffers, which complete together.
  Request* receive(std::span<const Buffer> group);

  // Makes what has been received into `buffer` visible to the GPU. Here null means that nothing is needed.
  virtual Request* flush(const Buffer& /*buffer*/) { return nullptr; }

 private:
  virtual Request* post(std::span<const Buffer> group) = 0;
};

// An RDMA port or an IP interface. Its connections and regions keep it alive.
class Device : public std::enable_shared_from_this<Device> {
 public:
  Device(DeviceInfo info, const SocketAddress& listenAddress)
      : info_(std::move(info)), listenAddress_(listenAddress) {}
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  [[nodiscard]] const DeviceInfo& info() const { return info_; }
  [[nodiscard]] const SocketAddress& listenAddress() const { return listenAddress_; }

  // Registering memory that a live region covers is cheap, and shares that region.
  virtual std::shared_ptr<const Region> registerMemory(const Memory& memory) = 0;

  virtual std::unique_ptr<RmaEndpoint> makeRmaEndpoint(const RmaConfig& config) = 0;

  // For the handshake.
  virtual std::unique_ptr<Sender> makeSender(const SocketAddress& peer, const Options& options) = 0;
  virtual std::unique_ptr<Receiver> makeReceiver(const SocketAddress& peer, const Options& options,
                                                 const Details& sender) = 0;

 private:
  DeviceInfo info_;
  SocketAddress listenAddress_;
};

// The error for a message that is longer than its buffer, which either end may be the one to notice.
[[noreturn]] void failOversized(const Connection& connection, size_t bytes, size_t room);

}  // namespace epccl::net
