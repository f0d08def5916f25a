#include "comm/link_rings.h"

#include <algorithm>
#include <functional>

#include "base/log.h"
#include "net/gdr_self_test.h"

namespace epccl::comm {
namespace {

std::optional<LinkRings> tryRingsOnGpu(const net::Devices& devices, const net::RailMap& map,
                                       net::RmaConfig config, Allocator& allocator) try {
  LinkRings rings{allocator.allocateForNic(config.memory.bytes)};
  if (!rings.memory.block) return std::nullopt;
  config.memory = {rings.memory.block->data(), config.memory.bytes, true, rings.memory.dmaBuf.get()};
  config.flushes = rings.memory.needsFlush;
  // First, so that the self-tests share its registrations.
  rings.rails = std::make_unique<net::Rails>(devices, map, config);
  for (const auto& device : rings.rails->devicesInUse())
    net::gdrSelfTest(*device, config.memory, std::bind_front(&Allocator::copy, &allocator));
  return rings;
} catch (const Error& error) {
  logWarn(
      "rank {}: rows will pass through host memory, because GPUDirect RDMA does not work "
      "(EPCCL_GPUDIRECT=off skips the test): {}",
      config.rank, error.what());
  return std::nullopt;
}

}  // namespace

// A GPU answers the proxy through PCIe, later than a core does, so it needs more in flight. A core does
// better with rings that stay in its cache.
uint64_t defaultLinkRingBytes(const Topology& topology, bool onGpu) {
  constexpr uint64_t kLinkBytes = 4 << 20;
  constexpr int kMostLinks = 4;  // more share them
  return kLinkBytes * (onGpu ? std::min(topology.shares(NetPath::kRelay), kMostLinks) : 1);
}

LinkRings openLinkRings(const topology::Nics& nics, const net::RailMap& map, net::RmaConfig config,
                        Engine& engine) {
  Allocator& allocator = engine.allocator();
  if (engine.cudaDevice() >= 0 && nics.mayReachGpu()) {
    if (std::optional<LinkRings> rings = tryRingsOnGpu(nics.devices(), map, config, allocator))
      return std::move(*rings);
  }
  LinkRings rings{{allocator.allocateHost(config.memory.bytes)}};
  config.memory.data = rings.memory.block->data();
  rings.rails = std::make_unique<net::Rails>(nics.devices(), map, config);
  return rings;
}

}  // namespace epccl::comm
