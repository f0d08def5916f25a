#pragma once

#include "plugin/interface/connection.h"

namespace epccl::plugin::tcp {

std::shared_ptr<Device> makeDevice(std::shared_ptr<net::Device> nic);

}  // namespace epccl::plugin::tcp
