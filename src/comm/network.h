#pragma once

#include "comm/link_rings.h"
#include "engine/engine.h"
#include "proxy/proxy.h"
#include "status/status.h"
#include "topology/nodes.h"

namespace epccl::comm {

// The memory of a proxy channel, whose addresses outlast any Network.
struct ChannelMemory {
  void vacate(Allocator& allocator);

  std::unique_ptr<Memory> signals;
  LinkRings rings;
};

// What a rank has only when the ranks span nodes: NICs, connections and a proxy.
class Network {
 public:
  // Collective; a barrier must lie between this and the first call. `nodes` is of the places in the
  // bootstrap's roster, and `topology` of all ranks. `memory` is empty or vacant. The last four arguments
  // must outlive it.
  Network(bootstrap::Bootstrap& bootstrap, const topology::Nodes& nodes, const WorkspaceMap& map,
          uint32_t firstStep, const Topology& topology, ChannelMemory& memory, Engine& engine,
          status::Status& status);

  [[nodiscard]] ProxyChannel proxyChannel() const;
  [[nodiscard]] proxy::Proxy& proxy() const { return *proxy_; }
  [[nodiscard]] const net::Rails& rails() const { return *rails_; }
  [[nodiscard]] const std::string& nicNames() const { return nicNames_; }

 private:
  const Topology& topology_;
  const ChannelMemory& memory_;
  std::string nicNames_;
  std::shared_ptr<net::Rails> rails_;
  std::unique_ptr<net::Rma> byRank_;  // null if places are ranks
  std::unique_ptr<proxy::Proxy> proxy_;
};

}  // namespace epccl::comm
