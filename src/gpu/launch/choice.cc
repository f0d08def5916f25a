#include "gpu/launch/choice.h"

#include <algorithm>
#include <cmath>

#include "protocol/balancing/calls.h"
#include "protocol/manifest.h"

namespace epccl::gpu {
namespace {

constexpr int kWarpLanes = 32;
constexpr uint64_t kAlignment = 16;

constexpr Traits traitIf(bool needed, Trait trait) { return needed ? Traits{trait} : 0; }

bool isAligned(const void* rows, int64_t rowBytes) {
  return (reinterpret_cast<uint64_t>(rows) | rowBytes) % kAlignment == 0;
}

Traits needsOf(const DeviceComm& comm) {
  return traitIf(comm.map.spansNodes(), kNetwork) | traitIf(comm.map.masking, kMasking) |
         traitIf(comm.map.ranks > kWarpLanes, kWide) | traitIf(!comm.hasTma, kWithoutTma);
}

Traits needsOf(const DispatchCall& call) {
  const bool aligned = isAligned(call.in.rows, call.inRowBytes) && call.hasAlignedOutput();
  const bool rareScales =
      call.scaleCount != 0 && !isMicroscaled(call.in.quantize) &&
      (call.scaleBytes != sizeof(float) ||
       call.scaleCount > kWarpLanes * std::max<int64_t>(1, ceilDiv<int64_t>(call.outRowBytes, kStripBytes)));
  return traitIf(call.plan.topk > kWarpLanes, kWide) | traitIf(!aligned, kUnaligned) |
         traitIf(rareScales || call.in.quantize == epcclQuantizeFp8PerToken, kRareFormats) |
         traitIf(isMicroscaled(call.in.quantize) || (call.in.flags & EPCCL_SWIZZLE_SCALES) != 0,
                 kMicroscaling) |
         traitIf((call.in.flags & (EPCCL_SCALE_ROWS | kWeightsOnly)) != 0, kRowOptions);
}

Traits needsOf(const CombineCall& call) {
  const unsigned flags = call.in.flags;
  const bool aligned = isAligned(call.in.rows, call.rowBytes) && isAligned(call.out.rows, 0) &&
                       isAligned(call.out.biases[0], 0) && isAligned(call.out.biases[1], 0);
  const bool weightsRankRows =
      call.plan.layout == epcclRankMajor && (flags & (EPCCL_WEIGHTED | EPCCL_TOKEN_WEIGHTS)) != 0;
  const bool hasBias = call.out.biases[0] != nullptr || call.out.biases[1] != nullptr;
  return traitIf(call.plan.topk > kWarpLanes, kWide) | traitIf(!aligned, kUnaligned) |
         traitIf(hasBias || (flags & EPCCL_WEIGHT_GRADS) != 0, kRowOptions) |
         traitIf(weightsRankRows || (flags & EPCCL_TOKEN_WEIGHTS) != 0, kRareWeights) |
         traitIf(call.in.quantize != epcclQuantizeNone, kFp8Sums) |
         traitIf(call.in.counters != nullptr, kCounters);
}

bool fitsRings(int64_t tokens, const Tiling& tiling) {
  return tokens * tiling.tiles <=
         std::min(tiling.depth, tiling.linkDepth != 0 ? tiling.linkDepth : tiling.depth);
}

int64_t batchOf(const CombineCall& call) { return std::min<int64_t>(call.out.tokens, call.plan.maxTokens); }

// The most of a batch's tokens that go to one rank, if they are routed evenly.
double likelyPairs(const DeviceComm& comm, const PlanView& plan, int64_t tokens) {
  const double mean = static_cast<double>(tokens) * (1 - std::pow(1 - 1.0 / comm.map.ranks, plan.topk));
  return mean + std::sqrt(mean);
}

// An idle rank may hold thousands of its peers' tokens, which only the pipeline sums at full speed, and the
// host cannot tell whether it does. No server's bound for decode is this large.
bool mayHoldPrefill(const DeviceComm& comm, const PlanView& plan) {
  constexpr int kMostDecodeTokens = 1024;
  return plan.layout != epcclMasked && plan.maxRecvTokens / comm.map.ranks > kMostDecodeTokens;
}

// A one-shot block keeps tables for all ranks and experts, and for as many as all of the batch's slots.
bool suitsOneShot(const DeviceComm& comm, const PlanView& plan, int64_t slots) {
  const int64_t tableBytes = 4096 + int64_t{comm.map.ranks} * (160 + 12 * plan.localExperts) + 32 * slots;
  return comm.oneShots && plan.topk <= kWarpLanes && !comm.map.hasRelays(plan.path) &&
         tableBytes + kMaxRecordBytes <= comm.sharedBytes;
}

// Only a rank's own batch counts, and not its plan's bound: every kernel serves a peer's batch of any size.
// Each block routes the whole batch.
bool suitsOneShot(const DeviceComm& comm, const DispatchCall& call) {
  const Tiling& tiling = call.common.tiling;
  const int64_t slots = call.in.tokens * tiling.tiles * call.plan.topk;
  return suitsOneShot(comm, call.plan, slots) && call.inRowBytes != 0 && slots <= kMaxSmallBatchSlots &&
         fitsRings(call.in.tokens, tiling);
}

// A job in the pipeline costs far more than a tiny row is worth. But beyond a ring's depth, a one-shot sender
// fences for each row.
bool hasTinyRows(const DeviceComm& comm, const CombineCall& call) {
  constexpr int64_t kTinyRowBytes = 64;
  if (call.rowBytes > kTinyRowBytes) return false;
  const auto pairs = static_cast<int64_t>(likelyPairs(comm, call.plan, batchOf(call)));
  return fitsRings(std::min(pairs, batchOf(call)), call.common.tiling);
}

bool suitsOneShot(const DeviceComm& comm, const CombineCall& call) {
  const bool isSmall = gpu::fitsRings(call) && !mayHoldPrefill(comm, call.plan);
  return suitsOneShot(comm, call.plan, 0) && call.rowBytes != 0 &&
         (call.peersReadInPlace() || isSmall || hasTinyRows(comm, call));
}

// A batch that overflows an inbox is staged after all, later than if it had not been pushed. So it must fit
// one if it is routed evenly.
template <class Call>
bool mayPush(const DeviceComm& comm, const Call& call, int64_t tokens) {
  const int most = call.common.half == Half::kWhole ? comm.pushTokens : comm.splitPushTokens;
  if (most == 0 || tokens > most) return false;
  const uint32_t cells = inboxCellsOf(comm, call).count;
  return cells != 0 && (tokens <= cells || likelyPairs(comm, call.plan, tokens) <= cells);
}

// If a peer does not push, these go on as the one-shot kernels do.
bool suitsPush(const DeviceComm& comm, const DispatchCall& call) {
  return mayPush(comm, call, call.in.tokens) && suitsOneShot(comm, call);
}

bool suitsPush(const DeviceComm& comm, const CombineCall& call) {
  return mayPush(comm, call, batchOf(call)) && suitsOneShot(comm, call.plan, 0) &&
         !mayHoldPrefill(comm, call.plan);
}

// A kernel that pushes would read, or stage as well, only once it has pushed all. With counters that is after
// the rows' writer has ended, and on the few SMs that the writer left free.
bool overlapsByPushing(const DeviceComm& comm, const CombineCall& call) {
  return call.common.half != Half::kWhole && !alsoStages(comm, call);
}

// In the expert layouts zero-copy only pays where the SMs are the limit. A dispatch makes the copies for a
// token's other experts after all the rest, and in a combine a row crosses a link for each slot.
bool hasFewSms(const DeviceComm& comm, const CallCommon& call) {
  constexpr int kFewSms = 6;
  return (call.sms > 0 ? call.sms : comm.defaultSms) <= kFewSms;
}

// A first half waits for no peer, and so cannot learn where to write. Column-major scales would cross a link
// four bytes at a time.
bool suitsZeroCopy(const DeviceComm& comm, const DispatchCall& call) {
  const PlanView& plan = call.plan;
  if (plan.layout != epcclRankMajor && plan.topk > 1 && !hasFewSms(comm, call.common)) return false;
  const int64_t tableBytes = (32 << 10) + int64_t{comm.map.ranks} * (160 + 20 * plan.localExperts);
  return call.registeredRows.exists() && (call.scaleCount == 0 || call.registeredScales.exists()) &&
         call.common.half == Half::kWhole && call.inRowBytes != 0 && plan.topk <= kWarpLanes &&
         tableBytes + kMaxRecordBytes <= comm.sharedBytes &&
         call.in.tokens <= ManifestMap::make(comm.map, plan.topk, plan.localExperts).maxTokens;
}

// Rank-major rows are already sums, which every kernel can read in place.
bool suitsZeroCopy(const DeviceComm& comm, const CombineCall& call) {
  constexpr int kFewestSlots = 4;  // or a warp has too few loads in flight to cover a link's latency
  const PlanView& plan = call.plan;
  return plan.layout != epcclRankMajor && hasFewSms(comm, call.common) && plan.topk >= kFewestSlots &&
         call.registeredRows.exists() && call.common.half == Half::kWhole && call.rowBytes != 0 &&
         plan.topk <= kWarpLanes &&
         combineManifestBytes(comm.map.ranks, plan.maxRecvTokens, plan.topk) <= comm.map.bankBytes;
}

// `largest` is the call with the batch for which there is room.
template <class Call>
bool peerMayStage(const DeviceComm& comm, const Call& largest) {
  return largest.common.half != Half::kWhole &&
         (!suitsPush(comm, largest) || inboxCellsOf(comm, largest).count < comm.map.splitTokens);
}

template <class Suits>
KernelId firstWith(Traits needs, Suits suits) {
  const auto serves = [&](const Kernel& kernel) {
    return (needs & ~kernel.traits) == 0 && suits(kernel.algorithm);
  };
  return std::ranges::find_if(kKernels, serves) - kKernels;
}

}  // namespace

// A staged combine moves about 19 GB/s for each SM, and two thirds of that without TMA. A rank's own rows and
// the copies for its experts need some SMs however slow the link, and a GEMM beside it needs most.
int automaticSms(std::optional<int> linkRate, bool hasTma, int sms) {
  constexpr int kUsual = 24;
  constexpr int kFewest = 12;
  if (!linkRate) return kUsual;
  const int needed = roundUp(ceilDiv(*linkRate, hasTma ? 19 : 13), 2);
  return std::max(kFewest, std::min(needed, sms / 3 / 2 * 2));
}

bool fitsRings(const CombineCall& call) { return fitsRings(batchOf(call), call.common.tiling); }

bool alsoStages(const DeviceComm& comm, DispatchCall call) {
  call.in.tokens = comm.map.splitTokens;
  return peerMayStage(comm, call);
}

// With the tokens' weights, no staged first half has any rows to give.
bool alsoStages(const DeviceComm& comm, CombineCall call) {
  call.out.tokens = call.plan.maxTokens = static_cast<int32_t>(comm.map.splitTokens);
  return (call.in.flags & EPCCL_TOKEN_WEIGHTS) == 0 && peerMayStage(comm, call);
}

int64_t scaleWordsOf(const DispatchCall& call) {
  return ceilDiv<int64_t>(call.scaleCount * call.scaleBytes, kScaleWordBytes);
}

InboxCells inboxCellsOf(const DeviceComm& comm, const DispatchCall& call) {
  return InboxCells::make(comm.map.inbox, call.outRowBytes, call.plan.topk, scaleWordsOf(call));
}

InboxCells inboxCellsOf(const DeviceComm& comm, const CombineCall& call) {
  const int weights = (call.in.flags & EPCCL_TOKEN_WEIGHTS) != 0 ? call.plan.topk : 0;
  return InboxCells::make(comm.map.inbox, call.rowBytes, 0, weights);
}

KernelId chooseKernel(const DeviceComm& comm, const DispatchCall& call) {
  return firstWith(needsOf(comm) | needsOf(call), [&](Algorithm algorithm) {
    return algorithm == Algorithm::kPipelinedDispatch ||
           (algorithm == Algorithm::kZeroCopyDispatch && suitsZeroCopy(comm, call)) ||
           (algorithm == Algorithm::kPushDispatch && suitsPush(comm, call)) ||
           (algorithm == Algorithm::kOneShotDispatch && suitsOneShot(comm, call));
  });
}

KernelId chooseKernel(const DeviceComm& comm, const CombineCall& call) {
  return firstWith(needsOf(comm) | needsOf(call), [&](Algorithm algorithm) {
    return algorithm == Algorithm::kPipelinedCombine ||
           (algorithm == Algorithm::kZeroCopyCombine && suitsZeroCopy(comm, call)) ||
           (algorithm == Algorithm::kPushCombine && suitsPush(comm, call) &&
            (call.in.counters == nullptr || overlapsByPushing(comm, call))) ||
           (algorithm == Algorithm::kOneShotCombine && suitsOneShot(comm, call));
  });
}

bool runsInHalves(const DeviceComm& comm, const CombineCall& call) {
  if (call.in.counters == nullptr || call.common.half != Half::kWhole) return false;
  CombineCall first = call;
  first.common.half = Half::kFirst;
  return kKernels[chooseKernel(comm, first)].algorithm == Algorithm::kPushCombine;
}

// It learns its addresses only as it runs.
KernelId chooseKernel(const DeviceComm& comm, const AllToAllCall& /*call*/) {
  return firstWith(needsOf(comm) | kUnaligned,
                   [](Algorithm algorithm) { return algorithm == Algorithm::kPipelinedAllToAll; });
}

KernelId chooseKernel(const DeviceComm& comm, const BalanceCall& call) {
  const bool outgrowsCounts = call.replicas.experts > static_cast<int>(comm.map.countsStride);
  return firstWith(needsOf(comm) | traitIf(outgrowsCounts, kWide) |
                       traitIf(call.kind() == Balancing::kRebalance, kRowOptions),
                   [](Algorithm algorithm) { return algorithm == Algorithm::kBalance; });
}

KernelId chooseKernel(const DeviceComm& comm, const ReplicaTransferCall& /*call*/) {
  return firstWith(needsOf(comm),
                   [](Algorithm algorithm) { return algorithm == Algorithm::kReplicaTransfer; });
}

}  // namespace epccl::gpu
