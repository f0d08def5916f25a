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
  // Collective; a barrier must lie between this and the first call. The arguments but for the rendezvous must
  // outlive it.
  Network(Bootstrap& rendezvous, const Nodes& nodes, const WorkspaceMap& map, uint32_t firstStep,
          Engine& engine, Status& status);

  [[nodiscard]] ProxyChannel port() const;
  [[nodiscard]] proxy::Proxy& proxy() const { return *proxy_; }
  [[nodiscard]] const net::RmaEndpoint& mesh() const { return *mesh_; }
  [[nodiscard]] bool ringsOnGpu() const { return mesh_->config().memory.onGpu; }

 private:
  bool tryRingsOnGpu(net::Device& device, net::RmaConfig shape, Allocator& allocator);

  const Topology& topology_;
  std::unique_ptr<Memory> mailboxes_;
  std::unique_ptr<Memory> rings_;
  Descriptor ringsDmaBuf_;
  std::unique_ptr<net::RmaEndpoint> mesh_;
  std::unique_ptr<proxy::Proxy> proxy_;
};

}  // namespace epccl::comm
