#include "plugin/devices.h"

#include "base/error.h"
#include "net/devices.h"
#include "plugin/tcp/device.h"
#include "plugin/verbs/device.h"

namespace epccl::plugin {

Devices openDevices() {
  if (net::wantsLibfabric()) {
    fail(ncclInvalidUsage,
         "the plugin declines, so that NCCL keeps the vendor's (aws-ofi-nccl): it does not use libfabric, "
         "which EFA "
         "and Slingshot need. Set NCCL_NET_PLUGIN=ofi and unset NCCL_NET, or for this plugin set "
         "EPCCL_TRANSPORT to tcp or verbs");
  }
  Devices devices;
  for (const std::shared_ptr<net::Device>& nic : net::openDevices())
    devices.push_back(nic->info().transport == Transport::kVerbs ? verbs::makeDevice(nic)
                                                                 : tcp::makeDevice(nic));
  return devices;
}

}  // namespace epccl::plugin
