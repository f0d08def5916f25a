#include "topology/machine.h"

#include <thread>

#include "base/helpers.h"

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

}  // namespace
}  // namespace epccl::topology
