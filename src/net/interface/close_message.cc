#include "net/interface/close_message.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"

namespace epccl::net {
namespace {

constexpr size_t kLongestCloseMessage = 2048;  // It must fit an idle socket.

}  // namespace

void sendCloseMessage(const Socket& socket, std::string_view closeMessage) {
  const auto bytes = static_cast<uint32_t>(std::min(closeMessage.size(), kLongestCloseMessage));
  std::string message(reinterpret_cast<const char*>(&bytes), sizeof bytes);
  message.append(closeMessage.substr(0, bytes));
  try {
    (void)socket.sendSome(message.data(), message.size());
  } catch (const Error& error) {
    logTrace("a peer had gone first: {}", error.what());
  }
}

std::optional<std::string> readCloseMessage(const Socket& socket) {
  std::string message(sizeof(uint32_t) + kLongestCloseMessage, '\0');
  message.resize(std::max<ssize_t>(recv(socket.fd(), message.data(), message.size(), MSG_DONTWAIT), 0));
  return closeMessageIn(message);
}

std::optional<std::string> closeMessageIn(std::string_view bytes) {
  uint32_t length = 0;
  bytes.copy(reinterpret_cast<char*>(&length), sizeof length);
  if (bytes.size() != sizeof length + length) return std::nullopt;
  return std::string(bytes.substr(sizeof length));
}

}  // namespace epccl::net
