#pragma once

#include <array>
#include <vector>

#include "net/interface/rma_endpoint.h"
#include "proxy/control_message.h"
#include "proxy/signals.h"

namespace epccl::proxy {

// Records that go in one put at most, and that are credited at once: enough to be cheap, and few enough that
// staging, the network and reading overlap within a link's ring.
uint32_t runItems(const StreamShape& shape);

// Carries what an engine posts in its port to the peers, and what they send into the port. It never waits,
// and serves one thread, except for the last two functions.
class ProxyProgress {
 public:
  // The arguments must outlive it.
  ProxyProgress(int rank, const Topology& topology, const WorkspaceMap& map, std::byte* mailboxes,
                uint32_t firstStep, net::RmaEndpoint& mesh);

  // Queues what the engine has posted, and says whether that was anything.
  bool collect();
  // Tells the engine of the steps whose traffic has left.
  bool finishSteps();
  // Throws if the note does not fit what this rank knows.
  void deliver(int peer, const Note& note);

  // Nothing more comes from the peer or goes to it.
  void drop(int peer);
  [[nodiscard]] bool isDropped(int peer) const { return peers_[peer].dropped; }
  [[nodiscard]] bool isEvicted(int peer) const { return valueOf(mailboxes_.load(port_.evict(peer))) == 1; }
  // A step that this rank has begun and that needed more from the dropped peer than came.
  [[nodiscard]] std::optional<uint32_t> missedStep(int peer) const;

  // Whether a peer has opened the step that this rank is to begin next.
  [[nodiscard]] bool isAwaited() const { return awaited_[nextStep_ % kBanks]; }

 private:
  struct Outbound {
    uint32_t items;
    uint32_t lastBytes;
    uint32_t sent;
    uint32_t credited;
  };
  struct Inbound {
    bool opened;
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

  // Who opens a step to whom, for one routing and direction.
  struct Parties {
    std::vector<int> addressed;
    std::vector<int> awaited;
  };
  struct Step {  // from when the engine has posted it until it is flushed
    bool running = false;
    uint32_t number = 0;
    StreamShape shape{};
    uint32_t counts = 0;
    std::vector<int> unopened;  // peers that have yet to be sent their opening
    std::vector<int> sending;   // peers with items yet to be sent
    std::vector<int> unheard;   // peers whose opening has yet to come
  };
  struct Debt {  // a stream whose sender needs more credits
    int peer;
    uint32_t step;
  };

  [[nodiscard]] Parties findParties(NetPath path, bool fromRelays) const;
  [[nodiscard]] const Parties& partiesOf(const StreamShape& shape) const;
  [[nodiscard]] bool fitsBank(const StreamShape& shape, int share) const;
  Exchange& exchange(int peer, uint32_t step);

  bool beginStep();
  bool open(Step& step, int peer);
  bool readBoxes(const Step& step, std::span<const int> group);
  bool sendRuns(const Step& step, int peer);
  bool sendCredit(const Debt& debt);
  void send(int peer, const Note& note);

  void takeOpening(int peer, const Note& note);
  void noteWhatIsMissed(int peer, uint32_t step);

  int rank_;
  const Topology& topology_;
  ProxyMap port_;
  ProxySignals mailboxes_;
  net::RmaEndpoint& mesh_;
  std::array<std::array<Parties, 2>, kNetPaths> parties_;

  std::atomic<uint32_t> nextStep_;
  std::array<std::atomic<bool>, kBanks> awaited_{};
  std::array<Step, kBanks> steps_;
  std::vector<Peer> peers_;
  std::vector<Debt> debts_;
  std::vector<uint32_t> boxWords_;
  std::string noteBytes_;
};

}  // namespace epccl::proxy
