#pragma once

#include <vector>

#include "net/interface/device.h"

namespace epccl::net::tcp {

// One device for each of socketInterfaces().
std::vector<std::shared_ptr<Device>> openDevices();

}  // namespace epccl::net::tcp
