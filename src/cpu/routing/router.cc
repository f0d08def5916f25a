#include "cpu/routing/router.h"

#include <algorithm>
#include <utility>

namespace epccl::cpu {
namespace {

class Router {
 public:
  Router(Step& step, const PlanView& plan, const epcclDispatchIn_t& in)
      : step_(step),
        plan_(plan),
        in_(in),
        placement_(Placement<uint32_t>::make(plan.experts, plan.localExperts, step.ranks())),
        latestToken_(step.ranks(), -1) {}

  void run() {
    const int32_t tokens = tokensToRoute(in_, fault_);
    std::fill_n(plan_.sentCounts, step_.ranks() * (plan_.localExperts + 1), 0);
    for (int32_t token = 0; token < tokens; ++token) routeToken(token);
    if (step_.map().spansNodes()) numberForLinks(tokens);
    step_.faults().report(fault_);

    PlanState& state = *plan_.state;
    state.routedCookie = plan_.cookie;
    state.dispatchedCookie = 0;
    state.routingStep = step_.number();
    state.placement = hashPlacement();
    state.tokens = tokens;
  }

 private:
  uint32_t hashPlacement() const {
    if (in_.placement == nullptr) return 0;
    uint32_t hash = 0;
    for (int expert = 0; expert < plan_.experts; ++expert)
      hash += placementHash(expert, in_.placement[expert]);
    return hash;
  }

  void routeToken(int32_t token) {
    const uint32_t firstSlot = token * plan_.topk;
    SlotRoute* routes = plan_.routes + firstSlot;
    int32_t* pairs = tokensSent(plan_, step_.ranks());
    for (int slot = 0; slot < plan_.topk; ++slot) {
      const int32_t target =
          placement_.targetOf(idAt(in_, firstSlot + slot), firstSlot + slot, in_.placement, fault_);
      routes[slot] = {target, 0, 0, 0};
      if (target == kUnrouted) continue;
      routes[slot].expertIndex = plan_.sentCounts[placeOfTarget(target, plan_.localExperts)]++;
      routes[slot].pairIndex = pairs[rankOf(target)];
    }
    for (int slot = plan_.topk - 1; slot >= 0; --slot) {
      if (routes[slot].target == kUnrouted) continue;
      const int rank = rankOf(routes[slot].target);
      routes[slot].isLast = latestToken_[rank] != token;
      pairs[rank] += routes[slot].isLast;
      latestToken_[rank] = token;
    }
  }

  void numberForLinks(int32_t tokens) {
    std::fill_n(plan_.sentLinkCounts, step_.ranks(), 0);
    std::ranges::fill(latestToken_, -1);
    for (int32_t token = 0; token < tokens; ++token) {
      const std::span routes = routesOf(plan_, token);
      const std::span indices = linkIndicesOf(plan_, token);
      for (int slot = plan_.topk - 1; slot >= 0; --slot) {
        const int via = routes[slot].isLast ? step_.link(rankOf(routes[slot].target)).via : Link::kLocal;
        const bool isLast = via != Link::kLocal && std::exchange(latestToken_[via], token) != token;
        indices[slot] = isLast ? plan_.sentLinkCounts[via]++ : -1;
      }
    }
  }

  Step& step_;
  const PlanView& plan_;
  const epcclDispatchIn_t& in_;
  const Placement<uint32_t> placement_;
  FoundFault fault_;
  std::vector<int32_t> latestToken_;  // [R] that went to each rank
};

}  // namespace

void route(Step& step, const PlanView& plan, const epcclDispatchIn_t& in) { Router(step, plan, in).run(); }

}  // namespace epccl::cpu
