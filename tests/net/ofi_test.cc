// Libfabric.* runs under unruly_libfabric.cc.
#include "net/ends.h"
#include "net/gdr_self_test.h"
#include "net/ofi/messages.h"

namespace epccl::net {
namespace {

using testing::HasSubstr;

// A sysfs that shows one NIC.
struct Sysfs {
  explicit Sysfs(const std::string& driver) {
    const std::string nic =
        root + (driver == "cxi" ? "/class/cxi/cxi0" : "/class/infiniband/rdmap0") + "/device";
    std::filesystem::create_directories(nic);
    std::filesystem::create_symlink("../../bus/pci/drivers/" + driver, nic + "/driver");
  }
  ~Sysfs() { std::filesystem::remove_all(root); }

  std::string root = fmt::format("{}sysfs-{}", testing::TempDir(), getpid());
};

TEST(Libfabric, IsChosenWhereTheKernelShowsItsNicAndOtherwiseMissedAloud) {
  const ScopedVariable transport("EPCCL_TRANSPORT", "auto");
  const ScopedVariable asOnAws("NCCL_IB_DISABLE", "1");
  for (const std::string driver : {"efa", "cxi", "mlx5_core"}) {
    SCOPED_TRACE(driver);
    const Sysfs sysfs(driver);
    const bool isOffered = driver == std::getenv("EPCCL_TEST_PROVIDER");
    EXPECT_EQ(wantsLibfabric(sysfs.root), driver != "mlx5_core");
    EXPECT_EQ(openDevicesOf(sysfs.root)[0]->info().transport, isOffered ? Transport::kOfi : Transport::kTcp);
    EXPECT_EQ(testing::Value(unusedRdmaWarning(sysfs.root), HasSubstr("libfabric has no " + driver)),
              !isOffered && driver != "mlx5_core");
  }
}

TEST(Libfabric, TakesGpuMemoryByDmaBufOrAddressWhereItOffersTo) {
  const std::shared_ptr<Device> device = openDevices().front();
  const bool isOffered = std::string_view(std::getenv("EPCCL_TEST_PROVIDER")) != "tcp";
  ASSERT_EQ(device->info().gpuByDmaBuf, isOffered);
  std::vector<char> memory(kSelfTestBytes);
  for (const int dmaBuf : {STDERR_FILENO, INT32_MAX, -1}) {
    const auto selfTest = [&] {
      gdrSelfTest(*device, {memory.data(), memory.size(), true, dmaBuf, 4096}, std::memcpy);
    };
    if (isOffered) {
      selfTest();
    } else {
      EXPECT_THAT(errorFrom(ncclSystemError, selfTest), HasSubstr("cannot reach GPU memory"));
    }
  }
}

// Rank 1 goes on writing, as it has yet to hear.
TEST(Libfabric, AnEvictedPeerCannotWriteWhileTheOthersCan) {
  constexpr size_t kTarget = 1 << 20;
  Ends ends(Topology({0, 1, 2}), 2 * kTarget);
  std::array<int, 3> landed{};
  ends[0].land = [&](int peer, uint32_t) { ++landed.at(peer); };
  std::ranges::fill(ends[1].memory, 'x');
  ends[0].endpoint->close(1, "evicted");
  std::ranges::fill(ends[0].memory, 0);
  ASSERT_TRUE(ends[1].endpoint->put(0, {0, kTarget, kTarget}) && ends[2].endpoint->put(0, {0, kTarget, 100}));
  ends.runUntil([&] { return ends[1].closed.contains(0) && landed[2] == 1; });
  EXPECT_EQ(ends[1].closed[0], "evicted");
  EXPECT_EQ(landed[1], 0);
  EXPECT_EQ(std::ranges::count(ends[0].memory, 'x'), 0);
}

TEST(Reassembly, TakesFragmentsInAnyOrderAndRefusesMalformedOnes) {
  constexpr uint32_t kEach = ofi::Fragment::kMostBytes;
  const std::vector<char> sent = pattern(2 * kEach + 5, 1);
  const std::string_view message(sent.data(), sent.size());
  ofi::Reassembly reassembly;
  const auto take = [&](uint32_t number, uint32_t offset, size_t bytes,
                        uint32_t whole = 2 * ofi::Fragment::kMostBytes + 5) {
    return reassembly.take({.message = number, .offset = offset, .messageBytes = whole},
                           message.substr(offset, bytes));
  };
  EXPECT_FALSE(take(7, 2 * kEach, 5) || take(8, 0, kEach) || take(7, 0, kEach));
  EXPECT_TRUE(take(7, kEach, kEach) == message);
  errorFrom(ncclRemoteError, [&] { take(8, 0, kEach); });
  errorFrom(ncclRemoteError, [&] { take(8, kEach, kEach, 3 * kEach); });
  errorFrom(ncclRemoteError, [&] { take(9, 1, kEach); });
  errorFrom(ncclRemoteError, [&] { take(9, 0, 5); });
  errorFrom(ncclRemoteError, [&] { take(9, 2 * kEach, 0, 2 * kEach); });
  errorFrom(ncclRemoteError, [&] { take(9, 0, kEach, kLargestControlMessage + 1); });
}

}  // namespace
}  // namespace epccl::net
