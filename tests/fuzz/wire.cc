// Ids and handles are only read, never dialled. The other bytes go to listeners made here, on loopback.
#include "net/verbs/endpoint.h"

#include <poll.h>

#include <thread>

#include "../../plugin/handle.h"
#include "comm/hub.h"
#include "comm/rendezvous.h"
#include "comm/unique_id.h"
#include "fuzz/target.h"
#include "net/tcp/device.h"
#include "net/tcp/mesh.h"
#include "net/tcp/stream.h"
#include "proxy/notes.h"

namespace epccl::fuzz {
namespace {

using comm::FrameKind;
using comm::toBytes;
using Seeds = std::vector<std::string>;

Deadline soon() { return Deadline::after(20); }

template <class T>
T padded(std::string_view bytes) {
  T value{};
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

// Sends all that it has to say at once. It leaves by a reset, so that long runs do not use up the ports.
Socket speaking(Socket socket, std::string_view bytes) {
  const linger reset{1, 0};
  setsockopt(socket.fd(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
  socket.sendAll(bytes.data(), bytes.size(), soon());
  return socket;
}

Socket havingSaid(Socket socket, std::string_view bytes) {
  socket = speaking(std::move(socket), bytes);
  shutdown(socket.fd(), SHUT_WR);
  return socket;
}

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

net::Device& device() {
  static const std::shared_ptr<net::Device> loopback = net::tcp::openDevices().front();
  return *loopback;
}

template <class Step>
void until(const Step& step) {
  for (const Deadline deadline = soon(); !step(); std::this_thread::yield()) EXPECT(!deadline.expired());
}

void readId(std::string_view bytes) {
  const SocketAddress address = comm::invitationOf(padded<epcclUniqueId>(bytes)).address;
  EXPECT(address.valid() && !address.toString().empty());
}

Seeds idSeeds() {
  const epcclUniqueId id = comm::makeUniqueId(SocketAddress::loopback());
  comm::retireUniqueId(comm::invitationOf(id));
  return {toBytes(id)};
}

void readHandle(std::string_view bytes) {
  const auto handle = padded<std::array<char, plugin::abi::kHandleBytes>>(bytes);
  const SocketAddress address = plugin::readHandle(handle.data()).invitation.address;
  EXPECT(address.valid() && !address.toString().empty());
}

std::string frame(FrameKind kind, const std::string& body) {
  return toBytes(kind) + toBytes(static_cast<uint32_t>(body.size())) + body;
}

// What up to three ranks say to a hub, which must let go of each once it has fallen silent.
constexpr std::string_view kNextRank = "NEXT";
void serveRanks(std::string_view bytes) {
  const comm::Hub hub(SocketAddress::loopback());
  std::vector<Socket> ranks;
  while (ranks.size() < 3 && !bytes.empty()) {
    const size_t end = std::min(bytes.find(kNextRank), bytes.size());
    ranks.push_back(speaking(dial(hub.invitation(), soon()), bytes.substr(0, end)));
    bytes.remove_prefix(std::min(end + kNextRank.size(), bytes.size()));
  }
  for (const Socket& rank : ranks) {
    shutdown(rank.fd(), SHUT_WR);
    until([&] { return hub.ended() || hasLeft(rank); });
  }
}

Seeds rankSeeds() {
  const auto join = [](int rank, int ranks) {
    return frame(FrameKind::kJoin, toBytes(comm::Join{.rank = rank, .ranks = ranks, .timeoutSeconds = 5}));
  };
  const std::string part = frame(FrameKind::kPart, "part");
  const std::string next(kNextRank);
  return {join(0, 1) + part + part, join(0, 2) + part + next + join(1, 2) + part,
          join(1, 3) + part + frame(FrameKind::kGiveUp, "late") + next + join(0, 3) +
              frame(FrameKind::kQuit, "bad")};
}

// What a hub says to a rank.
void hearHub(std::string_view bytes) {
  const comm::Status status(0, 20);
  comm::Rendezvous rendezvous(listener().invitation(), 0, 2, status);
  const Socket hub = speaking(listener().accept(soon()), {});
  const std::jthread answering([&] {
    std::array<char, 8 + sizeof(comm::Join) + 1> joinAndMore{};
    hub.receiveAll(joinAndMore.data(), joinAndMore.size(), soon());
    hub.sendAll(bytes.data(), bytes.size(), soon());
    shutdown(hub.fd(), SHUT_WR);
  });
  EXPECT(rendezvous.gather(uint64_t{7}).size() == 2);
}

Seeds hubSeeds() {
  const std::string part = toBytes(uint32_t{12}) + toBytes(comm::Purpose::kCreation) + toBytes(uint64_t{7});
  return {
      frame(FrameKind::kAnswer, part + part),
      frame(FrameKind::kAnswer, part + part) + frame(FrameKind::kFailure, toBytes(ncclRemoteError) + "gone")};
}

void receiveMessages(net::Receiver& receiver) {
  std::vector<char> room(300);
  const net::Buffer buffer{room.data(), room.size()};
  for (int message = 0; message < 2; ++message) {
    net::Request* request = receiver.receive({&buffer, 1});
    until([&] { return request->test(); });
    EXPECT(request->sizes[0] <= room.size());
  }
}

// A sender's greeting and messages.
void hearSender(std::string_view bytes) {
  net::Acceptor acceptor(device());
  const Socket sender = havingSaid(dial(acceptor.invitation(), soon()), bytes);
  std::unique_ptr<net::Receiver> receiver;
  until([&] { return (receiver = acceptor.poll()) != nullptr || hasLeft(sender); });
  if (!receiver) fail(ncclRemoteError, "dropped");
  receiveMessages(*receiver);
}

std::string greeting() { return toBytes(net::Greeting{.transport = net::Transport::kTcp}); }

Seeds senderSeeds() {
  return {greeting() + "R" + toBytes(net::tcp::Header{5, 0, 0}) + "hello" +
          toBytes(net::tcp::Header{0, 0, 1})};
}

void hearReceiver(std::string_view bytes) {
  net::Connector connector(device(), listener().invitation());
  std::optional<Socket> receiver;
  until([&] { return connector.poll() != nullptr || (receiver = listener().tryAccept()); });
  EXPECT(receiver);
  receiver = havingSaid(std::move(*receiver), bytes);
  until([&] { return connector.poll() != nullptr; });
}

void readEndpoint(std::string_view bytes) {
  const auto endpoint = net::verbs::endpointIn(padded<net::Details>(bytes), SocketAddress::loopback());
  EXPECT(endpoint.pairCount <= endpoint.pairNumbers.size() && !endpoint.gid.toString().empty());
}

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
  proxy::writeNote({proxy::Note::kOpen, 7, 0, {{Routing::kRelay, 0, 256, 4}, 5, 2, 3}, boxes}, seeds[0]);
  proxy::writeNote({proxy::Note::kCredit, 7, 3}, seeds[1]);
  return seeds;
}

// A proxy's hello and frames, which may write nothing before the window.
constexpr uint64_t kWindowOffset = 4096;
void hearProxy(std::string_view bytes) {
  struct Listening final : net::Mesh::Handler {
    void onNote(int /*peer*/, std::string_view note) override { proxy::parseNote(note); }
    void onClosed(int /*peer*/, const std::optional<std::string>& words,
                  const std::string& /*reason*/) override {
      saidFarewell = words.has_value();
    }
    std::optional<bool> saidFarewell;
  } handler;
  std::string memory(2 * kWindowOffset, '\0');
  const auto mesh = device().makeMesh({1, 2, {0}, {memory.data(), memory.size()}, kWindowOffset});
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

constexpr std::array kWireParsers{
    Parser{"ids", readId, idSeeds},
    Parser{"plugin handles", readHandle,
           [] { return Seeds{toBytes(plugin::Handle{.invitation = {SocketAddress::loopback()}})}; }},
    Parser{"ranks", serveRanks, rankSeeds},
    Parser{"hubs", hearHub, hubSeeds},
    Parser{"senders", hearSender, senderSeeds},
    Parser{"receivers", hearReceiver, [] { return Seeds{greeting()}; }},
    Parser{"notes", readNote, noteSeeds},
    Parser{"proxies", hearProxy, proxySeeds},
    Parser{"queue pairs", readEndpoint, [] {
             return Seeds{toBytes(net::verbs::Endpoint{.largestPiece = 4096, .mtu = 3, .pairCount = 2})};
           }}};

}  // namespace

const Target kWire{"wire", kWireParsers};

}  // namespace epccl::fuzz
