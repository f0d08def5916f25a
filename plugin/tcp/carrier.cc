// A socket to each rank and one from it. The target's CPU does what a NIC would. All bytes pass through a
// buffer for each socket, so that many small requests share one system call, and one wait for the GPU's
// copies.
#include "plugin/tcp/carrier.h"

#include <sys/epoll.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <map>

#include "base/error.h"
#include "plugin/tcp/copier.h"

namespace epccl::plugin::tcp {
namespace {

using Frame = OneSidedFrame;

constexpr size_t kLargestPiece = 128 << 10;
constexpr size_t kBufferBytes = 4 * kLargestPiece;

constexpr size_t padded(size_t bytes) { return (bytes + 7) / 8 * 8; }

class SocketCarrier final : public Carrier {
 public:
  explicit SocketCarrier(Team& team)
      : team_(team),
        mesh_(team.connectMesh()),
        events_(epoll_create1(EPOLL_CLOEXEC)),
        buffers_(2 * static_cast<size_t>(team.ranks())),
        lines_(team.ranks()) {
    for (int peer = 0; peer < team.ranks(); ++peer) {
      epoll_event event{.events = EPOLLIN, .data = {.u32 = static_cast<uint32_t>(peer)}};
      if (!events_ || epoll_ctl(events_.get(), EPOLL_CTL_ADD, mesh_.from[peer].fd(), &event) != 0)
        failErrno("cannot watch a socket (the limit on descriptors is `ulimit -n`)");
      lines_[peer].out = buffers_[peer].bytes.data();
      lines_[peer].in = buffers_[team.ranks() + peer].bytes.data();
    }
  }

  std::shared_ptr<const net::Region> expose(const net::Memory& memory, bool /*isOrdered*/) override {
    if (memory.onGpu && !copier_)
      copier_.emplace(std::span(buffers_[0].bytes.data(), std::span(buffers_).size_bytes()));
    const auto begin = reinterpret_cast<uintptr_t>(memory.data);
    const uint32_t key = ++latestKey_;
    const net::Region& region = regions_[key] = {begin, begin + memory.bytes, key, key, memory.onGpu};
    return {&region, [this](const net::Region* gone) { regions_.erase(uint32_t{gone->localKey}); }};
  }

  void post(int peer, const Operation& operation) override {
    const auto& [kind, local, remote, amount, unfinished] = operation;
    switch (kind) {
      case Operation::Kind::kPut:
        return queue(peer, {{Frame::kPut, remote.key, remote.address, amount}, local, unfinished});
      case Operation::Kind::kAdd:
        return queue(peer, {{Frame::kAdd, remote.key, remote.address, amount}, {}, unfinished});
      case Operation::Kind::kGet:
        lines_[peer].gets.push_back(unfinished);
        return queue(peer, {{Frame::kGet, remote.key, remote.address, amount, local.address, local.key}});
      case Operation::Kind::kFlush: --*unfinished;  // A get ends after its copy.
    }
  }

  void progress() override {
    for (const int peer : busy_) stage(lines_[peer]);
    finishCopies();
    std::erase_if(busy_, [&](int peer) { return send(peer); });

    std::array<epoll_event, 64> ready;  // Only the first `count` are set.
    const std::span<const epoll_event> events(
        ready.data(), std::max(epoll_wait(events_.get(), ready.data(), ready.size(), 0), 0));
    for (const epoll_event& event : events) receive(static_cast<int>(event.data.u32));
    applyAdds();
    for (const epoll_event& event : events) {
      Line& line = lines_[event.data.u32];
      std::memmove(line.in, line.in + line.taken, line.received -= line.taken);
      for (; line.gotten != 0; --line.gotten, line.gets.pop_front()) --*line.gets.front();
    }
  }

 private:
  struct alignas(4096) Buffer {
    std::array<char, kBufferBytes> bytes;
  };
  struct Outgoing {
    Frame frame;
    Place source;
    uint32_t* unfinished = nullptr;
  };
  struct Line {
    std::deque<Outgoing> queue;
    std::vector<uint32_t*> staged;  // Done once the buffer has left.
    std::deque<uint32_t*> gets;     // They are answered in order.
    char* out;
    char* in;
    size_t filled = 0;
    size_t sent = 0;
    size_t received = 0;
    size_t taken = 0;
    size_t gotten = 0;
    bool isBusy = false;
    bool hasLeft = false;
  };
  struct Add {
    uint64_t* word;
    uint64_t amount;
    uint64_t* value;  // In its frame, which is pinned.
    bool onGpu;
  };

  // Whether that range lies on the GPU.
  [[nodiscard]] bool locate(uint64_t key, uint64_t address, uint64_t bytes) const {
    const auto found = regions_.find(key);
    if (found == regions_.end() || address < found->second.begin || address > found->second.end ||
        bytes > found->second.end - address)
      fail(ncclRemoteError,
           "a request for {} bytes lies outside registered memory; was it deregistered while in use?", bytes);
    return found->second.onGpu;
  }

  void finishCopies() {
    if (copier_) copier_->finish();
  }

  // ---- Sending

  void queue(int peer, const Outgoing& outgoing) {
    lines_[peer].queue.push_back(outgoing);
    if (!std::exchange(lines_[peer].isBusy, true)) busy_.push_back(peer);
  }

  void stage(Line& line) {
    if (line.filled != 0) return;
    while (!line.queue.empty()) {
      Outgoing& next = line.queue.front();
      const bool isPut = next.frame.kind == Frame::kPut;
      const size_t bytes = isPut ? std::min<uint64_t>(next.frame.amount, kLargestPiece) : 0;
      if (line.filled + sizeof(Frame) + padded(bytes) > kBufferBytes) return;
      auto* frame = new (line.out + line.filled) Frame(next.frame);
      line.filled += sizeof(Frame) + padded(bytes);
      if (isPut) {
        const void* from = reinterpret_cast<void*>(next.source.address);
        locate(next.source.key, next.source.address, bytes) ? copier_->start(frame + 1, from, bytes)
                                                            : void(std::memcpy(frame + 1, from, bytes));
        frame->amount = bytes;
        next.frame.address += bytes;
        next.source.address += bytes;
        if ((next.frame.amount -= bytes) != 0) continue;
      }
      if (next.unfinished != nullptr) line.staged.push_back(next.unfinished);
      line.queue.pop_front();
    }
  }

  // Says whether that was all.
  bool send(int peer) {
    Line& line = lines_[peer];
    if (line.hasLeft) fail(ncclRemoteError, "rank {} on {} has left", peer, team_.addressOf(peer).host());
    line.sent += mesh_.to[peer].sendSome(line.out + line.sent, line.filled - line.sent);
    if (line.sent != line.filled) return false;
    line.sent = line.filled = 0;
    for (uint32_t* unfinished : line.staged) --*unfinished;
    line.staged.clear();
    line.isBusy = !line.queue.empty();
    return !line.isBusy;
  }

  // ---- Receiving

  void receive(int peer) {
    Line& line = lines_[peer];
    line.taken = 0;
    try {
      line.received += mesh_.from[peer].receiveSome(line.in + line.received, kBufferBytes - line.received);
    } catch (const Error&) {
      if (!line.gets.empty()) throw;
      // Whether it has left in good order is for the team to say.
      (void)epoll_ctl(events_.get(), EPOLL_CTL_DEL, mesh_.from[peer].fd(), nullptr);
      line.hasLeft = true;
    }
    while (line.received - line.taken >= sizeof(Frame)) {
      auto& frame = *reinterpret_cast<Frame*>(line.in + line.taken);
      const uint64_t bytes = frame.kind == Frame::kPut ? frame.amount : 0;
      if (bytes > kLargestPiece) failMalformed(peer);
      if (line.received - line.taken < sizeof frame + padded(bytes)) return;
      line.taken += sizeof frame + padded(bytes);
      take(peer, frame);
    }
  }

  [[noreturn]] void failMalformed(int peer) const {
    fail(ncclRemoteError, "rank {} on {} sent a malformed request", peer, team_.addressOf(peer).host());
  }

  void take(int peer, Frame& frame) {
    void* place = reinterpret_cast<void*>(frame.address);
    if (frame.kind == Frame::kPut) {
      locate(frame.key, frame.address, frame.amount) ? copier_->start(place, &frame + 1, frame.amount)
                                                     : void(std::memcpy(place, &frame + 1, frame.amount));
    } else if (frame.kind == Frame::kAdd && frame.address % sizeof(uint64_t) == 0) {
      adds_.push_back({static_cast<uint64_t*>(place), frame.amount, &frame.amount,
                       locate(frame.key, frame.address, sizeof(uint64_t))});
    } else if (frame.kind == Frame::kGet) {
      queue(peer, {{Frame::kPut, static_cast<uint32_t>(frame.replyKey), frame.replyAddress, frame.amount},
                   {frame.address, frame.key}});
      queue(peer, {{Frame::kGot}});
    } else if (frame.kind != Frame::kGot || ++lines_[peer].gotten > lines_[peer].gets.size()) {
      failMalformed(peer);
    }
  }

  // Behind all puts that have come, and in their own order. On the GPU an add is a read and a write.
  void applyAdds() {
    for (const Add& add : adds_) {
      if (add.onGpu && latest_.try_emplace(add.word, add.value).second)
        copier_->start(add.value, add.word, sizeof *add.word);
    }
    finishCopies();
    for (const Add& add : adds_) {
      if (add.onGpu) {
        uint64_t*& latest = latest_[add.word];
        *add.value = *latest + add.amount;
        copier_->start(add.word, latest = add.value, sizeof *add.word);
      } else {
        finishCopies();
        std::atomic_ref(*add.word).fetch_add(add.amount, std::memory_order_release);
      }
    }
    finishCopies();
    adds_.clear();
    latest_.clear();
  }

  const Team& team_;
  Mesh mesh_;
  Descriptor events_;
  std::vector<Buffer> buffers_;
  std::optional<Copier> copier_;
  std::map<uint64_t, net::Region> regions_;  // By key.
  uint32_t latestKey_ = 0;
  std::vector<Line> lines_;  // By rank.
  std::vector<int> busy_;    // Ranks with something to send.
  std::vector<Add> adds_;
  std::map<const uint64_t*, uint64_t*> latest_;  // Where a word's value is, among the adds.
};

}  // namespace

std::unique_ptr<Carrier> makeCarrier(Team& team) { return std::make_unique<SocketCarrier>(team); }

}  // namespace epccl::plugin::tcp
