// What the proxy of another node sends over TCP.
#include "fuzz/loopback.h"
#include "health/remote_liveness.h"
#include "net/tcp/rma_endpoint.h"
#include "proxy/progress.h"

namespace epccl::fuzz {
namespace {

void readNote(std::string_view bytes) {
  const proxy::Note note = proxy::parseNote(bytes);
  std::string again;
  proxy::writeNote(note, again);
  EXPECT(again == bytes);
  if (const uint64_t words = note.opening.boxes * note.opening.boxWords(); words != 0) {
    EXPECT(toBytes(note.boxWord(words - 1)) == bytes.substr(bytes.size() - 4));
  }
}

Seeds noteSeeds() {
  const std::string boxes(2 * (kHeaderFields + 3) * sizeof(uint32_t), 1);
  Seeds seeds(2);
  proxy::writeNote({proxy::Note::kOpen, 7, 0, {{NetPath::kRelay, 0, 256, 4}, 5, 2, 3}, boxes}, seeds[0]);
  proxy::writeNote({proxy::Note::kCredit, 7, 3}, seeds[1]);
  return seeds;
}

// A proxy's hello and frames, which may write nothing before the window.
constexpr uint64_t kWindowOffset = 4096;
void hearProxy(std::string_view bytes) {
  struct Listening final : net::RmaEndpoint::Handler {
    void onNote(int /*peer*/, std::string_view note) override { proxy::parseNote(note); }
    void onClosed(int /*peer*/, const std::optional<std::string>& words,
                  const std::string& /*reason*/) override {
      saidFarewell = words.has_value();
    }
    std::optional<bool> saidFarewell;
  } handler;
  std::string memory(2 * kWindowOffset, '\0');
  const auto mesh = device().makeRmaEndpoint({1, 2, {0}, {memory.data(), memory.size()}, kWindowOffset});
  const Socket peer = havingSaid(dial(mesh->invitation(), soon()), bytes);
  mesh->connect({}, [deadline = soon()](const std::string& /*doing*/) { EXPECT(!deadline.expired()); });
  until([&] {
    mesh->progress(handler);
    return handler.saidFarewell.has_value();
  });
  EXPECT(memory.find_first_not_of('\0') >= kWindowOffset);
  if (!*handler.saidFarewell) fail(ncclRemoteError, "cut off");
}

Seeds proxySeeds() {
  using net::tcp::Frame;
  const auto framed = [](Frame::Kind kind, const std::string& body) {
    return toBytes(Frame{kind, static_cast<uint32_t>(body.size()), kWindowOffset}) + body;
  };
  const std::string hello = toBytes(std::array<uint32_t, 2>{0, 1}) + toBytes(kWindowOffset) +
                            toBytes(2 * kWindowOffset) + toBytes(net::Details{}) + "R";
  return {hello + framed(Frame::kPut, "rows") + framed(Frame::kNote, noteSeeds()[1]) +
          framed(Frame::kLastWords, "bye")};
}

// Notes, each after a byte for its sender and one for its length, to rank 0 of nodes of two, two and one.
// They may write only the proxy's own signals.
constexpr uint32_t kNextStep = UINT32_MAX;
void deliverNotes(std::string_view bytes) {
  static const Topology topology({0, 0, 1, 1, 2});
  static const std::unique_ptr<net::RmaEndpoint> unused = device().makeRmaEndpoint({0, 5});
  ProxyMap port{WorkspaceMap::make({.ranks = 5, .topology = &topology})};
  port.map.countsStride = 4;  // few signals, so that an input is quick
  port.map.bankSignals = 16;
  std::vector<std::byte> signals(port.bytes());
  proxy::ProxyProgress carrier(0, topology, port.map, signals.data(), kNextStep, *unused);
  const std::vector<std::byte> before = signals;
  while (!bytes.empty()) {
    const auto [sender, length] = comm::take<std::array<uint8_t, 2>>(bytes);
    carrier.deliver(2 + sender % 3, proxy::parseNote(comm::takeBytes(bytes, length)));
    const auto isUntouched = [&](size_t from, size_t to) {
      return std::memcmp(&signals[from], &before[from], to - from) == 0;
    };
    EXPECT(isUntouched(0, port.call(0, 0)) && isUntouched(port.evict(0), port.bytes()));
    for (uint32_t bank = 0; bank < kBanks; ++bank)
      EXPECT(isUntouched(port.call(bank, 0), port.arrived(bank, 0)));
  }
}

Seeds deliverySeeds() {
  const auto from = [](char sender, const proxy::Note& note) {
    std::string bytes;
    proxy::writeNote(note, bytes);
    return std::string{sender, static_cast<char>(bytes.size())} + bytes;
  };
  const std::string box((kHeaderFields + 3) * sizeof(uint32_t), 1);
  return {
      from(1, {proxy::Note::kOpen, kNextStep, 0, {{NetPath::kDirect, 0, 256, 4}, 9, 1, 3}, box}) +
          from(1, {proxy::Note::kArrived, kNextStep, 4}),
      from(0, {proxy::Note::kOpen, kNextStep + 1, 0, {{NetPath::kRelay, 1, 256, 4}, 2, 2, 3}, box + box}) +
          from(0, {proxy::Note::kArrived, kNextStep + 1, 2})};
}

void readFarewell(std::string_view bytes) {
  const auto farewell = comm::RemoteLiveness::readFarewell(1, bytes);
  if (!farewell) fail(ncclRemoteError, "none");
  EXPECT(farewell->presence > comm::PeerState::kPresent && farewell->presence < comm::PeerState::kDied);
  EXPECT(bytes.ends_with(farewell->reason));
}

constexpr std::array kProxyParsers{
    Parser{"notes", readNote, noteSeeds}, Parser{"frames", hearProxy, proxySeeds},
    Parser{"deliveries", deliverNotes, deliverySeeds},
    Parser{"farewells", readFarewell, [] {
             return Seeds{toBytes(std::array<uint16_t, 8>{7, 0, 0, 0, 1, 0, 0, 2}) + "why"};
           }}};

}  // namespace

const Target kProxy{"proxy", kProxyParsers};

}  // namespace epccl::fuzz
