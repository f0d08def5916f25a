// epcclRoute and epcclDispatch.
#include "api/arguments.h"
#include "api/entry.h"
#include "api/plan.h"

namespace epccl::api {
namespace {

// Flags about rows. A route ignores them, so that one struct can serve it and the dispatch that follows.
constexpr unsigned kRowFlags = EPCCL_WEIGHTED | EPCCL_SCALE_ROWS | EPCCL_DROP_OVERFLOW | EPCCL_SWIZZLE_SCALES;
constexpr unsigned kRouteFlags = kRowFlags | EPCCL_HOST_COUNTS;
constexpr unsigned kDispatchFlags = kRouteFlags | EPCCL_REUSE_ROUTING | EPCCL_SPLIT;

constexpr epcclDispatchIn_t kDefaultIn = EPCCL_DISPATCH_IN_INITIALIZER;
constexpr epcclDispatchOut_t kDefaultOut = EPCCL_DISPATCH_OUT_INITIALIZER;

bool hasFlag(const DispatchCall& call, unsigned flag) { return (call.in.flags & flag) != 0; }

DispatchCall startCall(const comm::Plan& plan, Operation operation, const epcclDispatchIn_t& in,
                       const epcclDispatchOut_t& out) {
  return {
      .common = describeCall(plan, operation, in.flags, in.sms), .plan = plan.view(), .in = in, .out = out};
}

void checkRouting(DispatchCall& call, const comm::Plan& plan, const Buffers& buffers) {
  epcclDispatchIn_t& in = call.in;
  checkRange(in.tokens, 0, plan.view().maxTokens, "in->tokens", "the plan's maxTokens");
  const int idBytes = idTypeBytes(in.idType, "in->idType");
  const bool routes = !hasFlag(call, EPCCL_REUSE_ROUTING);
  if (!routes) {
    if (!plan.content().isRouted()) fail(ncclInvalidUsage, "EPCCL_REUSE_ROUTING: the plan has no routing");
    checkHoldsRouting(plan, in.tokens, "in->tokens");
  }
  checkPlanMemory(plan, buffers);
  buffers.need(in.ids, routes && in.tokens > 0, "in->ids", idBytes);
  buffers.allow(in.deviceTokens, routes, "in->deviceTokens");
  buffers.allow(in.placement, routes, "in->placement");
}

void checkCounts(DispatchCall& call, const Buffers& buffers) {
  epcclDispatchOut_t& out = call.out;
  checkRange(out.capacity, 0, kMaxIndex / (call.plan.layout == epcclMasked ? call.plan.localExperts : 1),
             "out->capacity", "fewer than 2^31 rows in all");
  buffers.allow(out.expertCounts, true, "out->expertCounts");
  buffers.allow(out.expertOffsets, true, "out->expertOffsets");
  buffers.allow(out.rankOffsets, true, "out->rankOffsets");
  buffers.allow(out.demand, true, "out->demand");
  buffers.allow(out.expertLoad, true, "out->expertLoad");
  buffers.allow(out.waitNanoseconds, true, "out->waitNanoseconds");
  buffers.allow(out.incomplete, true, "out->incomplete");
  call.common.waitNanoseconds = out.waitNanoseconds;
  call.common.incomplete = out.incomplete;
}

QuantFormat describeQuantizing(DispatchCall& call) {
  const epcclDispatchIn_t& in = call.in;
  checkEnum(in.scaleFormat, epcclScalePackedUe8m0, "in->scaleFormat");
  if (in.type != ncclBfloat16 && in.type != ncclFloat16) {
    fail(ncclInvalidArgument, "in->quantize needs in->type to be ncclBfloat16 or ncclFloat16");
  }
  if (in.scaleCount != 0)
    fail(ncclInvalidArgument, "in->quantize makes the scales: in->scaleCount must be 0");
  const QuantFormat format = quantFormat(in.quantize, in.scaleFormat);
  call.scaleCount = format.scaleCount(in.hidden);
  call.scaleBytes = static_cast<int32_t>(format.scaleBytes);
  call.outRowBytes = format.bytesOf(in.hidden);
  return format;
}

void describeCopiedScales(DispatchCall& call) {
  epcclDispatchIn_t& in = call.in;
  call.scaleBytes = typeBytes(in.scaleType, "in->scaleType");
  if (call.scaleBytes > 4) fail(ncclInvalidArgument, "in->scaleType must be a type of 1, 2 or 4 bytes");
  checkRange(in.scaleCount, 0, kMaxIndex / call.scaleBytes, "in->scaleCount");
  call.scaleCount = in.scaleCount;
  if (in.scaleStrides[0] == 0 && in.scaleStrides[1] == 0) {
    in.scaleStrides[0] = in.scaleCount;
    in.scaleStrides[1] = 1;
  }
  constexpr int64_t kFarthest = int64_t{1} << 56;  // elements, so that no offset overflows
  checkRange(in.scaleStrides[0], 0, kFarthest / (in.tokens + 1), "in->scaleStrides[0]");
  checkRange(in.scaleStrides[1], 0, kFarthest / in.scaleCount, "in->scaleStrides[1]");
}

void checkScaleRows(const DispatchCall& call) {
  if (!hasFlag(call, EPCCL_WEIGHTED))
    fail(ncclInvalidArgument, "in->flags: EPCCL_SCALE_ROWS needs EPCCL_WEIGHTED");
  if (!isSummable(call.in.type)) {
    fail(ncclInvalidArgument,
         "EPCCL_SCALE_ROWS needs in->type to be ncclBfloat16, ncclFloat16 or ncclFloat32");
  }
  if (call.scaleBytes != 0)
    fail(ncclInvalidArgument, "EPCCL_SCALE_ROWS excludes in->quantize and in->scales");
}

// Copied scales of 32-bit integers are taken as packed by fours.
void checkSwizzle(const DispatchCall& call, const QuantFormat& format) {
  const ncclDataType_t& type = call.in.scaleType;
  const bool areBytes =
      format.quantizes()
          ? format.hasByteScales()
          : call.scaleBytes == 1 || (call.scaleBytes != 0 && (type == ncclInt32 || type == ncclUint32));
  if (!areBytes) {
    fail(ncclInvalidArgument,
         "in->flags: EPCCL_SWIZZLE_SCALES needs scales of one byte, or four of them packed in a 32-bit "
         "integer");
  }
  if (call.out.scalePitch != 0)
    fail(ncclInvalidArgument, "out->scalePitch must be 0 with EPCCL_SWIZZLE_SCALES");
}

void describeRows(DispatchCall& call, const WorkspaceMap& map) {
  epcclDispatchIn_t& in = call.in;
  const int elementBytes = typeBytes(in.type, "in->type");
  checkRange(in.hidden, 0, kMaxIndex / elementBytes, "in->hidden", "rows are below 2 GiB");
  call.inRowBytes = call.outRowBytes = in.hidden * elementBytes;

  checkEnum(in.quantize, epcclQuantizeNvfp4, "in->quantize");
  if (in.globalScale != nullptr && in.quantize != epcclQuantizeNvfp4)
    fail(ncclInvalidArgument, "in->globalScale needs in->quantize to be epcclQuantizeNvfp4");
  QuantFormat format{};
  if (in.quantize != epcclQuantizeNone) {
    format = describeQuantizing(call);
  } else {
    in.scaleFormat = epcclScaleFloat32;
    if (in.scaleCount != 0) describeCopiedScales(call);
  }
  if (hasFlag(call, EPCCL_SCALE_ROWS)) checkScaleRows(call);
  if (hasFlag(call, EPCCL_SWIZZLE_SCALES)) checkSwizzle(call, format);

  uint32_t* fields = call.common.fields;
  fields[kFieldType] = in.type;
  fields[kFieldHidden] = in.hidden;
  fields[kFieldScaleCount] = call.scaleCount;
  fields[kFieldScaleFormat] = call.scaleBytes | in.quantize << 8 | in.scaleFormat << 16;
  call.common.tiling =
      tileDispatch(map, {call.plan.topk, call.inRowBytes, call.scaleCount, call.scaleBytes, format},
                   hasFlag(call, EPCCL_SPLIT), call.plan.path);
  checkItems(in.tokens, call.common.tiling);
}

int64_t outputRowsOf(const DispatchCall& call) {
  return call.out.capacity * (call.plan.layout == epcclMasked ? call.plan.localExperts : 1);
}

bool startsAtWord(const void* scales) { return reinterpret_cast<uintptr_t>(scales) % kScaleWordBytes == 0; }

void checkScaleOutput(DispatchCall& call, const Buffers& buffers) {
  epcclDispatchOut_t& out = call.out;
  const bool swizzles = hasFlag(call, EPCCL_SWIZZLE_SCALES);
  buffers.need(out.scales, out.capacity > 0 && call.scaleCount > 0, "out->scales",
               swizzles ? kScaleWordBytes : call.scaleBytes);
  if (call.scaleCount == 0) out.scalePitch = 0;
  if (out.scalePitch != 0) checkRange(out.scalePitch, out.capacity, kMaxIndex, "out->scalePitch", "or 0");
  call.storesScaleWords = swizzles || (out.scalePitch == 0 && startsAtWord(out.scales) &&
                                       call.scaleCount * call.scaleBytes % kScaleWordBytes == 0);
}

void checkRowBuffers(DispatchCall& call, const Buffers& buffers) {
  epcclDispatchIn_t& in = call.in;
  epcclDispatchOut_t& out = call.out;
  const int elementBytes = typeBytes(in.type, "in->type");
  const bool sends = in.tokens > 0;
  const bool receives = out.capacity > 0;
  const bool weighted = hasFlag(call, EPCCL_WEIGHTED);

  buffers.need(in.rows, sends && in.hidden > 0, "in->rows", elementBytes);
  buffers.need(in.weights, sends && weighted, "in->weights");
  buffers.need(in.scales, sends && in.scaleCount > 0, "in->scales", call.scaleBytes);
  buffers.allow(in.globalScale, sends && in.scaleFormat == epcclScaleFloat32, "in->globalScale");

  buffers.need(out.rows, receives && in.hidden > 0, "out->rows",
               in.quantize != epcclQuantizeNone ? 1 : elementBytes);
  checkScaleOutput(call, buffers);
  buffers.allow(out.ids, receives, "out->ids", typeBytes(in.idType, "in->idType"));
  buffers.allow(out.weights, receives && weighted, "out->weights");
  buffers.allow(out.sourceRanks, receives, "out->sourceRanks");
  buffers.allow(out.sourceTokens, receives, "out->sourceTokens");
  buffers.allow(out.weightGrads, receives && hasFlag(call, EPCCL_SCALE_ROWS), "out->weightGrads");
  buffers.need(out.expertRows, out.weightGrads != nullptr && in.hidden > 0, "out->expertRows", elementBytes);

  checkApart(in.rows, in.tokens * call.inRowBytes, out.rows, outputRowsOf(call) * call.outRowBytes,
             "in->rows and out->rows");
}

// A sender stores scales to its peers' outputs as it would to its own, so all those must lie alike.
void findRegisteredOutput(DispatchCall& call, const memory::BufferRegistry& registry) {
  call.registeredRows = registry.find(call.out.rows, outputRowsOf(call) * call.outRowBytes);
  if (call.registeredRows.exists() && call.scaleCount != 0 && call.out.scalePitch == 0 &&
      !hasFlag(call, EPCCL_SWIZZLE_SCALES) && startsAtWord(call.out.scales))
    call.registeredScales =
        registry.find(call.out.scales, outputRowsOf(call) * call.scaleCount * call.scaleBytes);
}

epcclDispatchIn_t routingPart(const epcclDispatchIn_t& in) {
  checkFlags(in.flags, kRouteFlags);
  epcclDispatchIn_t part = kDefaultIn;
  part.flags = in.flags & ~kRowFlags;
  part.sms = in.sms;
  part.tokens = in.tokens;
  part.deviceTokens = in.deviceTokens;
  part.ids = in.ids;
  std::memcpy(&part.idType, &in.idType,
              sizeof in.idType);  // unchecked as yet, so perhaps no value of its enum
  part.placement = in.placement;
  return part;
}

epcclDispatchOut_t countsPart(const epcclDispatchOut_t& out) {
  return {.size = out.size,
          .capacity = out.capacity,
          .expertCounts = out.expertCounts,
          .expertOffsets = out.expertOffsets,
          .rankOffsets = out.rankOffsets,
          .demand = out.demand,
          .waitNanoseconds = out.waitNanoseconds,
          .incomplete = out.incomplete};
}

}  // namespace
}  // namespace epccl::api

using namespace epccl;
using namespace epccl::api;

ncclResult_t epcclRoute(epcclPlan_t plan, const epcclDispatchIn_t* in, const epcclDispatchOut_t* out,
                        cudaStream_t stream) {
  return enterCollective(__func__, plan, [&] {
    DispatchCall call =
        startCall(readyPlan(plan), Operation::kRoute, routingPart(readStruct(in, kDefaultIn, "in")),
                  out != nullptr ? countsPart(readStruct(out, kDefaultOut, "out")) : kDefaultOut);
    const Buffers buffers(plan->communicator().engine(), stream);
    checkRouting(call, *plan, buffers);
    checkCounts(call, buffers);
    call.common.tiling = plan->tilingWithoutRows();
    plan->dispatch(call, stream);
  });
}

ncclResult_t epcclDispatch(epcclPlan_t plan, const epcclDispatchIn_t* in, const epcclDispatchOut_t* out,
                           cudaStream_t stream) {
  return enterCollective(__func__, plan, [&] {
    DispatchCall call = startCall(readyPlan(plan), Operation::kDispatch, readStruct(in, kDefaultIn, "in"),
                                  readStruct(out, kDefaultOut, "out"));
    checkFlags(call.in.flags, kDispatchFlags);
    const Buffers buffers(plan->communicator().engine(), stream);
    checkRouting(call, *plan, buffers);
    checkCounts(call, buffers);
    describeRows(call, plan->communicator().map());
    checkRowBuffers(call, buffers);
    findRegisteredOutput(call, plan->communicator().registry());
    plan->dispatch(call, stream);
  });
}
