#pragma once

#include <vector>

#include "net/interface/device.h"

namespace epccl::net {

using Devices = std::vector<std::shared_ptr<Device>>;

// The devices that the settings allow, all of one transport: RDMA ports if any is usable, else IP interfaces.
// Never empty.
Devices openDevices();

// The warning that openDevices() gives, once, where it takes TCP although the machine has RDMA hardware and
// no setting asks for that. Otherwise empty.
std::string unusedRdmaWarning();

}  // namespace epccl::net
