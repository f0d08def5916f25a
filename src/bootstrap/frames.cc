#include "bootstrap/frames.h"

#include <utility>

namespace epccl::bootstrap {
namespace {

constexpr uint32_t kMaxBodyBytes = 64 << 20;

struct FrameHead {
  FrameKind kind;
  uint32_t bodyBytes;
};

}  // namespace

std::string_view takeBytes(std::string_view& bytes, size_t count) {
  if (bytes.size() < count) fail(ncclRemoteError, "a bootstrap message is cut short");
  const std::string_view front = bytes.substr(0, count);
  bytes.remove_prefix(count);
  return front;
}

void sendFrame(const Socket& socket, FrameKind kind, std::string_view body, const Deadline& deadline) {
  const std::string bytes = toBytes(FrameHead{kind, static_cast<uint32_t>(body.size())}).append(body);
  socket.sendAll(bytes.data(), bytes.size(), deadline);
}

bool FrameReader::fill(const Socket& socket, size_t bytes) {
  if (received_ >= bytes) return true;
  buffer_.resize(bytes);
  received_ += socket.receiveSome(buffer_.data() + received_, bytes - received_);
  return received_ == bytes;
}

std::optional<Frame> FrameReader::tryRead(const Socket& socket) {
  if (!fill(socket, sizeof(FrameHead))) return std::nullopt;
  std::string_view bytes = buffer_;
  const auto head = take<FrameHead>(bytes);
  if (head.bodyBytes > kMaxBodyBytes) {
    fail(ncclRemoteError, "a bootstrap message of {} bytes is too long", head.bodyBytes);
  }
  if (!fill(socket, sizeof head + head.bodyBytes)) return std::nullopt;
  received_ = 0;
  return Frame{head.kind, std::exchange(buffer_, {}).substr(sizeof head)};
}

}  // namespace epccl::bootstrap
