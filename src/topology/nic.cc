#include "topology/nic.h"

#include <algorithm>

#include "base/log.h"
#include "base/settings.h"
#include "net/interface/sysfs.h"
#include "net/rail_map.h"
#include "topology/cpu_quota.h"

namespace epccl::topology {
namespace {

std::string busIdOf(const net::DeviceInfo& device) { return std::string(net::busIdOf(device.pciPath)); }

}  // namespace

std::vector<Pairing> pairNics(const Machine& machine, std::span<const std::string> gpus,
                              std::span<const net::DeviceInfo> devices) {
  const std::vector<size_t> candidates = net::worthUsing(devices);
  std::vector<std::string> busIds;
  for (const size_t index : candidates) busIds.push_back(busIdOf(devices[index]));
  std::vector<Pairing> pairings = machine.pair(gpus, busIds);
  for (Pairing& pairing : pairings) {
    pairing.nic = candidates[pairing.nic];
    const net::DeviceInfo& first = devices[pairing.nic];
    for (size_t& spare : pairing.spares) spare = candidates[spare];
    std::erase_if(pairing.spares, [&](size_t spare) {
      return first.transport == net::Transport::kTcp ||
             devices[spare].megabitsPerSecond != first.megabitsPerSecond;
    });
    pairing.spares.resize(std::min(pairing.spares.size(), net::kMostNics - 1));
  }
  return pairings;
}

Nics Nics::choose(int rank, const Nodes& nodes, std::span<const std::string> gpuOfRank) {
  Nics nics;
  nics.devices_ = net::openDevices();
  if (nics.devices_.size() == 1 && gpuOfRank[rank].empty()) return nics;

  // Where a machine holds several nodes, the ranks of a rail come one after another, so that ties give them
  // different NICs.
  std::vector<int> order = nodes.machine;
  std::ranges::stable_sort(order, {},
                           [&](int peer) { return nodes.topology.memberIndex(peer, NetPath::kRelay); });
  std::vector<std::string> gpus;
  for (const int peer : order) gpus.push_back(gpuOfRank[peer]);
  const std::vector<net::DeviceInfo> devices = net::infosOf(nics.devices_);
  nics.machine_ = Machine::discover();
  const Pairing pairing =
      pairNics(*nics.machine_, gpus, devices)[std::ranges::find(order, rank) - order.begin()];
  nics.own_.front() = pairing.nic;
  for (const size_t spare : pairing.spares) nics.own_.push_back(spare);
  nics.distance_ = pairing.distance;
  logInfo("rank {}: chose {} of {} NICs ({})", rank, nics.names(nics.own_.size()), devices.size(),
          nameOf(nics.distance_));
  return nics;
}

std::string Nics::names(size_t count) const {
  std::string names;
  for (const size_t index : own().first(count))
    names.append(names.empty() ? "" : ",").append(devices_[index]->info().name);
  return names;
}

bool Nics::mayReachGpu() const {
  const std::string wanted = settings::choice("EPCCL_GPUDIRECT");
  const net::DeviceInfo& info = nearest();
  if (wanted == "off" || info.transport == net::Transport::kTcp) return false;
  const bool hasDriver = info.gpuByPeerMemory || info.gpuByDmaBuf;
  if (hasDriver && (wanted == "on" || distance_ != Distance::kMachine)) return true;
  logWarnOnce(
      fmt::format("rows will pass through host memory (EPCCL_GPUDIRECT=off silences this), because {}",
                  hasDriver ? "a GPU has no NIC on its NUMA node; see epccl-info"
                  : info.transport == net::Transport::kOfi
                      ? "libfabric offers no GPU memory here: it needs version 1.18, built with CUDA"
                      : "the NIC cannot reach GPU memory: load nvidia-peermem, or use DMA-BUF"));
  return false;
}

void Nics::bindThreadNear() const {
  if (machine_) machine_->bindThreadNear(busIdOf(nearest()));
}

int coresOfOwn(bootstrap::Bootstrap& bootstrap, const Nodes& nodes) {
  const auto sharersOf = [&](uint64_t resource) {
    const std::vector<uint64_t> all = bootstrap.gather(resource);
    return std::ranges::count(nodes.machine, resource, [&](int peer) { return all[peer]; });
  };
  const std::vector<int> cpus = allowedCpus();
  const auto cores = static_cast<int>(std::ssize(cpus) / sharersOf(cpus.front()));
  const std::optional<CpuQuota> quota = cpuQuota();
  const auto quotaSharers = static_cast<double>(sharersOf(quota ? quota->group : 0));
  return quota ? std::min(cores, static_cast<int>(quota->cores / quotaSharers)) : cores;
}

}  // namespace epccl::topology
