#pragma once

#include "net/verbs/adapter.h"

namespace epccl::net::verbs {

struct Survey {
  std::vector<Port> usable;
  std::vector<std::string> skipped;  // Why each other port was left out; never empty if `usable` is.
  bool sawHardware = false;          // Even if this process cannot open it.
};

// The active InfiniBand and RoCE ports that EPCCL_IB_HCA admits.
Survey surveyPorts();

DeviceInfo infoOf(const Port& port);

class VerbsDevice final : public Device {
 public:
  VerbsDevice(const Port& port, DeviceInfo info, const SocketAddress& listenAddress);

  [[nodiscard]] const Port& port() const { return port_; }
  std::unique_ptr<RmaEndpoint> makeRmaEndpoint(const RmaConfig& config) override;

 private:
  Port port_;
};

std::vector<std::shared_ptr<Device>> openDevices(const std::vector<Port>& ports);

}  // namespace epccl::net::verbs
