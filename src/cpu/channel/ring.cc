#include "cpu/channel/ring.h"

namespace epccl::cpu {
namespace {

Signals relayedSignals(const Step& step, int source, int member) {
  const Link& link = step.link(source);
  const int pair = relayPair(link, static_cast<int>(step.group().size()), member);
  return step.signals(link.relay, step.map().relayed(step.number(), pair, 0));
}

}  // namespace

Ring Ring::ofPair(const Step& step, int writer, int reader) {
  return {step,
          Kind::kPair,
          {writer, reader},
          step.ring(writer) + step.tiling().pairCell(reader, 0),
          step.tiling().depth,
          step.signals(reader, step.map().ready(step.number(), writer, 0)),
          step.signals(writer, step.map().credit(step.number(), reader, 0))};
}

Ring Ring::fromRelay(const Step& step, int source, int member) {
  const Link& link = step.link(source);
  const int reader = step.group()[member];
  std::byte* bank = step.peers().workspaces[link.relay] + step.map().relayRing(step.number());
  return {step,
          Kind::kRelayed,
          {link.relay, reader},
          bank + step.tiling().linkCell(link.relayShare, 0),
          step.tiling().linkDepth,
          step.signals(reader, step.map().ready(step.number(), source, 0)),
          relayedSignals(step, source, member)};
}

Ring Ring::toRelay(const Step& step, int source, int member) {
  const int writer = step.group()[member];
  return {step,
          Kind::kRelayed,
          {writer, step.link(source).relay},
          step.ring(writer) + step.tiling().pairCell(source, 0),
          step.tiling().depth,
          relayedSignals(step, source, member),
          step.signals(writer, step.map().credit(step.number(), source, 0))};
}

Ring Ring::outbound(const Step& step, int peer, int share) {
  const ProxyMap proxy = step.proxyMap();
  std::byte* bank = step.peers().proxy.rings + proxy.outbound(step.number());
  return {step,
          Kind::kLink,
          {step.rank(), peer},
          bank + step.tiling().linkCell(share, 0),
          step.tiling().linkDepth,
          step.proxySignals(step.map().ready(step.number(), peer, 0)),
          step.proxySignals(proxy.credited(step.number(), peer))};
}

Ring Ring::inbound(const Step& step, int peer, int share) {
  const ProxyMap proxy = step.proxyMap();
  std::byte* bank = step.peers().proxy.rings + proxy.inbound(step.number());
  return {step,
          Kind::kLink,
          {peer, step.rank()},
          bank + step.tiling().linkCell(share, 0),
          step.tiling().linkDepth,
          step.proxySignals(proxy.arrived(step.number(), peer)),
          step.proxySignals(step.map().credit(step.number(), peer, 0))};
}

}  // namespace epccl::cpu
