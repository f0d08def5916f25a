#pragma once

#include "net/interface/rma_endpoint.h"
#include "net/verbs/adapter.h"

namespace epccl::net::verbs {

// In what was left on a closed socket: a 32-bit length and so many bytes.
std::optional<std::string> closeMessageIn(std::string_view message);

std::unique_ptr<RmaEndpoint> makeRmaEndpoint(std::shared_ptr<Device> device, const Port& port,
                                             RmaConfig config);

}  // namespace epccl::net::verbs
