// How records reach a rank of another node: through the link rings that this rank shares with its proxy.
#pragma once

#include "cpu/channel/ring.h"

namespace epccl::cpu {

inline Ring outboundRing(const Step& step, int peer, int share) {
  const ProxyMap proxy = step.proxyMap();
  std::byte* bank = step.peers().proxy.rings + proxy.outbound(step.number());
  return {step,
          Ring::Kind::kLink,
          {step.rank(), peer},
          bank + step.tiling().linkCell(share, 0),
          step.tiling().linkDepth,
          step.proxySignals(step.map().ready(step.number(), peer, 0)),
          step.proxySignals(proxy.credited(step.number(), peer))};
}

inline Ring inboundRing(const Step& step, int peer, int share) {
  const ProxyMap proxy = step.proxyMap();
  std::byte* bank = step.peers().proxy.rings + proxy.inbound(step.number());
  return {step,
          Ring::Kind::kLink,
          {peer, step.rank()},
          bank + step.tiling().linkCell(share, 0),
          step.tiling().linkDepth,
          step.proxySignals(proxy.arrived(step.number(), peer)),
          step.proxySignals(step.map().credit(step.number(), peer, 0))};
}

}  // namespace epccl::cpu
