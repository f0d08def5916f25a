// The memory through which rows cross the network: how much of it, and on which side of the PCIe bus.
#pragma once

#include <memory>

#include "engine/engine.h"
#include "net/rails.h"
#include "topology/nic.h"

namespace epccl::comm {

uint64_t defaultLinkRingBytes(const Topology& topology, bool onGpu);

struct LinkRings {
  NicMemory memory;
  bool onGpu = false;
};

// Registers the rings with the NICs. Vacant rings are refilled. New ones lie in GPU memory if every NIC in
// use passes the GPUDirect self-test, and else in host memory. Of `config.memory`, only the size is given.
std::unique_ptr<net::Rails> openLinkRings(LinkRings& rings, const topology::Nics& nics,
                                          const net::RailMap& map, net::RmaConfig config, Engine& engine);

}  // namespace epccl::comm
