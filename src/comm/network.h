#pragma once

#include "engine/engine.h"
#include "proxy/proxy.h"
#include "status/status.h"
#include "topology/nodes.h"

namespace epccl::comm {

uint64_t defaultLinkRingBytes(const Topology& topology, bool onGpu);

// What a rank has only when the ranks span nodes: a NIC, link rings, connections and a proxy.
class Network {
 public:
  // Collective; a barrier must lie between this and the first call. The arguments but for the bootstrap must
  // outlive it.
  Network(bootstrap::Bootstrap& bootstrap, const topology::Nodes& nodes, const WorkspaceMap& map,
          uint32_t firstStep, Engine& engine, status::Status& status);

  [[nodiscard]] ProxyChannel proxyChannel() const;
  [[nodiscard]] proxy::Proxy& proxy() const { return *proxy_; }
  [[nodiscard]] const net::RmaEndpoint& endpoint() const { return *endpoint_; }
  [[nodiscard]] bool ringsOnGpu() const { return endpoint_->config().memory.onGpu; }

 private:
  bool tryRingsOnGpu(net::Device& device, net::RmaConfig config, Allocator& allocator);

  const Topology& topology_;
  std::unique_ptr<Memory> signals_;
  std::unique_ptr<Memory> rings_;
  Descriptor ringsDmaBuf_;
  std::unique_ptr<net::RmaEndpoint> endpoint_;
  std::unique_ptr<proxy::Proxy> proxy_;
};

}  // namespace epccl::comm
