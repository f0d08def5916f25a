#include <algorithm>

#include "api/arguments.h"
#include "api/entry.h"
#include "api/plan.h"

namespace epccl::api {
namespace {

constexpr unsigned kCombineFlags = EPCCL_WEIGHTED | EPCCL_WEIGHT_GRADS | EPCCL_SPLIT | EPCCL_TOKEN_WEIGHTS;
constexpr unsigned kWeightFlags = EPCCL_WEIGHTED | EPCCL_TOKEN_WEIGHTS;
constexpr uint64_t kInPlaceAlignment = 16;

void checkPlan(const comm::Plan& plan, const CombineCall& call) {
  if (!plan.content().isDispatched()) {
    fail(ncclInvalidUsage, "the plan has had no dispatch since it was created or routed");
  }
  if ((call.in.flags & kWeightFlags) == kWeightFlags) {
    fail(ncclInvalidArgument, "in->flags: EPCCL_TOKEN_WEIGHTS excludes EPCCL_WEIGHTED");
  }
  if ((call.in.flags & EPCCL_WEIGHTED) != 0 && !plan.content().isWeighted()) {
    fail(ncclInvalidUsage, "the plan holds no weights: EPCCL_WEIGHTED needs a dispatch with that flag");
  }
  checkRange(call.out.tokens, 0, kMaxIndex, "out->tokens");
  checkHoldsRouting(plan, call.out.tokens, "out->tokens");
}

void describeRows(CombineCall& call, const WorkspaceMap& map) {
  const epcclCombineIn_t& in = call.in;
  const int elementBytes = typeBytes(in.type, "in->type");
  if (!isSummable(in.type))
    fail(ncclInvalidArgument, "in->type must be ncclBfloat16, ncclFloat16 or ncclFloat32");
  checkRange(in.hidden, 0, kMaxIndex / elementBytes, "in->hidden", "rows are below 2 GiB");
  call.rowBytes = in.hidden * elementBytes;
  call.common.fields[kFieldType] = in.type;
  call.common.fields[kFieldHidden] = in.hidden;
  checkRange(numberIn(in.quantize), epcclQuantizeNone, epcclQuantizeFp8Per128, "in->quantize",
             "a combine takes only epcclQuantizeFp8Per128");
  if (in.quantize != epcclQuantizeNone && in.type == ncclFloat32)
    fail(ncclInvalidArgument, "in->quantize needs in->type to be ncclBfloat16 or ncclFloat16");
  call.common.fields[kFieldScaleFormat] = in.quantize << 8;
  call.common.tiling =
      tileCombine(map, call.rowBytes, (in.flags & EPCCL_WEIGHT_GRADS) != 0 ? call.plan.topk : 0,
                  (in.flags & EPCCL_SPLIT) != 0, call.plan.path, quantFormat(in.quantize));
  checkItems(std::min<int64_t>(call.out.tokens, call.plan.maxTokens), call.common.tiling);
}

// A target of 0 is far more likely to have been forgotten than meant, and would let rows go unwritten.
void checkCounters(const CombineCall& call) {
  const epcclCombineIn_t& in = call.in;
  if (in.counters == nullptr) return;
  checkRange(in.counterTarget, 1, INT32_MAX, "in->counterTarget");
  checkRange(in.counterRows, 0, kMaxIndex, "in->counterRows");
  if (in.counterRows == 0 && call.plan.layout == epcclRankMajor)
    fail(ncclInvalidArgument, "in->counterRows is 0, but a rank-major row belongs to no single expert");
}

void checkBuffers(CombineCall& call, const comm::Plan& plan, cudaStream_t stream) {
  const Buffers buffers(plan.communicator().engine(), stream);
  checkPlanMemory(plan, buffers);
  epcclCombineIn_t& in = call.in;
  epcclCombineOut_t& out = call.out;
  const int elementBytes = typeBytes(in.type, "in->type");
  const bool withGrads = (in.flags & EPCCL_WEIGHT_GRADS) != 0;
  const bool writesRows = out.tokens > 0 && in.hidden > 0;

  const bool holdsRows = plan.content().holdsRows();
  const bool mayHoldRows = plan.content().mayHoldRows();
  buffers.need(in.rows, in.hidden > 0 && (in.rows != nullptr ? mayHoldRows : holdsRows), "in->rows",
               elementBytes);
  buffers.need(in.weightGrads, withGrads && (in.weightGrads != nullptr ? mayHoldRows : holdsRows),
               "in->weightGrads");
  buffers.need(in.tokenWeights, (in.flags & EPCCL_TOKEN_WEIGHTS) != 0 && out.tokens > 0, "in->tokenWeights");
  buffers.allow(in.counters, true, "in->counters");
  buffers.need(out.rows, writesRows, "out->rows", elementBytes);
  buffers.allow(out.biases[0], writesRows, "out->biases[0]", elementBytes);
  buffers.allow(out.biases[1], writesRows, "out->biases[1]", elementBytes);
  buffers.allow(out.weightGrads, withGrads && out.tokens > 0, "out->weightGrads");
  buffers.allow(out.waitNanoseconds, true, "out->waitNanoseconds");
  buffers.allow(out.incomplete, true, "out->incomplete");
  // Only the device knows how many input rows there are.
  checkApart(in.rows, in.rows != nullptr ? call.rowBytes : 0, out.rows, out.tokens * call.rowBytes,
             "in->rows and out->rows");
  call.common.waitNanoseconds = out.waitNanoseconds;
  call.common.incomplete = out.incomplete;
}

void offerInPlace(CombineCall& call, const memory::BufferRegistry& registry) {
  call.readableInPlace =
      call.plan.layout == epcclRankMajor && (call.in.flags & (kWeightFlags | EPCCL_WEIGHT_GRADS)) == 0 &&
      call.in.quantize == epcclQuantizeNone && call.in.counters == nullptr && call.in.rows != nullptr &&
      (reinterpret_cast<uint64_t>(call.in.rows) | call.rowBytes) % kInPlaceAlignment == 0;
  call.registeredRows = registry.find(call.in.rows);
}

}  // namespace
}  // namespace epccl::api

using namespace epccl;
using namespace epccl::api;

ncclResult_t epcclCombine(epcclPlan_t plan, const epcclCombineIn_t* in, const epcclCombineOut_t* out,
                          cudaStream_t stream) {
  return enterCollective(__func__, plan, [&] {
    CombineCall call{.plan = readyPlan(plan).view(),
                     .in = readStruct<epcclCombineIn_t>(in, EPCCL_COMBINE_IN_INITIALIZER, "in"),
                     .out = readStruct<epcclCombineOut_t>(out, EPCCL_COMBINE_OUT_INITIALIZER, "out")};
    checkFlags(call.in.flags, kCombineFlags);
    call.common = describeCall(*plan, Operation::kCombine, call.in.flags, call.in.sms);
    checkPlan(*plan, call);
    describeRows(call, plan->communicator().map());
    checkCounters(call);
    checkBuffers(call, *plan, stream);
    offerInPlace(call, plan->communicator().registry());
    plan->combine(call, stream);
  });
}
