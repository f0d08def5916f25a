#include "cpu/combine_relay.h"

#include <cstring>

#include "cpu/channel/proxy.h"

namespace epccl::cpu {

CombineRelay::CombineRelay(Step& step, const CombineCall& call) : step_(step), call_(call), format_(call) {
  if (!step.map().spansNodes() || step.isAlone()) return;
  for (int peer = 0; peer < step.ranks(); ++peer) {
    const Link& link = step.link(peer);
    if (link.relay != step.rank() || linkItems(call, peer) == 0) continue;
    sources_.emplace_back(
        step, RingCursor{{peer, 0, linkItems(call, peer)}, outboundRing(step, peer, link.relayShare)},
        ringToRelay);
  }
}

void CombineRelay::advance(Round& round) {
  advanceEach(step_, sources_, round, [&](const RelayedLink& source) { return pass(source); });
}

int CombineRelay::pass(const RelayedLink& source) {
  const uint32_t item = source.next;
  if (!source.ring.hasRoom(item)) return source.peer;
  for (const Ring& member : source.members) {
    if (!member.hasArrived(item)) return member.writer();
  }
  sum(source);
  source.ring.announce(item);
  for (const Ring& member : source.members) member.release(item);
  return Round::kNobody;
}

void CombineRelay::sum(const RelayedLink& source) {
  const uint32_t item = source.next;
  const CombineTile tile(call_, item);
  std::byte* record = source.ring.record(item);
  // A slot's gradient comes from one member, and is +0 in the others' records.
  const size_t gradBytes = carriesGrads(call_, tile) ? call_.plan.topk * sizeof(float) : 0;
  std::memset(record, 0, gradBytes);
  terms_.clear();
  for (const Ring& member : source.members) {
    if (!member.isFilled(item)) continue;
    const std::byte* partial = member.record(item);
    terms_.push_back(format_.termOf(partial));
    for (size_t byte = 0; byte < gradBytes; ++byte) record[byte] |= partial[byte];
  }
  format_.write(record, {terms_, terms_.empty() ? 0.0F : -0.0F}, tile.bytes);
}

}  // namespace epccl::cpu
