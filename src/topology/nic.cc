#include "topology/nic.h"

#include <algorithm>

#include "base/log.h"
#include "base/settings.h"
#include "net/interface/sysfs.h"

namespace epccl::topology {
namespace {

std::string busIdOf(const net::Device& device) { return std::string(net::busIdOf(device.info().pciPath)); }

}  // namespace

Nic Nic::choose(int rank, const Nodes& nodes, std::span<const std::string> gpuOfRank) {
  const net::Devices devices = net::openDevices();
  Nic nic;
  nic.device_ = devices.front();
  if (devices.size() == 1 && gpuOfRank[rank].empty()) return nic;

  // Where a machine holds several nodes, the ranks of a rail come one after another, so that ties give them
  // different NICs.
  std::vector<int> order = nodes.machine;
  std::ranges::stable_sort(order, {},
                           [&](int peer) { return nodes.topology.memberIndex(peer, NetPath::kRelay); });
  std::vector<std::string> gpus;
  std::vector<std::string> nics;
  for (const int peer : order) gpus.push_back(gpuOfRank[peer]);
  for (const auto& device : devices) nics.push_back(busIdOf(*device));
  nic.machine_ = Machine::discover();
  const Pairing pairing = nic.machine_->pair(gpus, nics)[std::ranges::find(order, rank) - order.begin()];
  nic.device_ = devices[pairing.nic];
  nic.distance_ = pairing.distance;
  logInfo("rank {}: chose {} of {} NICs ({})", rank, nic.device_->info().name, devices.size(),
          nameOf(nic.distance_));
  return nic;
}

bool Nic::mayReachGpu() const {
  const std::string wanted = settings::choice("EPCCL_GPUDIRECT");
  const net::DeviceInfo& info = device_->info();
  return (info.gpuByPeerMemory || info.gpuByDmaBuf) &&
         (wanted == "on" || (wanted == "auto" && distance_ != Distance::kMachine));
}

void Nic::bindThreadNear() const {
  if (machine_) machine_->bindThreadNear(busIdOf(*device_));
}

int coresOfOwn(bootstrap::Bootstrap& bootstrap, const Nodes& nodes) {
  const std::vector<int> cpus = allowedCpus();
  const std::vector<int> firstCpus = bootstrap.gather(cpus.front());
  const auto sharers =
      std::ranges::count(nodes.machine, cpus.front(), [&](int peer) { return firstCpus[peer]; });
  return static_cast<int>(std::ssize(cpus) / sharers);
}

}  // namespace epccl::topology
