// The ring between this rank and any other, in the calls that use no relay.
#pragma once

#include "cpu/channel/peer_memory.h"
#include "cpu/channel/proxy.h"

namespace epccl::cpu {

inline Ring ringBetween(const Step& step, int writer, int reader) {
  if (step.isRemote(reader)) return outboundRing(step, reader, step.link(reader).viaShare);
  if (step.isRemote(writer)) return inboundRing(step, writer, step.link(writer).relayShare);
  return pairRing(step, writer, reader);
}

}  // namespace epccl::cpu
