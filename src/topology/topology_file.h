// NCCL's topology file. A cloud supplies one where its virtual machines hide the PCIe switches.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace epccl::topology {

struct Placement {
  unsigned numaNode;
  std::vector<int> path;  // Numbers for its <cpu>, the <pci> elements round it, and its own.
};

using TopologyFile = std::map<std::string, Placement>;  // By PCI bus id.

// The file that EPCCL_TOPO_FILE names, or else the one that NCCL looks for. Empty if there is none.
TopologyFile readTopologyFile();

}  // namespace epccl::topology
