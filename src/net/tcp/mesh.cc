// A socket for each peer. All that is queued for one leaves in a single system call, and a put is read
// straight into its place.
#include "net/tcp/mesh.h"

#include <sys/epoll.h>

#include <algorithm>
#include <cstring>
#include <deque>

#include "base/error.h"

namespace epccl::net::tcp {
namespace {

constexpr size_t kStageBytes = 4096;
// Read along with the end of a put: enough for the note that follows it and the next frame.
constexpr size_t kLookAheadBytes = 128;
// Read from one peer before the others get their turn.
constexpr size_t kTurnBytes = 256 << 10;

class StreamMesh final : public Mesh {
 public:
  StreamMesh(std::shared_ptr<Device> device, MeshShape meshShape)
      : Mesh(std::move(device), std::move(meshShape)),
        epoll_(epoll_create1(EPOLL_CLOEXEC)),
        lines_(shape().ranks) {
    if (!epoll_) failErrno("epoll_create1");
    if (shape().memory.onGpu)
      fail(ncclInvalidArgument, "TCP cannot reach GPU memory; stage it through the host");
  }

  bool progress(Handler& handler) override {
    bool moved = sendAll();
    std::array<epoll_event, 64> events;  // Only the first `count` are set.
    const int count = epoll_wait(epoll_.get(), events.data(), events.size(), 0);
    for (const epoll_event& event : std::span(events.data(), std::max(count, 0))) {
      const auto peer = static_cast<int>(event.data.u32);
      if ((event.events & EPOLLOUT) != 0) setBlocked(peer, false);
      if ((event.events & ~EPOLLOUT) != 0) receive(peer, handler);
      moved = true;
    }
    return moved;
  }

  bool drained() const override { return !anySending(State::kOpen); }
  bool closing() const override { return anySending(State::kClosing); }
  int prepareToSleep() override { return epoll_.get(); }

  void close(int peer, std::string_view lastWords) override {
    Line& line = *lines_[peer];
    if (line.state != State::kOpen) return;
    // A frame that has begun must end. If it is a put, the note that would vouch for it is dropped.
    line.queue.resize(line.sent != 0 ? 1 : 0);
    queue(peer, {Frame::kLastWords, static_cast<uint32_t>(lastWords.size()), 0}, nullptr, lastWords);
    line.state = State::kClosing;
    send(peer);
  }

 private:
  enum class State { kOpen, kClosing, kEnded };

  struct Outgoing {
    Frame frame;
    char* data;  // Of a put.
    std::string text;
  };

  struct Line {
    Socket socket;
    State state = State::kOpen;

    std::deque<Outgoing> queue;
    size_t sent = 0;       // Of the first in the queue.
    bool listed = false;   // In sending_.
    bool blocked = false;  // The socket is full.
    bool broken = false;   // Sending has failed, but what the peer sent before can still be read.

    std::string stage =
        std::string(kStageBytes, '\0');  // Bytes whose place was not known when they were read.
    size_t staged = 0;
    char* target = nullptr;  // Of the rest of a put.
    size_t missing = 0;
  };

  char* memory() const { return static_cast<char*>(shape().memory.data); }

  void watch(int operation, int peer, uint32_t events) {
    epoll_event event{.events = events, .data = {.u32 = static_cast<uint32_t>(peer)}};
    if (epoll_ctl(epoll_.get(), operation, lines_[peer]->socket.fd(), &event) != 0) failErrno("epoll_ctl");
  }

  void attach(int peer, Socket socket) override {
    lines_[peer] = std::make_unique<Line>(Line{.socket = std::move(socket)});
    watch(EPOLL_CTL_ADD, peer, EPOLLIN);
  }

  void end(int peer) {
    watch(EPOLL_CTL_DEL, peer, 0);
    *lines_[peer] = {.state = State::kEnded, .listed = lines_[peer]->listed, .stage = {}};
  }

  // ---- Sending

  void queuePut(int peer, size_t from, size_t to, size_t bytes) override {
    queue(peer, {Frame::kPut, static_cast<uint32_t>(bytes), to}, memory() + from, {});
  }
  void queueNote(int peer, std::string_view note) override {
    queue(peer, {Frame::kNote, static_cast<uint32_t>(note.size()), 0}, nullptr, note);
  }

  void queue(int peer, const Frame& frame, char* data, std::string_view text) {
    Line& line = *lines_[peer];
    if (line.state != State::kOpen || line.broken) return;
    line.queue.push_back({frame, data, std::string(text)});
    count(sizeof frame + frame.bytes);
    if (!std::exchange(line.listed, true)) sending_.push_back(peer);
  }

  bool anySending(State state) const {
    return std::ranges::any_of(
        sending_, [&](int peer) { return lines_[peer]->state == state && !lines_[peer]->queue.empty(); });
  }

  void setBlocked(int peer, bool blocked) {
    if (std::exchange(lines_[peer]->blocked, blocked) == blocked) return;
    watch(EPOLL_CTL_MOD, peer, blocked ? EPOLLIN | EPOLLOUT : EPOLLIN);
  }

  bool sendAll() {
    bool moved = false;
    for (const int peer : sending_) moved |= send(peer);
    std::erase_if(sending_, [&](int peer) {
      Line& line = *lines_[peer];
      line.listed = !line.queue.empty();
      return !line.listed;
    });
    return moved;
  }

  bool send(int peer) {
    Line& line = *lines_[peer];
    if (line.blocked || line.queue.empty()) return false;
    std::array<iovec, 64> pieces;  // Only the first `count` are set.
    size_t count = 0;
    size_t offered = 0;
    size_t skip = line.sent;
    const auto add = [&](void* data, size_t bytes) {
      const size_t skipped = std::min(skip, bytes);
      skip -= skipped;
      offered += bytes - skipped;
      if (skipped < bytes) pieces[count++] = {static_cast<char*>(data) + skipped, bytes - skipped};
    };
    for (Outgoing& next : line.queue) {
      add(&next.frame, sizeof next.frame);
      add(next.data != nullptr ? next.data : next.text.data(), next.frame.bytes);
      if (count + 2 > pieces.size() || (offered >= kTurnBytes && next.data == nullptr)) break;
    }

    size_t taken = 0;
    try {
      taken = line.socket.sendSome(std::span(pieces.data(), count));
    } catch (const Error&) {
      line.broken = true;
      line.queue.clear();
      line.sent = 0;
      shutdown(line.socket.fd(), SHUT_RDWR);  // So that reading ends too, and reports it.
      return true;
    }
    for (line.sent += taken; !line.queue.empty() && line.sent >= sizeof(Frame) + line.queue[0].frame.bytes;) {
      line.sent -= sizeof(Frame) + line.queue[0].frame.bytes;
      line.queue.pop_front();
    }
    setBlocked(peer, taken < offered);
    return taken != 0;
  }

  // ---- Receiving

  void receive(int peer, Handler& handler) {
    Line& line = *lines_[peer];
    std::optional<std::string> lastWords;
    std::string reason = "it closed the connection";
    try {
      // Closing a socket with unread bytes would reset it, and last words could be lost.
      if (line.state == State::kClosing) return void(line.socket.receiveSome(line.stage.data(), kStageBytes));
      for (size_t turn = 0; !lastWords;) {
        const size_t room = line.missing != 0 ? kLookAheadBytes : line.stage.size() - line.staged;
        const size_t wanted = line.missing + room;
        std::array<iovec, 2> pieces{{{line.target, line.missing}, {line.stage.data() + line.staged, room}}};
        const size_t got = line.socket.receiveSome(pieces);
        const size_t placed = std::min(got, line.missing);
        line.target += placed;
        line.missing -= placed;
        line.staged += got - placed;
        lastWords = takeFrames(peer, handler);
        if (!lastWords && (got < wanted || (turn += got) >= kTurnBytes)) return;
      }
    } catch (const Error& error) {
      reason = error.what();
    }
    const bool wasOpen = line.state == State::kOpen;
    end(peer);
    if (wasOpen) handler.onClosed(peer, lastWords, reason);
  }

  // Empties the stage of all but an unfinished frame, and returns the last words if it comes to them.
  std::optional<std::string> takeFrames(int peer, Handler& handler) {
    Line& line = *lines_[peer];
    std::string_view rest(line.stage.data(), line.staged);
    size_t needed = 0;
    for (Frame frame{}; rest.size() >= sizeof frame;) {
      std::memcpy(&frame, rest.data(), sizeof frame);
      const bool isText = frame.kind == Frame::kNote || frame.kind == Frame::kLastWords;
      if (isText ? frame.bytes > kLargestNote
                 : frame.kind != Frame::kPut || !isInWindow(frame.offset, frame.bytes)) {
        fail(ncclRemoteError, "{} sent a malformed frame", line.socket.peer().toString());
      }
      const std::string_view body = rest.substr(sizeof frame, frame.bytes);
      if (!isText) {
        line.target = memory() + frame.offset + body.copy(memory() + frame.offset, body.size());
        line.missing = frame.bytes - body.size();
      } else if (body.size() < frame.bytes) {
        needed = sizeof frame + frame.bytes;
        break;
      } else if (frame.kind == Frame::kLastWords) {
        return std::string(body);
      } else {
        handler.onNote(peer, body);
      }
      rest.remove_prefix(sizeof frame + body.size());
    }
    line.staged = rest.size();
    std::memmove(line.stage.data(), rest.data(), rest.size());
    if (needed > line.stage.size()) line.stage.resize(needed);
    return std::nullopt;
  }

  Descriptor epoll_;
  std::vector<std::unique_ptr<Line>> lines_;  // By rank.
  std::vector<int> sending_;                  // Includes every peer whose queue holds anything.
};

}  // namespace

std::unique_ptr<Mesh> makeMesh(std::shared_ptr<Device> device, MeshShape shape) {
  return std::make_unique<StreamMesh>(std::move(device), std::move(shape));
}

}  // namespace epccl::net::tcp
