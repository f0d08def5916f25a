#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "topology/topology_file.h"

struct hwloc_topology;

namespace epccl::topology {

// The farthest that traffic between two PCI devices must go.
enum class Distance { kPciSwitch, kHostBridge, kNumaNode, kMachine, kUnknown };
const char* nameOf(Distance distance);

struct Pairing {
  size_t nic;  // An index into the list that was given.
  Distance distance;
  std::vector<size_t> spares;  // Further NICs that are as near, and that no other GPU is given.
};

// The machine as its topology file has it, and otherwise as hwloc sees it. Devices are named by PCI bus id,
// such as "0000:3b:00.0"; one that is empty or unknown is equally far from everything.
class Machine {
 public:
  static Machine discover();
  // From the output of `lstopo --of xml`.
  static Machine fromXml(const std::string& xml);

  // Gives each GPU its nearest NIC, and spreads ties evenly. Pass all of a node's GPUs, so that every rank
  // works out the same answer.
  [[nodiscard]] std::vector<Pairing> pair(std::span<const std::string> gpus,
                                          std::span<const std::string> nics) const;

  // Those of `allowed` that lie near the device, or all of them if none does.
  [[nodiscard]] std::vector<int> cpusNear(const std::string& device, const std::vector<int>& allowed) const;

  // Narrows the calling thread's CPU set to cpusNear().
  void bindThreadNear(const std::string& device) const;

 private:
  explicit Machine(const std::string* xml);

  std::shared_ptr<hwloc_topology> topology_;
  TopologyFile file_ = readTopologyFile();
};

// The calling thread's CPU set.
std::vector<int> allowedCpus();

}  // namespace epccl::topology
