#include "topology/machine.h"

#include <filesystem>
#include <fstream>
#include <map>
#include <thread>

#include "base/helpers.h"
#include "topology/cpu_quota.h"
#include "topology/nic.h"
#include "topology/peer_rules.h"

namespace epccl::topology {
namespace {

using testing::Each;
using testing::ElementsAre;
using Ids = std::vector<std::string>;

// Builders of hwloc's XML. A device is named by its bus number.
std::string id(int bus) { return fmt::format("0000:{:02x}:00.0", bus); }

Ids ids(const std::vector<int>& buses) {
  Ids all;
  for (const int bus : buses) all.push_back(id(bus));
  return all;
}

std::string devices(const std::vector<int>& buses) {
  std::string xml;
  for (const int bus : buses) {
    xml += fmt::format(R"(<object type="PCIDev" pci_busid="{}" pci_type="0302 [10de:2330] [0000:0000] a1"/>)",
                       id(bus));
  }
  return xml;
}

std::string bridge(const char* type, const std::string& below) {
  return fmt::format(
      R"(<object type="Bridge" bridge_type="{}" depth="0" bridge_pci="0000:[00-ff]">{}</object>)", type,
      below);
}
std::string pciSwitch(const std::string& below) { return bridge("1-1", below); }
std::string hostBridge(const std::string& below) { return bridge("0-1", below); }

std::string object(const char* type, unsigned index, unsigned cpus, unsigned nodes,
                   const std::string& below = "") {
  return fmt::format(R"(<object type="{0}" os_index="{1}" cpuset="{2:#x}" complete_cpuset="{2:#x}" )"
                     R"(nodeset="{3:#x}" complete_nodeset="{3:#x}">{4}</object>)",
                     type, index, cpus, nodes, below);
}

// Socket n has NUMA node n, CPUs 2n and 2n + 1, and the given PCI trees.
Machine machine(const std::vector<std::string>& sockets) {
  std::string xml;
  unsigned n = 0;
  for (const std::string& trees : sockets) {
    const unsigned cpus = 3U << (2 * n);
    const unsigned node = 1U << n;
    xml += object("Package", n, cpus, node,
                  object("NUMANode", n, cpus, node) + object("PU", 2 * n, 1U << (2 * n), node) +
                      object("PU", 2 * n + 1, 2U << (2 * n), node) + trees);
    ++n;
  }
  return Machine::fromXml("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<topology version=\"2.0\">" +
                          object("Machine", 0, (1U << (2 * n)) - 1, (1U << n) - 1, xml) + "</topology>");
}

struct Result {
  std::vector<size_t> nics;
  std::vector<Distance> distances;
};

Result pairOn(const Machine& server, const Ids& gpus, const Ids& nics) {
  Result result;
  for (const Pairing& pairing : server.pair(gpus, nics)) {
    result.nics.push_back(pairing.nic);
    result.distances.push_back(pairing.distance);
  }
  return result;
}

// Each switch has two GPUs (buses 1 to 8) and two NICs (11 to 18).
Machine eightAndEight() {
  const auto tree = [](int first) {
    return hostBridge(pciSwitch(devices({first, first + 1, first + 10, first + 11})));
  };
  return machine({tree(1) + tree(3), tree(5) + tree(7)});
}

TEST(Machine, GivesEachOfEightGpusItsOwnNicOnItsSwitch) {
  const Result result =
      pairOn(eightAndEight(), ids({1, 2, 3, 4, 5, 6, 7, 8}), ids({18, 17, 16, 15, 14, 13, 12, 11}));
  EXPECT_THAT(result.nics, ElementsAre(6, 7, 4, 5, 2, 3, 0, 1));
  EXPECT_THAT(result.distances, Each(Distance::kPciSwitch));
}

TEST(Machine, SpreadsTheGpusOfLostNicsOverTheirSocket) {
  const Result result = pairOn(eightAndEight(), ids({1, 2, 3, 4, 5, 6, 7, 8}), ids({13, 14, 15, 17, 18}));
  EXPECT_THAT(result.nics, ElementsAre(0, 1, 0, 1, 2, 2, 3, 4));
  EXPECT_EQ(result.distances[0], Distance::kNumaNode);
}

TEST(Machine, ServesTheGpuWithLeastChoiceFirst) {
  const Machine server =
      machine({hostBridge(pciSwitch(devices({1})) + pciSwitch(devices({2, 11})) + pciSwitch(devices({12})))});
  EXPECT_THAT(pairOn(server, ids({1, 2}), ids({11, 12})).nics, ElementsAre(1, 0));
}

TEST(Machine, SharesOneNicAmongFourGpusAtEveryDistance) {
  const Machine server =
      machine({hostBridge(pciSwitch(devices({1, 11})) + pciSwitch(devices({2}))) + hostBridge(devices({3})),
               hostBridge(devices({4}))});
  const Result result = pairOn(server, ids({1, 2, 3, 4}), ids({11}));
  EXPECT_THAT(result.nics, Each(0));
  EXPECT_THAT(result.distances, ElementsAre(Distance::kPciSwitch, Distance::kHostBridge, Distance::kNumaNode,
                                            Distance::kMachine));
}

TEST(Machine, TakesTurnsOnAVirtualMachineWithoutPciDetail) {
  const Machine guest = machine({""});
  const Result result = pairOn(guest, ids({1, 2, 3, 4}), {id(11), ""});
  EXPECT_THAT(result.nics, ElementsAre(0, 1, 0, 1));
  EXPECT_THAT(result.distances, Each(Distance::kUnknown));
  EXPECT_THAT(guest.cpusNear(id(11), {1}), ElementsAre(1));
  errorFrom(ncclInvalidArgument, [&] { pairOn(guest, ids({1}), {}); });
}

TEST(Machine, GpuMemoryAsANumaNodeDoesNotSeparateAGpuFromItsNic) {
  const std::string socket =
      object("Package", 0, 3, 3,
             object("NUMANode", 0, 3, 1) + object("NUMANode", 1, 3, 2) + object("PU", 0, 1, 3) +
                 object("PU", 1, 2, 3) + hostBridge(devices({1})) + hostBridge(devices({11})));
  const Machine grace =
      Machine::fromXml("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<topology version=\"2.0\">" +
                       object("Machine", 0, 3, 3, socket) + "</topology>");
  EXPECT_THAT(pairOn(grace, ids({1}), ids({11})).distances, ElementsAre(Distance::kNumaNode));
}

// A virtual machine that shows every device on one bus, and its cloud's topology file.
class WithFile : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove(path_); }
  [[nodiscard]] Machine guest(const std::string& text) const {
    std::ofstream(path_) << text;
    return machine({hostBridge(devices({1, 2, 3, 11, 12, 13})), ""});
  }

  std::string path_ = fmt::format("{}topology-{}.xml", testing::TempDir(), getpid());
  ScopedVariable variable_{"NCCL_TOPO_FILE", path_.c_str()};
};

TEST_F(WithFile, GpusGetTheNicsThatItPutsBesideThem) {
  const Machine server = guest(R"(<?xml version="1.0"?>
<!-- GPU 1 -> NIC 0c, and not <pci busid="0000:0b:00.0"/> -->
<system version="1">
  <cpu affinity="0000ffff" numaid="0" arch="x86_64">
    <pci busid="ffff:ff:01.0" class="0x060400" link_speed="16 GT/s">
      <pci busid="0000:01:00.0" class="0x030200"><gpu dev="0"/></pci>
      <pci class='0x020700'
           busid = '0000:0C:00.0' />
    </pci>
    <pci busid="0000:03:00.0"/>
  </cpu>
  <cpu numaid="1">
    <pci busid="ffff:ff:02.0"><pci busid="0000:02:00.0"/><pci busid="0000:0b:00.0"/></pci>
  </cpu>
</system>)");
  const Result result = pairOn(server, ids({1, 2, 3}), ids({13, 11, 12}));
  EXPECT_THAT(result.nics, ElementsAre(2, 1, 2));
  EXPECT_THAT(result.distances, ElementsAre(Distance::kPciSwitch, Distance::kPciSwitch, Distance::kNumaNode));
  EXPECT_THAT(pairOn(server, ids({1}), ids({11})).distances, ElementsAre(Distance::kMachine));
  EXPECT_THAT(server.cpusNear(id(11), {0, 1, 2, 3}), ElementsAre(2, 3));
}

TEST_F(WithFile, ABadOneIsRefusedOnlyUnderOurOwnName) {
  for (const char* text :
       {"", "<system><cpu numaid='0'><pci busid='0000:01:00.0'>", "<cpu numaid='0'><pci/></cpu>",
        "<pci busid='0000:01:00.0'/>", "</cpu>", "</pci>", "<cpu numaid='0", "<!-- ", "<>"}) {
    SCOPED_TRACE(text);
    EXPECT_THAT(pairOn(guest(text), ids({1}), ids({11})).distances, ElementsAre(Distance::kHostBridge));
    const ScopedVariable ours("EPCCL_TOPO_FILE", path_.c_str());
    EXPECT_THAT(errorFrom(ncclInvalidArgument, Machine::discover), testing::HasSubstr("is no topology file"));
  }
  const ScopedVariable missing("EPCCL_TOPO_FILE", (path_ + ".none").c_str());
  EXPECT_THAT(errorFrom(ncclInvalidArgument, Machine::discover), testing::HasSubstr("cannot open"));
}

net::DeviceInfo nic(int bus, int gigabits, bool isInfiniBand = true,
                    net::Transport transport = net::Transport::kVerbs) {
  return {.transport = transport,
          .pciPath = "/" + id(bus),
          .isInfiniBand = isInfiniBand,
          .megabitsPerSecond = gigabits * 1000};
}

// Each GPU's buses, as in "11+12 13".
std::string busesFor(const std::vector<int>& gpus, const std::vector<net::DeviceInfo>& nics) {
  std::string text;
  for (Pairing pairing : pairNics(eightAndEight(), ids(gpus), nics)) {
    pairing.spares.insert(pairing.spares.begin(), pairing.nic);
    for (const char* separator = text.empty() ? "" : " "; const size_t index : pairing.spares)
      text += std::exchange(separator, "+") +
              std::to_string(std::stoi(nics[index].pciPath.substr(6), nullptr, 16));
  }
  return text;
}

TEST(Nics, AreChosenByLinkLayerAndSpeedAsWellAsDistance) {
  EXPECT_EQ(busesFor({1}, {nic(11, 400, false), nic(13, 400), nic(15, 400)}), "13");
  EXPECT_EQ(busesFor({1}, {nic(11, 200), nic(13, 400, false)}), "13");
  EXPECT_EQ(busesFor({1}, {nic(11, 100), nic(13, 400)}), "13");
  EXPECT_EQ(busesFor({1}, {nic(11, 200), nic(12, 400)}), "12");
  EXPECT_EQ(busesFor({1, 3}, {nic(11, 200), nic(13, 400)}), "11 13");
}

TEST(Nics, ThatTieAreAllUsedButNoneTwice) {
  const std::vector four{nic(11, 200), nic(12, 200), nic(13, 200), nic(14, 200)};
  EXPECT_EQ(busesFor({1, 3}, four), "11+12 13+14");
  EXPECT_EQ(busesFor({1, 2, 3}, four), "11 12 13+14");
  EXPECT_EQ(
      busesFor({1}, {nic(11, 100, false, net::Transport::kTcp), nic(12, 100, false, net::Transport::kTcp)}),
      "11");
}

TEST(CpuQuota, IsTheTightestAboveTheProcessInEitherVersionOfCgroups) {
  const std::filesystem::path root = fmt::format("{}cgroups-{}", testing::TempDir(), getpid());
  const auto write = [&](const char* path, const char* text) {
    std::filesystem::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text << "\n";
  };
  const auto cores = [&] { return cpuQuota(root).value_or(CpuQuota{-1}).cores; };
  write("proc/self/cgroup", "0::/pod/container");
  write("sys/fs/cgroup/pod/container/cpu.max", "max 100000");
  EXPECT_EQ(cores(), -1);
  write("sys/fs/cgroup/pod/container/cpu.max", "400000 100000");
  EXPECT_EQ(cores(), 4);
  write("sys/fs/cgroup/pod/cpu.max", "150000 100000");
  EXPECT_EQ(cores(), 1.5);

  write("proc/self/cgroup", "5:cpuset:/pod\n4:cpu,cpuacct:/outside/the/mount");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1");
  EXPECT_EQ(cores(), -1);
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000");
  EXPECT_EQ(cores(), 2);
  std::filesystem::remove_all(root);
}

TEST(Machine, KeepsThreadsNearTheNicButInsideTheAllowedSet) {
  const Machine server = eightAndEight();
  EXPECT_THAT(server.cpusNear(id(15), {0, 1, 2, 3}), ElementsAre(2, 3));
  EXPECT_THAT(server.cpusNear(id(15), {1, 3}), ElementsAre(3));
  EXPECT_THAT(server.cpusNear(id(15), {0, 1}), ElementsAre(0, 1));
}

TEST(Machine, BindsOnlyTheCallingThread) {
  const std::vector<int> before = allowedCpus();
  const Machine server = eightAndEight();
  std::thread([&] {
    server.bindThreadNear(id(11));
    EXPECT_EQ(allowedCpus(), server.cpusNear(id(11), before));
  }).join();
  EXPECT_EQ(Machine::discover().cpusNear("", before), allowedCpus());
}

TEST(PeerRules, FollowNcclsLevels) {
  // From the first GPU: itself, its switch, its NUMA node, and the other. No NVLink joins them.
  const std::map<std::string, int> allowed{{"LOC", 0}, {"NVL", 1}, {"PIX", 2}, {"PXB", 2}, {"PHB", 3},
                                           {"SYS", 4}, {"0", 0},   {"3", 3},   {"5", 4},   {"C2C", 4}};
  for (const auto& [level, count] : allowed) {
    const ScopedVariable variable("NCCL_P2P_LEVEL", level.c_str());
    PeerRules rules(eightAndEight(),
                    [](const std::string&, const std::string&) { return std::optional(false); });
    int index = 0;
    for (const int bus : {1, 2, 3, 5})
      EXPECT_EQ(rules.allow(id(1), id(bus)), index++ < count) << level << " " << bus;
  }
}

}  // namespace
}  // namespace epccl::topology
