#pragma once

#include <array>
#include <vector>

#include "net/interface/rma_endpoint.h"
#include "proxy/control_message.h"
#include "proxy/signals.h"

namespace epccl::proxy {

// Records that go in one put at most, and that are credited at once: enough to be cheap, and few enough that
// staging, the network and reading overlap within a link's ring.
uint32_t runItems(const RingShape& shape);

// Carries what an engine posts in its proxy channel to the peers, and what they send into it. It never waits,
// and serves one thread, except for the last two functions.
class ProxyProgress {
 public:
  // The arguments must outlive it.
  ProxyProgress(int rank, const Topology& topology, const WorkspaceMap& map, std::byte* signals,
                uint32_t firstStep, net::RmaEndpoint& endpoint);

  // Queues what the engine has posted, and says whether that was anything.
  bool collect();
  // Tells the engine of the steps whose traffic has left.
  bool finishSteps();
  // Throws if the control message does not fit what this rank knows.
  void deliver(int peer, const ControlMessage& message);

  // Nothing more comes from the peer or goes to it.
  void drop(int peer);
  [[nodiscard]] bool isDropped(int peer) const { return peers_[peer].dropped; }
  [[nodiscard]] bool isEvicted(int peer) const { return valueOf(signals_.load(layout_.evict(peer))) == 1; }
  // A step that this rank has begun and that needed more from the dropped peer than came.
  [[nodiscard]] std::optional<uint32_t> missedStep(int peer) const;

  // Whether a peer has started the step that this rank is to begin next.
  [[nodiscard]] bool isAwaited() const { return awaited_[nextStep_ % kBanks]; }

 private:
  struct Outbound {
    uint32_t items;
    uint32_t lastBytes;
    uint32_t sent;
    uint32_t credited;
  };
  struct Inbound {
    bool started;
    uint32_t depth;
    uint32_t run;
    uint32_t items;
    uint32_t arrived;
    uint32_t read;
    uint32_t credited;
  };
  struct Exchange {  // with one peer in one step
    uint32_t step;
    Outbound out;
    Inbound in;
  };
  struct Peer {
    std::array<Exchange, kBanks> exchanges{};
    bool dropped = false;
    std::atomic<int64_t> missedStep = -1;
  };

  // Who sends a step start to whom, for one path and direction.
  struct Parties {
    std::vector<int> addressed;
    std::vector<int> awaited;
  };
  struct Step {  // from when the engine has posted it until it is flushed
    bool running = false;
    uint32_t number = 0;
    RingShape shape{};
    uint32_t counts = 0;
    std::vector<int> unstarted;  // peers that have yet to be sent their step start
    std::vector<int> sending;    // peers with items yet to be sent
    std::vector<int> unheard;    // peers whose step start has yet to come
  };
  struct PendingCredit {  // a link whose sender needs more credits
    int peer;
    uint32_t step;
  };

  [[nodiscard]] Parties findParties(NetPath path, bool fromRelays) const;
  [[nodiscard]] const Parties& partiesOf(const RingShape& shape) const;
  [[nodiscard]] bool fitsBank(const RingShape& shape, int share) const;
  Exchange& exchange(int peer, uint32_t step);

  bool beginStep();
  bool sendStart(Step& step, int peer);
  bool readBoxes(const Step& step, std::span<const int> group);
  bool sendRuns(const Step& step, int peer);
  bool sendCredit(const PendingCredit& pending);
  void send(int peer, const ControlMessage& message);

  void takeStart(int peer, const ControlMessage& message);
  void recordMissedStep(int peer, uint32_t step);

  int rank_;
  const Topology& topology_;
  ProxyMap layout_;
  ProxySignals signals_;
  net::RmaEndpoint& endpoint_;
  std::array<std::array<Parties, 2>, kNetPaths> parties_;

  std::atomic<uint32_t> nextStep_;
  std::array<std::atomic<bool>, kBanks> awaited_{};
  std::array<Step, kBanks> steps_;
  std::vector<Peer> peers_;
  std::vector<PendingCredit> pendingCredits_;
  std::vector<uint32_t> boxWords_;
  std::string controlBytes_;
};

}  // namespace epccl::proxy
