// Ids and handles are only read, never dialled. The other bytes go to listeners made here, on loopback.
#include <thread>

#include "bootstrap/client.h"
#include "bootstrap/root.h"
#include "bootstrap/unique_id.h"
#include "fuzz/loopback.h"
#include "plugin/handle.h"
#include "plugin/interface/handshake.h"
#include "plugin/tcp/connection.h"
#include "plugin/tcp/device.h"

namespace epccl::fuzz {
namespace {

using bootstrap::FrameKind;

// Whether the other end has hung up; what it says is skipped.
bool hasLeft(const Socket& socket) {
  std::array<char, 4096> skipped;
  try {
    while (socket.receiveSome(skipped.data(), skipped.size()) != 0) continue;
  } catch (const Error&) {
    return true;
  }
  return false;
}

Listener& listener() {
  static Listener made(SocketAddress::loopback());
  return made;
}

void readId(std::string_view bytes) {
  const SocketAddress address = bootstrap::listenHandleOf(padded<epcclUniqueId>(bytes)).address;
  EXPECT(address.valid() && !address.toString().empty());
}

Seeds idSeeds() {
  const epcclUniqueId id = bootstrap::makeUniqueId(SocketAddress::loopback());
  bootstrap::retireUniqueId(bootstrap::listenHandleOf(id));
  return {toBytes(id)};
}

void readHandle(std::string_view bytes) {
  const auto handle = padded<std::array<char, plugin::abi::kHandleBytes>>(bytes);
  const SocketAddress address = plugin::readHandle(handle.data()).listenHandle.address;
  EXPECT(address.valid() && !address.toString().empty());
}

std::string frame(FrameKind kind, const std::string& body) {
  return toBytes(kind) + toBytes(static_cast<uint32_t>(body.size())) + body;
}

// What up to three ranks say to a bootstrap root, which must let go of each once it has fallen silent.
constexpr std::string_view kNextRank = "NEXT";
void serveRanks(std::string_view bytes) {
  const bootstrap::BootstrapRoot root(SocketAddress::loopback());
  std::vector<Socket> ranks;
  while (ranks.size() < 3 && !bytes.empty()) {
    const size_t end = std::min(bytes.find(kNextRank), bytes.size());
    ranks.push_back(speaking(dial(root.listenHandle(), soon()), bytes.substr(0, end)));
    bytes.remove_prefix(std::min(end + kNextRank.size(), bytes.size()));
  }
  for (const Socket& rank : ranks) {
    shutdown(rank.fd(), SHUT_WR);
    until([&] { return root.ended() || hasLeft(rank); });
  }
}

Seeds rankSeeds() {
  const auto join = [](int rank, int ranks) {
    return frame(FrameKind::kJoin,
                 toBytes(bootstrap::Join{.rank = rank, .ranks = ranks, .timeoutSeconds = 5}));
  };
  const std::string part = frame(FrameKind::kPart, "part");
  const std::string next(kNextRank);
  return {join(0, 1) + part + part, join(0, 2) + part + next + join(1, 2) + part,
          join(0, 2) + frame(FrameKind::kRejection, toBytes(0.0) + "null") + next + join(1, 2) + part,
          join(1, 3) + part + frame(FrameKind::kGiveUp, "late") + next + join(0, 3) +
              frame(FrameKind::kQuit, "bad")};
}

// What a bootstrap root says to a rank.
void hearRoot(std::string_view bytes) {
  const status::Status status(0, 20);
  bootstrap::Bootstrap bootstrap(listener().listenHandle(), 0, 2, status);
  const Socket root = speaking(listener().accept(soon()), {});
  const std::jthread answering([&] {
    std::array<char, 8 + sizeof(bootstrap::Join) + 1> joinAndMore{};
    root.receiveAll(joinAndMore.data(), joinAndMore.size(), soon());
    root.sendAll(bytes.data(), bytes.size(), soon());
    shutdown(root.fd(), SHUT_WR);
  });
  EXPECT(bootstrap.gather(uint64_t{7}).size() == 2);
}

Seeds rootSeeds() {
  const std::string part =
      toBytes(uint32_t{12}) + toBytes(bootstrap::Purpose::kCreation) + toBytes(uint64_t{7});
  return {
      frame(FrameKind::kAnswer, part + part),
      frame(FrameKind::kAnswer, part + part) + frame(FrameKind::kFailure, toBytes(ncclRemoteError) + "gone")};
}

plugin::Device& twoSidedDevice() {
  static const std::shared_ptr<plugin::Device> made = plugin::tcp::makeDevice(device());
  return *made;
}

void receiveMessages(plugin::Receiver& receiver) {
  std::vector<char> room(300);
  const plugin::Buffer buffer{room.data(), room.size()};
  for (int message = 0; message < 2; ++message) {
    plugin::Request* request = receiver.receive({&buffer, 1});
    until([&] { return request->test(); });
    EXPECT(request->sizes[0] <= room.size());
  }
}

// A sender's hello and messages.
void hearSender(std::string_view bytes) {
  plugin::Acceptor acceptor(twoSidedDevice());
  const Socket sender = havingSaid(dial(acceptor.listenHandle(), soon()), bytes);
  std::unique_ptr<plugin::Receiver> receiver;
  until([&] { return (receiver = acceptor.poll()) != nullptr || hasLeft(sender); });
  if (!receiver) fail(ncclRemoteError, "dropped");
  receiveMessages(*receiver);
}

std::string hello() { return toBytes(plugin::Hello{.transport = net::Transport::kTcp}); }

Seeds senderSeeds() {
  return {hello() + "R" + toBytes(plugin::tcp::Header{5, 0, 0}) + "hello" +
          toBytes(plugin::tcp::Header{0, 0, 1})};
}

void hearReceiver(std::string_view bytes) {
  plugin::Connector connector(twoSidedDevice(), listener().listenHandle());
  std::optional<Socket> receiver;
  until([&] { return connector.poll() != nullptr || (receiver = listener().tryAccept()); });
  EXPECT(receiver);
  receiver = havingSaid(std::move(*receiver), bytes);
  until([&] { return connector.poll() != nullptr; });
}

constexpr std::array kWireParsers{
    Parser{"ids", readId, idSeeds},
    Parser{"plugin handles", readHandle,
           [] { return Seeds{toBytes(plugin::Handle{.listenHandle = {SocketAddress::loopback()}})}; }},
    Parser{"ranks", serveRanks, rankSeeds},
    Parser{"roots", hearRoot, rootSeeds,
           [] {
             return Seeds{frame(FrameKind::kFailure, toBytes(ncclSuccess)),
                          frame(FrameKind::kFailure, toBytes(99))};
           }},
    Parser{"senders", hearSender, senderSeeds},
    Parser{"receivers", hearReceiver, [] { return Seeds{hello()}; }}};

}  // namespace

const Target kWire{"wire", kWireParsers};

}  // namespace epccl::fuzz
