// Finds the nodes: sets of ranks that have proved that they can all read and write each other's memory.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/allocator.h"
#include "memory/handle_exchange.h"
#include "protocol/topology.h"

namespace epccl::topology {

struct Nodes {
  Topology topology;
  std::vector<int> machine;  // the ranks of this one's machine, itself included, in rising order
};

// This rank's name in EPCCL_HOSTID.
std::string hostIdOf(int rank, int ranks);

// Numbers the nodes. `mapped[a]` holds, in rising order, the ranks whose memory rank a has mapped. Peer
// access need not be transitive, so each rank joins the first node with all of whose ranks it shares.
std::vector<int> partition(const std::vector<std::vector<uint16_t>>& mapped);

// Collective. It also sets what the allocator shares. Ranks with different host ids never share a node. `gpu`
// is a PCI bus id, or "" for the CPU. Memory from epcclMemAlloc keeps its kind of handle, so ranks that meet
// again pass what was `settled` at creation: they use the fabric if and only if it did.
Nodes findNodes(memory::HandleExchange& exchange, Allocator& allocator, const std::string& hostId,
                const std::string& gpu, std::optional<Sharing> settled = std::nullopt);

}  // namespace epccl::topology
