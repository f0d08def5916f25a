// A relay's part in a dispatch.
#pragma once

#include "cpu/channel/proxy.h"
#include "cpu/channel/relay.h"
#include "cpu/step/header_exchange.h"

namespace epccl::cpu {

// What a source on another node sends to this rank's group. The headers must have arrived.
inline uint32_t linkItemsFrom(const Step& step, int source) {
  return static_cast<uint32_t>(headerOf(step, source).wide) * step.tiling().tiles;
}

inline Ring inboundFrom(const Step& step, int source) {
  return inboundRing(step, source, step.link(source).relayShare);
}

// Stages again, for the whole group, what comes from the sources that this rank relays for.
class DispatchRelay {
 public:
  DispatchRelay(Step& step, const DispatchCall& call);  // the headers must have arrived

  void advance(Round& round);

 private:
  int pass(const RelayedLink& source);

  Step& step_;
  const DispatchCall& call_;
  std::vector<RelayedLink> sources_;
};

}  // namespace epccl::cpu
