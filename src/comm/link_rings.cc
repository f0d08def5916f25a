#include "comm/link_rings.h"

#include <algorithm>
#include <functional>

#include "base/log.h"
#include "net/gdr_self_test.h"

namespace epccl::comm {
namespace {

std::optional<LinkRings> tryRingsOnGpu(net::Device& device, net::RmaConfig config, Allocator& allocator) try {
  LinkRings rings{allocator.allocateForNic(config.memory.bytes)};
  if (!rings.memory.block) return std::nullopt;
  config.memory = {rings.memory.block->data(), config.memory.bytes, true, rings.memory.dmaBuf.get()};
  config.flushes = rings.memory.needsFlush;
  rings.endpoint = device.makeRmaEndpoint(config);  // first, so that the self-test shares its registration
  net::gdrSelfTest(device, config.memory, std::bind_front(&Allocator::copy, &allocator));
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

LinkRings openLinkRings(const topology::Nic& nic, net::RmaConfig config, Allocator& allocator) {
  if (nic.mayReachGpu()) {
    if (std::optional<LinkRings> rings = tryRingsOnGpu(nic.device(), config, allocator))
      return std::move(*rings);
  }
  LinkRings rings{{allocator.allocateHost(config.memory.bytes)}};
  config.memory.data = rings.memory.block->data();
  rings.endpoint = nic.device().makeRmaEndpoint(config);
  return rings;
}

}  // namespace epccl::comm
