#include "support/step.h"

#include <algorithm>

namespace epccl::test {
namespace {

// Token weights make a plan's maxTokens agreed.
int64_t agreedTokens(const reference::Routing& routing, const CombineOptions& options) {
  int64_t tokens = 0;
  for (int rank = 0; (options.flags & EPCCL_TOKEN_WEIGHTS) != 0 && rank < routing.shape().ranks; ++rank) {
    tokens = std::max(tokens, routing.batch(rank).tokens);
  }
  return tokens;
}

}  // namespace

const char* nameOf(epcclLayout_t layout) {
  return layout == epcclRankMajor ? "rank-major" : layout == epcclExpertMajor ? "expert-major" : "masked";
}

std::vector<reference::Batch> makeBatches(const reference::Shape& shape, const std::vector<int64_t>& tokens,
                                          uint64_t seed) {
  std::vector<reference::Batch> batches;
  for (int rank = 0; rank < shape.ranks; ++rank) {
    batches.push_back(
        reference::makeBatch(seed, rank, tokens[rank % tokens.size()], shape.experts, shape.topk));
  }
  return batches;
}

RoutingPtr makeRouting(const reference::Shape& shape, std::vector<reference::Batch> batches,
                       const std::vector<int64_t>& capacities) {
  std::vector<int64_t> ofEachRank(capacities.empty() ? 0 : shape.ranks);
  for (size_t rank = 0; rank < ofEachRank.size(); ++rank)
    ofEachRank[rank] = capacities[rank % capacities.size()];
  return std::make_shared<reference::Routing>(shape, std::move(batches), ofEachRank);
}

RoutingPtr randomRouting(const reference::Shape& shape, const std::vector<int64_t>& tokens, uint64_t seed,
                         const std::vector<int64_t>& capacities) {
  return makeRouting(shape, makeBatches(shape, tokens, seed), capacities);
}

std::function<void(Rank&)> inEveryLayout(const std::function<void(Rank&, reference::Shape)>& body) {
  return [body](Rank& rank) {
    for (const epcclLayout_t layout : kLayouts) {
      rank.note(nameOf(layout));
      body(rank, {.ranks = rank.ranks,
                  .experts = 16,
                  .topk = 4,
                  .layout = layout,
                  .alignment = layout == epcclExpertMajor ? 4 : 1});
    }
  };
}

epcclShape_t planShape(const reference::Shape& shape, int64_t maxTokens, int64_t maxRecvTokens) {
  epcclShape_t result = EPCCL_SHAPE_INITIALIZER;
  result.experts = shape.experts;
  result.topk = shape.topk;
  result.layout = shape.layout;
  result.localExperts = shape.localExperts;
  result.alignment = shape.layout == epcclExpertMajor ? shape.alignment : 0;
  result.maxTokens = maxTokens;
  result.maxRecvTokens = maxRecvTokens;
  return result;
}

epcclShape_t planShape(const reference::Routing& routing, int rank, int64_t tokenRoom) {
  return planShape(routing.shape(), std::max(routing.batch(rank).tokens, tokenRoom),
                   routing.arrivals(rank).rankOffsets.back());
}

Plan::Plan(Rank& rank, epcclShape_t shape) : block_(rank.engine) {
  shape.direct = rank.nodes.direct;
  size_t bytes = 0;
  REQUIRE_OK(epcclPlanGetSizes(rank.comm, &shape, &bytes, nullptr));
  const Buffer& memory = block_.add("the plan's memory", ncclUint8, 1, static_cast<int64_t>(bytes));
  block_.reset();
  block_.upload();
  REQUIRE_OK(epcclPlanCreateIn(&handle_, rank.comm, &shape, memory.address(), bytes));
}

Step::Step(Rank& rank, const RoutingPtr& routing, const DispatchOptions& dispatchOptions,
           const CombineOptions& combineOptions, uint64_t seed)
    : Step(rank,
           planShape(*routing, rank.id,
                     std::max(dispatchOptions.tokenRoom, agreedTokens(*routing, combineOptions))),
           routing, dispatchOptions, combineOptions, seed) {}

Step::Step(Rank& rank, const epcclShape_t& shape, const RoutingPtr& routing,
           const DispatchOptions& dispatchOptions, const CombineOptions& combineOptions, uint64_t seed)
    : rank(rank),
      plan(rank, shape),
      dispatch(rank, routing, dispatchOptions, seed),
      combine(rank, routing, combineOptions, seed) {}

void Step::load(const RoutingPtr& routing, uint64_t seed) {
  dispatch.load(routing, seed);
  combine.load(routing, seed);
}

void Step::run() {
  dispatch.run(plan);
  if ((dispatch.in.flags & EPCCL_SPLIT) != 0) complete();
  combine.run(plan);
  if ((combine.in.flags & EPCCL_SPLIT) != 0) complete();
}

void Step::complete() { rank.launched(epcclComplete(plan, rank.stream), "epcclComplete"); }

void Step::check() {
  rank.wait();
  dispatch.check();
  combine.check();
}

void Step::runAndCheck() {
  run();
  check();
  plan.checkGuards();
}

}  // namespace epccl::test
