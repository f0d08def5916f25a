// What a peer's NIC may write and send. The device is the stand-in of net/fake_verbs.h.
#include <algorithm>
#include <bit>

#include "fuzz/target.h"
#include "net/fake_verbs.h"
#include "net/interface/close_message.h"
#include "net/verbs/connection_info.h"
#include "net/verbs/device.h"
#include "net/verbs/peer_connection.h"
#include "plugin/verbs/device.h"
#include "plugin/verbs/wire.h"

namespace epccl::fuzz {
namespace {

using namespace net::verbs;
using plugin::verbs::ClearToSend;
using plugin::verbs::ImmData;
using plugin::verbs::stampOf;

constexpr size_t kRoom = 4096;

struct Nic {
  net::verbs::Port port = surveyPorts().usable.at(0);
  std::shared_ptr<Watcher> watcher = port.adapter->watcher();  // or each input would start a thread
  std::shared_ptr<plugin::Device> device = plugin::verbs::makeDevice(openDevices({port}).front());
};

const Nic& nic() {
  static const Nic made = [] {
    fake_verbs::install(fake_verbs::Fabric::of(1));
    return Nic{};
  }();
  return made;
}

struct Pinned {
  std::string bytes;
  std::shared_ptr<const net::Region> region = nic().device->registerMemory({bytes.data(), bytes.size()});

  plugin::Buffer buffer(size_t length, int tag) { return {bytes.data(), length, region.get(), tag}; }
  [[nodiscard]] uint64_t address() const { return reinterpret_cast<uintptr_t>(bytes.data()); }
};

ConnectionInfo connectionInfoOf(const plugin::Connection& end) {
  return connectionInfoIn(end.describe(), end.peer());
}

struct Connected {
  Connected() {
    sender->join(receiver->describe());
    EXPECT(sender->pathsWork());
  }
  std::unique_ptr<plugin::Sender> sender = nic().device->makeSender(SocketAddress::loopback(), {});
  std::unique_ptr<plugin::Receiver> receiver =
      nic().device->makeReceiver(sender->peer(), {}, sender->describe());
};

ibv_send_wr writeTo(uint64_t address, uint32_t key, ibv_wr_opcode opcode) {
  ibv_send_wr work{.opcode = opcode};
  work.wr.rdma = {address, key};
  return work;
}

void readConnectionInfo(std::string_view bytes) {
  const ConnectionInfo info = connectionInfoIn(padded<net::Details>(bytes), SocketAddress::loopback());
  EXPECT(info.qpCount <= info.qpNumbers.size() && !info.gid.toString().empty());
}

// A clear-to-send lands, and then the sender tries a message.
struct ClearToSendEvent {
  uint8_t place;  // in the table
  uint8_t tag;    // of the message
  uint16_t bytes;
  // The clear-to-send's fields follow. Its address and key count from those of a real buffer.
  uint32_t offset;
  uint32_t room;
  uint32_t key;
  int32_t clearedTag;
  uint32_t groupSize;
  uint32_t stamp;
};

// Each message that the sender takes must end, and write only where it was given room.
void hearClearToSend(std::string_view bytes) {
  constexpr size_t kMostEvents = 48;  // the receiver's queue takes so many without being polled
  Pinned source{std::string(kRoom, 'x')};
  Pinned target{std::string(4 * kRoom, '\0')};
  std::string cleared = target.bytes;
  const Connected ends;
  const ConnectionInfo sender = connectionInfoOf(*ends.sender);
  for (const ClearToSendEvent& event :
       eventsIn<ClearToSendEvent>(bytes.substr(0, kMostEvents * sizeof(ClearToSendEvent)))) {
    // A region ends with a page, and beyond the buffer its owner would be the one to blame.
    const size_t offset = event.offset % (3 * kRoom);
    const ClearToSend cts{
        target.address() + offset, event.room,      target.region->remoteKey ^ event.key << 24U,
        event.clearedTag,          event.groupSize, event.stamp};
    std::fill_n(&cleared[offset], std::min<size_t>(event.room, kRoom), 'x');
    EXPECT(fake_verbs::inject(
        sender.qpNumbers[0],
        writeTo(sender.memoryAddress + event.place * sizeof cts, sender.memoryKey, IBV_WR_RDMA_WRITE),
        toBytes(cts)));
    plugin::Request* request = ends.sender->send(source.buffer(event.bytes % (kRoom + 1), event.tag));
    EXPECT(request == nullptr || request->test());
  }
  EXPECT(std::ranges::equal(target.bytes, cleared, std::less_equal()));
}

Seeds clearToSendSeeds() {
  return {toBytes(ClearToSendEvent{0, 3, 100, 0, 100, 0, 3, 1, stampOf(0)}) +
          toBytes(ClearToSendEvent{8, 1, 0, 200, 50, 0, 1, 2, stampOf(1)}) +
          toBytes(ClearToSendEvent{9, 2, 40, 300, 50, 0, 2, 2, stampOf(1)}) +
          toBytes(ClearToSendEvent{16, 1, 7, 400, 9, 0, 1, 1, stampOf(2)})};
}

// The receiver posts a group, unless that has no buffers, and then a piece lands.
struct PieceEvent {
  uint8_t buffers;
  uint8_t room;  // in each
  uint16_t bytes;
  ImmData imm;
};

// A receive may end only once each of its buffers has had a message, and with sizes that fit.
void hearImmData(std::string_view bytes) {
  struct Posted {
    plugin::Request* request = nullptr;
    size_t room = 0;
    std::array<int, plugin::kLargestGroup>
        unspent{};  // pieces for each buffer, some perhaps ahead of their receive
  };
  Pinned target{std::string(kRoom, '\0')};
  const std::string payload(kRoom, 'x');
  const Connected ends;
  const uint32_t pair = connectionInfoOf(*ends.receiver).qpNumbers[0];
  std::array<Posted, plugin::kMostReceives> rows;
  size_t posts = 0;
  for (const PieceEvent& event : eventsIn<PieceEvent>(bytes)) {
    const std::vector group(event.buffers % (plugin::kLargestGroup + 1), target.buffer(event.room, 0));
    if (plugin::Request* request = group.empty() ? nullptr : ends.receiver->receive(group)) {
      Posted& row = rows[posts++ % rows.size()];
      row = {request, event.room, row.unspent};
    }
    ibv_send_wr work = writeTo(target.address(), target.region->remoteKey, IBV_WR_RDMA_WRITE_WITH_IMM);
    work.imm_data = std::bit_cast<uint32_t>(event.imm);
    if (fake_verbs::inject(pair, work, std::string_view(payload).substr(0, event.bytes))) {
      ++rows[event.imm.row].unspent[event.imm.member];
    }
    for (Posted& row : rows) {
      if (row.request == nullptr || !row.request->test()) continue;
      for (size_t member = 0; member < row.request->count; ++member) {
        EXPECT(row.unspent[member]-- > 0 && row.request->sizes[member] <= row.room);
      }
      row.request = nullptr;
    }
  }
}

Seeds immDataSeeds() {
  return {toBytes(PieceEvent{1, 9, 9, {0, 0, 1}}) + toBytes(PieceEvent{1, 9, 0, {1, 0, 0}}),
          toBytes(PieceEvent{2, 50, 20, {0, 1, 2}}) + toBytes(PieceEvent{0, 0, 20, {0, 1, 2}}) +
              toBytes(PieceEvent{0, 0, 5, {0, 0, 1}})};
}

// After the first piece for one of two buffers: one piece too many, whatever it claims, or one for no buffer.
Seeds flawedImmData() {
  Seeds inputs;
  for (const auto& [first, next] : {std::pair{1U, ImmData{0, 0, 1}},
                                    {1, {0, 0, 2}},
                                    {0, {0, 0, 2}},
                                    {3, {0, 0, 2}},
                                    {1, {0, 2, 1}},
                                    {1, {1, 0, 1}}}) {
    inputs.push_back(toBytes(PieceEvent{2, 50, 0, {0, 0, first}}) + toBytes(PieceEvent{0, 0, 5, next}));
  }
  return inputs;
}

struct FragmentEvent {
  uint8_t qp;
  uint8_t kind;
  uint16_t bytes;
};

// An endpoint's control messages may hold only what was sent, and no more than the limit.
void hearFragments(std::string_view bytes) {
  struct Counting final : net::RmaEndpoint::Handler {
    void onPut(int /*peer*/, uint32_t /*tag*/) override {}
    void onControl(int /*peer*/, std::string_view message) override {
      EXPECT(message.size() <= std::min(unheard, net::kLargestControlMessage) &&
             message.find_first_not_of('x') == message.npos);
      unheard -= message.size();
    }
    void onClosed(int, const std::optional<std::string>&, const std::string&) override {}
    size_t unheard = 0;
  } handler;
  constexpr std::array kKinds{IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM};
  constexpr uint32_t kQps = 2;
  constexpr uint32_t kDepth = 4;
  const auto& port = nic().port;
  Watched watched;
  const Owned<ibv_cq> completions = port.adapter->createCompletionQueue(2 * (kQps + 1) * kDepth, watched);
  PeerConnection::Shared shared{port,
                                connectionInfoAt(port),
                                0,
                                false,
                                Retries::fromSettings(),
                                {kDepth, kDepth, kDepth},
                                completions.get()};
  shared.info.qpCount = kQps;
  PeerConnection connection(shared, 0, watched);
  connection.connect(connection.local(), SocketAddress::loopback());
  for (const FragmentEvent& event : eventsIn<FragmentEvent>(bytes)) {
    const ibv_send_wr work{.opcode = kKinds[event.kind % kKinds.size()]};
    const std::string payload(event.bytes % (PeerConnection::kFragmentBytes + 1), 'x');
    const ConnectionInfo& local = connection.local();
    if (!fake_verbs::inject(event.qp < kQps ? local.qpNumbers[event.qp] : local.controlQpNumber, work,
                            payload))
      continue;
    handler.unheard += payload.size();
    ibv_wc completion{};
    EXPECT(ibv_poll_cq(completions.get(), 1, &completion) == 1);
    connection.complete(completion, handler);
  }
}

// The second is the longest control message.
Seeds fragmentSeeds() {
  Seeds seeds{
      toBytes(FragmentEvent{2, 0, 12}) + toBytes(FragmentEvent{1, 2, 0}) + toBytes(FragmentEvent{2, 1, 512}),
      ""};
  for (size_t left = net::kLargestControlMessage / PeerConnection::kFragmentBytes; left > 0; --left) {
    seeds[1] += toBytes(FragmentEvent{2, left > 1, PeerConnection::kFragmentBytes});
  }
  return seeds;
}

void readCloseMessage(std::string_view bytes) {
  const std::optional<std::string> message = net::closeMessageIn(bytes);
  if (!message) fail(ncclRemoteError, "none");
  EXPECT(toBytes(static_cast<uint32_t>(message->size())) + *message == bytes);
}

constexpr std::array kVerbsParsers{
    Parser{"queue pairs", readConnectionInfo,
           [] { return Seeds{toBytes(ConnectionInfo{.largestPiece = 1 << 30, .mtu = 3, .qpCount = 2})}; }},
    Parser{"clear-to-send entries", hearClearToSend, clearToSendSeeds},
    Parser{"immediate data", hearImmData, immDataSeeds, flawedImmData},
    Parser{"fragments", hearFragments, fragmentSeeds},
    Parser{"close messages", readCloseMessage, [] { return Seeds{toBytes(uint32_t{3}) + "bye"}; }}};

}  // namespace

const Target kVerbs{"verbs", kVerbsParsers};

}  // namespace epccl::fuzz
