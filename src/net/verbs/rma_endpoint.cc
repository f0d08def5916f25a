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
#include "net/verbs/connection_info.h"
#include "net/verbs/flush_sink.h"
#include "net/verbs/peer_connection.h"

namespace epccl::net::verbs {
namespace {

constexpr double kInspectionSeconds = 0.02;
// A peer that closes may break the queue pairs before its close message arrives.
constexpr double kCloseMessageSeconds = 0.25;
// It must fit an idle socket.
constexpr size_t kLongestCloseMessage = 2048;

// Makes what the NIC has written to a GPU safe to read there.
class Flusher {
 public:
  Flusher(const PeerConnection::Shared& shared, Watched& watched)
      : sink_(*shared.port.adapter),
        completions_(shared.port.adapter->createCompletionQueue(2, watched)),
        pair_(shared.port, completions_.get(), &watched, {0, 1, 1, IBV_ACCESS_REMOTE_READ}) {
    pair_.connect(shared.info, shared.info, pair_.number(), shared.retries);
  }

  // It never leaves the machine, so it takes microseconds.
  void flush(uint64_t address, uint32_t key, double timeoutSeconds) {
    sink_.postRead(pair_, address, key, nullptr);
    ibv_wc completion{.status = IBV_WC_GENERAL_ERR};
    for (const double began = coarseNow(); ibv_poll_cq(completions_.get(), 1, &completion) == 0;) {
      if (coarseNow() - began > timeoutSeconds)
        fail(ncclSystemError, "a flush: {}", describeSilence(timeoutSeconds));
    }
    if (completion.status != IBV_WC_SUCCESS) {
      fail(ncclSystemError, "a flush: {}", describeFailure(completion.status, completion.vendor_err));
    }
    pair_.retire(completion.wr_id);
  }

 private:
  FlushSink sink_;
  Owned<ibv_cq> completions_;
  QueuePair pair_;
};

class VerbsEndpoint final : public RmaEndpoint {
 public:
  VerbsEndpoint(std::shared_ptr<Device> device, const Port& port, RmaConfig rmaConfig)
      : RmaEndpoint(std::move(device), std::move(rmaConfig)),
        timeout_(settings::seconds("EPCCL_TIMEOUT")),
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
    createCompletionQueue();
    if (config().flushes) flusher_.emplace(shared_, watched_);
    logInfo("rank {}: {} uses GID {}, MTU {}", config().rank, port.name(), shared_.info.gid.toString(),
            mtuBytes(shared_.info.mtu));
  }

  ~VerbsEndpoint() override {
    for (const Peer& peer : peers_) watcher_->remove(peer.watched);
  }

  bool progress(Handler& handler) override {
    bool moved = false;
    for (const int peer : sending_)
      guard(peer, [&](PeerConnection& connection) { moved |= connection.issue(); });
    moved |= takeCompletions(handler);
    std::erase_if(sending_, [&](int peer) {
      peers_[peer].listed = peers_[peer].connection && !peers_[peer].connection->isIdle();
      return !peers_[peer].listed;
    });
    if (const double now = coarseNow(); !moved && now - inspected_ > kInspectionSeconds) {
      inspected_ = now;
      if (watched_.broken.ringing())
        fail(ncclSystemError, "{}: {}", shared_.port.name(), watched_.broken.reason());
      for (const int peer : config().peers) moved |= inspect(peer, handler);
    }
    return moved;
  }

  bool drained() const override { return sending_.empty(); }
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
    const auto bytes = static_cast<uint32_t>(std::min(closeMessage.size(), kLongestCloseMessage));
    std::string message(reinterpret_cast<const char*>(&bytes), sizeof bytes);
    message.append(closeMessage.substr(0, bytes));
    try {
      (void)peer.socket.sendSome(message.data(), message.size());
    } catch (const Error& error) {
      logTrace("rank {} had gone first: {}", rank, error.what());
    }
    end(peer);
  }

 private:
  struct Peer {
    Socket socket;  // Until the end has been reported.
    Watched watched;
    Alarm failed;
    std::unique_ptr<PeerConnection> connection;  // Until it fails.
    bool listed = false;                         // In sending_.
  };

  // Every place in every queue may hold a completion at once, when an error flushes them.
  void createCompletionQueue() {
    constexpr size_t kPlaces = 8192;  // Over all queues of one direction, while each is deep enough.
    constexpr size_t kLeastDepth = 32;
    constexpr size_t kMostDepth = 256;
    const Adapter& adapter = *shared_.port.adapter;
    const size_t pairs = std::max<size_t>(config().peers.size(), 1) * shared_.info.qpCount;
    shared_.depth =
        std::min({std::clamp(kPlaces / pairs, kLeastDepth, kMostDepth),
                  static_cast<size_t>(adapter.limits().max_qp_wr), adapter.limits().max_cqe / (2 * pairs)});
    if (shared_.depth == 0) {
      fail(ncclSystemError, "{} cannot serve {} queue pairs; lower EPCCL_IB_QPS_PER_CONNECTION",
           adapter.name(), pairs);
    }
    completions_ = adapter.createCompletionQueue(2 * pairs * shared_.depth, watched_, channel_.get());
    shared_.completions = completions_.get();
  }

  Details describe(int rank) override {
    Peer& peer = peers_[rank];
    peer.watched.port = shared_.port.number;
    peer.watched.gid = shared_.info.gid;
    peer.watched.retrySeconds = shared_.retries.seconds();
    peer.connection = std::make_unique<PeerConnection>(shared_, rank, peer.watched);
    return detailsOf(peer.connection->local());
  }

  void join(int rank, const SocketAddress& address, const Details& theirs) override {
    peers_[rank].connection->connect(connectionInfoIn(theirs, address), address);
  }

  void attach(int rank, Socket socket) override {
    Peer& peer = peers_[rank];
    peer.socket = std::move(socket);
    peer.watched.socket = peer.socket.fd();
    watcher_->add(peer.watched);
  }

  void testPaths(const CancelCheck& cancelCheck) override {
    struct Strict final : Handler {
      void onControl(int /*peer*/, std::string_view /*message*/) override {
        fail(ncclRemoteError, "it sent a control message too soon");
      }
      void onClosed(int peer, const std::optional<std::string>& /*closeMessage*/,
                    const std::string& reason) override {
        fail(ncclRemoteError, "cannot reach rank {}: {}", peer, reason);
      }
    } strict;
    for (const int peer : config().peers)
      sendTo(peer, [&](PeerConnection& connection) { connection.probe(config().targetOffset); });
    while (!drained() ||
           std::ranges::any_of(config().peers, [&](int peer) { return !peers_[peer].connection; })) {
      pollfd completion{prepareToSleep(), POLLIN, 0};
      if (progress(strict) || poll(&completion, 1, static_cast<int>(kInspectionSeconds * 1000)) > 0) continue;
      cancelCheck(drained() ? "testing the paths"
                            : fmt::format("testing the path to rank {}", sending_.front()));
    }
  }

  void queuePut(int peer, size_t from, size_t to, size_t bytes) override {
    sendTo(peer, [&](PeerConnection& connection) {
      connection.put(from, to, bytes);
      count(bytes);
    });
  }
  void queueControl(int peer, std::string_view message) override {
    sendTo(peer, [&](PeerConnection& connection) {
      connection.sendControl(message);
      count(message.size());
    });
  }

  template <class Use>
  void sendTo(int rank, const Use& use) {
    Peer& peer = peers_[rank];
    if (!peer.connection) return;
    use(*peer.connection);
    if (!std::exchange(peer.listed, true)) sending_.push_back(rank);
  }

  // A failure ends only that connection.
  template <class Use>
  void guard(int rank, const Use& use) {
    Peer& peer = peers_[rank];
    try {
      if (peer.connection) use(*peer.connection);
    } catch (const Error& error) {
      peer.failed.raise(error.what(), kCloseMessageSeconds);
      peer.connection.reset();
    }
  }

  bool takeCompletions(Handler& handler) {
    std::array<ibv_wc, 64> polled;  // Only the first `count` are set.
    const int count = ibv_poll_cq(completions_.get(), polled.size(), polled.data());
    if (count < 0)
      fail(ncclSystemError, "{}: the completion queue is broken; see dmesg", shared_.port.name());
    const std::span completions(polled.data(), count);
    const auto isControl = [](const ibv_wc& one) {
      return one.status == IBV_WC_SUCCESS && one.opcode == IBV_WC_RECV;
    };
    if (flusher_ && std::ranges::any_of(completions, isControl)) {
      flusher_->flush(shared_.info.memoryAddress + config().targetOffset, shared_.info.memoryKey, timeout_);
    }
    for (const ibv_wc& completion : completions) {
      const int rank = PeerConnection::peerOf(completion);
      guard(rank, [&](PeerConnection& connection) {
        if (completion.status != IBV_WC_SUCCESS) {
          throw Error(ncclRemoteError, describeFailure(completion.status, completion.vendor_err));
        }
        connection.complete(completion);
        if (isControl(completion)) connection.deliver(rank, handler);
      });
    }
    return count != 0;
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

  static std::optional<std::string> readCloseMessage(const Socket& socket) {
    std::string message(sizeof(uint32_t) + kLongestCloseMessage, '\0');
    message.resize(std::max<ssize_t>(recv(socket.fd(), message.data(), message.size(), MSG_DONTWAIT), 0));
    return closeMessageIn(message);
  }

  void end(Peer& peer) {
    watcher_->remove(peer.watched);
    peer.socket = {};
    peer.connection.reset();
  }

  double timeout_;
  std::shared_ptr<const Region> region_;
  PeerConnection::Shared shared_;
  std::shared_ptr<Watcher> watcher_;
  Watched watched_;  // The context of what all connections share.
  Owned<ibv_comp_channel> channel_;
  Owned<ibv_cq> completions_;
  std::optional<Flusher> flusher_;
  std::vector<Peer> peers_;
  std::vector<int> sending_;  // Includes every peer whose connection is not idle.
  double inspected_ = 0;
};

}  // namespace

std::optional<std::string> closeMessageIn(std::string_view message) {
  uint32_t bytes = 0;
  message.copy(reinterpret_cast<char*>(&bytes), sizeof bytes);
  if (message.size() != sizeof bytes + bytes) return std::nullopt;
  return std::string(message.substr(sizeof bytes));
}

std::unique_ptr<RmaEndpoint> makeRmaEndpoint(std::shared_ptr<Device> device, const Port& port,
                                             RmaConfig config) {
  return std::make_unique<VerbsEndpoint>(std::move(device), port, std::move(config));
}

}  // namespace epccl::net::verbs
