#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <string>
#include <vector>

namespace epccl {

// An IPv4 or IPv6 address and port. Its 28 bytes may be copied into ids and handles.
class SocketAddress {
 public:
  SocketAddress() = default;
  // Any other family gives an address that is not valid().
  explicit SocketAddress(const sockaddr* address);
  // 127.0.0.1, or ::1 where the loopback interface has no IPv4 address; with port 0.
  static SocketAddress loopback();

  [[nodiscard]] bool valid() const { return family() == AF_INET || family() == AF_INET6; }
  [[nodiscard]] int family() const { return storage_.sin6_family; }
  [[nodiscard]] const sockaddr* raw() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  [[nodiscard]] socklen_t rawBytes() const;
  [[nodiscard]] std::string host() const;
  [[nodiscard]] std::string toString() const;  // "10.0.0.1:4000" or "[fd00::1]:4000"

 private:
  sockaddr_in6 storage_{};  // The larger of the two; family and port lie at the same offsets in both.
};

struct Interface {
  std::string name;
  SocketAddress address;  // With port 0.
};

// The running interfaces that EPCCL_SOCKET_IFNAME admits, or without it those that NCCL would take: ib*, else
// physical ones, else container bridges, else loopback. IPv4 is preferred. Throws if there is none.
std::vector<Interface> socketInterfaces();

}  // namespace epccl
