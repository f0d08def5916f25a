#include "net/fake_couriers.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <system_error>

namespace epccl::fake_verbs {
namespace {

constexpr std::chrono::microseconds kTick{200};

int callWithAddress(int (*call)(int, const sockaddr*, socklen_t), const Descriptor& socket,
                    const std::string& folder, uint32_t process) {
  sockaddr_un address{AF_UNIX};
  std::snprintf(address.sun_path, sizeof address.sun_path, "%s/%u", folder.c_str(), process);
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address);
}

// False once the other process has gone.
template <class Move>
bool moveAll(size_t bytes, Move move) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t moved = move(done);
    if (moved == 0 || (moved < 0 && errno != EINTR)) return false;
    done += std::max<ssize_t>(moved, 0);
  }
  return true;
}
bool sendAll(int socket, const void* data, size_t bytes) {
  return moveAll(bytes, [&](size_t done) {
    return send(socket, static_cast<const char*>(data) + done, bytes - done, MSG_NOSIGNAL);
  });
}
bool receiveAll(int socket, void* data, size_t bytes) {
  return moveAll(bytes,
                 [&](size_t done) { return recv(socket, static_cast<char*>(data) + done, bytes - done, 0); });
}

size_t bytesBack(const Packet& packet) {
  return packet.request.opcode == IBV_WR_RDMA_READ ? packet.length : 0;
}

void serve(int socket) {
  std::string bytes;
  for (Packet packet{}; receiveAll(socket, &packet, sizeof packet);) {
    bytes.resize(packet.length);
    if (!receiveAll(socket, bytes.data(), bytes.size())) return;
    const ibv_wc_status status = (Lock(mutex), deliver(packet, bytes.data()));
    if (!sendAll(socket, &status, sizeof status) || !sendAll(socket, bytes.data(), bytesBack(packet))) return;
  }
}

ibv_wc_status call(int socket, const Packet& packet, std::string& bytes) {
  ibv_wc_status status{};
  const bool answered =
      sendAll(socket, &packet, sizeof packet) && sendAll(socket, bytes.data(), bytes.size()) &&
      receiveAll(socket, &status, sizeof status) && receiveAll(socket, bytes.data(), bytesBack(packet));
  return answered ? status : IBV_WC_RETRY_EXC_ERR;
}

// The first request of a pair, and where its bytes lie, if it is due to go to that process.
std::optional<void*> dueBytes(Pair& pair, uint32_t process) {
  const bool isDue = processOf(pair.path.dest_qp_num) == process && pair.state != IBV_QPS_ERR &&
                     !pair.sends.empty() && pair.sends.front().posted <= Clock::now();
  return isDue ? bytesOf(pair, pair.sends.front()) : std::nullopt;
}

// One request of each pair. The lock is released on the way, or two processes would wait for each other.
bool carryRound(int socket, uint32_t process) {
  bool moved = false;
  std::string bytes;
  std::unique_lock lock(mutex);
  for (uint32_t number = 0; pairs.upper_bound(number) != pairs.end();) {
    Pair& pair = *pairs.upper_bound(number)->second;
    number = pair.qp_num;
    std::optional<void*> place = dueBytes(pair, process);
    if (!place) continue;
    const Packet packet(pair, pair.sends.front());
    bytes.resize(packet.length);
    if (!bytes.empty()) fabric.copy(bytes.data(), *place, bytes.size());
    lock.unlock();
    const ibv_wc_status status = call(socket, packet, bytes);
    lock.lock();
    if (status == kNotYet || !pairs.contains(number) || !(place = dueBytes(pair, process))) continue;
    if (status == IBV_WC_SUCCESS && bytesBack(packet) != 0) fabric.copy(*place, bytes.data(), bytes.size());
    pair.sends.front().carried = status;
    advance(pair);
    moved = true;
  }
  return moved;
}

}  // namespace

// A process takes the first number whose socket is not there yet.
Couriers::Couriers(std::string folder)
    : folder_(std::move(folder)), listener_(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) {
  while (callWithAddress(bind, listener_, folder_, ++process_) != 0) {
    if (errno != EADDRINUSE) throw std::system_error(errno, std::generic_category(), folder_);
  }
  if (listen(listener_.get(), SOMAXCONN) != 0)
    throw std::system_error(errno, std::generic_category(), folder_);
  called_.insert({0, process_});
  opener_ = std::jthread([this](const std::stop_token& stop) { openLines(stop); });
}

Couriers::~Couriers() {
  opener_ = {};
  for (const Line& line : lines_) shutdown(line.socket.get(), SHUT_RDWR);
}

void Couriers::openLines(const std::stop_token& stop) {
  for (; !stop.stop_requested(); std::this_thread::sleep_for(10 * kTick)) {
    for (int caller = 0; (caller = accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)) >= 0;)
      lines_.push_back({Descriptor(caller), std::jthread(serve, caller)});
    const Lock lock(mutex);
    for (const auto& [number, pair] : pairs) {
      const uint32_t process = processOf(pair->path.dest_qp_num);
      if (!called_.insert(process).second) continue;
      Line& line = lines_.emplace_back(Line{Descriptor(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0))});
      (void)callWithAddress(connect, line.socket, folder_, process);  // if it has gone, every call fails
      line.thread = std::jthread([socket = line.socket.get(), process](const std::stop_token& ended) {
        while (!ended.stop_requested()) {
          if (!carryRound(socket, process)) std::this_thread::sleep_for(kTick);
        }
      });
    }
  }
}

}  // namespace epccl::fake_verbs
