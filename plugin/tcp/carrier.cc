// The target's CPU does what a NIC would. All bytes pass through the streams' rings, so that many small
// requests share one system call and one batch of the GPU's copies.
#include "plugin/tcp/carrier.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>

#include "base/error.h"
#include "plugin/tcp/copier.h"
#include "plugin/tcp/streams.h"

namespace epccl::plugin::tcp {
namespace {

using Frame = OneSidedFrame;

constexpr size_t kLargestPiece = Streams::kSmallestRing / 4;
constexpr size_t kWordBytes = sizeof(uint64_t);
static_assert(kLargestPiece % sizeof(Frame) == 0);

// With its frame.
constexpr size_t framed(size_t bytes) {
  return ((bytes + sizeof(Frame) - 1) / sizeof(Frame) + 1) * sizeof(Frame);
}

// Ranges of addresses that do not overlap.
class Ranges {
 public:
  [[nodiscard]] bool overlap(uint64_t address, uint64_t bytes) const {
    const auto next = begins_.upper_bound(address);
    return next != begins_.end() && next->second < address + bytes;
  }
  void add(uint64_t address, uint64_t bytes) { begins_.emplace(address + bytes, address); }
  void clear() { begins_.clear(); }

 private:
  std::map<uint64_t, uint64_t> begins_;  // By end.
};

class SocketCarrier final : public Carrier {
 public:
  explicit SocketCarrier(Team& team) : team_(team), streams_(team), lines_(team.ranks()) {}

  std::shared_ptr<const net::Region> expose(const net::Memory& memory, Usage usage) override {
    if (memory.onGpu && !copier_) streams_.moveInto(copier_.emplace(streams_.bytes()).staging());
    const auto begin = reinterpret_cast<uintptr_t>(memory.data);
    const uint32_t key = ++latestKey_;
    const Exposed& exposed =
        regions_[key] = {{begin, begin + memory.bytes, key, key, memory.onGpu}, usage.isOnlyAddedTo};
    return {&exposed.region, [this](const net::Region* gone) {
              regions_.erase(uint32_t{gone->localKey});
              words_.clear();
            }};
  }

  void post(int peer, const Operation& operation) override {
    const auto& [kind, local, remote, amount, unfinished] = operation;
    Line& line = lines_[peer];
    switch (kind) {
      case Operation::Kind::kPut:
        return line.queue.push_back({{Frame::kPut, remote.key, remote.address, amount}, local, unfinished});
      case Operation::Kind::kAdd:
        return line.queue.push_back({{Frame::kAdd, remote.key, remote.address, amount}, {}, unfinished});
      case Operation::Kind::kGet:
        line.gets.push_back(unfinished);
        return line.queue.push_back(
            {{Frame::kGet, remote.key, remote.address, amount, local.address, local.key}});
      case Operation::Kind::kFlush: --*unfinished;  // A get ends after its copy.
    }
  }

  // The GPU copies while the sockets are served. No copy outlasts the call, so a region may go at any other
  // time.
  void progress() override try {
    for (int peer = 0; peer < team_.ranks(); ++peer) stage(peer);
    submitCopies();
    for (int peer = 0; peer < team_.ranks(); ++peer) takeArrivals(peer);
    startAdds();
    streams_.serve();
    finishAdds();
    for (int peer = 0; peer < team_.ranks(); ++peer) settle(peer);
  } catch (...) {
    if (copier_) copier_->drain();
    throw;
  }

 private:
  struct Exposed {
    net::Region region;
    bool isOnlyAddedTo;
  };
  struct Outgoing {
    Frame frame;
    Place source;
    uint32_t* unfinished = nullptr;
  };
  struct Staged {
    uint64_t end;  // It is done once the ring is empty up to there.
    uint32_t* unfinished;
  };
  struct Line {
    std::deque<Outgoing> queue;
    std::deque<Staged> staged;
    std::deque<uint32_t*> gets;  // They are answered in order.
    size_t gotten = 0;
    uint64_t filled = 0;  // These two are where the rings will be once the copies have finished.
    uint64_t taken = 0;
    bool hasEnded = false;  // With nothing more to take.
  };
  struct Add {
    const Exposed* target;
    Frame* frame;  // In pinned memory, so that the word can be read into it.
  };

  [[nodiscard]] const Exposed& locate(uint64_t key, uint64_t address, uint64_t bytes) const {
    const auto found = regions_.find(key);
    if (found == regions_.end() || address < found->second.region.begin ||
        address > found->second.region.end || bytes > found->second.region.end - address)
      fail(ncclRemoteError,
           "a request for {} bytes lies outside registered memory; was it deregistered while in use?", bytes);
    return found->second;
  }

  // Between a region and the bytes that follow the frame at `position`.
  void copy(const Exposed& exposed, uint64_t address, const Ring& ring, uint64_t position, size_t bytes,
            bool intoRing) {
    for (size_t done = 0; done < bytes;) {
      const std::span<char> part = ring.at(position + sizeof(Frame) + done, bytes - done);
      char* place = reinterpret_cast<char*>(address + done);
      if (exposed.region.onGpu) {
        intoRing ? copier_->download(part, address + done) : copier_->upload(address + done, part);
      } else {
        intoRing ? std::memcpy(part.data(), place, part.size())
                 : std::memcpy(place, part.data(), part.size());
      }
      done += part.size();
    }
  }

  void submitCopies() {
    if (copier_) copier_->submit();
    written_.clear();
  }
  void finishCopies() {
    if (copier_) copier_->finish();
    written_.clear();
  }

  // ---- Sending

  // At most half a ring, so that the other half can leave meanwhile.
  void stage(int peer) {
    Line& line = lines_[peer];
    Ring& ring = streams_.to(peer);
    const uint64_t limit = std::min(ring.emptied + ring.memory.size(), line.filled + ring.memory.size() / 2);
    bool awaitsGpu = false;
    while (!line.queue.empty()) {
      Outgoing& next = line.queue.front();
      const bool isPut = next.frame.kind == Frame::kPut;
      const size_t bytes = isPut ? std::min<uint64_t>(next.frame.amount, kLargestPiece) : 0;
      if (line.filled + framed(bytes) > limit) break;
      auto* frame = new (ring.at(line.filled, sizeof(Frame)).data()) Frame(next.frame);
      const uint64_t position = std::exchange(line.filled, line.filled + framed(bytes));
      if (isPut) {
        const Exposed& source = locate(next.source.key, next.source.address, bytes);
        copy(source, next.source.address, ring, position, bytes, true);
        awaitsGpu |= source.region.onGpu;
        frame->amount = bytes;
        next.frame.address += bytes;
        next.source.address += bytes;
        if ((next.frame.amount -= bytes) != 0) continue;
      }
      if (next.unfinished != nullptr) line.staged.push_back({line.filled, next.unfinished});
      line.queue.pop_front();
    }
    if (!awaitsGpu) ring.filled = line.filled;
  }

  // ---- Receiving

  void takeArrivals(int peer) {
    Line& line = lines_[peer];
    const Ring& ring = streams_.from(peer);
    const bool hasEnded = streams_.hasEnded(peer);
    for (const uint64_t filled = ring.filled; filled - line.taken >= sizeof(Frame);) {
      auto& frame = *reinterpret_cast<Frame*>(ring.at(line.taken, sizeof(Frame)).data());
      const uint64_t bytes = frame.kind == Frame::kPut ? frame.amount : 0;
      if (bytes > kLargestPiece) failMalformed(peer);
      if (filled - line.taken < framed(bytes)) break;
      if (bytes != 0 && addedTo_.overlap(frame.address, bytes)) return;  // It waits for the next round.
      take(peer, frame);
      line.taken += framed(bytes);
    }
    line.hasEnded = hasEnded;
  }

  [[noreturn]] void failMalformed(int peer) const {
    fail(ncclRemoteError, "rank {} on {} sent a malformed request", peer, team_.addressOf(peer).host());
  }

  void take(int peer, Frame& frame) {
    Line& line = lines_[peer];
    if (frame.kind == Frame::kPut) {
      const Exposed& target = locate(frame.key, frame.address, frame.amount);
      // As on a NIC, the later of two puts to one place stays, and a flag follows the data before it.
      if (frame.amount <= kWordBytes || written_.overlap(frame.address, frame.amount)) submitCopies();
      written_.add(frame.address, frame.amount);
      copy(target, frame.address, streams_.from(peer), line.taken, frame.amount, false);
    } else if (frame.kind == Frame::kAdd && frame.address % kWordBytes == 0) {
      adds_.push_back({&locate(frame.key, frame.address, kWordBytes), &frame});
      addedTo_.add(frame.address, kWordBytes);
    } else if (frame.kind == Frame::kGet) {
      line.queue.push_back(
          {{Frame::kPut, static_cast<uint32_t>(frame.replyKey), frame.replyAddress, frame.amount},
           {frame.address, frame.key}});
      line.queue.push_back({{Frame::kGot}});
    } else if (frame.kind != Frame::kGot || ++line.gotten > line.gets.size()) {
      failMalformed(peer);
    }
  }

  // On the GPU an add is a read and a write. The read is needed once a round, or once at all if only adds
  // write the word.
  void startAdds() {
    if (std::ranges::any_of(adds_, [&](Add add) { return written_.overlap(add.frame->address, kWordBytes); }))
      submitCopies();
    bool reads = false;
    for (const auto& [target, frame] : adds_) {
      if (!target->region.onGpu || words_.contains(frame->address)) continue;
      copier_->download({reinterpret_cast<char*>(&frame->replyAddress), kWordBytes}, frame->address);
      reads = true;
    }
    if (!reads) applyAdds();
    submitCopies();
  }

  void finishAdds() {
    finishCopies();
    applyAdds();
    finishCopies();
  }

  // Behind all puts that have come, and in their own order.
  void applyAdds() {
    for (const auto& [target, frame] : adds_) {
      if (target->region.onGpu) {
        uint64_t& value = words_.try_emplace(frame->address, frame->replyAddress).first->second;
        copier_->store(frame->address, value += frame->amount);
      } else {
        finishCopies();
        std::atomic_ref(*reinterpret_cast<uint64_t*>(frame->address))
            .fetch_add(frame->amount, std::memory_order_release);
      }
    }
    for (const auto& [target, frame] : adds_) {
      if (!target->isOnlyAddedTo) words_.erase(frame->address);
    }
    adds_.clear();
    addedTo_.clear();
  }

  // ---- Once the copies have finished

  void settle(int peer) {
    Line& line = lines_[peer];
    Ring& outgoing = streams_.to(peer);
    outgoing.filled = line.filled;
    streams_.from(peer).emptied = line.taken;
    for (; line.gotten != 0; --line.gotten, line.gets.pop_front()) --*line.gets.front();
    for (; !line.staged.empty() && line.staged.front().end <= outgoing.emptied; line.staged.pop_front())
      --*line.staged.front().unfinished;
    // Whether a rank that is not needed has left in good order is for the team to say.
    if (line.hasEnded && !(line.queue.empty() && line.staged.empty() && line.gets.empty()))
      fail(ncclRemoteError, "rank {} on {} has left", peer, team_.addressOf(peer).host());
  }

  const Team& team_;
  std::optional<Copier> copier_;  // Before the streams, whose rings it holds.
  Streams streams_;
  std::map<uint64_t, Exposed> regions_;  // By key.
  uint32_t latestKey_ = 0;
  std::vector<Line> lines_;  // By rank.
  Ranges written_;           // By the copier's batch.
  std::vector<Add> adds_;    // Of this round.
  Ranges addedTo_;
  // The known values of words on the GPU. By address alone, since regions may overlap.
  std::map<uint64_t, uint64_t> words_;
};

}  // namespace

std::unique_ptr<Carrier> makeCarrier(Team& team) { return std::make_unique<SocketCarrier>(team); }

}  // namespace epccl::plugin::tcp
