// A socket for each peer.
//
// TCP costs a copy and much of the kernel's work in each direction, and the kernel serves a socket for one
// thread at a time. So given cores to spare, a crew of threads takes turns at the sockets along with the
// mesh's own. Whichever reads a note leaves it for the mesh's thread, which alone calls the handler.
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

// Less than this at a time is not worth a second thread.
constexpr size_t kCrewBytes = 64 << 10;
constexpr int kMostAutomaticThreads = 4;
constexpr size_t kWordBits = 64;

int crewSize(const RmaConfig& shape) {
  auto threads = static_cast<int>(settings::integer("EPCCL_SOCKET_THREADS"));
  if (threads == 0) threads = std::min(shape.cores, kMostAutomaticThreads);
  return std::min(threads, static_cast<int>(shape.peers.size())) - 1;
}

class StreamMesh final : public RmaEndpoint {
 public:
  StreamMesh(std::shared_ptr<Device> device, RmaConfig meshShape)
      : RmaEndpoint(std::move(device), std::move(meshShape)),
        epoll_(epoll_create1(EPOLL_CLOEXEC)),
        lines_(shape().ranks),
        due_(shape().ranks / kWordBits + 1),
        crew_(crewSize(shape()), [this] { return takeTurns([] {}) != 0; }) {
    if (!epoll_) failErrno("cannot open an event descriptor (the limit is `ulimit -n`)");
    if (shape().memory.onGpu)
      fail(ncclInvalidArgument, "TCP cannot reach GPU memory; stage it through the host");
  }

  bool progress(Handler& handler) override {
    // Only now, so that a put and its note leave together.
    for (const int peer : addressed_) markDue(peer);
    addressed_.clear();
    if (std::exchange(freshBytes_, 0) >= kCrewBytes) crew_.engage();

    bool heard = false;
    const auto hear = [&] { heard |= news_.takeAll([&](const News& news) { deliver(news, handler); }); };
    const size_t bytes = takeTurns(hear);
    if (bytes >= kCrewBytes) crew_.engage();
    hear();
    return heard || bytes != 0;
  }

  // What was dropped with a connection does not count as gone until the handler knows.
  bool drained() const override { return unsent_ == 0 && news_.isEmpty(); }
  bool closing() const override { return unsentClosing_ != 0; }

  int prepareToSleep() override {
    crew_.dismiss();  // what it read would wake nobody
    return epoll_.get();
  }

  void close(int peer, std::string_view lastWords) override {
    Line& line = *lines_[peer];
    if (!std::exchange(line.isOpen, false)) return;
    const std::lock_guard lock(line.turn);
    collectFrames(line);
    if (line.canSend) {
      unsent_ -= line.writer.queuedBytes();
      line.writer.dropUnbegun();
      line.writer.queue(textFrame(Frame::kLastWords, lastWords));
      unsentClosing_ += line.writer.queuedBytes();
    }
    line.isClosing = true;
    send(peer);
  }

 private:
  struct Line {
    Line(const RmaEndpoint& mesh, Socket connected) : socket(std::move(connected)), reader(mesh) {}

    bool isOpen = true;  // As far as the mesh's thread has heard.
    Tray<Outgoing> fresh;

    std::mutex turn;  // For the rest.
    Socket socket;    // Empty once the connection has ended.
    FrameWriter writer;
    FrameReader reader;
    bool canSend = true;
    bool isFull = false;
    bool isClosing = false;
  };

  // A note, or with a reason the end of a connection.
  struct News {
    int peer;
    std::optional<std::string> text;
    std::optional<std::string> reason;
  };

  static Outgoing textFrame(Frame::Kind kind, std::string_view text) {
    return {{kind, static_cast<uint32_t>(text.size()), 0}, nullptr, std::string(text)};
  }

  // ---- The mesh's thread

  void attach(int peer, Socket socket) override {
    lines_[peer] = std::make_unique<Line>(*this, std::move(socket));
    if (!watch(EPOLL_CTL_ADD, peer, EPOLLIN)) failErrno("epoll_ctl");
  }

  void queuePut(int peer, size_t from, size_t to, size_t bytes) override {
    queue(peer, {{Frame::kPut, static_cast<uint32_t>(bytes), to},
                 static_cast<const char*>(shape().memory.data) + from,
                 {}});
  }
  void queueNote(int peer, std::string_view note) override { queue(peer, textFrame(Frame::kNote, note)); }

  void queueUrgentNote(int peer, std::string_view note) override {
    Outgoing next = textFrame(Frame::kNote, note);
    next.isUrgent = true;
    queue(peer, std::move(next));
  }

  void queue(int peer, Outgoing next) {
    Line& line = *lines_[peer];
    if (!line.isOpen) return;
    count(next.bytes());
    freshBytes_ += next.bytes();
    unsent_ += next.bytes();
    line.fresh.add(std::move(next));
    if (addressed_.empty() || addressed_.back() != peer) addressed_.push_back(peer);
  }

  void deliver(const News& news, Handler& handler) {
    Line& line = *lines_[news.peer];
    if (!line.isOpen) return;
    if (news.reason) {
      line.isOpen = false;
      return handler.onClosed(news.peer, news.text, *news.reason);
    }
    try {
      handler.onNote(news.peer, *news.text);
    } catch (const Error& error) {
      {
        const std::lock_guard lock(line.turn);
        end(news.peer);
      }
      deliver({news.peer, std::nullopt, error.what()}, handler);
    }
  }

  // ---- Any thread

  // Ranks count from their neighbour, so that no rank is everyone's first.
  void markDue(int peer) {
    const size_t place = (peer + shape().ranks - shape().rank) % shape().ranks;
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
            static_cast<int>((word * kWordBits + std::countr_zero(left) + shape().rank) % shape().ranks);
        const std::unique_lock lock(lines_[peer]->turn, std::try_to_lock);
        if (lock && (due_[word].fetch_and(~bit) & bit) != 0) bytes += 1 + send(peer);
      }
    }

    std::array<epoll_event, 64> events;  // Only the first `count` are set.
    const int count = epoll_wait(epoll_.get(), events.data(), events.size(), 0);
    for (const epoll_event& event : std::span(events.data(), std::max(count, 0))) {
      const auto peer = static_cast<int>(event.data.u32);
      std::unique_lock lock(lines_[peer]->turn, std::try_to_lock);
      if (!lock || !lines_[peer]->socket) continue;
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

  // ---- Whoever has the line's turn

  bool watch(int operation, int peer, uint32_t events) {
    epoll_event event{.events = events, .data = {.u32 = static_cast<uint32_t>(peer)}};
    return epoll_ctl(epoll_.get(), operation, lines_[peer]->socket.fd(), &event) == 0;
  }

  // A socket that cannot be watched for room is tried again in every round instead.
  void setFull(int peer, bool isFull) {
    Line& line = *lines_[peer];
    if (line.isFull != isFull)
      line.isFull = watch(EPOLL_CTL_MOD, peer, isFull ? EPOLLIN | EPOLLOUT : EPOLLIN) && isFull;
  }

  std::atomic<size_t>& unsentOf(const Line& line) { return line.isClosing ? unsentClosing_ : unsent_; }

  void collectFrames(Line& line) {
    line.fresh.takeAll([&](Outgoing& next) {
      line.canSend ? line.writer.queue(std::move(next)) : void(unsent_ -= next.bytes());
    });
  }

  void stopSending(Line& line) {
    line.canSend = false;
    unsentOf(line) -= std::exchange(line.writer, {}).queuedBytes();
    collectFrames(line);
  }

  size_t send(int peer) {
    Line& line = *lines_[peer];
    collectFrames(line);
    const size_t before = line.writer.queuedBytes();
    if (before == 0 || line.isFull) return 0;
    try {
      const FrameWriter::Turn turn = line.writer.write(line.socket);
      unsentOf(line) -= before - line.writer.queuedBytes();
      setFull(peer, turn.filledSocket);
      if (line.writer.queuedBytes() != 0 && !line.isFull) markDue(peer);
      return turn.bytes;
    } catch (const Error&) {
      // What the peer sent before can still be read. Then reading ends too, and reports it.
      shutdown(line.socket.fd(), SHUT_RDWR);
      stopSending(line);
      return 0;
    }
  }

  size_t receive(int peer) {
    Line& line = *lines_[peer];
    std::string reason = "it closed the connection";
    try {
      if (line.isClosing) {
        line.reader.discard(
            line.socket);  // unread bytes would reset the socket, and could lose our last words
        return 0;
      }
      const size_t bytes = line.reader.read(line.socket, [&](std::string_view note) {
        news_.add({peer, std::string(note), std::nullopt});
      });
      if (!line.reader.lastWords()) return bytes;
    } catch (const Error& error) {
      reason = error.what();
    }
    news_.add({peer, line.reader.lastWords(), reason});
    end(peer);
    return 0;
  }

  void end(int peer) {
    Line& line = *lines_[peer];
    if (!line.socket) return;
    stopSending(line);
    (void)watch(EPOLL_CTL_DEL, peer, 0);
    line.socket = {};
  }

  Descriptor epoll_;
  std::vector<std::unique_ptr<Line>> lines_;  // By rank.
  std::vector<int> addressed_;                // Since the last progress(), with so many bytes.
  size_t freshBytes_ = 0;

  std::vector<std::atomic<uint64_t>> due_;  // A bit for each line that may have something to send.
  std::atomic<size_t> unsent_ = 0;          // Bytes of queued frames.
  std::atomic<size_t> unsentClosing_ = 0;
  Tray<News> news_;
  Crew crew_;  // Last, since its threads use the rest.
};

}  // namespace

std::unique_ptr<RmaEndpoint> makeRmaEndpoint(std::shared_ptr<Device> device, RmaConfig shape) {
  return std::make_unique<StreamMesh>(std::move(device), std::move(shape));
}

}  // namespace epccl::net::tcp
