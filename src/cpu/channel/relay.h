// The rings between a member of this rank's group and its relay for `source`. Every item of the link passes,
// filled only if it concerns that member. In dispatch, all members' rings have the same cells.
#pragma once

#include <vector>

#include "cpu/channel/cursors.h"

namespace epccl::cpu {

inline Signals relayedSignals(const Step& step, int source, int member) {
  const Link& link = step.link(source);
  const int pair = relayPair(link, static_cast<int>(step.group().size()), member);
  return step.signals(link.relay, step.map().relayed(step.number(), pair, 0));
}

inline Ring ringFromRelay(const Step& step, int source, int member) {
  const Link& link = step.link(source);
  const int reader = step.group()[member];
  std::byte* bank = step.peers().workspaces[link.relay] + step.map().relayRing(step.number());
  return {step,
          Ring::Kind::kRelayed,
          {link.relay, reader},
          bank + step.tiling().linkCell(link.relayShare, 0),
          step.tiling().linkDepth,
          step.signals(reader, step.map().ready(step.number(), source, 0)),
          relayedSignals(step, source, member)};
}

inline Ring ringToRelay(const Step& step, int source, int member) {
  const int writer = step.group()[member];
  return {step,
          Ring::Kind::kRelayed,
          {writer, step.link(source).relay},
          step.ring(writer) + step.tiling().pairCell(source, 0),
          step.tiling().depth,
          relayedSignals(step, source, member),
          step.signals(writer, step.map().credit(step.number(), source, 0))};
}

// A link as its relay sees it. `ring` is the proxy's.
struct RelayedLink : RingCursor {
  RelayedLink(const Step& step, const RingCursor& link,
              Ring (*memberRing)(const Step&, int source, int member))
      : RingCursor(link) {
    for (int member = 0; member < std::ssize(step.group()); ++member)
      members.push_back(memberRing(step, peer, member));
  }

  std::vector<Ring> members;
};

}  // namespace epccl::cpu
