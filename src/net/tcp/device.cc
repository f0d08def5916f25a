#include "net/tcp/device.h"

#include <algorithm>

#include "base/text.h"
#include "net/interface/sysfs.h"
#include "net/tcp/rma_endpoint.h"

namespace epccl::net::tcp {
namespace {

class TcpDevice final : public Device {
 public:
  using Device::Device;

  std::unique_ptr<RmaEndpoint> makeRmaEndpoint(const RmaConfig& config) override {
    return tcp::makeRmaEndpoint(shared_from_this(), config);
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
    DeviceInfo info{.transport = Transport::kTcp,
                    .name = interface.name,
                    .pciPath = pciPathOf(folder + "/device"),
                    .guid = devices.size(),
                    .megabitsPerSecond = speedOf(folder)};
    devices.push_back(std::make_shared<TcpDevice>(std::move(info), interface.address));
  }
  return devices;
}

}  // namespace epccl::net::tcp
