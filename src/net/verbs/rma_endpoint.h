#pragma once

#include "net/interface/rma_endpoint.h"
#include "net/verbs/adapter.h"

namespace epccl::net::verbs {

std::unique_ptr<RmaEndpoint> makeRmaEndpoint(std::shared_ptr<Device> device, const Port& port,
                                             RmaConfig config);

}  // namespace epccl::net::verbs
