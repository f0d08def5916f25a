// One reliable datagram endpoint serves all peers. It has no connections to lose, so the socket over which a
// peer was met stays open: a close message travels on it, and its closing is the sign of a death.
#include "net/ofi/rma_endpoint.h"

#include <poll.h>
#include <rdma/fi_rma.h>

#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "base/log.h"
#include "base/random.h"
#include "net/interface/close_message.h"
#include "net/interface/held_puts.h"
#include "net/ofi/sender.h"

namespace epccl::net::ofi {
namespace {

constexpr double kInspectionSeconds = 0.02;

static_assert(sizeof(Description) <= sizeof(Details));

class OfiEndpoint final : public RmaEndpoint {
 public:
  OfiEndpoint(std::shared_ptr<Device> device, fi_info& nic, RmaConfig rmaConfig)
      : RmaEndpoint(std::move(device), std::move(rmaConfig)),
        provider_(nic.fabric_attr->prov_name),
        notice_(noticeOf(nic)),
        peers_(config().ranks),
        receives_(std::min(std::clamp<size_t>(4 * config().peers.size(), 32, 1024), nic.rx_attr->size)),
        inbox_(receives_.size() + 1),
        sender_(notice_, config().rank, config().ranks),
        port_(nic, config().memory.onGpu),
        inboxDescriptor_(
            port_.registerMemory({inbox_.data(), std::span(inbox_).size_bytes()}, FI_RECV | FI_READ)
                .descriptor),
        memory_(port_.registerMemory(config().memory, FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE)) {
    sender_.open(port_, config().memory.data, memory_.descriptor);
    for (size_t index = 0; index < receives_.size(); ++index) unposted_.push_back(index);
    if (config().flushes) self_ = port_.insert(port_.name());
  }

  bool progress(Handler& handler) override {
    postReceives();
    bool moved = sender_.issue([&](int peer, const Error& error) { breakOff(peer, error.what()); });
    moved |= takeCompletions(handler);
    if (held_.wantsFlush()) flush();
    // A peer's last puts come before the news that it has left.
    if (moved || held_.isFlushing() || held_.wantsFlush() || !nextInspection_.expired()) return moved;
    nextInspection_ = Deadline::after(kInspectionSeconds);
    return inspect(handler);
  }

  // What was dropped with a connection does not count as gone until the handler knows.
  bool drained() const override { return sender_.drained() && broken_ == 0; }
  bool drainedFor(int peer) const override { return sender_.drainedFor(peer); }
  uint64_t mark() override { return sender_.mark(); }
  bool drainedUpTo(uint64_t mark) const override { return sender_.drainedUpTo(mark) && broken_ == 0; }
  bool closing() const override { return false; }
  int prepareToSleep() override { return port_.prepareToSleep(); }

  void close(int rank, std::string_view closeMessage) override {
    if (!peers_[rank].socket) return;
    sendCloseMessage(peers_[rank].socket, closeMessage);
    end(rank);
  }

 private:
  struct Peer {
    Socket socket;  // Until the end has been reported.
    fi_addr_t address = FI_ADDR_NOTAVAIL;
    Registration* target = nullptr;  // By whose key it writes here.
    Reassembly reassembly;
    std::optional<Deadline> endsAt;
    std::string reason;
    bool isBroken = false;   // Nothing more is sent to it,
    bool isRefused = false;  // or taken from it.
  };

  // ---- Connecting

  // Only a key of its own can shut out one peer while the others write on.
  void prepare(int rank) override {
    Peer& peer = peers_[rank];
    peer.target = config().evicts ? &port_.registerMemory(config().memory, FI_REMOTE_WRITE) : &memory_;
    const auto sharesKey = [&](const Peer& other) {
      return &other != &peer && other.target != nullptr && other.target->key == peer.target->key;
    };
    if (config().evicts && (peer.target->key == memory_.key || std::ranges::any_of(peers_, sharesKey))) {
      fail(ncclSystemError,
           "masking needs a key for each peer, but libfabric's {} provider gives them all one from its "
           "cache; set "
           "FI_MR_CACHE_MAX_COUNT=0",
           provider_);
    }
  }

  Details describe(int rank) override {
    Description ours{.name = port_.name(),
                     .secret = secret_,
                     .address = peers_[rank].target->address,
                     .key = peers_[rank].target->key};
    provider_.copy(ours.provider.data(), ours.provider.size() - 1);
    Details details{};
    std::memcpy(details.data(), &ours, sizeof ours);
    return details;
  }

  void join(int rank, const SocketAddress& address, const Details& details,
            const CancelCheck& /*cancelCheck*/) override {
    Description theirs{};
    std::memcpy(&theirs, details.data(), sizeof theirs);
    theirs.name.back() = theirs.provider.back() = 0;
    if (provider_ != theirs.provider.data()) {
      fail(ncclInvalidUsage,
           "rank {} uses libfabric's {} provider but rank {} on {} uses {}; set FI_PROVIDER alike everywhere",
           config().rank, provider_, rank, address.host(), theirs.provider.data());
    }
    peers_[rank].address = port_.insert(theirs.name);
    rankOfAddress_[peers_[rank].address] = rank;
    sender_.connect(rank, peers_[rank].address, theirs);
  }

  void attach(int rank, Socket socket) override { peers_[rank].socket = std::move(socket); }

  // A full-size packet on every path. A provider may need its peer's progress to finish a write, so each end
  // goes on until the other says that it has.
  void testPaths(const CancelCheck& cancelCheck) override {
    constexpr uint32_t kProbeBytes = 4096;
    PathTest test;
    test.probesDue = config().peers.size();
    const auto await = [&](int peer, const auto& isDone) {
      while (!isDone()) {
        pollfd work{prepareToSleep(), POLLIN, 0};
        if (!progress(test)) poll(&work, 1, -1);
        cancelCheck(fmt::format("testing the path to rank {}", peer));
      }
    };
    for (const int peer : config().peers) (void)sender_.put(peer, {0, config().targetOffset, kProbeBytes});
    for (const int peer : config().peers)
      await(peer, [&] { return test.probesDue == 0 && sender_.drainedFor(peer) && !peers_[peer].isBroken; });
    char done = 'D';
    for (const int peer : config().peers) (void)peers_[peer].socket.sendSome(&done, 1);  // It is idle.
    for (const int peer : config().peers)
      await(peer, [&] { return peers_[peer].socket.receiveSome(&done, 1) == 1; });
  }

  // ---- Sending

  bool queuePut(int peer, const Put& put) override {
    if (!sender_.isConnected(peer)) return true;
    if (!sender_.put(peer, put)) return false;
    count(put.bytes);
    return true;
  }

  void queueControl(int peer, std::string_view message) override {
    if (!sender_.isConnected(peer)) return;
    sender_.sendControl(peer, message);
    count(sizeof(FragmentHeader) + message.size());
  }

  // A read through the NIC cannot pass its earlier writes to the same GPU.
  void flush() {
    const ssize_t result = fi_read(port_.endpoint(), &inbox_.back(), 1, inboxDescriptor_, self_,
                                   memory_.address + config().targetOffset, memory_.key, &flushContext_);
    if (result == -FI_EAGAIN) return;
    port_.check(result, "flush");
    held_.beginFlush();
  }

  // ---- Receiving

  void postReceives() {
    for (; !unposted_.empty(); unposted_.pop_back()) {
      const size_t index = unposted_.back();
      const ssize_t result = fi_recv(port_.endpoint(), &inbox_[index], sizeof(Fragment), inboxDescriptor_,
                                     FI_ADDR_UNSPEC, &receives_[index]);
      if (result == -FI_EAGAIN) return;
      port_.check(result, "post a receive");
    }
  }

  [[nodiscard]] std::optional<size_t> receiveOf(const void* context) const {
    const size_t index =
        (reinterpret_cast<uintptr_t>(context) - reinterpret_cast<uintptr_t>(receives_.data())) /
        sizeof(fi_context2);
    return index < receives_.size() ? std::optional(index) : std::nullopt;
  }

  bool takeCompletions(Handler& handler) {
    std::array<fi_cq_data_entry, 64> polled;  // Only the first `count` of both are set.
    std::array<fi_addr_t, 64> sources;
    const ssize_t count =
        notice_ == Notice::kDataAndSource
            ? fi_cq_readfrom(port_.completions(), polled.data(), polled.size(), sources.data())
            : fi_cq_read(port_.completions(), polled.data(), polled.size());
    if (count == -FI_EAVAIL) return takeFailure();
    if (count == -FI_EAGAIN) return false;
    port_.check(std::min<ssize_t>(count, 0), "read completions");
    for (ssize_t index = 0; index < count; ++index) {
      const fi_cq_data_entry& completion = polled[index];
      if ((completion.flags & FI_REMOTE_WRITE) != 0) {
        arrive(notice_ == Notice::kDataAndSource ? rankAt(sources[index])
                                                 : static_cast<int>(completion.data >> 32),
               static_cast<uint32_t>(completion.data), handler);
      } else if (const std::optional<size_t> receive = receiveOf(completion.op_context)) {
        unposted_.push_back(*receive);
        takeFragment(inbox_[*receive], completion.len, handler);
      } else if (completion.op_context == &flushContext_) {
        held_.endFlush(
            [&](const HeldPuts::Arrival& put) { hear(put.peer, [&] { handler.onPut(put.peer, put.tag); }); });
      } else {
        sender_.complete(*static_cast<Sender::Operation*>(completion.op_context));
      }
    }
    return count != 0;
  }

  bool takeFailure() {
    struct {
      fi_cq_err_entry known;
      std::array<uint64_t, 4> later;  // Fields that newer versions write.
    } entry{};
    const fi_cq_err_entry& failure = entry.known;
    if (fi_cq_readerr(port_.completions(), &entry.known, 0) != 1) return false;
    const std::string reason =
        fmt::format("{} (provider's error {})", Library::get().errorText(failure.err), failure.prov_errno);
    if (failure.op_context == &flushContext_)
      fail(ncclSystemError, "{}: a flush: {}", deviceInfo().name, reason);
    if (const std::optional<size_t> receive = receiveOf(failure.op_context)) {
      unposted_.push_back(*receive);  // Its sender hears of it too.
    } else if (failure.op_context != nullptr) {
      auto& operation = *static_cast<Sender::Operation*>(failure.op_context);
      breakOff(operation.peer, reason);
      sender_.complete(operation);
    }
    return true;
  }

  [[nodiscard]] int rankAt(fi_addr_t address) const {
    const auto found = rankOfAddress_.find(address);
    return found != rankOfAddress_.end() ? found->second : -1;
  }

  void arrive(int rank, uint32_t tag, Handler& handler) {
    hear(rank, [&] { config().flushes ? held_.hold({rank, tag}) : handler.onPut(rank, tag); });
  }

  void takeFragment(const Fragment& fragment, size_t bytes, Handler& handler) {
    const FragmentHeader& header = fragment.header;
    if (bytes < sizeof header || header.secret != secret_) return;
    hear(header.rank, [&] {
      std::optional<std::string_view> message =
          peers_[header.rank].reassembly.take(header, {fragment.bytes.data(), bytes - sizeof header});
      if (!message) return;
      if (header.kind == FragmentHeader::kControl) return handler.onControl(header.rank, *message);
      for (uint32_t tag = 0; message->copy(reinterpret_cast<char*>(&tag), sizeof tag) == sizeof tag;
           message->remove_prefix(sizeof tag))
        arrive(header.rank, tag, handler);
    });
  }

  // An objection ends only that connection.
  template <class Deliver>
  void hear(int rank, const Deliver& deliver) {
    if (rank < 0 || rank >= config().ranks || !peers_[rank].socket || peers_[rank].isRefused) return;
    try {
      deliver();
    } catch (const Error& error) {
      peers_[rank].isRefused = true;
      breakOff(rank, error.what());
    }
  }

  // ---- Ending

  void breakOff(int rank, const std::string& reason) {
    Peer& peer = peers_[rank];
    if (!peer.socket || std::exchange(peer.isBroken, true)) return;
    ++broken_;
    sender_.disconnect(rank);
    endSoon(peer, reason);
  }

  static void endSoon(Peer& peer, const std::string& reason) {
    if (peer.endsAt) return;
    peer.endsAt = Deadline::after(kCloseMessageSeconds);
    peer.reason = reason;
  }

  bool inspect(Handler& handler) {
    sockets_.clear();
    for (const int rank : config().peers) sockets_.push_back({peers_[rank].socket.fd(), POLLRDHUP, 0});
    poll(sockets_.data(), sockets_.size(), 0);
    bool moved = false;
    for (size_t index = 0; index < sockets_.size(); ++index) {
      const int rank = config().peers[index];
      Peer& peer = peers_[rank];
      if (sockets_[index].revents != 0)
        endSoon(peer, "the peer has closed the connection, exited or vanished; see its log");
      if (!peer.socket || !peer.endsAt || !peer.endsAt->expired()) continue;
      const std::string reason =
          fmt::format("{}, peer {}: {}", deviceInfo().name, peer.socket.peer().host(), peer.reason);
      const std::optional<std::string> closeMessage = readCloseMessage(peer.socket);
      end(rank);
      handler.onClosed(rank, closeMessage, reason);
      moved = true;
    }
    return moved;
  }

  void end(int rank) {
    Peer& peer = peers_[rank];
    peer.socket = {};
    broken_ -= peer.isBroken ? 1 : 0;
    sender_.disconnect(rank);
    if (!config().evicts) return;
    port_.disconnect(peer.address);
    peer.target->region.reset();
  }

  std::string provider_;
  Notice notice_;
  uint64_t secret_ = randomValue<uint64_t>();
  std::vector<Peer> peers_;  // By rank.
  std::unordered_map<fi_addr_t, int> rankOfAddress_;
  std::vector<pollfd> sockets_;
  size_t broken_ = 0;  // Peers of which the handler has yet to hear that.
  Deadline nextInspection_ = Deadline::after(0);
  HeldPuts held_;
  fi_addr_t self_ = FI_ADDR_NOTAVAIL;

  // Before the port, which may use them until it is gone.
  std::vector<fi_context2> receives_;
  std::vector<Fragment> inbox_;  // One for each receive, and one for flushes to read to.
  std::vector<size_t> unposted_;
  fi_context2 flushContext_{};
  Sender sender_;

  Port port_;
  void* inboxDescriptor_;
  Registration& memory_;
};

}  // namespace

std::unique_ptr<RmaEndpoint> makeRmaEndpoint(std::shared_ptr<Device> device, fi_info& nic, RmaConfig config) {
  return std::make_unique<OfiEndpoint>(std::move(device), nic, std::move(config));
}

}  // namespace epccl::net::ofi
