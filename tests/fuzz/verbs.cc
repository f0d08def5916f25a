// What a peer's NIC may write and send. The device is the stand-in of net/fake_verbs.h.
#include <algorithm>
#include <bit>

#include "fuzz/target.h"
#include "net/fake_verbs.h"
#include "net/verbs/connection_info.h"
#include "net/verbs/device.h"
#include "net/verbs/peer_connection.h"
#include "net/verbs/rma_endpoint.h"

namespace epccl::fuzz {
namespace {

using namespace net::verbs;

constexpr size_t kRoom = 4096;

struct Nic {
  net::verbs::Port port = surveyPorts().usable.at(0);
  std::shared_ptr<Watcher> watcher = port.adapter->watcher();  // or each input would start a thread
  std::shared_ptr<net::Device> device = openDevices({port}).front();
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

  net::Buffer buffer(size_t length, int tag) { return {bytes.data(), length, region.get(), tag}; }
  [[nodiscard]] uint64_t address() const { return reinterpret_cast<uintptr_t>(bytes.data()); }
};

Endpoint endpointOf(const net::Connection& end) { return endpointIn(end.describe(), end.peer()); }

struct Connected {
  Connected() {
    sender->join(receiver->describe());
    EXPECT(sender->proven());
  }
  std::unique_ptr<net::Sender> sender = nic().device->makeSender(SocketAddress::loopback(), {});
  std::unique_ptr<net::Receiver> receiver =
      nic().device->makeReceiver(sender->peer(), {}, sender->describe());
};

ibv_send_wr writeTo(uint64_t address, uint32_t key, ibv_wr_opcode opcode) {
  ibv_send_wr work{.opcode = opcode};
  work.wr.rdma = {address, key};
  return work;
}

void readEndpoint(std::string_view bytes) {
  const Endpoint endpoint = endpointIn(padded<net::Details>(bytes), SocketAddress::loopback());
  EXPECT(endpoint.pairCount <= endpoint.pairNumbers.size() && !endpoint.gid.toString().empty());
}

// An offer lands, and then the sender tries a message.
struct OfferEvent {
  uint8_t place;  // in the table
  uint8_t tag;    // of the message
  uint16_t bytes;
  uint32_t offset;  // The offer's fields follow. Its address and key count from those of a real buffer.
  uint32_t room;
  uint32_t key;
  int32_t offeredTag;
  uint32_t groupSize;
  uint32_t stamp;
};

// Each message that the sender takes must end, and write only where it was offered room.
void hearOffers(std::string_view bytes) {
  constexpr size_t kMostEvents = 48;  // the receiver's queue takes so many without being polled
  Pinned source{std::string(kRoom, 'x')};
  Pinned target{std::string(4 * kRoom, '\0')};
  std::string offered = target.bytes;
  const Connected ends;
  const Endpoint sender = endpointOf(*ends.sender);
  for (const OfferEvent& event : eventsIn<OfferEvent>(bytes.substr(0, kMostEvents * sizeof(OfferEvent)))) {
    // A region ends with a page, and beyond the buffer its owner would be the one to blame.
    const size_t offset = event.offset % (3 * kRoom);
    const Offer offer{target.address() + offset, event.room,      target.region->remoteKey ^ event.key << 24U,
                      event.offeredTag,          event.groupSize, event.stamp};
    std::fill_n(&offered[offset], std::min<size_t>(event.room, kRoom), 'x');
    EXPECT(fake_verbs::inject(
        sender.pairNumbers[0],
        writeTo(sender.tableAddress + event.place * sizeof offer, sender.tableKey, IBV_WR_RDMA_WRITE),
        toBytes(offer)));
    net::Request* request = ends.sender->send(source.buffer(event.bytes % (kRoom + 1), event.tag));
    EXPECT(request == nullptr || request->test());
  }
  EXPECT(std::ranges::equal(target.bytes, offered, std::less_equal()));
}

Seeds offerSeeds() {
  return {toBytes(OfferEvent{0, 3, 100, 0, 100, 0, 3, 1, stampOf(0)}) +
          toBytes(OfferEvent{8, 1, 0, 200, 50, 0, 1, 2, stampOf(1)}) +
          toBytes(OfferEvent{9, 2, 40, 300, 50, 0, 2, 2, stampOf(1)}) +
          toBytes(OfferEvent{16, 1, 7, 400, 9, 0, 1, 1, stampOf(2)})};
}

// The receiver posts a group, unless that has no buffers, and then a piece lands.
struct PieceEvent {
  uint8_t buffers;
  uint8_t room;  // in each
  uint16_t bytes;
  Label label;
};

// A receive may end only once each of its buffers has had a message, and with sizes that fit.
void hearLabels(std::string_view bytes) {
  struct Posted {
    net::Request* request = nullptr;
    size_t room = 0;
    std::array<int, net::kLargestGroup>
        unspent{};  // pieces for each buffer, some perhaps ahead of their receive
  };
  Pinned target{std::string(kRoom, '\0')};
  const std::string payload(kRoom, 'x');
  const Connected ends;
  const uint32_t pair = endpointOf(*ends.receiver).pairNumbers[0];
  std::array<Posted, net::kMostReceives> rows;
  size_t posts = 0;
  for (const PieceEvent& event : eventsIn<PieceEvent>(bytes)) {
    const std::vector group(event.buffers % (net::kLargestGroup + 1), target.buffer(event.room, 0));
    if (net::Request* request = group.empty() ? nullptr : ends.receiver->receive(group)) {
      Posted& row = rows[posts++ % rows.size()];
      row = {request, event.room, row.unspent};
    }
    ibv_send_wr work = writeTo(target.address(), target.region->remoteKey, IBV_WR_RDMA_WRITE_WITH_IMM);
    work.imm_data = std::bit_cast<uint32_t>(event.label);
    if (fake_verbs::inject(pair, work, std::string_view(payload).substr(0, event.bytes))) {
      ++rows[event.label.row].unspent[event.label.member];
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

Seeds labelSeeds() {
  return {toBytes(PieceEvent{1, 9, 9, {0, 0, 1}}) + toBytes(PieceEvent{1, 9, 0, {1, 0, 0}}),
          toBytes(PieceEvent{2, 50, 20, {0, 1, 2}}) + toBytes(PieceEvent{0, 0, 20, {0, 1, 2}}) +
              toBytes(PieceEvent{0, 0, 5, {0, 0, 1}})};
}

// After the first piece for one of two buffers: one piece too many, whatever it claims, or one for no buffer.
Seeds flawedLabels() {
  Seeds inputs;
  for (const auto& [first, next] : {std::pair{1U, Label{0, 0, 1}},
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
  uint8_t lane;
  uint8_t kind;
  uint16_t bytes;
};

// A mesh's notes may hold only what was sent, and no more than the limit.
void hearFragments(std::string_view bytes) {
  struct Counting final : net::RmaEndpoint::Handler {
    void onNote(int /*peer*/, std::string_view note) override {
      EXPECT(note.size() <= std::min(unheard, net::kLargestNote) && note.find_first_not_of('x') == note.npos);
      unheard -= note.size();
    }
    void onClosed(int, const std::optional<std::string>&, const std::string&) override {}
    size_t unheard = 0;
  } handler;
  constexpr std::array kKinds{IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM};
  constexpr uint32_t kLanes = 2;
  constexpr uint32_t kDepth = 4;
  const auto& port = nic().port;
  Watched watched;
  const Owned<ibv_cq> completions = port.adapter->createCompletionQueue(2 * kLanes * kDepth, watched);
  MeshLine::Shared shared{port,   endpointAt(port), 0, false, Retries::fromSettings(),
                          kDepth, completions.get()};
  shared.endpoint.pairCount = kLanes;
  MeshLine line(shared, 0, watched);
  line.connect(line.local(), SocketAddress::loopback());
  for (const FragmentEvent& event : eventsIn<FragmentEvent>(bytes)) {
    const ibv_send_wr work{.opcode = kKinds[event.kind % kKinds.size()]};
    const std::string payload(event.bytes % (MeshLine::kFragmentBytes + 1), 'x');
    if (!fake_verbs::inject(line.local().pairNumbers[event.lane % kLanes], work, payload)) continue;
    handler.unheard += payload.size();
    ibv_wc completion{};
    EXPECT(ibv_poll_cq(completions.get(), 1, &completion) == 1);
    line.complete(completion);
    line.deliver(0, handler);
  }
}

// The second is the longest note.
Seeds fragmentSeeds() {
  Seeds seeds{toBytes(FragmentEvent{1, 0, 12}) + toBytes(FragmentEvent{0, 1, 512}), ""};
  for (size_t left = net::kLargestNote / MeshLine::kFragmentBytes; left > 0; --left) {
    seeds[1] += toBytes(FragmentEvent{static_cast<uint8_t>(left), left > 1, MeshLine::kFragmentBytes});
  }
  return seeds;
}

void readLastWords(std::string_view bytes) {
  const std::optional<std::string> words = lastWordsIn(bytes);
  if (!words) fail(ncclRemoteError, "none");
  EXPECT(toBytes(static_cast<uint32_t>(words->size())) + *words == bytes);
}

constexpr std::array kVerbsParsers{
    Parser{"queue pairs", readEndpoint,
           [] { return Seeds{toBytes(Endpoint{.largestPiece = 4096, .mtu = 3, .pairCount = 2})}; }},
    Parser{"offers", hearOffers, offerSeeds}, Parser{"labels", hearLabels, labelSeeds, flawedLabels},
    Parser{"fragments", hearFragments, fragmentSeeds},
    Parser{"last words", readLastWords, [] { return Seeds{toBytes(uint32_t{3}) + "bye"}; }}};

}  // namespace

const Target kVerbs{"verbs", kVerbsParsers};

}  // namespace epccl::fuzz
