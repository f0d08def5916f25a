#pragma once

#include <functional>
#include <span>
#include <vector>

#include "base/listener.h"

namespace epccl::bootstrap {

class Bootstrap;

// Passes descriptors between the ranks of one machine. It is a single datagram socket with an abstract name,
// so it needs no descriptor for each peer and leaves nothing in the file system.
class IpcSocket {
 public:
  struct Address {
    Token name;   // visible to the whole machine
    Token token;  // messages without it are dropped
  };
  struct Message {
    int sender;
    uint64_t value;
    Descriptor descriptor;
  };

  IpcSocket();
  [[nodiscard]] const Address& address() const { return address_; }

  // Collective: sends each peer its entry of `values`, with `descriptor` unless that is -1, and hands each
  // peer's message to `receive`. Returns the peers that are out of reach. A round of the bootstrap must lie
  // between two exchanges; a failure here breaks it.
  std::vector<int> exchange(Bootstrap& bootstrap, std::span<const Address> addresses,
                            std::span<const uint64_t> values, int descriptor,
                            const std::function<void(Message)>& receive) const;

 private:
  enum class Delivery { kDone, kRetry, kUnreachable };
  [[nodiscard]] Delivery trySend(const Address& to, int sender, uint64_t value, int descriptor) const;
  [[nodiscard]] std::optional<Message> tryReceive() const;

  Address address_;
  Descriptor socket_;
};

}  // namespace epccl::bootstrap
