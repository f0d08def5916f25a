#pragma once

#include <vector>

#include "net/interface/device.h"

namespace epccl::net::ofi {

// One for each NIC of that provider. Without a name it is the first that libfabric offers, which FI_PROVIDER
// steers. Throws if there is none.
std::vector<std::shared_ptr<Device>> openDevices(const std::string& provider);

}  // namespace epccl::net::ofi
