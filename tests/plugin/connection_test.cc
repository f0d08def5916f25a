// Connection.* runs over whichever transport EPCCL_TRANSPORT names.

#include <cstring>

#include <random>

#include "plugin/pair.h"
#include "plugin/tcp/connection.h"

namespace {
thread_local size_t allocations = 0;
}

void* operator new(size_t bytes, const std::nothrow_t& /*unused*/) noexcept {
  ++allocations;
  return std::malloc(bytes);
}
void* operator new(size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }

namespace epccl::plugin {
namespace {

using testing::AllOf;
using testing::HasSubstr;

Deadline soon() { return Deadline::after(30); }

TEST(Connection, DeliversSizesAroundEveryBoundary) {
  Pair pair;
  for (const size_t edge : {1, 64, 256, 4096, 8192, 32768, 1 << 18}) {
    for (const size_t bytes : {edge - 1, edge, edge + 1}) pair.expectDelivery(bytes);
  }
}

TEST(Connection, DeliversAMessageLargerThanSocketBuffersAndSoftRocesLimit) {
  Pair().expectDelivery((8 << 20) + 4097);
}

TEST(Connection, KeepsOrderThroughManyTurnsOfItsQueuesWithoutAllocating) {
  constexpr size_t kMessages = 1500;
  constexpr size_t kRoom = 12000;
  const ScopedVariable pairs("EPCCL_IB_QPS_PER_CONNECTION", "2");
  Pair pair;
  Registered source(pair.from(), pattern(kRoom + kMessages, 1));
  Registered target(pair.to(), std::vector<char>(kRoom * kMostReceives));
  std::mt19937 random(1);
  std::vector<size_t> sizes(kMessages);
  for (size_t& size : sizes) size = random() % kRoom >> (random() % 4 * 3);
  std::vector<Request*> sends(kMessages);
  std::vector<Request*> receives(kMessages);
  const auto place = [&](size_t message) { return &target.data[message % kMostReceives * kRoom]; };

  size_t sent = 0, sendsDone = 0, posted = 0, received = 0, wrong = 0;
  const size_t allocationsBefore = allocations;
  ASSERT_GT(allocationsBefore, 0U);
  until([&] {
    for (size_t burst = random() % 40; burst > 0 && posted < kMessages; --burst) {
      if ((receives[posted] = pair.receive({place(posted), kRoom, target.region.get()})) != nullptr) ++posted;
    }
    for (size_t burst = random() % 40; burst > 0 && sent < kMessages; --burst) {
      if ((sends[sent] = pair.sender->send({&source.data[sent], sizes[sent], source.region.get()})) !=
          nullptr)
        ++sent;
    }
    while (sendsDone < sent && sends[sendsDone]->test()) ++sendsDone;
    for (; received < posted && receives[received]->test(); ++received) {
      const bool right = receives[received]->sizes[0] == sizes[received] &&
                         std::memcmp(place(received), &source.data[received], sizes[received]) == 0;
      if (!right) ++wrong;
    }
    return received == kMessages && sendsDone == kMessages;
  });
  EXPECT_EQ(allocations, allocationsBefore);
  EXPECT_EQ(wrong, 0U);
}

TEST(Connection, DeliversWhatWasSentBeforeTheSenderClosed) {
  Pair pair;
  Registered source(pair.from(), pattern(100, 1));
  Registered target(pair.to(), std::vector<char>(100));
  Request* answered = pair.receive(target.buffer());
  Request* unanswered = pair.receive(target.buffer());
  Request* send = pair.send(source.buffer());
  until([&] { return send->test(); });
  pair.sender.reset();
  errorFrom(ncclRemoteError, [&] { until([&] { return unanswered->test(); }); });
  EXPECT_TRUE(answered->test());
  EXPECT_EQ(target.data, source.data);
  errorFrom(ncclInvalidUsage, [&] { answered->test(); });
  errorFrom(ncclRemoteError, [&] { pair.receive(target.buffer()); });
}

TEST(Connection, AdmitsRealPeersPastSilentAndMalformedCallers) {
  const Devices devices = openDevices();
  Acceptor acceptor(*devices.back());
  const Socket silent = Socket::connect(acceptor.listenHandle().address, soon());
  const Socket silentAfterToken = dial(acceptor.listenHandle(), soon());
  const Socket malformed = dial(acceptor.listenHandle(), soon());
  const std::vector<char> junk(sizeof(Hello), -1);
  malformed.sendAll(junk.data(), junk.size(), soon());
  dial(acceptor.listenHandle(), soon());  // Hangs up at once.

  for (int peer = 0; peer < 2; ++peer) {
    Pair pair(acceptor);
    Request* receive = pair.receive({});
    pair.send({});
    until([&] { return receive->test(); });
  }
  char byte = 0;
  EXPECT_THAT(errorFrom(ncclRemoteError, [&] { malformed.receiveAll(&byte, 1, soon()); }),
              HasSubstr("closed"));
}

TEST(Connection, TellsBothEndsOfAnotherVersionOrTransport) {
  const Devices devices = openDevices();
  const Transport ours = devices[0]->info().transport;
  const Transport other = ours == Transport::kTcp ? Transport::kVerbs : Transport::kTcp;
  for (auto [hello, complaint] : {std::pair(Hello{.transport = other}, "EPCCL_TRANSPORT"),
                                  std::pair(Hello{.version = 99, .transport = ours}, "another version")}) {
    Acceptor acceptor(*devices[0]);
    const Socket caller = dial(acceptor.listenHandle(), soon());
    caller.sendAll(&hello, sizeof hello, soon());
    EXPECT_THAT(errorFrom(ncclInvalidUsage, [&] { until([&] { return acceptor.poll() != nullptr; }); }),
                HasSubstr(complaint));
    caller.receiveAll(&hello, sizeof hello, soon());
    EXPECT_THAT(hello.refusal.data(), HasSubstr(complaint));
  }
}

TEST(Connection, GivesUpConnectingAfterTheTimeOut) {
  const ScopedVariable timeout("EPCCL_TIMEOUT", "0.05");
  const Devices devices = openDevices();
  Acceptor lonely(*devices[0]);
  EXPECT_THAT(errorFrom(ncclRemoteError, [&] { until([&] { return lonely.poll() != nullptr; }); }),
              HasSubstr("timed out after 0.05 s"));
  Connector ignored(*devices[0], lonely.listenHandle());
  EXPECT_THAT(errorFrom(ncclRemoteError, [&] { until([&] { return ignored.poll() != nullptr; }); }),
              HasSubstr("timed out after 0.05 s while connecting to 127.0.0.1"));
}

TEST(Connection, WaitsForALateRankWithoutEndUnlessTheTimeOutIsSet) {
  const ScopedVariable timeout("EPCCL_TIMEOUT", nullptr);
  EXPECT_GT(patienceSeconds(), 1e9);
  timeout.set("600");
  EXPECT_EQ(patienceSeconds(), 600);
}

// A receiver whose peer is a bare socket.
class Tcp : public testing::Test {
 protected:
  void SetUp() override {
    Acceptor acceptor(*device_);
    peer_ = dial(acceptor.listenHandle(), soon());
    const Hello hello{.transport = Transport::kTcp};
    write(&hello, sizeof hello);
    write("R", 1);
    until([&] { return (receiver_ = acceptor.poll()) != nullptr; });
    const Buffer buffer{target_.data(), target_.size(), nullptr, 5};
    request_ = receiver_->receive({&buffer, 1});
  }

  void write(const void* data, size_t bytes) { peer_.sendAll(data, bytes, soon()); }
  std::string errorAfter(const tcp::Header& header, ncclResult_t code) {
    write(&header, sizeof header);
    return errorFrom(code, [&] { until([&] { return request_->test(); }); });
  }

  std::shared_ptr<Device> device_ = openDevices()[0];
  Socket peer_;
  std::vector<char> target_ = std::vector<char>(30);
  std::unique_ptr<Receiver> receiver_;
  Request* request_ = nullptr;
};

TEST_F(Tcp, ReadsAMessageThatArrivesByteByByte) {
  const std::vector<char> payload = pattern(target_.size(), 1);
  const tcp::Header header{payload.size(), 5, 0};
  std::string wire(reinterpret_cast<const char*>(&header), sizeof header);
  wire.append(payload.begin(), payload.end());
  for (const char byte : wire) {
    ASSERT_FALSE(request_->test());
    write(&byte, 1);
  }
  until([&] { return request_->test(); });
  EXPECT_EQ(target_, payload);
}

TEST_F(Tcp, RefusesAnAbsurdLength) {
  EXPECT_THAT(errorAfter({~0UL, 5, 0}, ncclRemoteError), HasSubstr("malformed"));
}
TEST_F(Tcp, RefusesAWrongSequence) {
  EXPECT_THAT(errorAfter({1, 5, 1}, ncclRemoteError), HasSubstr("malformed"));
}
TEST_F(Tcp, RefusesAWrongTag) {
  EXPECT_THAT(errorAfter({1, 6, 0}, ncclInvalidUsage), AllOf(HasSubstr("tag 6"), HasSubstr("tag 5")));
}

}  // namespace
}  // namespace epccl::plugin
