// Runs over the transport that EPCCL_TRANSPORT names, from the first device to the last.

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <random>
#include <set>
#include <thread>

#include "plugin/harness.h"

namespace epccl {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr char kGuard = 0x7e;

// Both ends of one connection, and the memory registered on them.
class Channel {
 public:
  explicit Channel(Harness& net) : net_(net) {
    Harness::Handle handle{};
    void* listener = net.listen(net.devices() - 1, handle);
    until([&] {
      if (sender == nullptr) sender = net.connect(0, handle);
      if (receiver == nullptr) receiver = net.accept(listener);
      return sender != nullptr && receiver != nullptr;
    });
    net.closeListen(listener);
  }
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel() {
    for (const auto& [comm, memory] : registered_) net_.deregMr(comm, memory);
    net_.closeSend(sender);
    net_.closeRecv(receiver);
  }

  Harness::Buffer on(void* comm, std::vector<char>& data, int tag = 0) {
    void* memory = net_.regMr(comm, data.data(), data.size());
    EXPECT_NE(memory, nullptr);
    registered_.emplace_back(comm, memory);
    return {data.data(), data.size(), tag, memory};
  }

  void* send(const Harness::Buffer& buffer) {
    void* request = nullptr;
    until([&] { return (request = net_.isend(sender, buffer)) != nullptr; });
    return request;
  }

  void* sender = nullptr;
  void* receiver = nullptr;

 private:
  Harness& net_;
  std::vector<std::pair<void*, void*>> registered_;
};

// Posts every receive, then every send (within a group by falling tag), and only then tests any of them.
// Each buffer has `room` bytes; message i has sizes[i].
void exchange(Harness& net, const std::vector<size_t>& sizes, size_t room, size_t groupSize) {
  std::vector<char> source = pattern(sizes.size() * room, room);
  std::vector<char> target(source.size(), kGuard);
  std::vector<char> expected = target;
  Channel channel(net);
  const Harness::Buffer from = channel.on(channel.sender, source);
  const Harness::Buffer to = channel.on(channel.receiver, target);

  std::vector<int> sent(sizes.size(), -1);
  std::vector<int> received(sizes.size(), -1);
  std::vector<std::pair<void*, int*>> pending;
  for (size_t first = 0; first < sizes.size(); first += groupSize) {
    std::vector<Harness::Buffer> group;
    for (size_t i = first; i < first + groupSize; ++i) {
      group.push_back({&target[i * room], room, static_cast<int>(i - first) * 10, to.memory});
    }
    pending.emplace_back(net.irecv(channel.receiver, group), &received[first]);
    ASSERT_NE(pending.back().first, nullptr);
  }
  for (size_t first = 0; first < sizes.size(); first += groupSize) {
    for (size_t i = first + groupSize; i-- > first;) {
      const int tag = static_cast<int>(i - first) * 10;
      pending.emplace_back(channel.send({&source[i * room], sizes[i], tag, from.memory}), &sent[i]);
      std::memcpy(&expected[i * room], &source[i * room], sizes[i]);
    }
  }
  until([&] {
    std::erase_if(pending, [&](const auto& request) { return net.test(request.first, request.second); });
    return pending.empty();
  });
  EXPECT_EQ(sent, std::vector<int>(sizes.begin(), sizes.end()));
  EXPECT_EQ(received, sent);
  EXPECT_TRUE(target == expected);
}

std::vector<size_t> randomSizes(size_t count, size_t largest) {
  std::mt19937 random(static_cast<unsigned>(count));
  std::vector<size_t> sizes(count);
  for (size_t& size : sizes) size = (random() % (largest + 1)) >> (random() % 3 * 6);
  return sizes;
}

class Plugin : public testing::TestWithParam<int> {
 protected:
  Plugin() { net.init(); }
  size_t largestGroup() { return static_cast<size_t>(net.properties(0).maxRecvs); }

  Harness net{GetParam()};
};

TEST_P(Plugin, DescribesItsDevices) {
  EXPECT_STREQ(net.name(), "epccl");
  const bool verbs = std::string(std::getenv("EPCCL_TRANSPORT")) == "verbs";
  const size_t size = std::array{64, 104, 104, 112, 128}[GetParam() - 8];
  std::set<std::string> names;
  for (int device = 0; device < net.devices(); ++device) {
    const Harness::Properties p = net.properties(device);
    names.insert(p.name);
    EXPECT_EQ(p.pciPath, nullptr);
    EXPECT_EQ(p.ptrSupport, 1) << "neither loopback nor Soft-RoCE reaches a GPU";
    EXPECT_GT(p.speed, 0);
    EXPECT_EQ(p.maxRecvs, verbs ? 8 : 1);
    EXPECT_EQ(p.netDeviceType, 0);
    EXPECT_EQ(p.raw[size], Harness::kUntouched);
    if (GetParam() < 9) continue;
    EXPECT_EQ(p.at<int>(64), 1);
    EXPECT_EQ(p.at<int>(68), device);
    const size_t limits = GetParam() < 12 ? 88 : 104;
    EXPECT_THAT(p.at<size_t>(limits), AllOf(testing::Ge(1UL << 30U), testing::Le(1UL << 40U)));
    if (GetParam() < 11) continue;
    EXPECT_EQ(p.at<int>(limits + 16), 1);
    if (GetParam() < 12) continue;
    EXPECT_EQ(p.at<int>(limits + 20), -1) << "no rail and no plane";
  }
  EXPECT_EQ(names, (verbs ? std::set<std::string>{"rxe0", "rxe1"} : std::set<std::string>{"lo"}));
  EXPECT_THAT(errorFrom(ncclInvalidArgument, [&] { net.properties(net.devices()); }), HasSubstr("no device"));
}

TEST_P(Plugin, ReportsTrueSizesOfEmptyAndShortMessages) { exchange(net, {0, 1, 0, 4095, 4096, 7}, 4096, 1); }

TEST_P(Plugin, Keeps32RequestsInFlight) { exchange(net, randomSizes(32, 100000), 100000, 1); }

TEST_P(Plugin, MatchesTagsWithinGroupsOfEverySize) {
  for (size_t group = 1; group <= largestGroup(); group += group < 3 ? 1 : 5) {
    exchange(net, randomSizes(32 * group, 5000), 5000, group);
  }
}

TEST_P(Plugin, RefusesAGroupLargerThanAdvertised) {
  std::vector<char> data(8);
  Channel channel(net);
  const std::vector group(largestGroup() + 1, channel.on(channel.receiver, data));
  EXPECT_THAT(errorFrom(ncclInvalidArgument, [&] { net.irecv(channel.receiver, group); }),
              HasSubstr("buffers"));
}

TEST_P(Plugin, DeclinesA33rdReceiveAndOverwritesTheHint) {
  std::vector<char> data(8);
  Channel channel(net);
  const Harness::Buffer buffer = channel.on(channel.receiver, data);
  for (int i = 0; i < 32; ++i) ASSERT_NE(net.irecv(channel.receiver, {buffer}), nullptr);
  EXPECT_EQ(net.irecv(channel.receiver, {buffer}), nullptr);
}

TEST_P(Plugin, TakesEmptyMessagesWithAnyMemoryHandle) {
  std::vector<char> unrelated(8);
  Channel channel(net);
  void* receive = net.irecv(channel.receiver, {{nullptr, 0, 0, nullptr}});
  void* send = channel.send({nullptr, 0, 0, channel.on(channel.receiver, unrelated).memory});
  int size = -1;
  until([&] { return net.test(send); });
  until([&] { return net.test(receive, &size); });
  EXPECT_EQ(size, 0);
  EXPECT_EQ(net.iflush(channel.receiver, {{nullptr, 0, 0, nullptr}}), nullptr);
  EXPECT_EQ(net.iflush(channel.receiver, {channel.on(channel.receiver, unrelated)}), nullptr);
}

TEST_P(Plugin, FailsAnOversizedMessageWithoutOverrun) {
  std::vector<char> source(200, 1);
  std::vector<char> target(200, kGuard);
  Channel channel(net);
  Harness::Buffer small = channel.on(channel.receiver, target);
  small.bytes = 100;
  void* receive = net.irecv(channel.receiver, {small});
  const auto transfer = [&] {
    channel.send(channel.on(channel.sender, source));
    until([&] { return net.test(receive); });
  };
  EXPECT_THAT(errorFrom(ncclInvalidUsage, transfer), HasSubstr("200 bytes met a buffer of 100"));
  EXPECT_THAT(target, testing::Each(kGuard));
}

TEST_P(Plugin, RefusesGpuMemoryThatItCannotReach) {
  std::vector<char> data(8);
  Channel channel(net);
  EXPECT_THAT([&] { net.regMr(channel.sender, data.data(), data.size(), 2); },
              testing::ThrowsMessage<Error>(HasSubstr("cannot reach GPU memory")));
}

TEST_P(Plugin, ConnectsWithoutBlockingAndResumes) {
  Harness::Handle handle{};
  void* listener = net.listen(0, handle);
  for (int retry = 0; retry < 3; ++retry) ASSERT_EQ(net.accept(listener), nullptr);
  ASSERT_EQ(net.connect(0, handle), nullptr);
  const auto descriptors = entriesIn("/proc/self/fd");
  for (int retry = 0; retry < 3; ++retry) ASSERT_EQ(net.connect(0, handle), nullptr);
  EXPECT_EQ(entriesIn("/proc/self/fd"), descriptors);

  void* sender = nullptr;
  void* receiver = nullptr;
  until([&] {
    if (receiver == nullptr) receiver = net.accept(listener);
    if (sender == nullptr) sender = net.connect(0, handle);
    return sender != nullptr && receiver != nullptr;
  });
  net.closeListen(listener);
  net.closeSend(sender);
  net.closeRecv(receiver);
}

TEST_P(Plugin, RefusesAnotherNetworksHandle) {
  Harness::Handle handle{};
  EXPECT_THAT(errorFrom(ncclInvalidUsage, [&] { net.connect(0, handle); }), HasSubstr("NCCL_NET_PLUGIN"));
}

TEST_P(Plugin, ServesTwoCommunicatorsOnTheirOwnThreads) {
  std::thread other([&] {
    Harness second(GetParam());
    second.init();
    exchange(second, randomSizes(8, 50000), 50000, 1);
  });
  exchange(net, randomSizes(9, 50000), 50000, 1);
  other.join();
  exchange(net, {5}, 8, 1);
}

class PluginLife : public testing::TestWithParam<int> {};

TEST_P(PluginLife, LeavesNothingAfter20LoadCycles) {
  const auto cycle = [] {
    Harness net(GetParam());
    net.init();
    exchange(net, {100}, 100, 1);
    // A connection that NCCL gave up on.
    Harness::Handle handle{};
    void* listener = net.listen(0, handle);
    EXPECT_EQ(net.connect(0, handle), nullptr);
    net.closeListen(listener);
  };
  cycle();  // libibverbs stays loaded.
  const auto descriptors = entriesIn("/proc/self/fd");
  const auto threads = entriesIn("/proc/self/task");
  for (int i = 0; i < 20; ++i) {
    cycle();
    ASSERT_EQ(dlopen(pluginPath().c_str(), RTLD_NOW | RTLD_NOLOAD), nullptr) << "the plugin was not unloaded";
  }
  EXPECT_EQ(entriesIn("/proc/self/fd"), descriptors);
  until([&] { return entriesIn("/proc/self/task") <= threads; });  // A joined thread lingers for a moment.
}

TEST_P(PluginLife, FailsInitForABadSettingAndSurvivesFinalize) {
  const ScopedVariable bad("EPCCL_IB_TIMEOUT", "soon");
  Harness net(GetParam());
  EXPECT_THAT(errorFrom(ncclInvalidArgument, [&] { net.init(); }), HasSubstr("EPCCL_IB_TIMEOUT=\"soon\""));
}

TEST_P(PluginLife, DeclinesWhereLibfabricIsWanted) {
  const ScopedVariable transport("EPCCL_TRANSPORT", "ofi");
  Harness net(GetParam());
  EXPECT_THAT(errorFrom(ncclInvalidUsage, [&] { net.init(); }), HasSubstr("NCCL keeps the vendor's"));
}

// Connects both ways with a process at the other end of `wire`; returns the send and the receive comm.
std::pair<void*, void*> meet(Harness& net, int device, int wire) {
  Harness::Handle handle{};
  void* listener = net.listen(device, handle);
  if (write(wire, handle.data(), handle.size()) != 128 || read(wire, handle.data(), handle.size()) != 128) {
    throw std::runtime_error("the handles were not exchanged");
  }
  std::pair<void*, void*> comms{};
  until([&] {
    if (comms.first == nullptr) comms.first = net.connect(device, handle);
    if (comms.second == nullptr) comms.second = net.accept(listener);
    return comms.first != nullptr && comms.second != nullptr;
  });
  net.closeListen(listener);
  return comms;
}

TEST_P(PluginLife, ReportsAKilledPeerToSenderAndReceiver) {
  std::array<int, 2> wire{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, wire.data()), 0);
  const pid_t peer = fork();
  ASSERT_GE(peer, 0);
  close(wire[peer == 0 ? 0 : 1]);
  if (peer == 0) {
    [&]() noexcept {
      Harness net(GetParam());
      net.init();
      meet(net, net.devices() - 1, wire[1]);
      _exit(static_cast<int>(read(wire[1], wire.data(), 1)));  // Waits, but not longer than the test lives.
    }();
  }
  std::vector<char> data(4096);
  Harness net(GetParam());
  net.init();
  const auto comms = meet(net, 0, wire[0]);
  const Harness::Buffer buffer{data.data(), data.size(), 0, net.regMr(comms.first, data.data(), data.size())};
  void* receive = net.irecv(comms.second, {buffer});
  EXPECT_FALSE(net.test(receive));

  kill(peer, SIGKILL);
  waitpid(peer, nullptr, 0);
  close(wire[0]);
  const auto namesThePeer = HasSubstr("127.0.0.1");
  EXPECT_THAT(errorFrom(ncclRemoteError, [&] { until([&] { return net.test(receive); }); }), namesThePeer);
  const auto keepSending = [&] {
    if (void* send = net.isend(comms.first, buffer)) until([&] { return net.test(send); });
    return false;
  };
  EXPECT_THAT(errorFrom(ncclRemoteError, [&] { until(keepSending); }), namesThePeer);
  net.deregMr(comms.first, buffer.memory);
  net.closeSend(comms.first);
  net.closeRecv(comms.second);
}

using PluginOnVerbs = Plugin;

TEST_P(PluginOnVerbs, SurvivesFivePercentLoss) {
  const ScopedVariable quickResend("NCCL_IB_TIMEOUT", "12");
  const ScopedVariable pairs("NCCL_IB_QPS_PER_CONNECTION", GetParam() % 2 == 0 ? "1" : "3");
  const auto loss = GuestNetworkChange::netem("loss 5%");
  exchange(net, randomSizes(32, 100000), 100000, 2);
  EXPECT_TRUE(GuestNetworkChange::run("tc -s qdisc show dev roce0 | grep -q 'dropped [1-9]'"));
}

const auto kVersions = testing::Range(8, 13);
INSTANTIATE_TEST_SUITE_P(Abi, Plugin, kVersions, testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Abi, PluginLife, kVersions, testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Abi, PluginOnVerbs, kVersions, testing::PrintToStringParamName());

}  // namespace
}  // namespace epccl
