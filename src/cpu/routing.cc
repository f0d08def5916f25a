#include "cpu/routing.h"

#include <algorithm>
#include <utility>

namespace epccl::cpu {
namespace {

class Router {
 public:
  Router(Step& step, const PlanView& plan, const epcclDispatchIn_t& in)
      : step_(step), plan_(plan), in_(in), latestToken_(step.ranks(), -1) {}

  void run() {
    const int32_t tokens = countTokens();
    std::fill_n(plan_.sentCounts, step_.ranks() * (plan_.localExperts + 1), 0);
    for (int32_t token = 0; token < tokens; ++token) routeToken(token);
    if (step_.map().spansNodes()) numberForLinks(tokens);

    PlanState& state = *plan_.state;
    state.routedCookie = plan_.cookie;
    state.dispatchedCookie = 0;
    state.routingStep = step_.number();
    state.placement = hashPlacement();
    state.tokens = tokens;
  }

 private:
  int32_t countTokens() {
    if (in_.deviceTokens == nullptr) return static_cast<int32_t>(in_.tokens);
    const int32_t tokens = *in_.deviceTokens;
    if (tokens >= 0 && tokens <= in_.tokens) return tokens;
    step_.report(FaultKind::kBadTokenCount, tokens, in_.tokens);
    return 0;
  }

  uint32_t hashPlacement() const {
    if (in_.placement == nullptr) return 0;
    uint32_t hash = 0;
    for (int expert = 0; expert < plan_.experts; ++expert)
      hash += placementHash(expert, in_.placement[expert]);
    return hash;
  }

  int32_t targetOf(int64_t slot) {
    const int64_t id = in_.idType == ncclInt32 ? static_cast<const int32_t*>(in_.ids)[slot]
                                               : static_cast<const int64_t*>(in_.ids)[slot];
    if (id < 0 || id >= plan_.experts) {
      if (id != kUnrouted) step_.report(FaultKind::kBadId, id, slot);
      return kUnrouted;
    }
    if (in_.placement == nullptr) return evenTarget(static_cast<int>(id), plan_.experts, step_.ranks());
    const int32_t place = in_.placement[id];
    if (place < 0 || place >= step_.ranks() * plan_.localExperts) {
      step_.report(FaultKind::kBadPlacement, place, id);
      return kUnrouted;
    }
    return makeTarget(place / plan_.localExperts, place % plan_.localExperts);
  }

  void routeToken(int32_t token) {
    const int64_t firstSlot = int64_t{token} * plan_.topk;
    SlotRoute* routes = plan_.routes + firstSlot;
    int32_t* pairs = tokensSent(plan_, step_.ranks());
    for (int slot = 0; slot < plan_.topk; ++slot) {
      const int32_t target = targetOf(firstSlot + slot);
      routes[slot] = {target, 0, 0, 0};
      if (target == kUnrouted) continue;
      routes[slot].expertIndex =
          plan_.sentCounts[rankOf(target) * plan_.localExperts + localExpertOf(target)]++;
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
  std::vector<int32_t> latestToken_;  // [R] that went to each rank
};

}  // namespace

void route(Step& step, const PlanView& plan, const epcclDispatchIn_t& in) { Router(step, plan, in).run(); }

}  // namespace epccl::cpu
