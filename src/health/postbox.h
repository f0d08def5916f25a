// Datagrams between the hosts of a communicator's ranks. Each says all that its sender knows, so any may be
// lost or repeated. Unlike a connection they get through as soon as a cut has healed. They go by UDP, but
// within a machine by a Unix socket while that has room, which works even if the interface is down.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "base/listener.h"

namespace epccl::health {

class Postbox {
 public:
  enum class Kind : uint32_t {
    kReport,
    kEnquiry,    // from a process that is to join
    kCharter,    // the answer to that, and to a knock
    kKnock,      // from a rank that asks to be admitted
    kInvitation  // the answer to that, once it is
  };
  struct Letter {
    Kind kind;
    int rank;  // below EPCCL_MAX_RANKS
    SocketAddress from;
    std::string body;
  };

  Postbox(const SocketAddress& address, int rank);
  // Letters carry it, and those without it or of another version are dropped.
  void setToken(const Token& token) { token_ = token; }

  [[nodiscard]] ListenHandle handle() const { return {address_, token_}; }
  [[nodiscard]] std::array<int, 2> fds() const { return {socket_.get(), local_.get()}; }

  // Neither waits.
  void send(const SocketAddress& to, Kind kind, std::string_view body) const;
  [[nodiscard]] std::optional<Letter> tryReceive() const;

 private:
  UnsharedDescriptor socket_;
  UnsharedDescriptor local_;
  SocketAddress address_;
  Token token_{};
  int rank_;
};

}  // namespace epccl::health
