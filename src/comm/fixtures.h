#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>

#include "comm/network.h"
#include "health/watchdog.h"
#include "memory/sharing.h"

namespace epccl::comm {

// All that joins one rank's engine to its peers: workspaces, the network and the watchdog. It can be given up
// and made anew, with other peers too. Every address that a captured graph holds then stays, but the memory
// is new, so whatever a rank of the old peers still writes reaches nobody.
class Fixtures {
 public:
  // The last three must outlive it.
  Fixtures(int rank, const WorkspaceMap& map, int sms, Engine& engine, status::Status& status,
           health::Gossip& gossip)
      : rank_(rank), map_(map), sms_(sms), engine_(engine), status_(status), gossip_(gossip) {}

  // The nodes of all ranks. Those not in the roster are nodes of their own if `spansNodes`.
  static Topology topologyOf(const Roster& roster, const Topology& ofPlaces, bool spansNodes);

  // Local, after disconnect(): takes the workspace's memory ahead of connect(). If it fails, nothing changes.
  void reserve();
  // Collective, while not connected. A barrier, and then Watchdog::start(), must lie before the first call.
  void connect(memory::HandleExchange& exchange, const topology::Nodes& nodes, uint32_t firstStep,
               int ranksOnDevice);
  // While no call runs, and once the watchdogs of all peers that go on are retired. It frees the memory.
  void disconnect();
  [[nodiscard]] bool isConnected() const { return watchdog_ != nullptr; }
  [[nodiscard]] bool wasLaunchedOnSince() const;  // disconnect(), which only a graph can do

  [[nodiscard]] health::Watchdog& watchdog() const { return *watchdog_; }  // while connected
  [[nodiscard]] RankState state() const;
  [[nodiscard]] epcclLinkRings_t linkRings() const;
  [[nodiscard]] const std::string& nicNames() const { return nicNames_; }  // as first connected

  // For any thread.
  [[nodiscard]] epcclCommStats_t stats() const;
  void abort(const Error& reason);

 private:
  ShareableHandle makeWorkspace(const Roster& roster, uint32_t firstStep, std::vector<std::byte>& image);
  void markFailed();
  std::vector<std::byte*> withSinks(const Roster& roster, std::span<const std::byte> image);

  int rank_;
  WorkspaceMap map_;
  int sms_;
  Engine& engine_;
  status::Status& status_;
  health::Gossip& gossip_;

  std::unique_ptr<Memory> workspace_;
  ChannelMemory channel_;
  bool isVacant_ = true;             // those two
  std::optional<Sharing> reserved_;  // the workspace has new memory of this kind, which no peer has seen
  std::string nicNames_;
  RankState lastState_{};  // when last connected
  uint64_t earlierWireBytes_ = 0;
  uint64_t earlierWireMessages_ = 0;

  std::optional<Topology> topology_;
  memory::Blocks peers_;
  std::vector<std::unique_ptr<Memory>> sinks_;
  std::vector<std::byte*> workspaces_;  // [R]; null for the absent, and on other nodes
  std::unique_ptr<Network> network_;    // null on one node
  // For changing whether it is connected. Shared, as stats() may be held up by the kernel that abort() ends.
  mutable std::shared_mutex mutex_;
  std::unique_ptr<health::Watchdog> watchdog_;
};

}  // namespace epccl::comm
