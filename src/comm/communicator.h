#pragma once

#include <memory>
#include <optional>

#include "comm/host_counts.h"
#include "comm/in_flight_calls.h"
#include "comm/options.h"
#include "engine/engine.h"
#include "memory/registry.h"
#include "status/status.h"
#include "topology/nodes.h"

namespace epccl::comm {

class BootstrapRoot;
class NcclFamily;
class Network;
class OwnedNccl;
class Watchdog;
enum class Purpose : uint32_t;

// One rank's place in the communicator that is being created.
struct InitArgs {
  Invitation id;
  int rank;
  int ranks;
  int cudaDevice = -1;  // the current one
  ncclComm_t ncclComm = nullptr;
  std::shared_ptr<NcclFamily> family;  // only from epcclCommInitAll
};

// One rank of a communicator. Calls come from one thread at a time, except that any may use status().
class Communicator {
 public:
  // Collective. A failure here is told to the other ranks.
  Communicator(const InitArgs& seat, const Options& options);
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

  Status& status() { return status_; }
  HostCounts& hostCounts() { return *hostCounts_; }
  InFlightCalls& splits() { return splits_; }
  BufferRegistry& windows() { return windows_; }

  void abort();
  void* allocateWindow(size_t bytes);  // collective
  ncclComm_t nccl();                   // collective
  // One of those two was refused here. Peers that wait in theirs are released, unless it is soon repeated.
  void refuseMeeting(Purpose purpose, std::string_view reason) noexcept;

 private:
  void join(const InitArgs& seat, Options options, Bootstrap& rendezvous);
  Bootstrap& meet(Purpose purpose);

  int rank_;
  int ranks_;
  pid_t process_ = getpid();
  std::optional<Nodes> nodes_;
  WorkspaceMap map_{};
  Status status_;
  InFlightCalls splits_;

  std::unique_ptr<Engine> engine_;
  std::unique_ptr<Memory> link_;
  std::optional<HostCounts> hostCounts_;
  Blocks workspaces_;
  std::vector<std::byte*> workspaceAddresses_;
  BufferRegistry windows_;
  std::unique_ptr<Network> network_;  // null on one node
  std::unique_ptr<Watchdog> watchdog_;

  // The process that made the id may end after creation, so later meetings are at rank 0's own hub.
  std::unique_ptr<BootstrapRoot> hub_;
  Invitation hubInvitation_;
  std::unique_ptr<Bootstrap> rendezvous_;  // connected when first needed

  ncclComm_t borrowed_ = nullptr;
  std::shared_ptr<NcclFamily> family_;
  std::shared_ptr<OwnedNccl> owned_;
};

// For a rank that fails before it can construct its Communicator: tells the others, without waiting for them.
// Any of the arguments may be what was wrong.
void withdraw(const epcclUniqueId& id, int rank, int ranks, std::string_view reason) noexcept;

}  // namespace epccl::comm
