#include "gpu/launch/choice.h"

#include <algorithm>

namespace epccl::gpu {
namespace {

constexpr int kWarpLanes = 32;
constexpr uint64_t kAlignment = 16;
// Every block of a one-shot dispatch routes the whole batch, and keeps its own signals in shared memory.
constexpr int64_t kMaxOneShotSlots = 2048;

constexpr Traits traitIf(bool needed, Trait trait) { return needed ? Traits{trait} : 0; }

bool isAligned(const void* rows, int64_t rowBytes) {
  return (reinterpret_cast<uint64_t>(rows) | rowBytes) % kAlignment == 0;
}

Traits needsOf(const DeviceComm& comm) {
  return traitIf(comm.map.spansNodes(), kNetwork) | traitIf(comm.map.masking, kMasking) |
         traitIf(comm.map.ranks > kWarpLanes, kWide) | traitIf(!comm.hasTma, kWithoutTma);
}

Traits needsOf(const DispatchCall& call) {
  const bool aligned = isAligned(call.in.rows, call.inRowBytes) && isAligned(call.out.rows, call.outRowBytes);
  const bool narrowScales = call.scaleCount != 0 && call.scaleBytes != sizeof(float);
  return traitIf(call.plan.topk > kWarpLanes, kWide) | traitIf(!aligned, kUnaligned) |
         traitIf(narrowScales || call.in.quantize == epcclQuantizeFp8PerToken, kRareFormats) |
         traitIf((call.in.flags & (EPCCL_SCALE_ROWS | kWeightsOnly)) != 0, kRowOptions);
}

Traits needsOf(const CombineCall& call) {
  const unsigned flags = call.in.flags;
  const bool aligned = isAligned(call.in.rows, call.rowBytes) && isAligned(call.out.rows, 0);
  const bool weightsRankRows =
      call.plan.layout == epcclRankMajor && (flags & (EPCCL_WEIGHTED | EPCCL_TOKEN_WEIGHTS)) != 0;
  const bool hasBias = call.out.biases[0] != nullptr || call.out.biases[1] != nullptr;
  return traitIf(call.plan.topk > kWarpLanes, kWide) | traitIf(!aligned, kUnaligned) |
         traitIf(weightsRankRows || hasBias || (flags & EPCCL_WEIGHT_GRADS) != 0, kRowOptions) |
         traitIf((flags & EPCCL_TOKEN_WEIGHTS) != 0, kTokenWeights);
}

bool fitsRing(int64_t tokens, const Tiling& tiling) { return tokens * tiling.tiles <= tiling.depth; }

// One-shot kernels serve a peer's larger batch too, but slowly, so the plan must not expect one.
bool peersFitRings(const DeviceComm& comm, const PlanView& plan, const Tiling& tiling) {
  return fitsRing(plan.maxRecvTokens / comm.map.ranks, tiling);
}

bool suitsOneShot(const DeviceComm& comm, const DispatchCall& call) {
  const Tiling& tiling = call.common.tiling;
  return comm.oneShots && call.inRowBytes != 0 &&
         call.in.tokens * tiling.tiles * call.plan.topk <= kMaxOneShotSlots &&
         fitsRing(call.in.tokens, tiling) && peersFitRings(comm, call.plan, tiling);
}

bool suitsOneShot(const DeviceComm& comm, const CombineCall& call) {
  return comm.oneShots && call.rowBytes != 0 &&
         (call.peersReadInPlace() ||
          (gpu::fitsRing(call) && peersFitRings(comm, call.plan, call.common.tiling)));
}

template <class Suits>
KernelId firstWith(Traits needs, Suits suits) {
  const auto serves = [&](const Kernel& kernel) {
    return (needs & ~kernel.traits) == 0 && suits(kernel.algorithm);
  };
  return std::ranges::find_if(kKernels, serves) - kKernels;
}

}  // namespace

bool fitsRing(const CombineCall& call) {
  return fitsRing(std::min<int64_t>(call.out.tokens, call.plan.maxTokens), call.common.tiling);
}

KernelId chooseKernel(const DeviceComm& comm, const DispatchCall& call) {
  return firstWith(needsOf(comm) | needsOf(call), [&](Algorithm algorithm) {
    return algorithm == Algorithm::kPipelinedDispatch ||
           (algorithm == Algorithm::kOneShotDispatch && suitsOneShot(comm, call));
  });
}

KernelId chooseKernel(const DeviceComm& comm, const CombineCall& call) {
  return firstWith(needsOf(comm) | needsOf(call), [&](Algorithm algorithm) {
    return algorithm == Algorithm::kPipelinedCombine ||
           (algorithm == Algorithm::kOneShotCombine && suitsOneShot(comm, call));
  });
}

// It learns its addresses only as it runs.
KernelId chooseKernel(const DeviceComm& comm, const AllToAllCall& /*call*/) {
  return firstWith(needsOf(comm) | kUnaligned,
                   [](Algorithm algorithm) { return algorithm == Algorithm::kPipelinedAllToAll; });
}

}  // namespace epccl::gpu
