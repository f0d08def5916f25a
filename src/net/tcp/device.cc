#include "net/tcp/device.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "net/interface/sysfs.h"
#include "net/tcp/connection.h"
#include "net/tcp/rma_endpoint.h"

namespace epccl::net::tcp {
namespace {

class TcpDevice final : public Device {
 public:
  using Device::Device;

  std::shared_ptr<const Region> registerMemory(const Memory& memory) override {
    if (memory.onGpu) fail(ncclInvalidArgument, "TCP cannot reach GPU memory; stage it through the host");
    const auto begin = reinterpret_cast<uintptr_t>(memory.data);
    return std::make_shared<Region>(Region{.begin = begin, .end = begin + memory.bytes});
  }

  std::unique_ptr<RmaEndpoint> makeRmaEndpoint(const RmaConfig& config) override {
    return tcp::makeRmaEndpoint(shared_from_this(), config);
  }

  std::unique_ptr<Sender> makeSender(const SocketAddress& peer, const Options& /*options*/) override {
    return std::make_unique<SocketSender>(shared_from_this(), peer);
  }

  std::unique_ptr<Receiver> makeReceiver(const SocketAddress& peer, const Options& /*options*/,
                                         const Details& /*sender*/) override {
    return std::make_unique<SocketReceiver>(shared_from_this(), peer);
  }
};

int speedOf(const std::string& folder) {
  constexpr int kWhenUnknown = 10000;  // As NCCL assumes.
  const int64_t speed = parseInteger(firstLineOf(folder + "/speed")).value_or(0);
  return speed > 0 && speed <= INT32_MAX ? static_cast<int>(speed) : kWhenUnknown;
}

}  // namespace

std::vector<std::shared_ptr<Device>> openDevices() {
  std::vector<std::shared_ptr<Device>> devices;
  for (const Interface& interface : socketInterfaces()) {
    const std::string folder = "/sys/class/net/" + interface.name;
    // Groups would need the receiver's permission for each message, or one tag could block the stream for
    // the others. That round trip would cost more than sharing a connection saves.
    DeviceInfo info{.transport = Transport::kTcp,
                    .name = interface.name,
                    .pciPath = pciPathOf(folder + "/device"),
                    .guid = devices.size(),
                    .megabitsPerSecond = speedOf(folder),
                    .largestGroup = 1};
    devices.push_back(std::make_shared<TcpDevice>(std::move(info), interface.address));
  }
  return devices;
}

}  // namespace epccl::net::tcp
