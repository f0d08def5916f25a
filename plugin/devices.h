#pragma once

#include <vector>

#include "plugin/interface/connection.h"

namespace epccl::plugin {

using Devices = std::vector<std::shared_ptr<Device>>;

// One for each of net::openDevices(), in the same order.
Devices openDevices();

}  // namespace epccl::plugin
