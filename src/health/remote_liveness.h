#pragma once

#include <optional>
#include <vector>

#include "health/liveness.h"
#include "protocol/workspace.h"

namespace epccl::proxy {
class Proxy;
}

namespace epccl::health {

// What the liveness table is to a node's ranks, for those of other nodes. A rank's disconnect reason holds
// what its own node would read from its memory. One that dies says nothing, and only those that it leaves
// waiting know how far it came.
class RemoteLiveness {
 public:
  struct DisconnectReason {
    int peer;
    PeerState state;
    RankState progress;
    std::string reason;
  };
  struct Loss {
    int peer;
    std::string reason;
  };

  // Empty unless the bytes are what announce() sends.
  static std::optional<DisconnectReason> parseDisconnectReason(int peer, std::string_view bytes);

  explicit RemoteLiveness(proxy::Proxy& proxy) : proxy_(proxy) {}

  // From any thread; only the first counts. The rank's connections end with it.
  void announce(PeerState state, const RankState& progress, std::string_view reason);

  // Adds the peers that have gone since the last call.
  void collect(std::vector<DisconnectReason>& disconnects, std::vector<Loss>& losses);
  // The first step that has begun here and lacks something from a lost peer.
  [[nodiscard]] std::optional<uint32_t> missedStep(int peer) const;
  void evict(int peer);
  [[nodiscard]] bool isEvicted(int peer) const;
  // Whether a rank of another node is in the call that this one is to make next.
  [[nodiscard]] bool isAwaited() const;

 private:
  proxy::Proxy& proxy_;
};

}  // namespace epccl::health
