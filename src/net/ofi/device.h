#pragma once

#include <vector>

#include "net/interface/device.h"

namespace epccl::net::ofi {

// "efa" or "cxi" if the kernel shows such a NIC, and otherwise empty. It does not load libfabric.
std::string vendorProvider(const std::string& sysfs);

// One for each NIC of that provider. Without a name it is the first that libfabric offers, which FI_PROVIDER
// steers. Throws if there is none.
std::vector<std::shared_ptr<Device>> openDevices(const std::string& provider);

}  // namespace epccl::net::ofi
