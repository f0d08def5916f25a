// Which NIC a rank uses, and the cores that it has for driving it.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "net/devices.h"
#include "topology/machine.h"
#include "topology/nodes.h"

namespace epccl::topology {

class Nic {
 public:
  // `gpuOfRank` holds each rank's PCI bus id, or "" for the CPU. All ranks of a machine work out the same
  // pairing.
  static Nic choose(int rank, const Nodes& nodes, std::span<const std::string> gpuOfRank);

  [[nodiscard]] net::Device& device() const { return *device_; }
  // Whether GPUDirect RDMA is worth trying, by the NIC's drivers, its place and EPCCL_GPUDIRECT.
  [[nodiscard]] bool mayReachGpu() const;
  void bindThreadNear() const;  // the calling thread

 private:
  std::shared_ptr<net::Device> device_;
  std::optional<Machine> machine_;  // only where it matters
  Distance distance_ = Distance::kUnknown;
};

// Collective. A launcher may have given each rank its own cores, or all the same.
int coresOfOwn(bootstrap::Bootstrap& bootstrap, const Nodes& nodes);

}  // namespace epccl::topology
