#pragma once

#include "net/interface/rma_endpoint.h"
#include "net/ofi/library.h"

namespace epccl::net::ofi {

// `nic` lives as long as `device`.
std::unique_ptr<RmaEndpoint> makeRmaEndpoint(std::shared_ptr<Device> device, fi_info& nic, RmaConfig config);

}  // namespace epccl::net::ofi
