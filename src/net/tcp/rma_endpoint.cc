// A socket for each peer.
//
// TCP costs a copy and much of the kernel's work in each direction, and the kernel serves a socket for one
// thread at a time. So given cores to spare, a pool of workers takes turns at the sockets along with the
// endpoint's own. Whichever reads a tag or a control message leaves it for the endpoint's thread, which alone
// calls the handler.
#include "net/tcp/rma_endpoint.h"

#include <sys/epoll.h>

#include <algorithm>
#include <bit>
#include <mutex>

#include "base/error.h"
#include "base/settings.h"
#include "net/tcp/frames.h"
#include "net/tcp/mpsc_queue.h"
#include "net/tcp/worker_pool.h"

namespace epccl::net::tcp {
namespace {

// About twice what a GPU takes from its header to the rows of a small batch.
constexpr double kLingerSeconds = 50e-6;
constexpr int kMostAutomaticThreads = 4;
constexpr size_t kWordBits = 64;

int workerCount(const RmaConfig& config) {
  auto threads = static_cast<int>(settings::integer("EPCCL_SOCKET_THREADS"));
  if (threads == 0) threads = std::min(config.cores, kMostAutomaticThreads);
  return std::min(threads, static_cast<int>(config.peers.size())) - 1;
}

class TcpEndpoint final : public RmaEndpoint {
 public:
  TcpEndpoint(std::shared_ptr<Device> device, RmaConfig rmaConfig)
      : RmaEndpoint(std::move(device), std::move(rmaConfig)),
        epoll_(epoll_create1(EPOLL_CLOEXEC)),
        sockets_(config().ranks),
        due_(config().ranks / kWordBits + 1),
        workers_(workerCount(config()), [this] { return takeTurns([] {}) != 0; }) {
    if (!epoll_) failErrno("cannot open an event descriptor (the limit is `ulimit -n`)");
    if (config().memory.onGpu)
      fail(ncclInvalidArgument, "TCP cannot reach GPU memory; stage it through the host");
  }

  bool progress(Handler& handler) override {
    // Only now, so that a put and its tag leave together.
    const bool lingers = !expected_.empty() && !lingerEnd_.expired();
    if (!lingers) {
      expected_.clear();
      for (const int peer : addressed_) markDue(peer);
      addressed_.clear();
      if (std::exchange(freshBytes_, 0) >= WorkerPool::kWorthwhileBytes) workers_.engage();
    }

    bool heard = false;
    const auto hear = [&] {
      heard |= received_.takeAll([&](const Received& received) { deliver(received, handler); });
    };
    const size_t bytes = takeTurns(hear);
    if (bytes >= WorkerPool::kWorthwhileBytes) workers_.engage();
    hear();
    return heard || bytes != 0 || lingers;
  }

  // A system call for a step's header alone would keep this thread from the rows behind it. All sockets wait,
  // since this thread would be as busy with one peer's rows.
  void expectPut(int peer) override {
    if (expected_.empty()) lingerEnd_ = Deadline::after(kLingerSeconds);
    expected_.push_back(peer);
  }

  // What was dropped with a connection does not count as gone until the handler knows.
  bool drained() const override { return unsent_ == 0 && received_.isEmpty(); }
  bool drainedFor(int peer) const override {
    PeerSocket& state = *sockets_[peer];
    const std::lock_guard lock(state.turn);
    return !state.isOpen || (state.fresh.isEmpty() && state.writer.queuedBytes() == 0);
  }
  bool closing() const override { return unsentClosing_ != 0; }

  int prepareToSleep() override {
    workers_.dismiss();  // what it read would wake nobody
    return epoll_.get();
  }

  void close(int peer, std::string_view closeMessage) override {
    PeerSocket& state = *sockets_[peer];
    if (!std::exchange(state.isOpen, false)) return;
    const std::lock_guard lock(state.turn);
    collectFrames(state);
    if (state.canSend) {
      unsent_ -= state.writer.queuedBytes();
      state.writer.dropUnbegun();
      state.writer.queue(textFrame(Frame::kClose, closeMessage));
      unsentClosing_ += state.writer.queuedBytes();
    }
    state.isClosing = true;
    send(peer);
  }

 private:
  struct PeerSocket {
    PeerSocket(const RmaEndpoint& endpoint, Socket connected)
        : socket(std::move(connected)), reader(endpoint) {}

    bool isOpen = true;  // As far as the endpoint's thread has heard.
    MpscQueue<Outgoing> fresh;

    std::mutex turn;  // For the rest.
    Socket socket;    // Empty once the connection has ended.
    FrameWriter writer;
    FrameReader reader;
    bool canSend = true;
    bool isFull = false;
    bool isClosing = false;
  };

  // A control message, a tag, or with a reason the end of a connection.
  struct Received {
    int peer;
    std::optional<std::string> text;
    std::optional<std::string> reason;
    uint32_t tag = 0;
  };

  static Outgoing textFrame(Frame::Kind kind, std::string_view text) {
    return {{kind, static_cast<uint32_t>(text.size()), 0}, nullptr, std::string(text)};
  }

  // ---- The endpoint's thread

  void attach(int peer, Socket socket) override {
    sockets_[peer] = std::make_unique<PeerSocket>(*this, std::move(socket));
    if (!watch(EPOLL_CTL_ADD, peer, EPOLLIN)) failErrno("epoll_ctl");
  }

  // The link rings bound what is queued, so nothing is refused.
  bool queuePut(int peer, const Put& put) override {
    std::erase(expected_, peer);
    if (!sockets_[peer]->isOpen) return true;
    queue(peer,
          {{Frame::kPut, put.bytes, put.to}, static_cast<const char*>(config().memory.data) + put.from, {}});
    queue(peer, {{Frame::kTag, 0, put.tag}, nullptr, {}});
    count(2 * sizeof(Frame) + put.bytes);
    return true;
  }
  void queueControl(int peer, std::string_view message) override {
    if (!sockets_[peer]->isOpen) return;
    queue(peer, textFrame(Frame::kControl, message));
    count(sizeof(Frame) + message.size());
  }

  void queue(int peer, Outgoing next) {
    PeerSocket& state = *sockets_[peer];
    freshBytes_ += next.bytes();
    unsent_ += next.bytes();
    state.fresh.add(std::move(next));
    if (addressed_.empty() || addressed_.back() != peer) addressed_.push_back(peer);
  }

  void deliver(const Received& received, Handler& handler) {
    PeerSocket& state = *sockets_[received.peer];
    if (!state.isOpen) return;
    if (received.reason) {
      state.isOpen = false;
      return handler.onClosed(received.peer, received.text, *received.reason);
    }
    try {
      received.text ? handler.onControl(received.peer, *received.text)
                    : handler.onPut(received.peer, received.tag);
    } catch (const Error& error) {
      {
        const std::lock_guard lock(state.turn);
        end(received.peer);
      }
      deliver({received.peer, std::nullopt, error.what()}, handler);
    }
  }

  // ---- Any thread

  // Ranks count from their neighbour, so that no rank is everyone's first.
  void markDue(int peer) {
    const size_t place = (peer + config().ranks - config().rank) % config().ranks;
    due_[place / kWordBits] |= uint64_t{1} << place % kWordBits;
  }

  // A turn at each socket that has work and that no other thread is at. Gives the bytes moved; any other
  // event counts as one.
  template <class AfterReading>
  size_t takeTurns(AfterReading afterReading) {
    size_t bytes = 0;
    for (size_t word = 0; word < due_.size(); ++word) {
      for (uint64_t left = due_[word]; left != 0; left &= left - 1) {
        const uint64_t bit = left & -left;
        const auto peer =
            static_cast<int>((word * kWordBits + std::countr_zero(left) + config().rank) % config().ranks);
        const std::unique_lock lock(sockets_[peer]->turn, std::try_to_lock);
        if (lock && (due_[word].fetch_and(~bit) & bit) != 0) bytes += 1 + send(peer);
      }
    }

    std::array<epoll_event, 64> events;  // Only the first `count` are set.
    const int count = epoll_wait(epoll_.get(), events.data(), events.size(), 0);
    for (const epoll_event& event : std::span(events.data(), std::max(count, 0))) {
      const auto peer = static_cast<int>(event.data.u32);
      std::unique_lock lock(sockets_[peer]->turn, std::try_to_lock);
      if (!lock || !sockets_[peer]->socket) continue;
      if ((event.events & EPOLLOUT) != 0) {
        setFull(peer, false);
        bytes += 1 + send(peer);
      }
      if ((event.events & ~EPOLLOUT) != 0) bytes += 1 + receive(peer);
      lock.unlock();
      afterReading();
    }
    return bytes;
  }

  // ---- Whoever has the socket's turn

  bool watch(int operation, int peer, uint32_t events) {
    epoll_event event{.events = events, .data = {.u32 = static_cast<uint32_t>(peer)}};
    return epoll_ctl(epoll_.get(), operation, sockets_[peer]->socket.fd(), &event) == 0;
  }

  // A socket that cannot be watched for room is tried again in every round instead.
  void setFull(int peer, bool isFull) {
    PeerSocket& state = *sockets_[peer];
    if (state.isFull != isFull)
      state.isFull = watch(EPOLL_CTL_MOD, peer, isFull ? EPOLLIN | EPOLLOUT : EPOLLIN) && isFull;
  }

  std::atomic<size_t>& unsentOf(const PeerSocket& state) {
    return state.isClosing ? unsentClosing_ : unsent_;
  }

  void collectFrames(PeerSocket& state) {
    state.fresh.takeAll([&](Outgoing& next) {
      state.canSend ? state.writer.queue(std::move(next)) : void(unsent_ -= next.bytes());
    });
  }

  void stopSending(PeerSocket& state) {
    state.canSend = false;
    unsentOf(state) -= std::exchange(state.writer, {}).queuedBytes();
    collectFrames(state);
  }

  size_t send(int peer) {
    PeerSocket& state = *sockets_[peer];
    collectFrames(state);
    const size_t before = state.writer.queuedBytes();
    if (before == 0 || state.isFull) return 0;
    try {
      const FrameWriter::Turn turn = state.writer.write(state.socket);
      unsentOf(state) -= before - state.writer.queuedBytes();
      setFull(peer, turn.filledSocket);
      if (state.writer.queuedBytes() != 0 && !state.isFull) markDue(peer);
      return turn.bytes;
    } catch (const Error&) {
      // What the peer sent before can still be read. Then reading ends too, and reports it.
      shutdown(state.socket.fd(), SHUT_RDWR);
      stopSending(state);
      return 0;
    }
  }

  size_t receive(int peer) {
    PeerSocket& state = *sockets_[peer];
    std::string reason = "it closed the connection";
    try {
      if (state.isClosing) {
        // Unread bytes would reset the socket, and could lose our close message.
        state.reader.discard(state.socket);
        return 0;
      }
      const size_t bytes = state.reader.read(state.socket, [&](const Frame& frame, std::string_view text) {
        received_.add(frame.kind == Frame::kTag
                          ? Received{.peer = peer, .tag = static_cast<uint32_t>(frame.value)}
                          : Received{peer, std::string(text)});
      });
      if (!state.reader.closeMessage()) return bytes;
    } catch (const Error& error) {
      reason = error.what();
    }
    received_.add({peer, state.reader.closeMessage(), reason});
    end(peer);
    return 0;
  }

  void end(int peer) {
    PeerSocket& state = *sockets_[peer];
    if (!state.socket) return;
    stopSending(state);
    (void)watch(EPOLL_CTL_DEL, peer, 0);
    state.socket = {};
  }

  Descriptor epoll_;
  std::vector<std::unique_ptr<PeerSocket>> sockets_;  // By rank.
  std::vector<int> addressed_;                        // Since the last progress(), with so many bytes.
  size_t freshBytes_ = 0;
  std::vector<int> expected_;  // Peers for whose puts all that waits, until then.
  Deadline lingerEnd_ = Deadline::after(0);

  std::vector<std::atomic<uint64_t>> due_;  // A bit for each socket that may have something to send.
  std::atomic<size_t> unsent_ = 0;          // Bytes of queued frames.
  std::atomic<size_t> unsentClosing_ = 0;
  MpscQueue<Received> received_;
  WorkerPool workers_;  // Last, since its threads use the rest.
};

}  // namespace

std::unique_ptr<RmaEndpoint> makeRmaEndpoint(std::shared_ptr<Device> device, RmaConfig config) {
  return std::make_unique<TcpEndpoint>(std::move(device), std::move(config));
}

}  // namespace epccl::net::tcp
