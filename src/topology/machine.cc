#include "topology/machine.h"

#include <hwloc.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "base/log.h"

namespace epccl::topology {
namespace {

// Orders NICs for one GPU: by kind of path, then by the objects between the two.
using Remoteness = std::pair<Distance, size_t>;

// Room for the largest machine that Linux supports.
using CpuSet = std::array<cpu_set_t, 8192 / CPU_SETSIZE>;

hwloc_obj_t findDevice(hwloc_topology_t topology, const std::string& busId) {
  return hwloc_get_pcidev_by_busidstring(topology, busId.c_str());
}

std::vector<hwloc_obj_t> pathToRoot(hwloc_obj_t object) {
  std::vector<hwloc_obj_t> path;
  for (; object != nullptr; object = object->parent) path.push_back(object);
  return path;
}

// Memory without cores of its own, such as a Grace superchip's GPUs', is a NUMA node too.
bool liesInOneNumaDomain(hwloc_topology_t topology, const hwloc_obj& object) {
  for (hwloc_obj_t node = nullptr;
       (node = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_NUMANODE, node)) != nullptr;) {
    if (hwloc_bitmap_intersects(node->cpuset, object.cpuset) != 0 &&
        hwloc_bitmap_isincluded(object.cpuset, node->cpuset) == 0)
      return false;
  }
  return true;
}

Remoteness remoteness(hwloc_topology_t topology, hwloc_obj_t a, hwloc_obj_t b) {
  if (a == nullptr || b == nullptr) return {Distance::kUnknown, 0};
  const std::vector<hwloc_obj_t> up = pathToRoot(a);
  const std::vector<hwloc_obj_t> other = pathToRoot(b);
  const auto ancestor = std::find_first_of(up.begin(), up.end(), other.begin(), other.end());
  const hwloc_obj* common = *ancestor;
  const auto climb = static_cast<size_t>(ancestor - up.begin());
  if (hwloc_obj_type_is_io(common->type) == 0) {
    return {liesInOneNumaDomain(topology, *common) ? Distance::kNumaNode : Distance::kMachine, climb};
  }
  const bool hostBridge =
      common->type == HWLOC_OBJ_BRIDGE && common->attr->bridge.upstream_type == HWLOC_OBJ_BRIDGE_HOST;
  return {hostBridge ? Distance::kHostBridge : Distance::kPciSwitch, climb};
}

// A virtual machine's flat PCI tree makes everything look near, so a device that the file leaves out must not
// beat one that it places.
Remoteness remoteness(hwloc_topology_t topology, const TopologyFile& file, const std::string& gpu,
                      const std::string& nic) {
  const Remoteness seen = remoteness(topology, findDevice(topology, gpu), findDevice(topology, nic));
  const auto ours = file.find(gpu);
  const auto theirs = file.find(nic);
  if (ours == file.end()) return seen;
  if (theirs == file.end()) return {std::max(seen.first, Distance::kNumaNode), SIZE_MAX};
  const std::vector<int>& path = ours->second.path;
  const auto shared =
      static_cast<size_t>(std::ranges::mismatch(path, theirs->second.path).in1 - path.begin());
  return {shared == 0   ? Distance::kMachine
          : shared == 1 ? Distance::kNumaNode
                        : Distance::kPciSwitch,
          path.size() - shared};
}

struct Nearest {
  Distance distance;
  std::vector<size_t> nics;
};

Nearest nearestNics(hwloc_topology_t topology, const TopologyFile& file, const std::string& gpu,
                    std::span<const std::string> nics) {
  std::vector<Remoteness> all;
  for (const std::string& nic : nics) all.push_back(remoteness(topology, file, gpu, nic));
  const Remoteness best = *std::min_element(all.begin(), all.end());
  Nearest nearest{best.first, {}};
  for (size_t nic = 0; nic < all.size(); ++nic) {
    if (all[nic] == best) nearest.nics.push_back(nic);
  }
  return nearest;
}

}  // namespace

const char* nameOf(Distance distance) {
  constexpr std::array kNames{"same PCIe switch", "same host bridge", "same NUMA node", "across NUMA nodes",
                              "distance unknown"};
  return kNames.at(static_cast<size_t>(distance));
}

Machine::Machine(const std::string* xml) {
  hwloc_topology_t topology = nullptr;
  if (hwloc_topology_init(&topology) != 0) failErrno("hwloc_topology_init");
  topology_.reset(topology, hwloc_topology_destroy);
  // These components would open GPU runtimes and displays, or move this thread from CPU to CPU. "pci" only
  // adds names to what sysfs gives, and leaks their table.
  for (const char* component : {"cuda", "nvml", "opencl", "rsmi", "levelzero", "gl", "x86", "pci"}) {
    (void)hwloc_topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, component);
  }
  // Ranks that are confined to different CPUs must still see the same machine.
  hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
  hwloc_topology_set_type_filter(topology, HWLOC_OBJ_BRIDGE, HWLOC_TYPE_FILTER_KEEP_ALL);
  hwloc_topology_set_type_filter(topology, HWLOC_OBJ_PCI_DEVICE, HWLOC_TYPE_FILTER_KEEP_ALL);
  if ((xml != nullptr &&
       hwloc_topology_set_xmlbuffer(topology, xml->c_str(), static_cast<int>(xml->size() + 1)) != 0) ||
      hwloc_topology_load(topology) != 0) {
    failErrno("hwloc cannot read the topology");
  }
}

Machine Machine::discover() { return Machine(nullptr); }
Machine Machine::fromXml(const std::string& xml) { return Machine(&xml); }

std::vector<Pairing> Machine::pair(std::span<const std::string> gpus,
                                   std::span<const std::string> nics) const {
  if (nics.empty()) fail(ncclInvalidArgument, "there is no NIC to pair the GPUs with");
  std::vector<Nearest> nearest;
  for (const std::string& gpu : gpus) nearest.push_back(nearestNics(topology_.get(), file_, gpu, nics));

  // In a tree, two GPUs' candidates are disjoint or nested. Serving the choosiest first is then the most
  // even.
  std::vector<size_t> order(gpus.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](size_t a, size_t b) {
    return std::pair(nearest[a].nics.size(), a) < std::pair(nearest[b].nics.size(), b);
  });
  std::vector<size_t> load(nics.size());
  std::vector<Pairing> pairings(gpus.size());
  for (const size_t gpu : order) {
    const auto& [distance, candidates] = nearest[gpu];
    const size_t nic = *std::min_element(candidates.begin(), candidates.end(),
                                         [&](size_t a, size_t b) { return load[a] < load[b]; });
    ++load[nic];
    pairings[gpu] = {nic, distance};
  }
  for (bool dealt = true; std::exchange(dealt, false);) {
    for (const size_t gpu : order) {
      const auto spare =
          std::ranges::find(nearest[gpu].nics, size_t{0}, [&](size_t nic) { return load[nic]; });
      if (spare == nearest[gpu].nics.end()) continue;
      ++load[*spare];
      pairings[gpu].spares.push_back(*spare);
      dealt = true;
    }
  }
  return pairings;
}

std::vector<int> Machine::cpusNear(const std::string& device, const std::vector<int>& allowed) const {
  const auto placed = file_.find(device);
  hwloc_obj_t object = placed != file_.end()
                           ? hwloc_get_numanode_obj_by_os_index(topology_.get(), placed->second.numaNode)
                           : findDevice(topology_.get(), device);
  if (object == nullptr) return allowed;
  const hwloc_const_cpuset_t local = hwloc_get_non_io_ancestor_obj(topology_.get(), object)->cpuset;
  std::vector<int> near = allowed;
  std::erase_if(near, [&](int cpu) { return hwloc_bitmap_isset(local, static_cast<unsigned>(cpu)) == 0; });
  return near.empty() ? allowed : near;
}

void Machine::bindThreadNear(const std::string& device) const {
  CpuSet set{};
  for (const int cpu : cpusNear(device, allowedCpus()))
    CPU_SET_S(static_cast<size_t>(cpu), sizeof set, set.data());
  if (sched_setaffinity(0, sizeof set, set.data()) != 0) {
    logInfo("a thread cannot be bound near {}: {}", device, errnoText(errno));
  }
}

std::vector<int> allowedCpus() {
  CpuSet set{};
  if (sched_getaffinity(0, sizeof set, set.data()) != 0) failErrno("sched_getaffinity");
  std::vector<int> cpus;
  for (size_t cpu = 0; cpu < set.size() * CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof set, set.data())) cpus.push_back(static_cast<int>(cpu));
  }
  return cpus;
}

}  // namespace epccl::topology
