#pragma once

#include "plugin/interface/connection.h"

namespace epccl::plugin::verbs {

// `nic` is a device of the verbs transport.
std::shared_ptr<Device> makeDevice(const std::shared_ptr<net::Device>& nic);

}  // namespace epccl::plugin::verbs
