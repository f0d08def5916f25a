// Measures the plugin's connections from this machine's first device to its last, with a process at each end,
// as perftest's tools run. The settings choose transport and devices.

#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <deque>
#include <thread>

#include "base/error.h"
#include "base/text.h"
#include "net/interface/sysfs.h"
#include "plugin/devices.h"
#include "plugin/interface/handshake.h"
#include "topology/machine.h"

namespace epccl::plugin {
namespace {

constexpr size_t kBytesPerSize = 64 << 20;
constexpr size_t kMostMessages = 2000;

// Connections both ways to the other process.
class End {
 public:
  End(bool first, int wire, size_t largest) : memory_(largest) {
    const Devices devices = openDevices();
    device_ = first ? devices.front() : devices.back();
    topology::Machine::discover().bindThreadNear(std::string(net::busIdOf(device_->info().pciPath)));
    region_ = device_->registerMemory({memory_.data(), memory_.size()});

    Acceptor acceptor(*device_);
    ListenHandle listenHandle = acceptor.listenHandle();
    if (send(wire, &listenHandle, sizeof listenHandle, MSG_NOSIGNAL) <= 0 ||
        read(wire, &listenHandle, sizeof listenHandle) <= 0) {
      fail(ncclRemoteError, "the other process did not start");
    }
    Connector connector(*device_, listenHandle);
    while (!sender_ || !receiver_) {
      if (!sender_) sender_ = connector.poll();
      if (!receiver_) receiver_ = acceptor.poll();
    }
  }

  [[nodiscard]] const net::DeviceInfo& info() const { return device_->info(); }

  // Both keep as many messages in flight as the connection allows, all in the one buffer.
  void sendAll(size_t bytes, size_t count) {
    pipeline(count, false, [&] { return sender_->send({memory_.data(), bytes, region_.get()}); });
  }
  void receiveAll(size_t bytes, size_t count) {
    const Buffer buffer{memory_.data(), bytes, region_.get()};
    pipeline(count, true, [&] { return receiver_->receive({&buffer, 1}); });
  }

 private:
  // With Soft-RoCE the CPU is the NIC, and a receiver that spins takes time from it; ib_write_bw's sleeps.
  // So does this one, for a quarter of the time that its posted buffers will last, if that is long enough.
  static void rest(Deadline::Clock::duration buffersLast) {
    if (buffersLast > std::chrono::milliseconds(8)) std::this_thread::sleep_for(buffersLast / 4);
  }

  template <typename Post>
  void pipeline(size_t count, bool receives, const Post& post) {
    std::deque<Request*> inFlight;
    const auto start = Deadline::Clock::now();
    for (size_t posted = 0; posted < count || !inFlight.empty();) {
      if (Request* request = posted < count ? post() : nullptr) {
        inFlight.push_back(request);
        ++posted;
      } else if (!inFlight.empty() && inFlight.front()->test()) {
        inFlight.pop_front();
      } else if (info().transport == Transport::kTcp) {
        std::this_thread::yield();  // Both ends copy, and may share a CPU.
      } else if (const size_t done = posted - inFlight.size(); receives && done != 0) {
        rest((Deadline::Clock::now() - start) / done * inFlight.size());
      }
    }
  }

  std::vector<char> memory_;
  std::shared_ptr<Device> device_;
  std::shared_ptr<const Region> region_;
  std::unique_ptr<Sender> sender_;
  std::unique_ptr<Receiver> receiver_;
};

void measure(bool sends, int wire, const std::vector<size_t>& sizes) {
  End end(sends, wire, *std::max_element(sizes.begin(), sizes.end()));
  if (sends) {
    fmt::print("{} from {}\n{:>10} {:>9} {:>10} {:>12}\n", nameOf(end.info().transport), end.info().name,
               "bytes", "messages", "MiB/s", "us/message");
  }
  // The clock stops at the receiver's answer, since TCP calls a message sent once the kernel has it.
  const auto timeMessages = [&](size_t bytes, size_t count) {
    const auto start = Deadline::Clock::now();
    sends ? end.sendAll(bytes, count) : end.receiveAll(bytes, count);
    sends ? end.receiveAll(0, 1) : end.sendAll(0, 1);
    return std::chrono::duration<double>(Deadline::Clock::now() - start).count() / static_cast<double>(count);
  };
  for (const size_t bytes : sizes) {
    const size_t count = std::clamp(kBytesPerSize / bytes, kMostReceives, kMostMessages);
    timeMessages(bytes, 2);
    const double seconds = timeMessages(bytes, count);
    const double mebibytes = static_cast<double>(bytes) / (1 << 20);
    if (sends) fmt::print("{:10} {:9} {:10.2f} {:12.2f}\n", bytes, count, mebibytes / seconds, seconds * 1e6);
  }
}

int run(std::span<char*> arguments) {
  std::vector<size_t> sizes;
  for (const char* argument : arguments) {
    const int64_t bytes = parseBytes(argument).value_or(0);
    if (bytes == 0) fail(ncclInvalidArgument, "\"{}\" is not a size; usage: net_bench [SIZE...]", argument);
    sizes.push_back(static_cast<size_t>(bytes));
  }
  if (sizes.empty()) sizes = {64, 4 << 10, 64 << 10, 256 << 10, 1 << 20};

  std::array<int, 2> wire{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, wire.data()) != 0) failErrno("socketpair");
  const pid_t receiver = fork();
  if (receiver < 0) failErrno("fork");
  const bool sends = receiver != 0;
  close(wire[sends ? 1 : 0]);
  measure(sends, wire[sends ? 0 : 1], sizes);
  int status = 0;
  if (sends) waitpid(receiver, &status, 0);
  return status == 0 ? 0 : 1;
}

}  // namespace
}  // namespace epccl::plugin

int main(int argc, char** argv) {
  try {
    return epccl::plugin::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    fmt::print(stderr, "net_bench: {}\n", error.what());
    return 1;
  }
}
