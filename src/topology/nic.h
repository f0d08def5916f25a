// Which NICs a rank uses, and the cores that it has for driving them.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "net/devices.h"
#include "topology/machine.h"
#include "topology/nodes.h"

namespace epccl::topology {

// As Machine::pair(), among the devices that are worth using. Spares are RDMA ports as fast as the first.
std::vector<Pairing> pairNics(const Machine& machine, std::span<const std::string> gpus,
                              std::span<const net::DeviceInfo> devices);

class Nics {
 public:
  // `gpuOfRank` holds each rank's PCI bus id, or "" for the CPU. All ranks of a machine work out the same
  // pairing.
  static Nics choose(int rank, const Nodes& nodes, std::span<const std::string> gpuOfRank);

  [[nodiscard]] const net::Devices& devices() const { return devices_; }  // all of the machine
  [[nodiscard]] std::span<const size_t> own() const { return own_; }
  [[nodiscard]] std::string names(size_t count) const;  // of so many of its own, with commas
  [[nodiscard]] const net::DeviceInfo& nearest() const { return devices_[own_.front()]->info(); }
  // Whether GPUDirect RDMA is worth trying, by the NIC's drivers, its place and EPCCL_GPUDIRECT. If it is
  // not, although an RDMA port is in use and no setting says so, this warns once.
  [[nodiscard]] bool mayReachGpu() const;
  void bindThreadNear() const;  // the calling thread

 private:
  net::Devices devices_;
  std::vector<size_t> own_{0};
  std::optional<Machine> machine_;  // only where it matters
  Distance distance_ = Distance::kUnknown;
};

// Collective. A launcher may have given each rank its own cores, or all the same, and a container may have
// a quota.
int coresOfOwn(bootstrap::Bootstrap& bootstrap, const Nodes& nodes);

}  // namespace epccl::topology
