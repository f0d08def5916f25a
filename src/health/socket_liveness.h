#pragma once

#include <map>
#include <mutex>

#include "health/liveness.h"
#include "net/interface/rma.h"

namespace epccl::health {

// For a node that spans machines. A rank has died if its connection closes with no announcement.
class SocketLiveness final : public Liveness, private net::Rma::Handler {
 public:
  // `connections` joins this rank to the others of its node, and carries nothing else.
  explicit SocketLiveness(std::unique_ptr<net::Rma> connections) : connections_(std::move(connections)) {}

  void announce(PeerState state, std::string_view reason) override;
  PeerState stateOf(int peer) override;
  [[nodiscard]] std::string reasonOf(int peer) const override;

 private:
  struct Peer {
    PeerState state = PeerState::kPresent;
    std::string reason;
  };

  void onPut(int /*peer*/, uint32_t /*tag*/) override {}
  void onControl(int peer, std::string_view message) override;
  void onClosed(int peer, const std::optional<std::string>& closeMessage, const std::string& reason) override;

  mutable std::mutex mutex_;
  std::unique_ptr<net::Rma> connections_;
  std::map<int, Peer> peers_;
};

}  // namespace epccl::health
