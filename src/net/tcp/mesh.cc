// A socket for each peer. A put is read straight into its place.
#include "net/tcp/mesh.h"

#include <sys/epoll.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "net/tcp/outbox.h"

namespace epccl::net::tcp {
namespace {

constexpr size_t kStageBytes = 4096;
// Read along with the end of a put: enough for the note that follows it and the next frame.
constexpr size_t kLookAheadBytes = 128;
// A core for the caller, one for the mesh, and one to spare.
constexpr int kCoresForASendingThread = 3;

class StreamMesh final : public Mesh {
 public:
  StreamMesh(std::shared_ptr<Device> device, MeshShape meshShape)
      : Mesh(std::move(device), std::move(meshShape)),
        epoll_(epoll_create1(EPOLL_CLOEXEC)),
        lines_(shape().ranks),
        outbox_(shape().ranks, shape().cores >= kCoresForASendingThread) {
    if (!epoll_) failErrno("epoll_create1");
    watch(EPOLL_CTL_ADD, outbox_.descriptor(), shape().rank);
    if (shape().memory.onGpu)
      fail(ncclInvalidArgument, "TCP cannot reach GPU memory; stage it through the host");
  }

  bool progress(Handler& handler) override {
    bool moved = outbox_.progress();
    std::array<epoll_event, 64> events;  // Only the first `count` are set.
    const int count = epoll_wait(epoll_.get(), events.data(), events.size(), 0);
    for (const epoll_event& event : std::span(events.data(), std::max(count, 0))) {
      if (const auto peer = static_cast<int>(event.data.u32); peer != shape().rank) receive(peer, handler);
      moved = true;
    }
    return moved;
  }

  bool drained() const override { return outbox_.drained(); }
  bool closing() const override { return outbox_.closing(); }
  int prepareToSleep() override { return epoll_.get(); }

  void close(int peer, std::string_view lastWords) override {
    Line& line = *lines_[peer];
    if (line.state != State::kOpen) return;
    line.state = State::kClosing;
    outbox_.close(peer, lastWords);
  }

 private:
  enum class State { kOpen, kClosing, kEnded };

  struct Line {
    Socket socket;
    State state = State::kOpen;

    std::string stage =
        std::string(kStageBytes, '\0');  // Bytes whose place was not known when they were read.
    size_t staged = 0;
    char* target = nullptr;  // Of the rest of a put.
    size_t missing = 0;
  };

  char* memory() const { return static_cast<char*>(shape().memory.data); }

  void watch(int operation, int fd, int peer) {
    epoll_event event{.events = EPOLLIN, .data = {.u32 = static_cast<uint32_t>(peer)}};
    if (epoll_ctl(epoll_.get(), operation, fd, &event) != 0) failErrno("epoll_ctl");
  }

  void attach(int peer, Socket socket) override {
    lines_[peer] = std::make_unique<Line>(Line{.socket = std::move(socket)});
    watch(EPOLL_CTL_ADD, lines_[peer]->socket.fd(), peer);
    outbox_.add(peer, lines_[peer]->socket);
  }

  void end(int peer) {
    outbox_.remove(peer);
    watch(EPOLL_CTL_DEL, lines_[peer]->socket.fd(), peer);
    *lines_[peer] = {.state = State::kEnded, .stage = {}};
  }

  void queuePut(int peer, size_t from, size_t to, size_t bytes) override {
    queue(peer, {Frame::kPut, static_cast<uint32_t>(bytes), to}, memory() + from, {});
  }
  void queueNote(int peer, std::string_view note) override {
    queue(peer, {Frame::kNote, static_cast<uint32_t>(note.size()), 0}, nullptr, note);
  }

  void queue(int peer, const Frame& frame, const char* data, std::string_view text) {
    if (lines_[peer]->state != State::kOpen) return;
    outbox_.queue(peer, frame, data, text);
    count(sizeof frame + frame.bytes);
  }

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
        outbox_.noteAnswer();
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
  Outbox outbox_;                             // After the sockets, which its thread uses.
};

}  // namespace

std::unique_ptr<Mesh> makeMesh(std::shared_ptr<Device> device, MeshShape shape) {
  return std::make_unique<StreamMesh>(std::move(device), std::move(shape));
}

}  // namespace epccl::net::tcp
