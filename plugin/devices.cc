#include "plugin/devices.h"

#include "net/devices.h"
#include "plugin/tcp/device.h"
#include "plugin/verbs/device.h"

namespace epccl::plugin {

Devices openDevices() {
  Devices devices;
  for (const std::shared_ptr<net::Device>& nic : net::openDevices()) {
    switch (nic->info().transport) {
      case Transport::kTcp: devices.push_back(tcp::makeDevice(nic)); break;
      case Transport::kVerbs: devices.push_back(verbs::makeDevice(nic)); break;
    }
  }
  return devices;
}

}  // namespace epccl::plugin
