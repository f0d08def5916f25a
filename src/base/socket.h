#pragma once

#include <sys/uio.h>

#include <optional>
#include <span>

#include "base/deadline.h"
#include "base/descriptor.h"
#include "base/socket_address.h"
#include "base/unshared_descriptor.h"

namespace epccl {

// A TCP connection: non-blocking, not inherited by children, without Nagle's delay, and never raising
// SIGPIPE. A peer that refuses, resets or closes it is an ncclRemoteError that names the peer.
class Socket {
 public:
  Socket() = default;
  // Adopts a connected, non-blocking descriptor.
  Socket(UnsharedDescriptor descriptor, const SocketAddress& peer);

  // Returns at once; ask connected() until it says yes. That may start again, with another fd().
  static Socket startConnect(const SocketAddress& peer);
  static Socket connect(const SocketAddress& peer, const Deadline& deadline);
  [[nodiscard]] bool connected();

  // Move what they can without waiting, and return how many bytes that was.
  size_t sendSome(const void* data, size_t bytes) const;
  size_t receiveSome(void* data, size_t bytes) const;
  [[nodiscard]] size_t sendSome(std::span<iovec> pieces) const;
  [[nodiscard]] size_t receiveSome(std::span<iovec> pieces) const;

  void sendAll(const void* data, size_t bytes, const Deadline& deadline) const;
  void receiveAll(void* data, size_t bytes, const Deadline& deadline) const;

  // Makes the kernel probe an idle connection, so that a vanished host fails it in about `seconds`.
  void keepAlive(double seconds) const;

  // Whether the peer has closed its end, or exited, and nothing is left to read. Not so if its host vanished.
  [[nodiscard]] bool closedByPeer() const;

  [[nodiscard]] int fd() const { return descriptor_.get(); }
  [[nodiscard]] const SocketAddress& peer() const { return peer_; }
  explicit operator bool() const { return static_cast<bool>(descriptor_); }

 private:
  [[nodiscard]] size_t bytesMoved(ssize_t result) const;
  [[nodiscard]] size_t bytesReceived(ssize_t result) const;

  UnsharedDescriptor descriptor_;
  SocketAddress peer_;
  int attempts_ = 1;
};

// A listening TCP socket that admits anyone. Listener adds the check of who is calling.
class ListeningSocket {
 public:
  // Port 0 takes any free port.
  explicit ListeningSocket(const SocketAddress& address);

  [[nodiscard]] std::optional<Socket> tryAccept() const;
  [[nodiscard]] const SocketAddress& address() const { return address_; }
  [[nodiscard]] int fd() const { return descriptor_.get(); }

 private:
  UnsharedDescriptor descriptor_;
  SocketAddress address_;
};

}  // namespace epccl
