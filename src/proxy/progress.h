#pragma once

#include <array>
#include <atomic>
#include <map>
#include <vector>

#include "net/interface/rma.h"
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
                uint32_t firstStep, net::Rma& endpoint);

  // Queues what the engine has posted, and says whether that was anything.
  bool collect();
  // Tells the engine of the steps whose traffic has left.
  bool finishSteps();
  // These throw if what has come does not fit what this rank knows.
  void deliver(int peer, const ControlMessage& message);
  void deliverRun(int peer, uint32_t tag);

  // Nothing more comes from the peer or goes to it.
  void drop(int peer);
  [[nodiscard]] bool isDropped(int peer) const { return peers_[peer].dropped; }
  [[nodiscard]] bool isEvicted(int peer) const { return valueOf(signals_.load(layout_.evict(peer))) == 1; }
  void markEvicted(int peer) const { signals_.post(layout_.evict(peer), 0, 1); }  // for any thread
  // Changes whenever something is queued for the peer.
  [[nodiscard]] uint32_t queuedFor(int peer) const { return peers_[peer].queued; }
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
    uint32_t cell;  // of the next item
    uint64_t from;  // where the link's ring begins, here and at the peer
    uint64_t to;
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
    std::map<uint32_t, uint32_t> early;  // the lengths of runs that came before their turn, by first item
  };
  struct Peer {
    std::array<Exchange, kBanks> exchanges{};
    bool dropped = false;
    uint32_t queued = 0;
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
    uint32_t run = 0;  // runItems()
    uint32_t counts = 0;
    std::optional<uint64_t> mark;  // behind its last put, so that it does not wait for another step's
    std::vector<int> unstarted;    // peers that have yet to be sent their step start
    std::vector<int> sending;      // peers with items yet to be sent
    std::vector<int> unheard;      // peers whose step start has yet to come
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

  void checkStep(uint32_t step) const;
  void takeRuns(int peer, Exchange& found, uint32_t items);
  void takeStart(int peer, const ControlMessage& message);
  void recordMissedStep(int peer, uint32_t step);

  int rank_;
  const Topology& topology_;
  ProxyMap layout_;
  ProxySignals signals_;
  net::Rma& endpoint_;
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
