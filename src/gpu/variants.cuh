// Which kernel serves a call.
#pragma once

#include "gpu/rows/combine_rows.cuh"

namespace epccl::gpu {

// Every block routes the whole batch, and keeps the posts for its own share in shared memory.
inline constexpr int64_t kMaxPhasedSlots = 2048;

inline bool suitsLeanKernel(const DeviceComm& comm) {
  return comm.bulkCopy && comm.map.ranks <= kLanes && !comm.map.spansNodes() && !comm.map.masking;
}

inline bool suitsLeanKernel(const DeviceComm& comm, const DispatchCall& call) {
  return suitsLeanKernel(comm) && call.plan.topk <= kLanes &&
         isVectorAligned(call.in.rows, call.inRowBytes) && isVectorAligned(call.out.rows, call.outRowBytes) &&
         (call.in.flags & (EPCCL_SCALE_ROWS | kWeightsOnly)) == 0 &&
         call.in.quantize != epcclQuantizeFp8PerToken && (call.scaleCount == 0 || call.scaleBytes == 4);
}

inline bool suitsLeanKernel(const DeviceComm& comm, const CombineCall& call) {
  const bool weightsRankRows =
      call.plan.layout == epcclRankMajor && (call.in.flags & (EPCCL_WEIGHTED | EPCCL_TOKEN_WEIGHTS)) != 0;
  return suitsLeanKernel(comm) && call.plan.topk <= kLanes && isVectorAligned(call.in.rows, call.rowBytes) &&
         isVectorAligned(call.out.rows, 0) && !weightsRankRows && (call.in.flags & EPCCL_WEIGHT_GRADS) == 0 &&
         call.out.biases[0] == nullptr && call.out.biases[1] == nullptr;
}

// Of the lean kernels, only the phased one takes a combine's weights from its sources.
inline bool suitsLeanPipeline(const DeviceComm& comm, const CombineCall& call) {
  return suitsLeanKernel(comm, call) && (call.in.flags & EPCCL_TOKEN_WEIGHTS) == 0;
}

inline bool fitsRing(int64_t tokens, const Tiling& tiling) { return tokens * tiling.tiles <= tiling.depth; }

// Phases serve a peer's larger batch too, but slowly, so the plan must not expect one.
inline bool fitsRings(const DeviceComm& comm, const PlanView& plan, int64_t tokens, const Tiling& tiling) {
  return fitsRing(tokens, tiling) && fitsRing(plan.maxRecvTokens / comm.map.ranks, tiling);
}

// The link-delay benchmark imitates a link only in the pipeline.
inline bool suitsPhases(const DeviceComm& comm, const DispatchCall& call) {
  return comm.phases && kLinkDelayNs == 0 && suitsLeanKernel(comm, call) && call.inRowBytes != 0 &&
         call.in.tokens * call.common.tiling.tiles * call.plan.topk <= kMaxPhasedSlots &&
         fitsRings(comm, call.plan, call.in.tokens, call.common.tiling);
}

inline int64_t tokensOf(const CombineCall& call) {
  return min<int64_t>(call.out.tokens, call.plan.maxTokens);
}

inline bool suitsPhases(const DeviceComm& comm, const CombineCall& call) {
  return comm.phases && kLinkDelayNs == 0 && suitsLeanKernel(comm, call) && call.rowBytes != 0 &&
         (isWindowed(call) || fitsRings(comm, call.plan, tokensOf(call), call.common.tiling));
}

}  // namespace epccl::gpu
