#include "comm/link_rings.h"

#include <algorithm>
#include <functional>

#include "base/log.h"
#include "net/gdr_self_test.h"

namespace epccl::comm {
namespace {

std::unique_ptr<net::Rails> openRails(const LinkRings& rings, const topology::Nics& nics,
                                      const net::RailMap& map, net::RmaConfig& config) {
  config.memory = {rings.memory.block->data(), config.memory.bytes, rings.onGpu, rings.memory.dmaBuf.get(), 0,
                   config.memory.gpu};
  config.flushes = rings.memory.needsFlush;
  return std::make_unique<net::Rails>(nics.devices(), map, config);
}

std::unique_ptr<net::Rails> tryRingsOnGpu(LinkRings& kept, const topology::Nics& nics,
                                          const net::RailMap& map, net::RmaConfig config,
                                          Allocator& allocator) try {
  LinkRings rings{allocator.allocateForNic(config.memory.bytes), true};
  if (!rings.memory.block) return nullptr;
  if (nics.nearest().isDataDirect) rings.memory.dmaBuf = allocator.dmaBufOf(*rings.memory.block, true);
  // First, so that the self-tests share its registrations.
  std::unique_ptr<net::Rails> rails = openRails(rings, nics, map, config);
  // A rank that is alone so far uses none yet.
  for (const auto& device :
       config.peers.empty() ? net::Devices{nics.devices()[nics.own().front()]} : rails->devicesInUse())
    net::gdrSelfTest(*device, config.memory, std::bind_front(&Allocator::copy, &allocator));
  kept = std::move(rings);
  return rails;
} catch (const Error& error) {
  logWarn(
      "rank {}: rows will pass through host memory, because GPUDirect RDMA does not work "
      "(EPCCL_GPUDIRECT=off skips the test{}): {}",
      config.rank,
      nics.nearest().isDataDirect ? ", and EPCCL_IB_DATA_DIRECT=off tries the NIC's other path" : "",
      error.what());
  return nullptr;
}

}  // namespace

// A GPU answers the proxy through PCIe, later than a core does, so it needs more in flight. A core does
// better with rings that stay in its cache.
uint64_t defaultLinkRingBytes(const Topology& topology, bool onGpu) {
  constexpr uint64_t kLinkBytes = 4 << 20;
  constexpr int kMostLinks = 4;  // more share them
  return kLinkBytes * (onGpu ? std::min(topology.shares(NetPath::kRelay), kMostLinks) : 1);
}

std::unique_ptr<net::Rails> openLinkRings(LinkRings& rings, const topology::Nics& nics,
                                          const net::RailMap& map, net::RmaConfig config, Engine& engine) {
  Allocator& allocator = engine.allocator();
  config.memory.gpu = engine.cudaDevice();
  if (rings.memory.block) {
    allocator.refill(*rings.memory.block);
    if (rings.onGpu)
      rings.memory.dmaBuf = allocator.dmaBufOf(*rings.memory.block, nics.nearest().isDataDirect);
    return openRails(rings, nics, map, config);
  }
  if (engine.cudaDevice() >= 0 && nics.mayReachGpu()) {
    if (std::unique_ptr<net::Rails> rails = tryRingsOnGpu(rings, nics, map, config, allocator)) return rails;
  }
  rings.memory.block = allocator.allocateHostPages(config.memory.bytes);
  return openRails(rings, nics, map, config);
}

}  // namespace epccl::comm
