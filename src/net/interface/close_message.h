// For transports whose data bypasses the socket that a connection was made over. A close message is all that
// is ever sent on it again: a 32-bit length and so many bytes.
#pragma once

#include <optional>
#include <string>

#include "base/socket.h"

namespace epccl::net {

// A peer that closes may break the connection before its close message arrives, and its socket may close
// before its last completion has been written. So an end is reported only after this long.
constexpr double kCloseMessageSeconds = 0.25;

void sendCloseMessage(const Socket& socket, std::string_view closeMessage);
std::optional<std::string> readCloseMessage(const Socket& socket);
std::optional<std::string> closeMessageIn(std::string_view bytes);

}  // namespace epccl::net
