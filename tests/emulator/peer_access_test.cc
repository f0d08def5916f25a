// Machines that we lack: GPUs whose peer access is refused or broken, and NVLink between machines.
#include <gmock/gmock.h>

#include "support/step.h"
#include "support/world.h"

namespace epccl::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

// Four ranks, each on a GPU of its own.
class Machines : public EngineTest {
 protected:
  // Returns the log. Rows come from epcclMemAlloc, so peers read them in place if they can.
  static std::string runOn(std::map<std::string, std::string> environment, int nodes,
                           const char* namespaces = "") {
    environment["EPCCL_DEBUG"] = "info";
    testing::internal::CaptureStderr();
    run({.ranks = 4, .environment = environment, .nodes = namespaces}, [&](Rank& rank) {
      epcclCommInfo_t info = EPCCL_COMM_INFO_INITIALIZER;
      REQUIRE_OK(epcclCommGetInfo(rank.comm, &info));
      REQUIRE_EQ(info.nodes, nodes);
      const int ranksOfNode = rank.ranks / nodes;
      REQUIRE_EQ(info.node, rank.id / ranksOfNode);
      void* buffer = nullptr;
      REQUIRE_OK(epcclMemAlloc(rank.comm, &buffer, 4 << 20));
      rank.nodes.nodeOfRank = {0, 1 / ranksOfNode, 2 / ranksOfNode, 3 / ranksOfNode};
      Step(rank, randomRouting({4, 8, 2}, {*namespaces != 0 ? 80 : 10}), {},
           {.hidden = 4096, .rowsAt = buffer})
          .runAndCheck();
      REQUIRE_OK(epcclMemFree(rank.comm, buffer));
    });
    return testing::internal::GetCapturedStderr();
  }
};
EPCCL_SUITE_ON(Machines, Gpu, epcclDeviceCuda);

TEST_P(Machines, TheDefaultSmBudgetFollowsTheLinks) {
  const auto expect = [](int sms, std::map<std::string, std::string> environment) {
    run({.ranks = 2, .environment = std::move(environment)}, [=](Rank& rank) {
      const epcclUniqueId id = rank.newId();
      epcclComm_t comm = nullptr;
      epcclCommInfo_t info = EPCCL_COMM_INFO_INITIALIZER;
      rank.quietly([&] { REQUIRE_OK(epcclCommInitRank(&comm, rank.ranks, id, rank.id, nullptr, nullptr)); });
      REQUIRE_OK(epcclCommGetInfo(comm, &info));
      rank.quietly([&] { REQUIRE_OK(epcclCommDestroy(comm)); });
      REQUIRE_EQ(info.sms, sms);
    });
  };
  expect(12, {});
  expect(24, {{"EPCCL_TEST_EMULATED_LINK_ERROR", "4"}});  // no permission
}

auto throughHost(const std::string& why) {
  return AllOf(HasSubstr("workspace in host memory"), HasSubstr("will pass through host memory"),
               HasSubstr(why));
}

TEST_P(Machines, WithPeerAccessShareGpuMemoryAndSayNothing) {
  EXPECT_THAT(runOn({{"EPCCL_MNNVL_ENABLE", "1"}}, 1),
              AllOf(HasSubstr("of workspace, "), Not(HasSubstr("WARN"))));
}

TEST_P(Machines, WithoutPeerAccessShareHostMemory) {
  EXPECT_THAT(runOn({{"EPCCL_TEST_EMULATED_PEER_ACCESS", "0"}}, 1), throughHost("nvidia-smi topo"));
}

TEST_P(Machines, WhosePeerAccessLosesWritesShareHostMemory) {
  EXPECT_THAT(runOn({{"EPCCL_TEST_EMULATED_PEER_ACCESS", "2"}}, 1), throughHost("check PCIe ACS"));
}

TEST_P(Machines, KeepToNcclsLevel) {
  EXPECT_THAT(runOn({{"NCCL_P2P_LEVEL", "NVL"}}, 1), throughHost("NCCL_P2P_LEVEL=NVL forbids"));
  EXPECT_THAT(runOn({{"NCCL_P2P_LEVEL", "NVL"}, {"EPCCL_HOSTID", "a,a,b,b"}}, 2),
              Not(HasSubstr("workspace in host")));
}

TEST_P(Machines, ThatCannotShareHostMemoryEitherUseTheNetwork) {
  EXPECT_THAT(runOn({{"EPCCL_P2P_DISABLE", "1"}, {"EPCCL_TEST_EMULATED_REFUSALS", "1"}}, 4),
              AllOf(HasSubstr("will pass through the network"), HasSubstr("shared host memory")));
}

TEST_P(Machines, OfOneCliqueAreOneNode) {
  for (const int size : {4, 2}) {
    EXPECT_THAT(
        runOn({{"NCCL_MNNVL_ENABLE", "1"}, {"EPCCL_TEST_EMULATED_CLIQUE", std::to_string(size)}}, 4 / size),
        AllOf(HasSubstr("over multi-node NVLink"), Not(HasSubstr("WARN"))));
  }
}

TEST_P(Machines, WhoseDriverRefusesFabricHandlesDoWithout) {
  EXPECT_THAT(runOn({{"EPCCL_MNNVL_ENABLE", "1"},
                     {"EPCCL_TEST_EMULATED_CLIQUE", "4"},
                     {"EPCCL_TEST_EMULATED_REFUSALS", "1"}},
                    1),
              AllOf(HasSubstr("nvidia-imex-ctl"), Not(HasSubstr("over multi-node NVLink"))));
}

// Under tests/api/in_two_namespaces. Each clique has a rank in each.
using Racks = Machines;
EPCCL_SUITE_ON(Racks, Gpu, epcclDeviceCuda);

TEST_P(Racks, AreFoundWithNoSetting) {
  EXPECT_THAT(runOn({{"EPCCL_TEST_EMULATED_CLIQUE", "2"}}, 2, "0,1,1,0"),
              AllOf(HasSubstr("over multi-node NVLink"), Not(HasSubstr("WARN"))));
}

}  // namespace
}  // namespace epccl::test
