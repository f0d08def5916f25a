// Verbs.* needs the guest of tools/with-soft-roce.

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <functional>
#include <thread>

#include "net/verbs/connection_info.h"
#include "plugin/pair.h"

namespace epccl::plugin::verbs {
namespace {

using net::verbs::ConnectionInfo;
using testing::AllOf;
using testing::HasSubstr;

ConnectionInfo connectionInfoOf(const Connection& connection) {
  ConnectionInfo info{};
  std::memcpy(static_cast<void*>(&info), connection.describe().data(), sizeof info);
  return info;
}

// The error of a receive that is never answered.
std::string errorOfWaiting(Request* receive) {
  return errorFrom(ncclRemoteError, [&] { until([&] { return receive->test(); }); });
}

TEST(Verbs, TakesARoutableGidAndTheSendersClassOfService) {
  const ScopedVariable level("NCCL_IB_SL", "3");
  const ScopedVariable trafficClass("NCCL_IB_TC", "106");
  Pair pair;
  const ConnectionInfo receiver = connectionInfoOf(*pair.receiver);
  EXPECT_EQ(receiver.gid.toString(), "1 (10.77.0.2, RoCE v2)");
  EXPECT_EQ(receiver.serviceLevel, 3);
  EXPECT_EQ(receiver.trafficClass, 106);

  const auto classFor = [&](int wish) {
    return connectionInfoOf(*pair.from().makeSender(SocketAddress::loopback(), {.trafficClass = wish}))
        .trafficClass;
  };
  EXPECT_EQ(classFor(40), 106);
  trafficClass.set(nullptr);
  EXPECT_EQ(classFor(40), 40);
}

TEST(Verbs, UsesTheSmallerMtu) {
  const GuestNetworkChange small("ip link set roce1 mtu 1500", "ip link set roce1 mtu 9000");
  Pair pair;
  ASSERT_GT(connectionInfoOf(*pair.sender).mtu, connectionInfoOf(*pair.receiver).mtu);
  pair.expectDelivery(100000);
}

TEST(Verbs, CompletionNeverOvertakesDataOnManyQueuePairs) {
  const ScopedVariable pairs("NCCL_IB_QPS_PER_CONNECTION", "5");
  const ScopedVariable quickResend("NCCL_IB_TIMEOUT", "14");
  Pair pair;
  ASSERT_EQ(connectionInfoOf(*pair.receiver).qpCount, 5);
  const auto disorder = GuestNetworkChange::netem("delay 2ms reorder 90%");
  for (const size_t bytes : {1, 32769, 163840, 300001, 300002, 300003}) {
    Registered source(pair.from(), pattern(bytes, bytes));
    Registered target(pair.to(), std::vector<char>(bytes));
    Request* receive = pair.receive(target.buffer());
    Request* send = pair.send(source.buffer());
    until([&] { return receive->test(); });
    EXPECT_TRUE(target.data == source.data) << bytes;
    until([&] { return send->test(); });
  }
}

TEST(Verbs, FitsTheMostQueuePairsIntoTheDevicesCompletionQueue) {
  const ScopedVariable pairs("NCCL_IB_QPS_PER_CONNECTION", "128");
  Pair().expectDelivery(1 << 20);
}

TEST(Verbs, HoldsBackWhatItsSendQueueCannotTake) {
  const ScopedVariable quickResend("NCCL_IB_TIMEOUT", "16");
  Pair pair;
  // The last message is split, which makes one piece more than the queue has places.
  Registered source(pair.from(), pattern((8 << 20) + 1, 1));
  Registered target(pair.to(), std::vector<char>(source.data.size()));
  const std::vector group(kLargestGroup, target.buffer());
  std::vector<Request*> pending;
  for (size_t i = 0; i < kMostReceives; ++i) pending.push_back(pair.receiver->receive(group));
  {
    const auto stalled = GuestNetworkChange::netem("loss 100%");
    for (size_t i = 1; i < kMostSends; ++i)
      pending.push_back(pair.send({source.data.data(), 1, source.region.get()}));
    pending.push_back(pair.send(source.buffer()));
  }
  until([&] {
    std::erase_if(pending, std::mem_fn(&Request::test));
    return pending.empty();
  });
  EXPECT_TRUE(target.data == source.data);
}

TEST(Verbs, FlushesWithARead) {
  Pair pair({.flushes = true});
  Registered target(pair.to(), pattern(64, 1));
  for (size_t i = 0; i < 3 * kMostReceives; ++i) {
    Request* flush = pair.receiver->flush(target.buffer());
    ASSERT_NE(flush, nullptr);
    until([&] { return flush->test(); });
  }
  // The read really happens: with a wrong key it fails.
  Region forged = *target.region;
  forged.remoteKey ^= 0xffU;
  EXPECT_THAT(errorOfWaiting(pair.receiver->flush({target.data.data(), 1, &forged})), HasSubstr("rxe1"));
}

TEST(Verbs, SharesRegionsUntilTheirLastUserIsGone) {
  const std::shared_ptr<Device> device = openDevices()[0];
  std::vector<char> data(1 << 16);
  auto whole = device->registerMemory({data.data(), data.size() / 2});
  auto part = device->registerMemory({data.data() + 5000, 100});
  EXPECT_EQ(part, whole);
  EXPECT_NE(device->registerMemory({data.data(), data.size()}), whole);
  const std::weak_ptr watched = whole;
  whole.reset();
  EXPECT_FALSE(watched.expired());
  part.reset();
  EXPECT_TRUE(watched.expired());
}

TEST(Verbs, RefusesUnregisteredBuffersAndGoesOn) {
  Pair pair;
  Registered small(pair.from(), pattern(10, 1));
  const Buffer tooLong{small.data.data(), 1 << 20, small.region.get()};
  EXPECT_THAT(errorFrom(ncclInvalidArgument, [&] { pair.send(tooLong); }),
              HasSubstr("not in registered memory"));
  EXPECT_THAT(errorFrom(ncclInvalidArgument,
                        [&] {
                          pair.receive({small.data.data(), 10});
                        }),
              HasSubstr("not in registered memory"));
  pair.expectDelivery(10);
}

TEST(Verbs, ExplainsTheLockedMemoryLimit) {
  const auto registerAsUser = [] {
    constexpr uid_t kNobody = 65534;
    const std::shared_ptr<Device> device = openDevices()[0];
    const rlimit limit{8 << 20, 8 << 20};
    if (setrlimit(RLIMIT_MEMLOCK, &limit) != 0 || setuid(kNobody) != 0) _exit(1);
    const Memory memory{std::aligned_alloc(4096, 64 << 20), 64 << 20};
    fmt::print(stderr, "{}", errorFrom(ncclSystemError, [&] { device->registerMemory(memory); }));
    _exit(0);
  };
  EXPECT_EXIT(registerAsUser(), testing::ExitedWithCode(0), "rxe0.*67108864 bytes.*8388608 bytes.*ulimit -l");
}

TEST(Verbs, TellsBothEndsThatTheOtherUsesTcp) {
  const Devices rdma = openDevices();
  const ScopedVariable transport("EPCCL_TRANSPORT", "tcp");
  Acceptor acceptor(*openDevices()[0]);
  Connector connector(*rdma[0], acceptor.listenHandle());
  EXPECT_THAT(
      errorFrom(ncclInvalidUsage, [&] { until([&] { return connector.poll() || acceptor.poll(); }); }),
      HasSubstr("this end uses tcp on lo but 127.0.0.1 uses verbs"));
  EXPECT_THAT(errorFrom(ncclInvalidUsage, [&] { until([&] { return connector.poll() != nullptr; }); }),
              HasSubstr("this end uses verbs on rxe0 but 127.0.0.1 uses tcp"));
}

TEST(Verbs, FindsADeadPathWhileConnecting) {
  const ScopedVariable timeout("NCCL_IB_TIMEOUT", "12");
  const ScopedVariable retries("NCCL_IB_RETRY_CNT", "2");
  const auto dead = GuestNetworkChange::netem("loss 100%");
  EXPECT_THAT(
      errorFrom(ncclRemoteError, [] { Pair pair; }),
      AllOf(HasSubstr("rxe0, peer 127.0.0.1"), HasSubstr("10.77.0.2"), HasSubstr("EPCCL_IB_TIMEOUT")));
}

TEST(Verbs, KeepsItsOwnDeadlineWhenTheDeviceRetriesForEver) {
  const ScopedVariable timeout("EPCCL_TIMEOUT", "3");
  Pair pair;
  pair.receive({});
  pair.receive({});
  Request* first = pair.send({});
  until([&] { return first->test(); });
  const auto dead = GuestNetworkChange::netem("loss 100%");
  EXPECT_THAT(errorOfWaiting(pair.send({})), HasSubstr("nothing was acknowledged for 3 s"));
}

TEST(Verbs, AReceiverThatLeavesAsItsLastAcknowledgementIsLostFailsNobody) {
  Pair pair;
  Registered source(pair.from(), pattern(100, 1));
  Registered target(pair.to(), std::vector<char>(100));
  pair.receive({});
  Request* receive = pair.receive(target.buffer());
  pair.receive({});
  Request* first = pair.send({});
  until([&] { return first->test(); });
  const GuestNetworkChange oneWay("tc qdisc add dev roce1 root netem loss 100%",
                                  "tc qdisc del dev roce1 root");
  Request* send = pair.send(source.buffer());
  until([&] { return receive->test(); });
  EXPECT_EQ(target.data, source.data);
  ASSERT_FALSE(send->test());
  pair.receiver.reset();
  until([&] { return send->test(); });
  errorFrom(ncclRemoteError, [&] { pair.send({}); });
}

TEST(Verbs, ReportsAMovedGidAndReadsTheTableAnew) {
  Pair pair;
  Request* receive = pair.receive({});
  const GuestNetworkChange moved(
      "ip address del 10.77.0.2/24 dev roce1; ip address add 10.77.0.3/24 dev roce1",
      "ip address del 10.77.0.3/24 dev roce1; ip address add 10.77.0.2/24 dev roce1");
  EXPECT_THAT(errorOfWaiting(receive), AllOf(HasSubstr("rxe1"), HasSubstr("was removed or moved")));
  Acceptor acceptor(pair.to());
  pair.sender.reset();
  pair.receiver.reset();
  pair.connect(acceptor);
  EXPECT_THAT(connectionInfoOf(*pair.receiver).gid.toString(), HasSubstr("10.77.0.3"));
  pair.expectDelivery(100);
}

TEST(Verbs, ReportsAPortThatStaysDownToAnEndThatOnlyWaits) {
  const ScopedVariable timeout("NCCL_IB_TIMEOUT", "14");
  Pair pair;
  Request* receive = pair.receive({});
  const GuestNetworkChange down("ip link set roce1 down", "ip link set roce1 up");
  EXPECT_THAT(errorOfWaiting(receive), AllOf(HasSubstr("rxe1"), HasSubstr("the port went down")));
}

std::atomic<int> trappedCalls = 0;

// Turns the calling thread's system calls into counts, but for write(), which is Soft-RoCE's doorbell, and
// those that end a signal handler or a thread.
void trapSystemCalls() {
  std::vector<sock_filter> filter{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
  for (const uint32_t call :
       {SYS_write, SYS_rt_sigreturn, SYS_rt_sigprocmask, SYS_madvise, SYS_munmap, SYS_exit}) {
    filter.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1));
    filter.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
  }
  filter.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP));
  const sock_fprog program{static_cast<unsigned short>(filter.size()), filter.data()};
  std::signal(SIGSYS, [](int /*signal*/) { ++trappedCalls; });
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

TEST(Verbs, PostsAndTestsWithoutSystemCalls) {
  Pair pair;
  Registered source(pair.from(), pattern(10000, 1));
  Registered target(pair.to(), std::vector<char>(10000));
  std::thread([&] {
    trapSystemCalls();
    for (int i = 0; i < 100; ++i) {
      Request* receive = pair.receive(target.buffer());
      Request* send = nullptr;
      while (send == nullptr && !receive->test()) send = pair.sender->send(source.buffer());
      while (!send->test()) continue;
      while (!receive->test()) continue;
    }
    EXPECT_EQ(trappedCalls, 0);
    getppid();
    EXPECT_EQ(trappedCalls, 1) << "the trap does not work";
  }).join();
  EXPECT_EQ(target.data, source.data);
}

}  // namespace
}  // namespace epccl::plugin::verbs
