// epccl-info: what epccl finds on this machine, and what to fix.

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/resource.h>

#include "base/error.h"
#include "base/settings.h"
#include "info/gpus.h"
#include "net/devices.h"
#include "net/interface/sysfs.h"
#include "net/verbs/device.h"
#include "topology/nic.h"

namespace epccl::info {
namespace {

constexpr std::string_view kUsage =
    "usage: epccl-info\n"
    "Prints this machine's GPUs and NICs, how epccl pairs them, and what to fix.\n"
    "Exit status: 1 if the settings leave epccl unable to use the network, 2 for wrong usage, else 0.\n";

const char* yesOrNo(bool yes) { return yes ? "yes" : "no"; }

class Report {
 public:
  // Returns the exit status.
  int print() {
    bool usable = true;
    try {
      printSettings();
      printGpus();
      printPorts();
      printTransport();
      printPairing();
      printLockedMemory();
    } catch (const Error& error) {
      fixes_.emplace_back(error.what());
      usable = false;
    }
    fmt::print("To fix\n  {}\n", fixes_.empty() ? "nothing" : fmt::to_string(fmt::join(fixes_, "\n  ")));
    return usable ? 0 : 1;
  }

 private:
  [[nodiscard]] bool usesRdma() const { return devices_[0]->info().transport != net::Transport::kTcp; }

  void printSettings() {
    std::vector<std::string> set;
    for (const settings::Setting& setting : settings::table()) {
      if (settings::isSet(setting.name)) set.push_back(settings::describe(setting.name));
    }
    fmt::print("Settings\n  {}\n", set.empty() ? "all defaults" : fmt::to_string(fmt::join(set, "\n  ")));
    if (settings::warnOfUnknownNames() != 0)
      fixes_.emplace_back("Correct or unset the unknown EPCCL_ variables.");
    for (const std::string& doubt : settings::checkAll()) fixes_.push_back(doubt + ": correct or unset it.");
  }

  void printGpus() {
    fmt::print("GPUs\n");
    try {
      gpus_ = findGpus();
    } catch (const Error& error) {
      fmt::print("  none: {}\n", error.what());
    }
    for (size_t index = 0; index < gpus_.size(); ++index) {
      const Gpu& gpu = gpus_[index];
      fmt::print("  {}  {}  {}  GPUDirect RDMA {}, DMA-BUF {}, needs a flush {}\n", index, gpu.name,
                 gpu.busId, yesOrNo(gpu.gpuDirect), yesOrNo(gpu.dmaBuf), yesOrNo(gpu.needsFlush));
      if (gpu.outOfReach.empty()) continue;
      fixes_.push_back(
          fmt::format("GPU {} has no peer access to GPUs {}, so rows between them leave the GPUs: see "
                      "`nvidia-smi topo -p2p r`, and PCIe ACS and the IOMMU.",
                      index, fmt::join(gpu.outOfReach, ", ")));
    }
  }

  void printPorts() {
    fmt::print("RDMA ports\n");
    const net::verbs::Survey survey = net::verbs::surveyPorts();
    for (const net::verbs::Port& port : survey.usable) printPort(port);
    for (const std::string& reason : survey.skipped) fmt::print("  unused: {}\n", reason);
  }

  void printPort(const net::verbs::Port& port) {
    const net::DeviceInfo nic = net::verbs::infoOf(port);
    fmt::print("  {}  {}  {:g} Gb/s  MTU {}  peer memory {}, DMA-BUF {}{}\n", nic.name,
               nic.pciPath.empty() ? "virtual" : net::busIdOf(nic.pciPath), nic.megabitsPerSecond / 1000.0,
               net::verbs::mtuBytes(port.adapter->queryPort(port.number).active_mtu),
               yesOrNo(nic.gpuByPeerMemory), yesOrNo(nic.gpuByDmaBuf),
               nic.isDataDirect ? ", Data Direct" : "");
    using net::verbs::Gid;
    const std::vector<Gid> table = port.adapter->gidTable(port.number);
    const Gid chosen = chooseGid(table, nic.name);
    for (const Gid& gid : table)
      fmt::print("    GID {}{}\n", gid.toString(), gid == chosen ? "  chosen" : "");
    if (chosen.kind == Gid::Kind::kRoceV1 || (chosen.kind == Gid::Kind::kRoceV2 && chosen.isLinkLocal())) {
      fixes_.push_back(
          fmt::format("{}'s GID cannot cross a router: give its interface an address, and leave "
                      "EPCCL_IB_GID_INDEX and NCCL_IB_GID_INDEX unset.",
                      nic.name));
    }
  }

  void printTransport() {
    devices_ = net::openDevices();
    if (const std::string warning = net::unusedRdmaWarning(); !warning.empty())
      fixes_.push_back("epccl is " + warning + ".");
    fmt::print("Transport\n");
    for (const auto& device : devices_) {
      fmt::print("  {} on {}, listening at {}\n", nameOf(device->info().transport), device->info().name,
                 device->listenAddress().host());
    }
    if (devices_[0]->listenAddress().host() == SocketAddress::loopback().host()) {
      fixes_.emplace_back("Other nodes cannot reach loopback: name a real interface in EPCCL_SOCKET_IFNAME.");
    }
  }

  void printPairing() {
    if (gpus_.empty()) return;
    std::vector<std::string> gpuIds;
    for (const Gpu& gpu : gpus_) gpuIds.push_back(gpu.busId);
    const std::vector<net::DeviceInfo> nics = net::infosOf(devices_);
    const std::vector<topology::Pairing> pairings =
        topology::pairNics(topology::Machine::discover(), gpuIds, nics);

    fmt::print("Pairing\n");
    for (size_t index = 0; index < gpus_.size(); ++index) {
      const Gpu& gpu = gpus_[index];
      const net::DeviceInfo& nic = devices_[pairings[index].nic]->info();
      const bool direct = gpu.gpuDirect && (nic.gpuByPeerMemory || (nic.gpuByDmaBuf && gpu.dmaBuf));
      std::string names = nic.name;
      for (const size_t spare : pairings[index].spares) names.append(",").append(nics[spare].name);
      fmt::print("  GPU {}  {}  {}  {}\n", index, names, nameOf(pairings[index].distance),
                 direct ? "GPUDirect RDMA" : "through host memory");
      if (nic.transport == net::Transport::kOfi && gpu.gpuDirect && !direct) {
        fixes_.push_back(
            fmt::format("{} cannot reach GPU {}'s memory: install libfabric 1.18 or later, built with CUDA.",
                        nic.name, index));
      } else if (usesRdma() && gpu.gpuDirect && !direct) {
        fixes_.push_back(
            fmt::format("{} cannot reach GPU {}'s memory: run `modprobe nvidia-peermem`, or for DMA-BUF "
                        "use Linux 5.12 or later and NVIDIA's open driver.",
                        nic.name, index));
      }
      if (usesRdma() && pairings[index].distance == topology::Distance::kMachine) {
        fixes_.push_back(
            fmt::format("GPU {} has no NIC on its NUMA node: check the unused ports above.", index));
      }
    }
  }

  void printLockedMemory() {
    rlimit locked{};
    if (getrlimit(RLIMIT_MEMLOCK, &locked) != 0) failErrno("getrlimit");
    const bool limited = locked.rlim_cur != RLIM_INFINITY;
    fmt::print("Locked memory\n  {}\n",
               limited ? fmt::format("limited to {} KiB", locked.rlim_cur / 1024) : "unlimited");
    if (limited && usesRdma()) {
      fixes_.emplace_back(
          "RDMA pins its buffers: run `ulimit -l unlimited`, or start the container with "
          "`--ulimit memlock=-1`.");
    }
  }

  std::vector<Gpu> gpus_;
  net::Devices devices_;
  std::vector<std::string> fixes_;
};

}  // namespace
}  // namespace epccl::info

int main(int argc, char** argv) {
  if (argc == 1) return epccl::info::Report().print();
  const std::string_view argument = argv[1];
  const bool asked = argument == "-h" || argument == "--help";
  if (!asked) fmt::print(stderr, "epccl-info: unexpected argument \"{}\"\n", argument);
  fmt::print(asked ? stdout : stderr, "{}", epccl::info::kUsage);
  return asked ? 0 : 2;
}
