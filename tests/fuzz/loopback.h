// For parsers that read from a socket.
#pragma once

#include <thread>

#include "fuzz/target.h"
#include "net/tcp/device.h"

namespace epccl::fuzz {

inline Deadline soon() { return Deadline::after(20); }

// Sends all that it has to say at once. It leaves by a reset, so that long runs do not use up the ports.
inline Socket speaking(Socket socket, std::string_view bytes) {
  const linger reset{1, 0};
  setsockopt(socket.fd(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
  socket.sendAll(bytes.data(), bytes.size(), soon());
  return socket;
}

inline Socket havingSaid(Socket socket, std::string_view bytes) {
  socket = speaking(std::move(socket), bytes);
  shutdown(socket.fd(), SHUT_WR);
  return socket;
}

inline const std::shared_ptr<net::Device>& device() {
  static const std::shared_ptr<net::Device> loopback = net::tcp::openDevices().front();
  return loopback;
}

template <class Step>
void until(const Step& step) {
  for (const Deadline deadline = soon(); !step(); std::this_thread::yield()) EXPECT(!deadline.expired());
}

}  // namespace epccl::fuzz
