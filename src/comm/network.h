#pragma once

#include "comm/link_rings.h"
#include "engine/engine.h"
#include "proxy/proxy.h"
#include "status/status.h"
#include "topology/nodes.h"

namespace epccl::comm {

// What a rank has only when the ranks span nodes: NICs, link rings, connections and a proxy.
class Network {
 public:
  // Collective; a barrier must lie between this and the first call. The arguments but for the bootstrap must
  // outlive it.
  Network(bootstrap::Bootstrap& bootstrap, const topology::Nodes& nodes, const WorkspaceMap& map,
          uint32_t firstStep, Engine& engine, status::Status& status);

  [[nodiscard]] ProxyChannel proxyChannel() const;
  [[nodiscard]] proxy::Proxy& proxy() const { return *proxy_; }
  [[nodiscard]] const net::Rails& rails() const { return *rings_.rails; }
  [[nodiscard]] const std::string& nicNames() const { return nicNames_; }
  [[nodiscard]] bool ringsOnGpu() const { return rails().config().memory.onGpu; }

 private:
  const Topology& topology_;
  std::string nicNames_;
  std::unique_ptr<Memory> signals_;
  LinkRings rings_;
  std::unique_ptr<proxy::Proxy> proxy_;
};

}  // namespace epccl::comm
