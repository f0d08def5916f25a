#include "net/tcp/frames.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace epccl::net::tcp {
namespace {

// Moved to or from one peer before the others get their turn.
constexpr size_t kTurnBytes = 256 << 10;
constexpr size_t kStageBytes = 4096;
// Read along with the end of a put: enough for its tag and the next frame.
constexpr size_t kLookAheadBytes = 128;

}  // namespace

void FrameWriter::queue(Outgoing next) {
  queuedBytes_ += next.bytes();
  auto place = queue_.end();
  if (next.isControl())
    place = std::find_if_not(queue_.begin() + (sent_ != 0 ? 1 : 0), place, std::mem_fn(&Outgoing::isControl));
  queue_.insert(place, std::move(next));
}

void FrameWriter::dropUnbegun() {
  for (; queue_.size() > (sent_ != 0 ? 1 : 0); queue_.pop_back()) queuedBytes_ -= queue_.back().bytes();
}

FrameWriter::Turn FrameWriter::write(const Socket& socket) {
  std::array<iovec, 64> pieces;  // Only the first `count` are set.
  size_t count = 0;
  size_t offered = 0;
  size_t skip = sent_;
  const auto add = [&](const void* data, size_t bytes) {
    const size_t skipped = std::min(skip, bytes);
    skip -= skipped;
    offered += bytes - skipped;
    if (skipped < bytes)
      pieces[count++] = {const_cast<char*>(static_cast<const char*>(data)) + skipped, bytes - skipped};
  };
  for (const Outgoing& next : queue_) {
    add(&next.frame, sizeof next.frame);
    add(next.data != nullptr ? next.data : next.text.data(), next.frame.bytes);
    if (count + 2 > pieces.size() || (offered >= kTurnBytes && next.data == nullptr)) break;
  }

  const size_t taken = socket.sendSome(std::span(pieces.data(), count));
  for (sent_ += taken; !queue_.empty() && sent_ >= queue_.front().bytes(); queue_.pop_front()) {
    sent_ -= queue_.front().bytes();
    queuedBytes_ -= queue_.front().bytes();
  }
  return {taken, taken < offered};
}

FrameReader::FrameReader(const RmaEndpoint& endpoint) : endpoint_(endpoint), stage_(kStageBytes, '\0') {}

size_t FrameReader::read(const Socket& socket, const Take& take) {
  for (size_t turn = 0;;) {
    const size_t room = missing_ != 0 ? kLookAheadBytes : stage_.size() - staged_;
    const size_t wanted = missing_ + room;
    std::array<iovec, 2> pieces{{{target_, missing_}, {stage_.data() + staged_, room}}};
    const size_t got = socket.receiveSome(pieces);
    const size_t placed = std::min(got, missing_);
    target_ += placed;
    missing_ -= placed;
    staged_ += got - placed;
    turn += got;
    takeFrames(socket, take);
    if (closeMessage_ || got < wanted || turn >= kTurnBytes) return turn;
  }
}

void FrameReader::discard(const Socket& socket) { (void)socket.receiveSome(stage_.data(), stage_.size()); }

// Empties the stage of all but an unfinished frame.
void FrameReader::takeFrames(const Socket& socket, const Take& take) {
  std::string_view rest(stage_.data(), staged_);
  size_t needed = 0;
  for (Frame frame{}; !closeMessage_ && rest.size() >= sizeof frame;) {
    std::memcpy(&frame, rest.data(), sizeof frame);
    const bool isPut = frame.kind == Frame::kPut;
    const bool isText = frame.kind == Frame::kControl || frame.kind == Frame::kClose;
    if (isPut    ? !endpoint_.isInTarget(frame.value, frame.bytes)
        : isText ? frame.bytes > kLargestControlMessage
                 : frame.kind != Frame::kTag || frame.bytes != 0) {
      fail(ncclRemoteError, "{} sent a malformed frame", socket.peer().toString());
    }
    const std::string_view body = rest.substr(sizeof frame, frame.bytes);
    if (isPut) {
      char* place = static_cast<char*>(endpoint_.config().memory.data) + frame.value;
      target_ = place + body.copy(place, body.size());
      missing_ = frame.bytes - body.size();
    } else if (body.size() < frame.bytes) {
      needed = sizeof frame + frame.bytes;
      break;
    } else if (frame.kind == Frame::kClose) {
      closeMessage_ = body;
    } else {
      take(frame, body);
    }
    rest.remove_prefix(sizeof frame + body.size());
  }
  staged_ = rest.size();
  std::memmove(stage_.data(), rest.data(), rest.size());
  if (needed > stage_.size()) stage_.resize(needed);
}

}  // namespace epccl::net::tcp
