// Route and dispatch: counts are pushed, then each rank stages its tokens once and pulls what it needs.
#include "cpu/algorithms.h"
#include "cpu/channel/cursors.h"
#include "cpu/dispatch_relay.h"
#include "cpu/routing/router.h"
#include "cpu/rows/delivery.h"
#include "cpu/staging.h"
#include "cpu/step/header_exchange.h"

namespace epccl::cpu {
namespace {

void prepareRouting(Step& step, const DispatchCall& call) {
  const PlanState& state = *call.plan.state;
  if ((call.in.flags & EPCCL_REUSE_ROUTING) == 0) {
    route(step, call.plan, call.in);
  } else if ((movesRows(call) ? state.routedCookie : state.dispatchedCookie) != call.plan.cookie) {
    step.giveUp(FaultKind::kPlanNotReady, step.rank());
  } else if (state.tokens > call.in.tokens) {
    step.giveUp(FaultKind::kPlanTokens, step.rank(), state.tokens, call.in.tokens);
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

void markDispatched(const Step& step, const DispatchCall& call, const OutputLayout& layout) {
  const PlanView& plan = call.plan;
  for (int source = 0; source <= step.ranks(); ++source) {
    plan.rankOffsets[source] = layout.firstPair(source);
  }
  for (int source = 0; step.map().spansNodes() && source < step.ranks(); ++source) {
    plan.recvLinkCounts[source] = static_cast<int32_t>(headerOf(step, source).wide);
  }
  plan.state->keptTokens = OutputRules(call).keptTokens(layout.pairs());
  plan.state->dispatchedCookie = plan.cookie;
}

// Reads records from the rings of this node's other ranks.
class Puller {
 public:
  Puller(Step& step, const DispatchCall& call) : step_(step), call_(call), tiling_(step.tiling()) {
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
    const uint64_t ready = step_.peek(step_.map().ready(step_.number(), source.peer, item));
    if (!isReady(ready, step_.number(), item)) return source.peer;
    const std::byte* record = step_.ring(source.peer) + uint64_t{cellOf(ready)} * tiling_.recordBytes;
    delivery.deliver(source.peer, item, trustedPrefix(record), record + tiling_.dataOffset);
    step_.post(source.peer, step_.map().credit(step_.number(), step_.rank(), item), item);
    if (startsRow(call_, item)) step_.countPeerRow();
    return Round::kNobody;
  }

  // The prefix says where the row goes, and a source that has evicted this rank may be overwriting it.
  const std::byte* trustedPrefix(const std::byte* record) {
    if (!step_.map().masking) return record;
    prefix_.assign(record, record + tiling_.dataOffset);
    step_.requireMembership();
    return prefix_.data();
  }

  Step& step_;
  const DispatchCall& call_;
  const Tiling& tiling_;
  std::vector<Cursor> sources_;
  std::vector<std::byte> prefix_;
};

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
  if (movesRows(call)) step.report(OutputRules(call).overflow(layout.demand(), layout.pairs()));

  const Delivery delivery(step.rank(), call, layout);
  Puller puller(step, call);
  Relay relay(step, call);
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
