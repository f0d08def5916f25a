// All lines share one completion queue, so idle ones cost nothing. The socket over which a line was made
// stays open: last words travel on it, and its closing is the only sign of a death that a receiver gets. A
// peer that only acknowledges nothing may be stopped in a debugger, so that is for the caller's time-out to
// judge.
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
// A peer that closes may break the queue pairs before its last words arrive.
constexpr double kLastWordsSeconds = 0.25;
// They must fit an idle socket.
constexpr size_t kLongestLastWords = 2048;

// Makes what the NIC has written to a GPU safe to read there.
class Flusher {
 public:
  Flusher(const MeshLine::Shared& shared, Watched& watched)
      : sink_(*shared.port.adapter),
        completions_(shared.port.adapter->createCompletionQueue(2, watched)),
        pair_(shared.port, completions_.get(), &watched, {0, 1, 1, IBV_ACCESS_REMOTE_READ}) {
    pair_.connect(shared.endpoint, shared.endpoint, pair_.number(), shared.retries);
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

class PairMesh final : public RmaEndpoint {
 public:
  PairMesh(std::shared_ptr<Device> device, const Port& port, RmaConfig meshShape)
      : RmaEndpoint(std::move(device), std::move(meshShape)),
        timeout_(settings::seconds("EPCCL_TIMEOUT")),
        region_(port.adapter->registerMemory(shape().memory)),
        shared_{port, endpointAt(port), region_->localKey, region_->onGpu, Retries::fromSettings()},
        watcher_(port.adapter->watcher()),
        channel_(ibv().createChannel(port.adapter->context())),
        peers_(shape().ranks) {
    if (!channel_ || fcntl(channel_->fd, F_SETFL, O_NONBLOCK) != 0)
      port.adapter->failTo("create a completion channel");
    chooseService(shared_.endpoint, {});
    shared_.endpoint.tableAddress = reinterpret_cast<uintptr_t>(shape().memory.data);
    shared_.endpoint.tableKey = region_->remoteKey;
    createCompletionQueue();
    if (shape().flushes) flusher_.emplace(shared_, watched_);
    logInfo("rank {}: {} uses GID {}, MTU {}", shape().rank, port.name(), shared_.endpoint.gid.toString(),
            mtuBytes(shared_.endpoint.mtu));
  }

  ~PairMesh() override {
    for (const Peer& peer : peers_) watcher_->remove(peer.watched);
  }

  bool progress(Handler& handler) override {
    bool moved = false;
    for (const int peer : sending_) guard(peer, [&](MeshLine& line) { moved |= line.issue(); });
    moved |= takeCompletions(handler);
    std::erase_if(sending_, [&](int peer) {
      peers_[peer].listed = peers_[peer].line && !peers_[peer].line->isIdle();
      return !peers_[peer].listed;
    });
    if (const double now = coarseNow(); !moved && now - inspected_ > kInspectionSeconds) {
      inspected_ = now;
      if (watched_.broken.ringing())
        fail(ncclSystemError, "{}: {}", shared_.port.name(), watched_.broken.reason());
      for (const int peer : shape().peers) moved |= inspect(peer, handler);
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

  void close(int rank, std::string_view lastWords) override {
    Peer& peer = peers_[rank];
    if (!peer.socket) return;
    const auto bytes = static_cast<uint32_t>(std::min(lastWords.size(), kLongestLastWords));
    std::string message(reinterpret_cast<const char*>(&bytes), sizeof bytes);
    message.append(lastWords.substr(0, bytes));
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
    std::unique_ptr<MeshLine> line;  // Until it fails.
    bool listed = false;             // In sending_.
  };

  // Every place in every queue may hold a completion at once, when an error flushes them.
  void createCompletionQueue() {
    constexpr size_t kPlaces = 8192;  // Over all queues of one direction, while each is deep enough.
    constexpr size_t kLeastDepth = 32;
    constexpr size_t kMostDepth = 256;
    const Adapter& adapter = *shared_.port.adapter;
    const size_t pairs = std::max<size_t>(shape().peers.size(), 1) * shared_.endpoint.pairCount;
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
    peer.watched.gid = shared_.endpoint.gid;
    peer.watched.retrySeconds = shared_.retries.seconds();
    peer.line = std::make_unique<MeshLine>(shared_, rank, peer.watched);
    return detailsOf(peer.line->local());
  }

  void join(int rank, const SocketAddress& address, const Details& theirs) override {
    peers_[rank].line->connect(endpointIn(theirs, address), address);
  }

  void attach(int rank, Socket socket) override {
    Peer& peer = peers_[rank];
    peer.socket = std::move(socket);
    peer.watched.socket = peer.socket.fd();
    watcher_->add(peer.watched);
  }

  void prove(const Patience& patience) override {
    struct Strict final : Handler {
      void onNote(int /*peer*/, std::string_view /*note*/) override {
        fail(ncclRemoteError, "it sent a note too soon");
      }
      void onClosed(int peer, const std::optional<std::string>& /*lastWords*/,
                    const std::string& reason) override {
        fail(ncclRemoteError, "cannot reach rank {}: {}", peer, reason);
      }
    } strict;
    for (const int peer : shape().peers)
      sendTo(peer, [&](MeshLine& line) { line.probe(shape().windowOffset); });
    while (!drained() || std::ranges::any_of(shape().peers, [&](int peer) { return !peers_[peer].line; })) {
      pollfd completion{prepareToSleep(), POLLIN, 0};
      if (progress(strict) || poll(&completion, 1, static_cast<int>(kInspectionSeconds * 1000)) > 0) continue;
      patience(drained() ? "proving the paths"
                         : fmt::format("proving the path to rank {}", sending_.front()));
    }
  }

  void queuePut(int peer, size_t from, size_t to, size_t bytes) override {
    sendTo(peer, [&](MeshLine& line) {
      line.put(from, to, bytes);
      count(bytes);
    });
  }
  void queueNote(int peer, std::string_view note) override {
    sendTo(peer, [&](MeshLine& line) {
      line.note(note);
      count(note.size());
    });
  }

  template <class Use>
  void sendTo(int rank, const Use& use) {
    Peer& peer = peers_[rank];
    if (!peer.line) return;
    use(*peer.line);
    if (!std::exchange(peer.listed, true)) sending_.push_back(rank);
  }

  // A failure ends only that line.
  template <class Use>
  void guard(int rank, const Use& use) {
    Peer& peer = peers_[rank];
    try {
      if (peer.line) use(*peer.line);
    } catch (const Error& error) {
      peer.failed.raise(error.what(), kLastWordsSeconds);
      peer.line.reset();
    }
  }

  bool takeCompletions(Handler& handler) {
    std::array<ibv_wc, 64> polled;  // Only the first `count` are set.
    const int count = ibv_poll_cq(completions_.get(), polled.size(), polled.data());
    if (count < 0)
      fail(ncclSystemError, "{}: the completion queue is broken; see dmesg", shared_.port.name());
    const std::span completions(polled.data(), count);
    const auto isNote = [](const ibv_wc& one) {
      return one.status == IBV_WC_SUCCESS && one.opcode == IBV_WC_RECV;
    };
    if (flusher_ && std::ranges::any_of(completions, isNote)) {
      flusher_->flush(shared_.endpoint.tableAddress + shape().windowOffset, shared_.endpoint.tableKey,
                      timeout_);
    }
    for (const ibv_wc& completion : completions) {
      const int rank = MeshLine::peerOf(completion);
      guard(rank, [&](MeshLine& line) {
        if (completion.status != IBV_WC_SUCCESS) {
          throw Error(ncclRemoteError, describeFailure(completion.status, completion.vendor_err));
        }
        line.complete(completion);
        if (isNote(completion)) line.deliver(rank, handler);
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
      const std::optional<std::string> lastWords = readLastWords(peer.socket);
      end(peer);
      handler.onClosed(rank, lastWords, reason);
      return true;
    }
    return false;
  }

  static std::optional<std::string> readLastWords(const Socket& socket) {
    std::string message(sizeof(uint32_t) + kLongestLastWords, '\0');
    message.resize(std::max<ssize_t>(recv(socket.fd(), message.data(), message.size(), MSG_DONTWAIT), 0));
    return lastWordsIn(message);
  }

  void end(Peer& peer) {
    watcher_->remove(peer.watched);
    peer.socket = {};
    peer.line.reset();
  }

  double timeout_;
  std::shared_ptr<const Region> region_;
  MeshLine::Shared shared_;
  std::shared_ptr<Watcher> watcher_;
  Watched watched_;  // The context of what all lines share.
  Owned<ibv_comp_channel> channel_;
  Owned<ibv_cq> completions_;
  std::optional<Flusher> flusher_;
  std::vector<Peer> peers_;
  std::vector<int> sending_;  // Includes every peer whose line is not idle.
  double inspected_ = 0;
};

}  // namespace

std::optional<std::string> lastWordsIn(std::string_view message) {
  uint32_t bytes = 0;
  message.copy(reinterpret_cast<char*>(&bytes), sizeof bytes);
  if (message.size() != sizeof bytes + bytes) return std::nullopt;
  return std::string(message.substr(sizeof bytes));
}

std::unique_ptr<RmaEndpoint> makeRmaEndpoint(std::shared_ptr<Device> device, const Port& port,
                                             RmaConfig shape) {
  return std::make_unique<PairMesh>(std::move(device), port, std::move(shape));
}

}  // namespace epccl::net::verbs
