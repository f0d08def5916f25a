// A plan, a dispatch and a combine of one routing.
#pragma once

#include "reference/workload.h"
#include "support/combine.h"

namespace epccl::test {

inline constexpr epcclLayout_t kLayouts[] = {epcclRankMajor, epcclExpertMajor, epcclMasked};
const char* nameOf(epcclLayout_t layout);

// Random batches with these token counts, which repeat if there are fewer counts than ranks.
std::vector<reference::Batch> makeBatches(const reference::Shape& shape, const std::vector<int64_t>& tokens,
                                          uint64_t seed = 0);

// The capacities repeat likewise. Without any, each output is exactly as large as its demand.
RoutingPtr makeRouting(const reference::Shape& shape, std::vector<reference::Batch> batches,
                       const std::vector<int64_t>& capacities = {});
RoutingPtr randomRouting(const reference::Shape& shape, const std::vector<int64_t>& tokens, uint64_t seed = 0,
                         const std::vector<int64_t>& capacities = {});

// A test's body that runs `body` with sixteen experts and top-4, in each layout.
std::function<void(Rank&)> inEveryLayout(const std::function<void(Rank&, reference::Shape)>& body);

epcclShape_t planShape(const reference::Shape& shape, int64_t maxTokens, int64_t maxRecvTokens = 0);
// The least that takes this routing on this rank.
epcclShape_t planShape(const reference::Routing& routing, int rank, int64_t tokenRoom = 0);

// In poisoned memory of the test's, so that it can be made and destroyed at any time.
class Plan {
 public:
  Plan(Rank& rank, epcclShape_t shape);
  Plan(const Plan&) = delete;
  ~Plan() { epcclPlanDestroy(handle_); }

  operator epcclPlan_t() const { return handle_; }
  void checkGuards() { block_.checkGuards(); }

 private:
  Block block_;
  epcclPlan_t handle_ = nullptr;
};

struct Step {
  Step(Rank& rank, const RoutingPtr& routing, const DispatchOptions& dispatchOptions = {},
       const CombineOptions& combineOptions = {}, uint64_t seed = 0);
  Step(Rank& rank, const epcclShape_t& shape, const RoutingPtr& routing,
       const DispatchOptions& dispatchOptions = {}, const CombineOptions& combineOptions = {},
       uint64_t seed = 0);

  void load(const RoutingPtr& routing, uint64_t seed);
  void run();  // and completes split calls
  void complete();
  void check();  // waits first
  void runAndCheck();

  Rank& rank;
  Plan plan;
  Dispatch dispatch;
  Combine combine;
};

}  // namespace epccl::test
