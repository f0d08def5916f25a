#include "cpu/dispatch_relay.h"

#include <cstring>

#include "cpu/routing/router.h"
#include "cpu/step/header_exchange.h"

namespace epccl::cpu {
namespace {

uint32_t linkItemsFrom(const Step& step, int source) {
  return static_cast<uint32_t>(headerOf(step, source).wide) * step.tiling().tiles;
}

Ring inboundFrom(const Step& step, int source) {
  return Ring::inbound(step, source, step.link(source).relayShare);
}

}  // namespace

LinkStaging::LinkStaging(Step& step, const DispatchCall& call)
    : records_(step, call),
      writer_(step, [this, tiles = step.tiling().tiles](int via, uint32_t item, std::byte* record) {
        records_.write(tokens_[via][item / tiles], item % tiles, record);
        return true;
      }) {
  if (!step.map().spansNodes()) return;
  listTokens(step, call.plan);
  for (int via = 0; via < step.ranks(); ++via) {
    if (tokens_[via].empty()) continue;
    writer_.open(via, Ring::outbound(step, via, step.link(via).viaShare),
                 tokens_[via].size() * step.tiling().tiles);
  }
}

void LinkStaging::listTokens(const Step& step, const PlanView& plan) {
  tokens_.resize(step.ranks());
  for (int via = 0; via < step.ranks(); ++via) tokens_[via].reserve(plan.sentLinkCounts[via]);
  for (int32_t token = 0; token < plan.state->tokens; ++token) {
    const std::span routes = routesOf(plan, token);
    const std::span indices = linkIndicesOf(plan, token);
    for (int slot = 0; slot < plan.topk; ++slot) {
      if (indices[slot] >= 0) tokens_[step.link(rankOf(routes[slot].target)).via].push_back(token);
    }
  }
}

Relay::Relay(Step& step, const DispatchCall& call) : step_(step), call_(call) {
  if (!step.map().spansNodes() || step.isAlone()) return;
  for (int peer = 0; peer < step.ranks(); ++peer) {
    if (step.link(peer).relay != step.rank() || linkItemsFrom(step, peer) == 0) continue;
    Source source{{{peer, 0, linkItemsFrom(step, peer)}, inboundFrom(step, peer)}, {}};
    for (int member = 0; member < std::ssize(step.group()); ++member) {
      source.members.push_back(Ring::fromRelay(step, peer, member));
    }
    sources_.push_back(std::move(source));
  }
}

void Relay::advance(Round& round) {
  advanceEach(step_, sources_, round, [&](const Source& source) { return pass(source); });
}

int Relay::pass(const Source& source) {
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

LinkPuller::LinkPuller(Step& step, const DispatchCall& call) : step_(step), call_(call) {
  for (int peer = 0; step.map().spansNodes() && peer < step.ranks(); ++peer) {
    if (!step.isRemote(peer) || linkItemsFrom(step, peer) == 0) continue;
    sources_.push_back(
        {{peer, 0, linkItemsFrom(step, peer)},
         step.isAlone() ? inboundFrom(step, peer) : Ring::fromRelay(step, peer, step.member())});
  }
}

void LinkPuller::advance(const Delivery& delivery, Round& round) {
  advanceEach(step_, sources_, round, [&](const RingCursor& source) {
    if (!source.ring.hasArrived(source.next)) return source.peer;
    if (source.ring.isFilled(source.next)) deliver(source, delivery);
    source.ring.release(source.next);
    return Round::kNobody;
  });
}

void LinkPuller::deliver(const RingCursor& source, const Delivery& delivery) {
  const Tiling& tiling = step_.tiling();
  const std::byte* record = source.ring.record(source.next);
  const int32_t pairIndex = pairIndexOf(record, call_.plan.topk, step_.rank());
  delivery.deliver(source.peer, pairIndex * tiling.tiles + source.next % tiling.tiles, record,
                   record + tiling.dataOffset);
  if (!startsRow(call_, source.next)) return;
  delivery.noteLinkIndex(source.peer, pairIndex, static_cast<int32_t>(source.next / tiling.tiles));
  step_.countPeerRow();
  if (step_.isAlone()) step_.countNetRow();
}

}  // namespace epccl::cpu
