// All connections share one completion queue, so idle ones cost nothing. The socket over which a connection
// was made stays open: a close message travels on it, and its closing is the only sign of a death that a
// receiver gets. A peer that only acknowledges nothing may be stopped in a debugger, so that is for the
// caller's time-out to judge.
#include "net/verbs/rma_endpoint.h"

#include <fcntl.h>
#include <poll.h>

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "net/interface/close_message.h"
#include "net/verbs/connection_info.h"
#include "net/verbs/flusher.h"
#include "net/verbs/peer_connection.h"

namespace epccl::net::verbs {
namespace {

constexpr double kInspectionSeconds = 0.02;

// Passes on all but the puts, which wait for a flush.
class HoldingHandler final : public Rma::Handler {
 public:
  HoldingHandler(Flusher& flusher, Rma::Handler& handler) : flusher_(flusher), handler_(handler) {}

  void onPut(int peer, uint32_t tag) override { flusher_.hold({peer, tag}); }
  void onControl(int peer, std::string_view message) override { handler_.onControl(peer, message); }
  void onClosed(int peer, const std::optional<std::string>& closeMessage,
                const std::string& reason) override {
    handler_.onClosed(peer, closeMessage, reason);
  }

 private:
  Flusher& flusher_;
  Rma::Handler& handler_;
};

class VerbsEndpoint final : public RmaEndpoint {
 public:
  VerbsEndpoint(std::shared_ptr<Device> device, const Port& port, RmaConfig rmaConfig)
      : RmaEndpoint(std::move(device), std::move(rmaConfig)),
        timeout_(settings::seconds("EPCCL_TIMEOUT")),
        mostBytesInFlight_(settings::bytes("EPCCL_IB_BYTES_IN_FLIGHT")),
        region_(port.adapter->registerMemory(config().memory)),
        shared_{port, connectionInfoAt(port), region_->localKey, region_->onGpu, Retries::fromSettings()},
        watcher_(port.adapter->watcher()),
        channel_(ibv().createChannel(port.adapter->context())),
        peers_(config().ranks) {
    if (!channel_ || fcntl(channel_->fd, F_SETFL, O_NONBLOCK) != 0)
      port.adapter->failTo("create a completion channel");
    chooseService(shared_.info, -1);
    shared_.info.memoryAddress = reinterpret_cast<uintptr_t>(config().memory.data);
    shared_.info.memoryKey = region_->remoteKey;
    shared_.routesAdaptively = routesAdaptively(shared_.info);
    createCompletionQueue();
    if (config().flushes) flusher_.emplace(shared_, config().targetOffset, watched_);
    logInfo("rank {}: {} uses GID {}, MTU {}", config().rank, port.name(), shared_.info.gid.toString(),
            mtuBytes(shared_.info.mtu));
  }

  ~VerbsEndpoint() override {
    for (const Peer& peer : peers_) watcher_->remove(peer.watched);
  }

  bool progress(Handler& handler) override {
    bool moved = false;
    std::erase_if(issuing_, [&](int rank) {
      guard(rank, [&](PeerConnection& connection) { moved |= connection.issue(); });
      Peer& peer = peers_[rank];
      peer.listed = peer.connection && peer.connection->hasBacklog();
      return !peer.listed;
    });
    moved |= takeCompletions(handler);
    if (moved) return true;
    if (const double now = coarseNow(); now - inspected_ > kInspectionSeconds) {
      if (watched_.broken.ringing())
        fail(ncclSystemError, "{}: {}", shared_.port.name(), watched_.broken.reason());
      if (flusher_ && flusher_->isBusy()) {
        if (now - flusher_->began() > timeout_)
          fail(ncclSystemError, "a flush: {}", describeSilence(timeout_));
        return false;  // A peer's last puts come before the news that it has left.
      }
      inspected_ = now;
      for (const int peer : config().peers) moved |= inspect(peer, handler);
    }
    return moved;
  }

  bool drained() const override { return issuing_.empty() && shared_.inFlight.requests == 0; }
  bool drainedFor(int peer) const override {
    return !peers_[peer].connection || peers_[peer].connection->isIdle();
  }
  uint64_t mark() override { return shared_.marks.mark(); }
  bool drainedUpTo(uint64_t mark) const override { return shared_.marks.isPassed(mark); }
  bool closing() const override { return false; }

  int prepareToSleep() override {
    ibv_cq* queue = nullptr;
    for (void* context = nullptr; ibv().getCqEvent(channel_.get(), &queue, &context) == 0;)
      ibv().ackCqEvents(queue, 1);
    errno = ibv_req_notify_cq(completions_.get(), 0);
    if (errno != 0) shared_.port.adapter->failTo("ask for a completion event");
    return channel_->fd;
  }

  void close(int rank, std::string_view closeMessage) override {
    Peer& peer = peers_[rank];
    if (!peer.socket) return;
    sendCloseMessage(peer.socket, closeMessage);
    end(peer);
  }

 private:
  struct Peer {
    Socket socket;  // Until the end has been reported.
    Watched watched;
    Alarm failed;
    std::unique_ptr<PeerConnection> connection;  // Until it fails.
    bool listed = false;                         // In issuing_.
    bool isRefused = false;                      // The handler has objected to one of its puts.
  };

  // Every place in every queue may hold a completion at once, when an error flushes them.
  void createCompletionQueue() {
    const Adapter& adapter = *shared_.port.adapter;
    const size_t peers = std::max<size_t>(config().peers.size(), 1);
    const size_t dataPairs = peers * shared_.info.qpCount;
    constexpr size_t kFlushPlaces = 2;
    const size_t deepest = std::min<size_t>(
        adapter.limits().max_qp_wr, (adapter.limits().max_cqe - kFlushPlaces) / (2 * (dataPairs + peers)));
    if (deepest < 2) {
      fail(ncclSystemError, "{} cannot serve {} queue pairs; lower EPCCL_IB_QPS_PER_CONNECTION",
           adapter.name(), dataPairs + peers);
    }
    const auto depth = [&](size_t wanted, size_t least, size_t most) {
      return static_cast<uint32_t>(std::min(std::clamp(wanted, least, most), deepest));
    };
    // A sender that finds no receive pauses for far longer than one that finds its own queue full.
    shared_.depths = {.writes = depth(8192 / dataPairs, 32, 256),
                      .arrivals = depth(32768 / dataPairs, 64, 512),
                      .fragments = depth(2048 / peers, 32, 128)};
    const auto& [writes, arrivals, fragments] = shared_.depths;
    completions_ = adapter.createCompletionQueue(
        dataPairs * (writes + arrivals) + peers * 2 * fragments + kFlushPlaces, watched_, channel_.get());
    shared_.completions = completions_.get();
  }

  void prepare(int rank) override {
    Peer& peer = peers_[rank];
    peer.watched.port = shared_.port.number;
    peer.watched.gid = shared_.info.gid;
    peer.watched.retrySeconds = shared_.retries.seconds();
    peer.connection = std::make_unique<PeerConnection>(shared_, rank, peer.watched);
  }

  Details describe(int rank) override { return detailsOf(peers_[rank].connection->local()); }

  void join(int rank, const SocketAddress& address, const Details& theirs,
            const CancelCheck& cancelCheck) override {
    peers_[rank].connection->connect(connectionInfoIn(theirs, address), address, cancelCheck);
  }

  void attach(int rank, Socket socket) override {
    Peer& peer = peers_[rank];
    peer.socket = std::move(socket);
    peer.watched.socket = peer.socket.fd();
    watcher_->add(peer.watched);
  }

  void testPaths(const CancelCheck& cancelCheck) override {
    PathTest strict;
    for (const int peer : config().peers) {
      peers_[peer].connection->probe();
      list(peer);
    }
    const auto isUntested = [&](int peer) { return !peers_[peer].connection || !drainedFor(peer); };
    for (auto peer = peers().begin();
         (peer = std::find_if(peer, peers().end(), isUntested)) != peers().end();) {
      pollfd completion{prepareToSleep(), POLLIN, 0};
      if (progress(strict) || poll(&completion, 1, static_cast<int>(kInspectionSeconds * 1000)) > 0) continue;
      cancelCheck(fmt::format("testing the path to rank {}", *peer));
    }
  }

  bool queuePut(int peer, const Put& put) override {
    PeerConnection* connection = peers_[peer].connection.get();
    if (connection == nullptr) return true;
    const size_t inFlight = shared_.inFlight.bytes;
    // An idle connection may always put, or a silent peer's bytes would hold up all others.
    const bool isTooMuch = mostBytesInFlight_ != 0 && inFlight != 0 &&
                           inFlight + put.bytes > mostBytesInFlight_ && !connection->isIdle();
    if (isTooMuch || !connection->put(put)) return false;
    count(put.bytes);
    list(peer);
    return true;
  }

  void queueControl(int peer, std::string_view message) override {
    if (!peers_[peer].connection) return;
    peers_[peer].connection->sendControl(message);
    count(message.size());
    list(peer);
  }

  void list(int peer) {
    if (!std::exchange(peers_[peer].listed, true)) issuing_.push_back(peer);
  }

  // A failure ends only that connection.
  template <class Use>
  void guard(int rank, const Use& use) {
    Peer& peer = peers_[rank];
    try {
      if (peer.connection) use(*peer.connection);
    } catch (const Error& error) {
      breakOff(peer, error);
    }
  }

  static void breakOff(Peer& peer, const Error& error) {
    peer.failed.raise(error.what(), kCloseMessageSeconds);
    peer.connection.reset();
  }

  bool takeCompletions(Handler& handler) {
    std::array<ibv_wc, 64> polled;  // Only the first `count` are set.
    const int count = ibv_poll_cq(completions_.get(), polled.size(), polled.data());
    if (count < 0)
      fail(ncclSystemError, "{}: the completion queue is broken; see dmesg", shared_.port.name());
    for (const ibv_wc& completion : std::span(polled.data(), count)) {
      if (Flusher::owns(completion)) {
        finishFlush(completion, handler);
        continue;
      }
      guard(PeerConnection::peerOf(completion), [&](PeerConnection& connection) {
        if (completion.status != IBV_WC_SUCCESS) {
          throw Error(ncclRemoteError, describeFailure(completion.status, completion.vendor_err));
        }
        if (!flusher_) return connection.complete(completion, handler);
        HoldingHandler holding(*flusher_, handler);
        connection.complete(completion, holding);
      });
    }
    if (flusher_) flusher_->start();
    return count != 0;
  }

  void finishFlush(const ibv_wc& completion, Handler& handler) {
    if (completion.status != IBV_WC_SUCCESS)
      fail(ncclSystemError, "a flush: {}", describeFailure(completion.status, completion.vendor_err));
    flusher_->finish(completion, [&](const HeldPuts::Arrival& arrival) {
      Peer& peer = peers_[arrival.peer];
      // The queue pairs may have broken since, as they do when a peer exits.
      if (!peer.socket || peer.isRefused) return;
      try {
        handler.onPut(arrival.peer, arrival.tag);
      } catch (const Error& error) {
        peer.isRefused = true;
        breakOff(peer, error);
      }
    });
  }

  // Only when the completion queue is empty, so that what the peer sent before it left has been delivered.
  bool inspect(int rank, Handler& handler) {
    Peer& peer = peers_[rank];
    if (!peer.socket) return false;
    for (const Alarm* alarm :
         {&peer.failed, &peer.watched.broken, &peer.watched.portDown, &peer.watched.peerGone}) {
      if (!alarm->ringing()) continue;
      const std::string reason =
          fmt::format("{}, peer {}: {}", shared_.port.name(), peer.socket.peer().host(), alarm->reason());
      const std::optional<std::string> closeMessage = readCloseMessage(peer.socket);
      end(peer);
      handler.onClosed(rank, closeMessage, reason);
      return true;
    }
    return false;
  }

  void end(Peer& peer) {
    watcher_->remove(peer.watched);
    peer.socket = {};
    peer.connection.reset();
  }

  double timeout_;
  size_t mostBytesInFlight_;  // Zero for no limit.
  std::shared_ptr<const Region> region_;
  PeerConnection::Shared shared_;
  std::shared_ptr<Watcher> watcher_;
  Watched watched_;  // The context of what all connections share.
  Owned<ibv_comp_channel> channel_;
  Owned<ibv_cq> completions_;
  std::optional<Flusher> flusher_;
  std::vector<Peer> peers_;
  std::vector<int> issuing_;  // Peers with work that the device has yet to be given.
  double inspected_ = 0;
};

}  // namespace

std::unique_ptr<RmaEndpoint> makeRmaEndpoint(std::shared_ptr<Device> device, const Port& port,
                                             RmaConfig config) {
  return std::make_unique<VerbsEndpoint>(std::move(device), port, std::move(config));
}

}  // namespace epccl::net::verbs
