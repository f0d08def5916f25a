#include "api/plan.h"

#include <algorithm>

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

}  // namespace

comm::Plan& readyPlan(epcclPlan_t plan) {
  required(plan, "plan").checkReady();
  return *plan;
}

CallCommon describeCall(const comm::Plan& plan, Operation operation, unsigned flags, int sms) {
  checkRange(sms, 0, kMaxIndex, "in->sms");
  return plan.describeCall(operation, flags, sms);
}

void checkHoldsRouting(const comm::Plan& plan, int64_t tokens, const char* name) {
  if (const int64_t least = plan.content().leastTokens(); tokens < least) {
    fail(ncclInvalidArgument, "{} is {}, but the plan was routed with {}", name, tokens, least);
  }
}

void checkPlanMemory(const comm::Plan& plan, const Buffers& buffers) {
  const PlanState* memory = plan.view().state;
  buffers.need(memory, plan.wasUnmapped(), "the plan's memory");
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
    const PlanView view = readShape(shape, map);
    if (planBytes != nullptr) *planBytes = comm::Plan::bytesFor(view, map);
    if (worstCapacity != nullptr)
      *worstCapacity =
          worstCapacityOf(view.layout, view.maxRecvTokens, view.topk, view.localExperts, view.alignment);
  });
}

ncclResult_t epcclPlanCreate(epcclPlan_t* plan, epcclComm_t comm, const epcclShape_t* shape) {
  return enter(__func__, [&] {
    required(plan, "plan") = nullptr;
    const PlanView view = readShape(shape, communicatorOf(comm).map());
    *plan = new epcclPlan(comm->communicator, view);
  });
}

ncclResult_t epcclPlanCreateIn(epcclPlan_t* plan, epcclComm_t comm, const epcclShape_t* shape, void* memory,
                               size_t bytes) {
  return enter(__func__, [&] {
    required(plan, "plan") = nullptr;
    const comm::Communicator& communicator = communicatorOf(comm);
    const PlanView view = readShape(shape, communicator.map());
    checkAddress(memory, "memory", kPlanAlignment);
    bool unmapped = false;
    try {
      communicator.engine().checkPointer(memory, "memory");
    } catch (const UnmappedError&) {
      unmapped = true;  // only a call has a stream, which tells whether a graph may provide it
    }
    if (const size_t needed = comm::Plan::bytesFor(view, communicator.map()); bytes < needed) {
      fail(ncclInvalidArgument, "bytes is {}, but this shape needs {} (epcclPlanGetSizes)", bytes, needed);
    }
    *plan = new epcclPlan(comm->communicator, view, static_cast<std::byte*>(memory), unmapped);
  });
}

ncclResult_t epcclPlanDestroy(epcclPlan_t plan) {
  return enter(__func__, [&] {
    if (plan != nullptr) plan->checkDestroyable();
    delete plan;
  });
}

ncclResult_t epcclPlanGetSlotRows(epcclPlan_t plan, const int32_t** rows) {
  return enter(__func__, [&] {
    required(rows, "rows") = nullptr;
    communicatorOf(plan).status().check();
    if (plan->view().layout == epcclRankMajor) {
      fail(ncclInvalidArgument, "plan is rank-major, where a pair's slots share one row");
    }
    *rows = plan->view().recvRows;
  });
}

ncclResult_t epcclPlanWaitCounts(epcclPlan_t plan, int64_t* demand, int64_t* recvTokens,
                                 int32_t* expertCounts) {
  return enter(__func__, [&] { required(plan, "plan").waitCounts(demand, recvTokens, expertCounts); });
}

ncclResult_t epcclComplete(epcclPlan_t plan, cudaStream_t stream) {
  return enterCollective(__func__, plan, [&] { required(plan, "plan").complete(stream); });
}
