#pragma once

#include <memory>
#include <optional>

#include "bootstrap/client.h"
#include "comm/host_counts.h"
#include "comm/in_flight_calls.h"
#include "comm/options.h"
#include "engine/engine.h"
#include "memory/registry.h"
#include "status/status.h"
#include "topology/nodes.h"

namespace epccl::bootstrap {
class BootstrapRoot;
}

namespace epccl::health {
class Watchdog;
}

namespace epccl::nccl {
class NcclFamily;
class OwnedNccl;
}  // namespace epccl::nccl

namespace epccl::comm {

class Network;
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
  ~Communicator();

  // Waits for eager calls, and frees all but what plans need in order to be destroyed.
  void close();
  void checkProcess() const;  // throws in a forked child

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] const WorkspaceMap& map() const { return map_; }
  [[nodiscard]] Engine& engine() const { return *engine_; }
  [[nodiscard]] bool isSynchronous() const { return engine_->cudaDevice() < 0; }
  [[nodiscard]] bool reusesNccl() const { return borrowed_ != nullptr; }
  [[nodiscard]] const Topology& topology() const { return nodes_->topology; }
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

  void abort();
  void* allocateRegistered(size_t bytes);  // collective
  ncclComm_t nccl();                       // collective
  // One of those two was rejected here. Peers that wait in theirs are released, unless it is soon repeated.
  void rejectCollective(bootstrap::Purpose purpose, std::string_view reason) noexcept;

 private:
  // The constructor's stages, in join.cc.
  std::vector<PeerInfo> introduce(bootstrap::Bootstrap& bootstrap, const InitArgs& args, Options options);
  memory::HandleExchange openHandleExchange(bootstrap::Bootstrap& bootstrap, const ListenHandle& id) const;
  void makeResources(memory::HandleExchange& exchange, std::span<const PeerInfo> peers);

  bootstrap::Bootstrap& bootstrapFor(bootstrap::Purpose purpose);

  int rank_;
  int ranks_;
  pid_t process_ = getpid();
  std::optional<topology::Nodes> nodes_;
  WorkspaceMap map_{};
  status::Status status_;
  InFlightCalls inFlightCalls_;

  std::unique_ptr<Engine> engine_;
  std::unique_ptr<Memory> statusBlock_;
  std::optional<HostCounts> hostCounts_;
  memory::Blocks workspaces_;
  std::vector<std::byte*> workspaceAddresses_;
  memory::BufferRegistry registry_;
  std::unique_ptr<Network> network_;  // null on one node
  std::unique_ptr<health::Watchdog> watchdog_;

  // The process that made the id may end after creation, so later rounds go through rank 0's own root.
  std::unique_ptr<bootstrap::BootstrapRoot> root_;
  ListenHandle rootHandle_;
  std::unique_ptr<bootstrap::Bootstrap> bootstrap_;  // connected when first needed

  ncclComm_t borrowed_ = nullptr;
  std::shared_ptr<nccl::NcclFamily> family_;
  std::shared_ptr<nccl::OwnedNccl> owned_;
};

}  // namespace epccl::comm
