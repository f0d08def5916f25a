// Verbs.* needs the guest of tools/with-soft-roce.
#include "net/devices.h"

#include <arpa/inet.h>

#include "net/helpers.h"
#include "net/verbs/gid.h"

namespace epccl::net {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using verbs::Gid;
using enum Gid::Kind;

Gid gid(uint8_t index, const char* address, Gid::Kind kind = kRoceV2) {
  Gid made{.index = index, .kind = kind};
  EXPECT_EQ(inet_pton(AF_INET6, address, made.address.data()), 1);
  return made;
}

int chosen(const std::vector<Gid>& table) { return chooseGid(table, "nic").index; }

TEST(Gid, PrefersRoutableRoceV2AndThenIpv4) {
  std::vector table{gid(0, "fe80::1", kRoceV1),   gid(1, "fe80::1"), gid(2, "::ffff:10.0.0.1", kRoceV1),
                    gid(3, "::ffff:169.254.0.1"), gid(5, "fd00::1"), gid(7, "::ffff:10.0.0.1")};
  for (const int expected : {7, 5, 3, 1}) {
    EXPECT_EQ(chosen(table), expected);
    table.pop_back();
  }
  EXPECT_THAT(errorFrom(ncclSystemError, [] { chosen({}); }), HasSubstr("nic has no GID"));
}

TEST(Gid, FollowsNcclsRoceVersion) {
  const ScopedVariable version("NCCL_IB_ROCE_VERSION_NUM", "1");
  EXPECT_EQ(chosen({gid(2, "::ffff:10.0.0.1"), gid(3, "::ffff:10.0.0.1", kRoceV1)}), 3);
}

TEST(Gid, PrefersThisContainersAddressAndFollowsNcclsRangeAndFamily) {
  const std::vector table{gid(1, "::ffff:192.0.2.1"), gid(3, "::ffff:198.51.100.200"), gid(5, "2001:db8::1"),
                          gid(7, "2001:db8:1::1")};
  EXPECT_EQ(chosen({table[0], gid(9, "::ffff:127.0.0.1")}), 9);
  const ScopedVariable range("NCCL_IB_ADDR_RANGE", nullptr);
  for (const auto& [text, index] :
       {std::pair{"198.51.100.128/25", 3}, {"198.51.100.0/25", 1}, {"2001:db8:1::/48", 7}, {"nonsense", 1}}) {
    range.set(text);
    EXPECT_EQ(chosen(table), index) << text;
  }
  const ScopedVariable family("NCCL_IB_ADDR_FAMILY", "AF_INET6");
  EXPECT_EQ(chosen(table), 5);
  const ScopedVariable ours("EPCCL_IB_ADDR_RANGE", "10.0.0.0/33");
  EXPECT_THAT(errorFrom(ncclInvalidArgument, [&] { chosen(table); }),
              HasSubstr("EPCCL_IB_ADDR_RANGE=10.0.0.0/33"));
}

TEST(Gid, FollowsTheIndexOnRoceOnly) {
  const ScopedVariable index("NCCL_IB_GID_INDEX", "3");
  EXPECT_EQ(chosen({gid(1, "::ffff:10.0.0.1"), gid(3, "fe80::1")}), 3);
  EXPECT_EQ(chosen({gid(0, "fe80::1", kInfiniBand), gid(3, "fec0::1", kInfiniBand)}), 0);
  EXPECT_THAT(errorFrom(ncclInvalidArgument, [] { chosen({gid(1, "::ffff:10.0.0.1")}); }),
              AllOf(HasSubstr("NCCL_IB_GID_INDEX=3"), HasSubstr("1 (10.0.0.1, RoCE v2)")));
}

TEST(Devices, FallBackToTcpUnlessVerbsIsDemanded) {
  const ScopedVariable transport("EPCCL_TRANSPORT", "auto");
  for (const auto& [name, value] :
       {std::pair("NCCL_IB_DISABLE", "1"), std::pair("NCCL_IB_HCA", "=no_such_nic")}) {
    const ScopedVariable noPort(name, value);
    transport.set("auto");
    EXPECT_EQ(openDevices()[0]->info().transport, Transport::kTcp);
    transport.set("verbs");
    EXPECT_THAT(errorFrom(ncclSystemError, openDevices), HasSubstr("no RDMA port is usable"));
  }
}

std::vector<std::string> deviceNames(const char* list) {
  const ScopedVariable filter("NCCL_IB_HCA", list);
  std::vector<std::string> names;
  for (const auto& device : openDevices()) names.push_back(device->info().name);
  return names;
}

TEST(Verbs, ChoosesPortsAsNcclDoes) {
  EXPECT_THAT(deviceNames("rxe"), ElementsAre("rxe0", "rxe1"));
  EXPECT_THAT(deviceNames("^rxe0"), ElementsAre("rxe1"));
  EXPECT_THAT(deviceNames("=rxe0:1,rxe1:2"), ElementsAre("rxe0"));
  EXPECT_THAT(errorFrom(ncclSystemError, [] { deviceNames("=rxe"); }), HasSubstr("NCCL_IB_HCA==rxe"));
}

}  // namespace
}  // namespace epccl::net
