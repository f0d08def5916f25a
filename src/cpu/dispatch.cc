// Route and dispatch: counts are pushed, then each rank stages its tokens once and pulls what it needs.
#include <functional>

#include "cpu/algorithms.h"
#include "cpu/channel/peer_memory.h"
#include "cpu/dispatch_relay.h"
#include "cpu/routing/router.h"
#include "cpu/rows/delivery.h"
#include "cpu/rows/records.h"

namespace epccl::cpu {
namespace {

void prepareRouting(Step& step, const DispatchCall& call) {
  const PlanState& state = *call.plan.state;
  if ((call.in.flags & EPCCL_REUSE_ROUTING) == 0) {
    route(step, call.plan, call.in);
  } else if ((movesRows(call) ? state.routedCookie : state.dispatchedCookie) != call.plan.cookie) {
    step.faults().giveUp(FaultKind::kPlanNotReady, step.rank());
  } else if (state.tokens > call.in.tokens) {
    step.faults().giveUp(FaultKind::kPlanTokens, step.rank(), state.tokens, call.in.tokens);
  }
}

OutgoingHeader headerFor(const Step& step, const DispatchCall& call, int peer) {
  const PlanView& plan = call.plan;
  OutgoingHeader outgoing{.tail = {.routing = plan.state->routingStep,
                                   .placement = plan.state->placement,
                                   .count = static_cast<uint32_t>(tokensSent(plan, step.ranks())[peer])},
                          .counts = {plan.sentCounts + static_cast<ptrdiff_t>(peer) * plan.localExperts,
                                     static_cast<size_t>(plan.localExperts)}};
  if (!step.isRemote(peer)) return outgoing;
  outgoing.tail.wide = plan.sentLinkCounts[step.link(peer).via];
  if (call.common.operation() == Operation::kDispatch)
    outgoing.linkItems = plan.sentLinkCounts[peer] * step.tiling().tiles;
  return outgoing;
}

void markDispatched(Step& step, const DispatchCall& call, const OutputLayout& layout) {
  const PlanView& plan = call.plan;
  for (int source = 0; source <= step.ranks(); ++source) {
    plan.rankOffsets[source] = layout.firstPair(source);
  }
  for (int source = 0; step.map().spansNodes() && source < step.ranks(); ++source) {
    plan.recvLinkCounts[source] = static_cast<int32_t>(headerOf(step, source).wide);
  }
  for (int expert = 0; plan.layout == epcclExpertMajor && expert < plan.localExperts; ++expert)
    plan.expertStarts[expert] = layout.start(expert);
  step.faults().report(globalScaleFault(call.in));
  plan.state->capacity = static_cast<int32_t>(call.out.capacity);
  plan.state->keptTokens = OutputRules(call).keptTokens(layout.pairs());
  plan.state->dispatchedCookie = plan.cookie;
}

// The source's side: a ring of records in this rank's workspace, from which its node pulls.
class Staging {
 public:
  Staging(Step& step, const DispatchCall& call);

  // The items that need no credit. A call's second half finds them staged by the first.
  void fillRing();

  // Moves one more item along: to its peers through the ring, and to this rank's own rows directly.
  void advance(const Delivery& delivery, Round& round);

 private:
  bool isPulled(const SlotRoute& route) const;  // by another rank of this node
  int awaitedReader(int64_t item) const;
  void stage(int64_t item);
  void deliverOwn(int64_t item, const Delivery& delivery) const;

  Step& step_;
  const DispatchCall& call_;
  const Tiling& tiling_;
  const SharedRings rings_;
  RecordWriter records_;
  const int64_t items_;
  int64_t staged_ = 0;
  int64_t delivered_ = 0;
};

// A token's items are numbered for each destination too.
uint32_t pairItem(const SlotRoute& route, int64_t item, const Tiling& tiling) {
  return route.pairIndex * tiling.tiles + static_cast<uint32_t>(item % tiling.tiles);
}

Staging::Staging(Step& step, const DispatchCall& call)
    : step_(step),
      call_(call),
      tiling_(call.common.tiling),
      rings_(step),
      records_(step, call),
      items_(int64_t{call.plan.state->tokens} * tiling_.tiles) {}

bool Staging::isPulled(const SlotRoute& route) const {
  const int reader = rankOf(route.target);
  return route.isLast && reader != step_.rank() && !step_.isRemote(reader);
}

void Staging::fillRing() {
  staged_ = min<int64_t>(items_, tiling_.depth);
  if (call_.common.half == Half::kSecond) return;
  for (int64_t item = 0; item < staged_; ++item) stage(item);
}

void Staging::advance(const Delivery& delivery, Round& round) {
  // Own rows go first, which frees their cell. Once they have caught up, each follows its staging at once,
  // while the row is in cache.
  if (delivered_ == staged_ && staged_ < items_) {
    // Items leave in order and the ring is no deeper than a mailbox, so the mailbox entries are free too.
    if (const int reader = awaitedReader(staged_ - tiling_.depth); reader != Round::kNobody) {
      round.await(reader);
      return;
    }
    stage(staged_++);
  }
  if (delivered_ == items_) return;
  deliverOwn(delivered_++, delivery);
  round.progressed = true;
  if (delivered_ < items_) round.await(step_.rank());
}

int Staging::awaitedReader(int64_t item) const {
  for (const SlotRoute& route : routesOf(call_.plan, item / tiling_.tiles)) {
    if (!isPulled(route)) continue;
    const int reader = rankOf(route.target);
    if (!rings_.isReleased(reader, pairItem(route, item, tiling_)) && !step_.membership().givesUpOn(reader))
      return reader;
  }
  return Round::kNobody;
}

void Staging::stage(int64_t item) {
  const int64_t token = item / tiling_.tiles;
  const auto tile = static_cast<uint32_t>(item % tiling_.tiles);
  const std::span routes = routesOf(call_.plan, token);
  bool stays = false;
  bool leaves = false;
  for (const SlotRoute& route : routes) {
    stays |= rankOf(route.target) == step_.rank();
    leaves |= isPulled(route);
  }
  if (leaves) {
    records_.write(token, tile, rings_.record(item));
  } else if (stays) {
    records_.writeForSelf(token, tile, rings_.record(item));
  }

  for (const SlotRoute& route : routes) {
    if (!isPulled(route) || step_.membership().isEvicted(rankOf(route.target))) continue;
    rings_.announce(item, rankOf(route.target), pairItem(route, item, tiling_));
  }
}

void Staging::deliverOwn(int64_t item, const Delivery& delivery) const {
  const int64_t token = item / tiling_.tiles;
  for (const SlotRoute& route : routesOf(call_.plan, token)) {
    if (!route.isLast || rankOf(route.target) != step_.rank()) continue;
    const std::byte* record = rings_.record(item);
    const std::byte* data = records_.dataOf(token, item % tiling_.tiles, record);
    delivery.deliver(step_.rank(), pairItem(route, item, tiling_), record, data);
  }
}

// Stages each token once for every link that wants it. Each link goes at its own pace.
class LinkStaging {
 public:
  LinkStaging(Step& step, const DispatchCall& call);  // stages the items that need no credit

  void advance(Round& round) { writer_.advance(round); }

 private:
  void listTokens(const Step& step, const PlanView& plan);

  RecordWriter records_;
  std::vector<std::vector<int32_t>> tokens_;  // [R] of each link, in order
  RingWriter<std::function<bool(int, uint32_t, std::byte*)>> writer_;
};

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
    writer_.open(via, outboundRing(step, via, step.link(via).viaShare),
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

// Reads records from the rings of this node's other ranks.
class Puller {
 public:
  Puller(Step& step, const DispatchCall& call)
      : step_(step), call_(call), tiling_(step.tiling()), rings_(step) {
    for (int peer = 0; peer < step.ranks(); ++peer) {
      const uint32_t items = headerOf(step, peer).count * tiling_.tiles;
      if (peer != step.rank() && !step.isRemote(peer) && items > 0) sources_.push_back({peer, 0, items});
    }
  }

  void advance(const Delivery& delivery, Round& round) {
    advanceEach(step_, sources_, round, [&](const Cursor& source) { return pull(source, delivery); });
  }

 private:
  int pull(const Cursor& source, const Delivery& delivery) {
    const uint32_t item = source.next;
    const std::byte* record = rings_.poll(source.peer, item);
    if (record == nullptr) return source.peer;
    delivery.deliver(source.peer, item, trustedPrefix(record), record + tiling_.dataOffset);
    rings_.release(source.peer, item);
    if (startsRow(call_, item)) step_.countPeerRow();
    return Round::kNobody;
  }

  // The prefix says where the row goes, and a source that has evicted this rank may be overwriting it.
  const std::byte* trustedPrefix(const std::byte* record) {
    if (!step_.map().masking) return record;
    prefix_.assign(record, record + tiling_.dataOffset);
    step_.membership().requireMember();
    return prefix_.data();
  }

  Step& step_;
  const DispatchCall& call_;
  const Tiling& tiling_;
  const SharedRings rings_;
  std::vector<Cursor> sources_;
  std::vector<std::byte> prefix_;
};

// Reads the records of sources on other nodes: from their relays, or from the network if this rank is alone.
class LinkPuller {
 public:
  LinkPuller(Step& step, const DispatchCall& call);  // the headers must have arrived

  void advance(const Delivery& delivery, Round& round);

 private:
  void deliver(const RingCursor& source, const Delivery& delivery);

  Step& step_;
  const DispatchCall& call_;
  std::vector<RingCursor> sources_;
};

LinkPuller::LinkPuller(Step& step, const DispatchCall& call) : step_(step), call_(call) {
  for (int peer = 0; step.map().spansNodes() && peer < step.ranks(); ++peer) {
    if (!step.isRemote(peer) || linkItemsFrom(step, peer) == 0) continue;
    sources_.push_back({{peer, 0, linkItemsFrom(step, peer)},
                        step.isAlone() ? inboundFrom(step, peer) : ringFromRelay(step, peer, step.member())});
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

}  // namespace

void runDispatch(Step& step, const DispatchCall& call) {
  if (call.common.half != Half::kSecond) {
    prepareRouting(step, call);
    sendHeaders(step, [&](int peer) { return headerFor(step, call, peer); });
  }
  if (call.common.operation() == Operation::kRoute) {
    awaitHeaders(step);
    OutputLayout(step, call).publish();
    return;
  }

  LinkStaging linkStaging(step, call);
  Staging staging(step, call);
  staging.fillRing();
  if (call.common.half == Half::kFirst) return;

  awaitHeaders(step);
  const OutputLayout layout(step, call);
  layout.publish();
  if (movesRows(call)) step.faults().report(OutputRules(call).overflow(layout.demand(), layout.pairs()));

  const Delivery delivery(step.rank(), call, layout);
  Puller puller(step, call);
  DispatchRelay relay(step, call);
  LinkPuller linkPuller(step, call);
  step.pump([&](Round& round) {
    linkStaging.advance(round);
    staging.advance(delivery, round);
    puller.advance(delivery, round);
    relay.advance(round);
    linkPuller.advance(delivery, round);
  });
  if (!movesRows(call)) return;
  delivery.fillUnused();
  markDispatched(step, call, layout);
}

}  // namespace epccl::cpu
