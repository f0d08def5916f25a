// Finds the nodes: sets of ranks that have proved that they can all map each other's memory.
#pragma once

#include <string>
#include <vector>

#include "bootstrap/ipc_socket.h"
#include "engine/allocator.h"
#include "protocol/topology.h"

namespace epccl::topology {

struct Nodes {
  Topology topology;
  std::vector<int>
      machine;  // the ranks that this one shares a machine with, itself included, in rising order
};

// This rank's name in EPCCL_HOSTID.
std::string hostIdOf(int rank, int ranks);

// Numbers the nodes. `canMap[a][b]` is '1' if rank a has mapped rank b's memory. Peer access need not be
// transitive, so each rank joins the first node with all of whose ranks it shares.
std::vector<int> partition(const std::vector<std::string>& canMap);

// Collective. Ranks with different host ids never share a node.
Nodes findNodes(bootstrap::Bootstrap& bootstrap, const bootstrap::IpcSocket& ipcSocket,
                std::span<const bootstrap::IpcSocket::Address> addresses, Allocator& allocator,
                const std::string& hostId);

}  // namespace epccl::topology
