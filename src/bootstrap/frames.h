// The messages between a root and its ranks. All ranks run the same version, so values travel as their bytes.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

#include "base/error.h"
#include "base/socket.h"
#include "bootstrap/version.h"

namespace epccl::bootstrap {

enum class FrameKind : uint32_t {
  // From a rank.
  kJoin,    // a Join
  kPart,    // its share of the round
  kGiveUp,  // why it waits no longer for the round
  kQuit,    // how it failed
  // From the root.
  kAnswer,   // every rank's part, each after its length
  kFailure,  // an ncclResult_t and a message; nothing follows
  // From a rank again, since the numbers above must stay.
  kRejection  // the seconds that peers wait for its next part, and why its call was rejected
};

// Its layout never changes, so that any two versions can tell that they differ.
struct Join {
  Version version;
  int32_t rank = 0;
  int32_t ranks = 0;
  int64_t process = 0;
  double timeoutSeconds = 0;
};

struct Frame {
  FrameKind kind;
  std::string body;
};

template <class T>
std::string toBytes(const T& value) {
  static_assert(std::is_trivially_copyable_v<T>);
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// These remove what they return from the front of `bytes`, and throw if it is too short.
std::string_view takeBytes(std::string_view& bytes, size_t count);
template <class T>
T take(std::string_view& bytes) {
  static_assert(std::is_trivially_copyable_v<T>);
  T value;
  std::memcpy(&value, takeBytes(bytes, sizeof value).data(), sizeof value);
  return value;
}

void sendFrame(const Socket& socket, FrameKind kind, std::string_view body, const Deadline& deadline);

class FrameReader {
 public:
  // The next frame, if all of it has come. Never waits.
  std::optional<Frame> tryRead(const Socket& socket);

 private:
  bool fill(const Socket& socket, size_t bytes);

  std::string buffer_;
  size_t received_ = 0;
};

}  // namespace epccl::bootstrap
