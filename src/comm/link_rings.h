// The memory through which rows cross the network: how much of it, and on which side of the PCIe bus.
#pragma once

#include <memory>

#include "engine/allocator.h"
#include "net/interface/rma_endpoint.h"
#include "topology/nic.h"

namespace epccl::comm {

uint64_t defaultLinkRingBytes(const Topology& topology, bool onGpu);

struct LinkRings {
  NicMemory memory;
  std::unique_ptr<net::RmaEndpoint> endpoint;  // with which the memory is registered
};

// In GPU memory if the NIC passes the GPUDirect self-test, and else in host memory. Of `config.memory`, only
// the size is given.
LinkRings openLinkRings(const topology::Nic& nic, net::RmaConfig config, Allocator& allocator);

}  // namespace epccl::comm
