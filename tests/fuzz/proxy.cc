// What the proxy of another node sends over TCP.
#include "fuzz/loopback.h"
#include "health/remote_liveness.h"
#include "net/tcp/rma_endpoint.h"
#include "proxy/progress.h"

namespace epccl::fuzz {
namespace {

void readControl(std::string_view bytes) {
  const proxy::ControlMessage message = proxy::parseControl(bytes);
  std::string again;
  proxy::writeControl(message, again);
  EXPECT(again == bytes);
  if (const uint64_t words = message.start.boxes * message.start.boxWords(); words != 0) {
    EXPECT(toBytes(message.boxWord(words - 1)) == bytes.substr(bytes.size() - 4));
  }
}

Seeds controlSeeds() {
  const std::string boxes(2 * (kHeaderFields + 3) * sizeof(uint32_t), 1);
  Seeds seeds(2);
  proxy::writeControl({proxy::ControlMessage::kStart, 7, 0, {{NetPath::kRelay, 0, 256, 4}, 5, 2, 3}, boxes},
                      seeds[0]);
  proxy::writeControl({proxy::ControlMessage::kCredit, 7, 3}, seeds[1]);
  return seeds;
}

// A proxy's hello and frames, which may write nothing before the target.
constexpr uint64_t kTargetOffset = 4096;
void hearProxy(std::string_view bytes) {
  struct Listening final : net::RmaEndpoint::Handler {
    void onPut(int /*peer*/, uint32_t /*tag*/) override {}
    void onControl(int /*peer*/, std::string_view message) override { proxy::parseControl(message); }
    void onClosed(int /*peer*/, const std::optional<std::string>& closeMessage,
                  const std::string& /*reason*/) override {
      saidWhy = closeMessage.has_value();
    }
    std::optional<bool> saidWhy;
  } handler;
  std::string memory(2 * kTargetOffset, '\0');
  const auto endpoint = device()->makeRmaEndpoint({1, 2, {0}, {memory.data(), memory.size()}, kTargetOffset});
  const Socket peer = havingSaid(dial(endpoint->listenHandle(), soon()), bytes);
  endpoint->connect({}, [deadline = soon()](const std::string& /*doing*/) { EXPECT(!deadline.expired()); });
  until([&] {
    endpoint->progress(handler);
    return handler.saidWhy.has_value();
  });
  EXPECT(memory.find_first_not_of('\0') >= kTargetOffset);
  if (!*handler.saidWhy) fail(ncclRemoteError, "cut off");
}

Seeds proxySeeds() {
  using net::tcp::Frame;
  const auto framed = [](Frame::Kind kind, const std::string& body) {
    return toBytes(Frame{kind, static_cast<uint32_t>(body.size()), kTargetOffset}) + body;
  };
  const std::string hello = toBytes(std::array<uint32_t, 2>{0, 1}) + toBytes(kTargetOffset) +
                            toBytes(2 * kTargetOffset) + toBytes(net::Details{}) + "R";
  return {hello + framed(Frame::kPut, "rows") + framed(Frame::kTag, "") +
          framed(Frame::kControl, controlSeeds()[1]) + framed(Frame::kClose, "bye")};
}

// Control messages and the tags of puts, each after a byte for its sender and one for its length, to rank 0
// of nodes of two, two and one. They may write only the proxy's own signals.
constexpr uint32_t kNextStep = UINT32_MAX;
void deliverControl(std::string_view bytes) {
  static const Topology topology({0, 0, 1, 1, 2});
  static const std::unique_ptr<net::RmaEndpoint> unused = device()->makeRmaEndpoint({0, 5});
  ProxyMap layout{WorkspaceMap::make({.ranks = 5, .topology = &topology})};
  layout.map.countsStride = 4;  // few signals, so that an input is quick
  layout.map.bankSignals = 16;
  std::vector<std::byte> signals(layout.bytes());
  proxy::ProxyProgress progress(0, topology, layout.map, signals.data(), kNextStep, *unused);
  const std::vector<std::byte> before = signals;
  while (!bytes.empty()) {
    const auto [sender, length] = bootstrap::take<std::array<uint8_t, 2>>(bytes);
    std::string_view message = bootstrap::takeBytes(bytes, length);
    length == sizeof(uint32_t) ? progress.deliverRun(2 + sender % 3, bootstrap::take<uint32_t>(message))
                               : progress.deliver(2 + sender % 3, proxy::parseControl(message));
    const auto isUntouched = [&](size_t from, size_t to) {
      return std::memcmp(&signals[from], &before[from], to - from) == 0;
    };
    EXPECT(isUntouched(0, layout.call(0, 0)) && isUntouched(layout.evict(0), layout.bytes()));
    for (uint32_t bank = 0; bank < kBanks; ++bank)
      EXPECT(isUntouched(layout.call(bank, 0), layout.arrived(bank, 0)));
  }
}

Seeds deliverySeeds() {
  const auto from = [](char sender, const proxy::ControlMessage& message) {
    std::string bytes;
    proxy::writeControl(message, bytes);
    return std::string{sender, static_cast<char>(bytes.size())} + bytes;
  };
  const auto run = [](char sender, uint32_t tag) { return std::string{sender, sizeof tag} + toBytes(tag); };
  const std::string box((kHeaderFields + 3) * sizeof(uint32_t), 1);
  return {
      from(1, {proxy::ControlMessage::kStart, kNextStep, 0, {{NetPath::kDirect, 0, 256, 4}, 9, 1, 3}, box}) +
          run(1, proxy::RunTag::of(kNextStep, 3, 1)) + run(1, proxy::RunTag::of(kNextStep, 0, 3)),
      from(0, {proxy::ControlMessage::kStart,
               kNextStep + 1,
               0,
               {{NetPath::kRelay, 1, 256, 4}, 2, 2, 3},
               box + box}) +
          run(0, proxy::RunTag::of(kNextStep + 1, 0, 2))};
}

void parseDisconnectReason(std::string_view bytes) {
  const auto parsed = health::RemoteLiveness::parseDisconnectReason(1, bytes);
  if (!parsed) fail(ncclRemoteError, "none");
  EXPECT(parsed->state > health::PeerState::kPresent && parsed->state < health::PeerState::kDied);
  EXPECT(bytes.ends_with(parsed->reason));
}

constexpr std::array kProxyParsers{
    Parser{"control messages", readControl, controlSeeds}, Parser{"frames", hearProxy, proxySeeds},
    Parser{"deliveries", deliverControl, deliverySeeds},
    Parser{"disconnects", parseDisconnectReason, [] {
             return Seeds{toBytes(std::array<uint16_t, 8>{7, 0, 0, 0, 1, 0, 0, 2}) + "why"};
           }}};

}  // namespace

const Target kProxy{"proxy", kProxyParsers};

}  // namespace epccl::fuzz
