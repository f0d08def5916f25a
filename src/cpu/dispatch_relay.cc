#include "cpu/dispatch_relay.h"

#include <cstring>

#include "cpu/rows/delivery.h"
#include "cpu/rows/records.h"

namespace epccl::cpu {

DispatchRelay::DispatchRelay(Step& step, const DispatchCall& call) : step_(step), call_(call) {
  if (!step.map().spansNodes() || step.isAlone()) return;
  for (int peer = 0; peer < step.ranks(); ++peer) {
    if (step.link(peer).relay != step.rank() || linkItemsFrom(step, peer) == 0) continue;
    sources_.emplace_back(step, RingCursor{{peer, 0, linkItemsFrom(step, peer)}, inboundFrom(step, peer)},
                          ringFromRelay);
  }
}

void DispatchRelay::advance(Round& round) {
  advanceEach(step_, sources_, round, [&](const RelayedLink& source) { return pass(source); });
}

int DispatchRelay::pass(const RelayedLink& source) {
  const uint32_t item = source.next;
  if (!source.ring.hasArrived(item)) return source.peer;
  for (const Ring& member : source.members) {
    if (!member.hasRoom(item)) return member.reader();
  }
  std::byte* record = source.members.front().record(item);
  std::memcpy(record, source.ring.record(item), step_.tiling().recordBytes);
  source.ring.release(item);
  for (const Ring& member : source.members) {
    member.announce(item, pairIndexOf(record, call_.plan.topk, member.reader()) >= 0);
  }
  if (startsRow(call_, item)) step_.countNetRow();
  return Round::kNobody;
}

}  // namespace epccl::cpu
