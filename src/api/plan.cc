#include "api/plan.h"

#include <algorithm>

#include "api/arguments.h"
#include "api/entry.h"
#include "base/random.h"
#include "protocol/output_layout.h"

namespace epccl::api {
namespace {

constexpr int kMaxAlignment = 1 << 16;
constexpr size_t kPlanAlignment = 16;

PlanView readShape(const epcclShape_t* given, const WorkspaceMap& map) {
  const int ranks = map.ranks;
  epcclShape_t shape = readStruct<epcclShape_t>(given, EPCCL_SHAPE_INITIALIZER, "shape");
  checkRange(shape.experts, 1, EPCCL_MAX_EXPERTS, "shape->experts");
  checkRange(shape.topk, 1, EPCCL_MAX_TOPK, "shape->topk");
  checkEnum(shape.layout, epcclMasked, "shape->layout");
  checkRange(shape.alignment, 0, kMaxAlignment, "shape->alignment");

  const int fewestLocal = ceilDiv(shape.experts, ranks);
  if (shape.localExperts == 0) shape.localExperts = fewestLocal;
  checkRange(shape.localExperts, fewestLocal, EPCCL_MAX_EXPERT_PLACES / ranks, "shape->localExperts",
             "times the ranks, at least experts and at most EPCCL_MAX_EXPERT_PLACES");

  checkRange(shape.maxTokens, 0, kMaxIndex / std::max(shape.topk, ranks), "shape->maxTokens",
             "times topk, and times the ranks, below 2^31");
  const int64_t mostPairs = kMaxIndex / shape.topk;
  if (shape.maxRecvTokens == 0) shape.maxRecvTokens = std::min(ranks * shape.maxTokens, mostPairs);
  checkRange(shape.maxRecvTokens, 0, mostPairs, "shape->maxRecvTokens", "times topk, below 2^31");

  return {.experts = shape.experts,
          .topk = shape.topk,
          .localExperts = shape.localExperts,
          .alignment = shape.layout == epcclExpertMajor ? std::max(shape.alignment, 1) : 1,
          .layout = shape.layout,
          .path = shape.direct != 0 || map.masking ? NetPath::kDirect : NetPath::kRelay,
          .maxTokens = static_cast<int32_t>(shape.maxTokens),
          .maxRecvTokens = static_cast<int32_t>(shape.maxRecvTokens)};
}

// No two plans of a process share one, and leftovers in the caller's memory match only by chance.
uint64_t newCookie() {
  static std::atomic<uint64_t> next = randomValue<uint64_t>() | 1;
  return next.fetch_add(2, std::memory_order_relaxed);
}

std::unique_ptr<epcclPlan> newPlan(epcclComm_t comm, const epcclShape_t* shape) {
  const PlanView view = readShape(shape, communicatorOf(comm).map());
  auto plan = std::make_unique<epcclPlan>();
  plan->communicator = comm->communicator;
  plan->view = view;
  plan->view.cookie = newCookie();
  return plan;
}

epcclPlan& livePlan(epcclPlan_t plan) {
  required(plan, "plan").communicator->status().check();
  return *plan;
}

bool awaitsCounts(const epcclPlan& plan) {
  const auto* call = std::get_if<DispatchCall>(&plan.split);
  return call != nullptr && call->hostCounts != nullptr;
}

}  // namespace

epcclPlan& readyPlan(epcclPlan_t plan) {
  if (livePlan(plan).splitPending()) fail(ncclInvalidUsage, "the plan's split call awaits epcclComplete");
  plan->communicator->inFlightCalls().checkRoom();
  return *plan;
}

CallCommon describeCall(const epcclPlan& plan, Operation operation, unsigned flags, int sms) {
  checkRange(sms, 0, kMaxIndex, "in->sms");
  CallCommon common{.half = (flags & EPCCL_SPLIT) != 0 ? Half::kFirst : Half::kWhole, .sms = sms};
  common.fields[kFieldOperation] = static_cast<uint32_t>(operation);
  common.fields[kFieldFlags] = flags & ~(EPCCL_DROP_OVERFLOW | EPCCL_HOST_COUNTS);
  common.fields[kFieldExperts] = plan.view.experts | plan.view.localExperts << 16;
  common.fields[kFieldTopk] = plan.view.topk;
  common.fields[kFieldLayout] = plan.view.layout | static_cast<uint32_t>(plan.view.path) << 8;
  return common;
}

void checkHoldsRouting(const epcclPlan& plan, int64_t tokens, const char* name) {
  if (!plan.captured.routed && tokens < plan.leastTokens) {
    fail(ncclInvalidArgument, "{} is {}, but the plan was routed with {}", name, tokens, plan.leastTokens);
  }
}

void checkPlanMemory(const epcclPlan& plan, const Buffers& buffers) {
  const PlanState* memory = plan.view.state;
  buffers.need(memory, plan.memoryUnmapped, "the plan's memory");
}

void checkItems(int64_t tokens, const Tiling& tiling) {
  if (tokens * tiling.tiles > kMaxIndex) {
    fail(ncclInvalidArgument, "{} tokens of this hidden size make 2^31 tiles or more; use several calls",
         tokens);
  }
}

}  // namespace epccl::api

using namespace epccl;
using namespace epccl::api;

ncclResult_t epcclPlanGetSizes(epcclComm_t comm, const epcclShape_t* shape, size_t* planBytes,
                               int64_t* worstCapacity) {
  return enter(__func__, [&] {
    const WorkspaceMap& map = communicatorOf(comm).map();
    PlanView view = readShape(shape, map);
    if (planBytes != nullptr) *planBytes = view.layOut(map.ranks, map.spansNodes(), nullptr);
    if (worstCapacity != nullptr)
      *worstCapacity =
          worstCapacityOf(view.layout, view.maxRecvTokens, view.topk, view.localExperts, view.alignment);
  });
}

ncclResult_t epcclPlanCreate(epcclPlan_t* plan, epcclComm_t comm, const epcclShape_t* shape) {
  return enter(__func__, [&] {
    required(plan, "plan") = nullptr;
    std::unique_ptr<epcclPlan> made = newPlan(comm, shape);
    const WorkspaceMap& map = made->communicator->map();
    made->memory = made->communicator->engine().allocator().allocate(
        made->view.layOut(map.ranks, map.spansNodes(), nullptr));
    made->view.layOut(map.ranks, map.spansNodes(), made->memory->data());
    *plan = made.release();
  });
}

ncclResult_t epcclPlanCreateIn(epcclPlan_t* plan, epcclComm_t comm, const epcclShape_t* shape, void* memory,
                               size_t bytes) {
  return enter(__func__, [&] {
    required(plan, "plan") = nullptr;
    std::unique_ptr<epcclPlan> made = newPlan(comm, shape);
    checkAddress(memory, "memory", kPlanAlignment);
    try {
      made->communicator->engine().checkPointer(memory, "memory");
    } catch (const UnmappedError&) {
      made->memoryUnmapped = true;  // only a call has a stream, which tells whether a graph may provide it
    }
    const WorkspaceMap& map = made->communicator->map();
    if (const size_t needed = made->view.layOut(map.ranks, map.spansNodes(), nullptr); bytes < needed) {
      fail(ncclInvalidArgument, "bytes is {}, but this shape needs {} (epcclPlanGetSizes)", bytes, needed);
    }
    made->view.layOut(map.ranks, map.spansNodes(), static_cast<std::byte*>(memory));
    *plan = made.release();
  });
}

ncclResult_t epcclPlanDestroy(epcclPlan_t plan) {
  return enter(__func__, [&] {
    if (plan != nullptr && plan->splitPending() && !plan->communicator->status().failed()) {
      fail(ncclInvalidUsage, "the plan's split call awaits epcclComplete");
    }
    delete plan;
  });
}

ncclResult_t epcclPlanGetSlotRows(epcclPlan_t plan, const int32_t** rows) {
  return enter(__func__, [&] {
    required(rows, "rows") = nullptr;
    if (livePlan(plan).view.layout == epcclRankMajor) {
      fail(ncclInvalidArgument, "plan is rank-major, where a pair's slots share one row");
    }
    *rows = plan->view.recvRows;
  });
}

ncclResult_t epcclPlanWaitCounts(epcclPlan_t plan, int64_t* demand, int64_t* recvTokens,
                                 int32_t* expertCounts) {
  return enter(__func__, [&] {
    if (livePlan(plan).countsRequest == 0)
      fail(ncclInvalidUsage, "no call on this plan had EPCCL_HOST_COUNTS");
    if (awaitsCounts(*plan)) fail(ncclInvalidUsage, "a split call's counts come only after epcclComplete");
    comm::Communicator& communicator = *plan->communicator;
    const auto word = [&](int index) {
      return communicator.hostCounts().await(plan->countsRequest, index, communicator.status());
    };
    const int64_t rows = int64_t{word(kCountsDemandHigh)} << 32 | word(kCountsDemandLow);
    if (demand != nullptr) *demand = rows;
    if (recvTokens != nullptr) *recvTokens = word(kCountsTokens);
    for (int expert = 0; expertCounts != nullptr && expert < plan->view.localExperts; ++expert) {
      expertCounts[expert] = static_cast<int32_t>(word(kCountsExperts + expert));
    }
  });
}

ncclResult_t epcclComplete(epcclPlan_t plan, cudaStream_t stream) {
  return enterCollective(__func__, plan, [&] {
    if (!livePlan(plan).splitPending())
      fail(ncclInvalidUsage, "the plan has no split call (EPCCL_SPLIT) to complete");
    comm::Communicator& communicator = *plan->communicator;
    if (awaitsCounts(*plan) && communicator.engine().isCapturing(stream)) {
      fail(ncclInvalidUsage, "a call with EPCCL_HOST_COUNTS cannot be completed under stream capture");
    }
    completeSplit(*plan, stream);
    finishCall(communicator);
  });
}
