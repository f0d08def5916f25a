// Route and dispatch: counts are pushed, then each rank stages its tokens once and pulls what it needs.
#include <algorithm>

#include "host/delivery.h"
#include "host/operations.h"
#include "host/routing.h"
#include "host/staging.h"
#include "host/stream.h"

namespace epccl::host {
namespace {

void prepareRouting(Step& step, const DispatchCall& call) {
  const PlanState& state = *call.plan.state;
  if ((call.in.flags & EPCCL_REUSE_ROUTING) == 0) {
    route(step, call.plan, call.in);
  } else if (state.routedCookie != call.plan.cookie) {
    step.giveUp(FaultKind::kPlanNotReady, step.rank());
  } else if (state.tokens > call.in.tokens) {
    step.giveUp(FaultKind::kPlanTokens, step.rank(), state.tokens, call.in.tokens);
  }
}

void sendCounts(const Step& step, const PlanView& plan) {
  for (int peer = 0; peer < step.ranks(); ++peer) {
    for (int expert = 0; expert < plan.localExperts; ++expert) {
      step.post(peer, step.map().count(step.number(), step.rank(), expert),
                plan.sentCounts[peer * plan.localExperts + expert]);
    }
    step.sendHeader(peer, {.routing = plan.state->routingStep,
                           .placement = plan.state->placement,
                           .count = static_cast<uint32_t>(tokensSent(plan, step.ranks())[peer])});
  }
}

void reportOverflow(Step& step, const DispatchCall& call, const OutputLayout& layout) {
  if (layout.demand() > call.out.capacity && (call.in.flags & EPCCL_DROP_OVERFLOW) == 0) {
    step.report(FaultKind::kOverflow, layout.demand(), call.out.capacity);
  }
  if (layout.pairs() > call.plan.maxRecvTokens) {
    step.report(FaultKind::kPlanOverflow, layout.pairs(), call.plan.maxRecvTokens);
  }
}

void markDispatched(const Step& step, const DispatchCall& call, const OutputLayout& layout) {
  const PlanView& plan = call.plan;
  for (int source = 0; source <= step.ranks(); ++source) {
    plan.rankOffsets[source] = static_cast<int32_t>(layout.firstPair(source));
  }
  plan.state->keptTokens =
      static_cast<int32_t>(std::min<int64_t>({layout.pairs(), call.out.capacity, plan.maxRecvTokens}));
  plan.state->dispatchedCookie = plan.cookie;
}

// Reads records from the other ranks' rings.
class Puller {
 public:
  Puller(Step& step, const Tiling& tiling) : step_(step), tiling_(tiling) {
    for (int peer = 0; peer < step.ranks(); ++peer) {
      const uint32_t items = step.headerOf(peer).count * tiling.tiles;
      if (peer != step.rank() && items > 0) sources_.push_back({peer, 0, items});
    }
  }

  // One item from each source that has one.
  void advance(const Delivery& delivery, Round& round) {
    for (Stream& source : sources_) round.progressed |= pull(source, delivery);
    dropFinished(sources_, round);
  }

 private:
  bool pull(Stream& source, const Delivery& delivery) {
    const uint32_t item = source.next;
    const uint64_t ready = step_.peek(step_.map().ready(step_.number(), source.peer, item));
    if (!isReady(ready, step_.number(), item)) return false;
    const std::byte* record = step_.ring(source.peer) + uint64_t{slotOf(ready)} * tiling_.recordBytes;
    delivery.deliver(source.peer, item, record, record + tiling_.dataOffset);
    step_.post(source.peer, step_.map().credit(step_.number(), step_.rank(), item), item);
    if (item % tiling_.tiles == 0) step_.countPeerRow();
    ++source.next;
    return true;
  }

  Step& step_;
  const Tiling& tiling_;
  std::vector<Stream> sources_;
};

}  // namespace

void runDispatch(Step& step, const DispatchCall& call) {
  if (call.common.half != Half::kSecond) {
    prepareRouting(step, call);
    sendCounts(step, call.plan);
  }
  if (call.common.operation() == Operation::kRoute) {
    step.awaitHeaders();
    OutputLayout(step, call).writeCounts();
    return;
  }

  Staging staging(step, call);
  staging.fillRing();
  if (call.common.half == Half::kFirst) return;

  step.awaitHeaders();
  const OutputLayout layout(step, call);
  layout.writeCounts();
  const bool movesRows = (call.in.flags & kWeightsOnly) == 0;
  if (movesRows) reportOverflow(step, call, layout);

  const Delivery delivery(step.rank(), call, layout);
  Puller puller(step, call.common.tiling);
  step.pump([&](Round& round) {
    staging.advance(delivery, round);
    puller.advance(delivery, round);
  });
  if (!movesRows) return;
  delivery.fillUnused();
  markDispatched(step, call, layout);
}

}  // namespace epccl::host
