#pragma once

#include <memory>
#include <optional>

#include "base/unshared_descriptor.h"
#include "bootstrap/client.h"
#include "comm/host_counts.h"
#include "comm/in_flight_calls.h"
#include "comm/options.h"
#include "engine/engine.h"
#include "health/gossip.h"
#include "memory/registry.h"
#include "status/status.h"
#include "topology/nodes.h"

namespace epccl::bootstrap {
class BootstrapRoot;
}

namespace epccl::nccl {
class NcclFamily;
class OwnedNccl;
}  // namespace epccl::nccl

namespace epccl::comm {

class Fixtures;
struct PeerInfo;

// One rank's place in the communicator that is being created.
struct InitArgs {
  ListenHandle id;
  int rank;
  int ranks;
  int cudaDevice = -1;  // the current one
  ncclComm_t ncclComm = nullptr;
  std::shared_ptr<nccl::NcclFamily> family;  // only from epcclCommInitAll
};

// One rank of a communicator. Calls come from one thread at a time, except that any may use status().
class Communicator {
 public:
  // Collective. A failure here is told to the other ranks.
  Communicator(const InitArgs& args, const Options& options);
  // Local: one rank of the token's communicator, alone until it is admitted. Of `options`, only what is not
  // agreed counts.
  Communicator(const ListenHandle& token, int rank, const Options& options);
  ~Communicator();

  // Waits for eager calls, and frees all but what plans need in order to be destroyed.
  void close();
  [[nodiscard]] bool isInForkedChild() const { return forks_ != forkCount(); }
  void checkProcess() const;  // throws in a forked child, which has none of the memory or the threads

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] const WorkspaceMap& map() const { return map_; }
  [[nodiscard]] Engine& engine() const { return *engine_; }
  [[nodiscard]] bool isSynchronous() const { return engine_->cudaDevice() < 0; }
  [[nodiscard]] bool reusesNccl() const { return borrowed_ != nullptr; }
  [[nodiscard]] int nodes() const { return nodeCount_; }
  [[nodiscard]] int node() const { return node_; }
  [[nodiscard]] epcclLinkRings_t linkRings() const;
  [[nodiscard]] const char* nic() const;
  [[nodiscard]] epcclCommStats_t stats() const;

  status::Status& status() { return status_; }
  HostCounts& hostCounts() { return *hostCounts_; }
  InFlightCalls& inFlightCalls() { return inFlightCalls_; }
  memory::BufferRegistry& registry() { return registry_; }

  // Hands a checked call, or half of one, to the engine. Says whether the stream captured it.
  template <class Call>
  bool launch(const Call& call, cudaStream_t stream) {
    const bool captured = engine_->isCapturing(stream);
    engine_->run(call, stream);
    status_.rejectedCalls().countLaunch(captured);
    return captured;
  }
  // Last, after a call's bookkeeping: throws what a synchronous engine has found.
  void finishCall() {
    if (isSynchronous()) status_.checkFinishedCall();
  }
  void allToAll(const AllToAllCall& call, cudaStream_t stream);
  void balance(const BalanceCall& call, cudaStream_t stream);
  void transfer(std::span<const ReplicaTransferCall> calls, cudaStream_t stream);  // a step for each

  void abort();
  void* allocateRegistered(size_t bytes);  // collective
  ncclComm_t nccl();                       // collective
  // One of those two was rejected here. Peers that wait in theirs are released, unless it is soon repeated.
  void rejectCollective(bootstrap::Purpose purpose, std::string_view reason) noexcept;

  // In regroup.cc. All are collective, and the first two need masking.
  struct Verdict {
    health::RankSet out;
    bool hasChanged;
  };
  Verdict agree(cudaStream_t stream);
  health::RankSet admit(double seconds, cudaStream_t stream);  // gives those that stay out
  void suspend(cudaStream_t stream);
  void resume();
  [[nodiscard]] ListenHandle token() const { return gossip_->handle(); }

 private:
  struct Terms;

  // The constructors' stages, in join.cc.
  void startEngine(Options& options, int cudaDevice);
  void startGossip(health::Postbox postbox, const Terms& terms);
  std::vector<PeerInfo> introduce(bootstrap::Bootstrap& bootstrap, const InitArgs& args, Options options,
                                  const health::Postbox& postbox);
  memory::HandleExchange openHandleExchange(bootstrap::Bootstrap& bootstrap, const ListenHandle& id) const;
  void makeResources(memory::HandleExchange& exchange, std::span<const PeerInfo> peers,
                     health::Postbox postbox);
  void findNodes(memory::HandleExchange& exchange);

  // Those of regroup.cc.
  void awaitCalls(cudaStream_t stream);
  void checkIdle() const;
  health::Vote vote(health::Occasion occasion, const health::Proposal& proposal = {});
  health::Gossip::Invitation convene(health::Occasion occasion, std::optional<double> secondsToKnock,
                                     bool isDue);
  health::RankSet regroup(health::Occasion occasion, std::optional<double> secondsToKnock);
  health::RankSet askIn(double seconds);
  std::vector<health::Gossip::Contact> meet(const health::Gossip::Invitation& invitation,
                                            bootstrap::Purpose purpose);
  std::vector<health::Gossip::Contact> setUpAnew(bootstrap::Bootstrap& bootstrap, uint32_t firstStep);
  void goOn();
  void endOnFailure(const std::function<void()>& work);

  bootstrap::Bootstrap& bootstrapFor(bootstrap::Purpose purpose);

  int rank_;
  int ranks_;
  unsigned forks_ = forkCount();
  SocketAddress interface_;
  Roster roster_;                         // with whom it has last set itself up
  std::optional<topology::Nodes> nodes_;  // of the places in that
  std::optional<Sharing> firstSharing_;
  int nodeCount_ = 1;
  int node_ = 0;
  health::RankSet reportedOut_;  // to the caller
  bool isOutside_ = false;       // it has joined, and has yet to be admitted
  bool isSettingUp_ = false;     // or suspended: no watchdog is at work
  std::atomic<bool> wasAborted_ = false;
  WorkspaceMap map_{};
  status::Status status_;
  InFlightCalls inFlightCalls_;

  std::unique_ptr<Engine> engine_;
  std::unique_ptr<Memory> statusBlock_;
  std::optional<HostCounts> hostCounts_;
  memory::BufferRegistry registry_;
  std::unique_ptr<health::Gossip> gossip_;
  std::unique_ptr<Fixtures> fixtures_;

  // The process that made the id may end after creation, so later rounds go through the root of rank 0, or
  // of whichever rank was the lowest when they last set themselves up.
  std::unique_ptr<bootstrap::BootstrapRoot> root_;
  ListenHandle rootHandle_;
  std::unique_ptr<bootstrap::Bootstrap> bootstrap_;  // connected when first needed

  ncclComm_t borrowed_ = nullptr;
  std::shared_ptr<nccl::NcclFamily> family_;
  std::shared_ptr<nccl::OwnedNccl> owned_;
};

}  // namespace epccl::comm
