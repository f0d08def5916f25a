// Dispatch at the destination: from the sources' counts to where every row goes. Each block works this out
// for itself, and block 0 tells the caller.
#pragma once

#include "gpu/channel/dispatch_channel.cuh"
#include "gpu/device/vectors.cuh"
#include "protocol/output_layout.h"
#include "protocol/scale_layout.h"

namespace epccl::gpu {

__device__ __forceinline__ bool isWeightsOnly(const StepContext& step, const DispatchCall& call) {
  return step.has(kRowOptions) && (call.in.flags & kWeightsOnly) != 0;
}

__device__ __forceinline__ ScaleLayout scaleLayoutOf(const StepContext& step, const DispatchCall& call) {
  using Serves = ScaleLayout::Serves;
  return ScaleLayout(call, step.has(kMicroscaling)  ? Serves::kWordsAndSwizzle
                           : step.has(kRareFormats) ? Serves::kAnySize
                                                    : Serves::kFourBytes);
}

class OutputLayout : public OutputRules {
 public:
  struct Tables {
    Divisor experts;                   // L
    SharedArray<int32_t> rankOffsets;  // [R + 1]
    // As protocol/output_layout.h describes them.
    SharedArray<int32_t> earlier;
    SharedArray<int32_t> totals;
    SharedArray<int64_t> starts;

    void place(const WorkspaceMap& map, const PlanView& plan, SharedArena& arena) {
      experts = Divisor(plan.localExperts);
      arena.place(rankOffsets, map.ranks + 1);
      arena.place(earlier, static_cast<size_t>(map.ranks) * plan.localExperts);
      arena.place(totals, plan.localExperts);
      arena.place(starts, plan.localExperts + 1);
    }
  };

  __device__ OutputLayout(const DispatchChannel& channel, const DispatchCall& call, const Tables& tables)
      : OutputRules(call), step_(channel.step()), channel_(channel), call_(call), tables_(tables) {}

  __device__ int32_t pairsFrom(int source) const { return firstPairOf(source + 1) - firstPairOf(source); }
  __device__ int32_t firstPairOf(int source) const { return tables_.rankOffsets[source]; }

  __device__ __forceinline__ int32_t rowOf(int source, int32_t pair, const RecordSlot& slot) const {
    return OutputRules::rowOf(source, pair, slot, tables_.earlier.get(), tables_.starts.get());
  }

  // What a source's header and counts say.
  __device__ void takeField(int source, int field, uint32_t value) const {
    if (field == kFieldCount) tables_.rankOffsets[source + 1] = static_cast<int32_t>(value);
    channel_.takeField(source, field, value);
  }
  __device__ void takeCount(uint32_t place, uint32_t value) const {
    tables_.earlier[place] = static_cast<int32_t>(value);
  }

  // All readers wait for all headers and counts.
  __device__ __forceinline__ bool receive(Readers readers) const {
    const auto takeHeader = [&](int source, int field, uint32_t value) { takeField(source, field, value); };
    const auto addressOf = [&](uint32_t place) {
      const uint32_t source = place / tables_.experts;
      return wordFrom(step_, source, step_.map().count(step_.number(), source, place % tables_.experts));
    };
    if (receiveHeaders<Channel>(channel_, readers, experts(), takeHeader)) {
      gather(channel_, readers, step_.ranks() * experts(), addressOf,
             [&](uint32_t place, uint32_t value) { takeCount(place, value); });
    }
    if (!readers.mayGoOn(step_)) return false;
    sumCounts(readers);
    return true;
  }

  // All readers, once they have all taken everything.
  __device__ __forceinline__ void sumCounts(Readers readers) const {
    if (readers.isLast()) sizesToOffsets(tables_.rankOffsets.get(), step_.ranks());
#pragma unroll 1
    for (int expert = readers.thread(); expert < experts(); expert += readers.threads()) {
      int64_t total = 0;
#pragma unroll 4
      for (int source = 0; source < step_.ranks(); ++source) {
        int32_t& entry = tables_.earlier[source * experts() + expert];
        const int32_t count = entry;
        entry = saturate(total);
        total += count;
      }
      tables_.totals[expert] = saturate(total);
    }
    readers.sync();
    if (!isExpertMajor()) return;
    if (readers.warp == 0) findStarts();
    readers.sync();
  }

  // One warp of block 0, after sumCounts(). Or one for each of the three parts.
  __device__ __forceinline__ void publish() const {
    if (isWeightsOnly(step_, call_)) return;
    publishExperts();
    publishRanks();
    publishDemand(0);
  }

  __device__ __forceinline__ void publishExperts() const {
    const epcclDispatchOut_t& out = call_.out;
    const int64_t* starts = tables_.starts.get();
    if (isRankMajor()) findStarts();
    if (out.expertOffsets != nullptr && laneId() == 0)
      out.expertOffsets[experts()] = expertOffset(experts(), starts);
#pragma unroll 1
    for (int expert = laneId(); expert < experts(); expert += kLanes) {
      const int32_t total = tables_.totals[expert];
      if (out.expertOffsets != nullptr) out.expertOffsets[expert] = expertOffset(expert, starts);
      if (isExpertMajor() && delivers()) call_.plan.expertStarts[expert] = expertOffset(expert, starts);
      if (out.expertCounts != nullptr) out.expertCounts[expert] = expertCount(expert, total, starts);
      if (out.expertLoad != nullptr) addTo(reinterpret_cast<uint64_t&>(out.expertLoad[expert]), total);
      tellHost(kCountsExperts + expert, total);
    }
  }

  __device__ __forceinline__ void publishRanks() const {
#pragma unroll 1
    for (int source = laneId(); source <= step_.ranks(); source += kLanes) {
      if (call_.out.rankOffsets != nullptr) call_.out.rankOffsets[source] = firstPairOf(source);
      if (delivers()) call_.plan.rankOffsets[source] = firstPairOf(source);
      if (delivers()) channel_.saveCounts(source);
    }
  }

  // The whole warp, after sumCounts(): the capacity that would hold everything, and whether there is as much.
  __device__ __forceinline__ int64_t findDemand() const {
    int32_t largest = 0;
#pragma unroll 1
    for (int expert = laneId(); expert < experts(); expert += kLanes)
      largest = max(largest, tables_.totals[expert]);
    return demand(firstPairOf(step_.ranks()), __reduce_max_sync(kAllLanes, largest), tables_.starts.get());
  }
  __device__ bool holds(int64_t demand) const {
    return demand <= call_.out.capacity && firstPairOf(step_.ranks()) <= call_.plan.maxRecvTokens;
  }

  // `pushedTokens` is PlanState's, unless rows are dropped.
  __device__ __forceinline__ void publishDemand(uint32_t pushedTokens) const {
    const int64_t demand = findDemand();
    if (laneId() != 0) return;

    const int32_t pairs = firstPairOf(step_.ranks());
    if (call_.out.demand != nullptr) *call_.out.demand = demand;
    tellHost(kCountsDemandLow, static_cast<uint32_t>(demand));
    tellHost(kCountsDemandHigh, static_cast<uint32_t>(demand >> 32));
    tellHost(kCountsTokens, pairs);
    if (!delivers()) return;
    PlanState& plan = *call_.plan.state;
    const bool keepsAll = holds(demand);
    plan.dispatchedCookie = call_.plan.cookie;
    plan.keptTokens = keptTokens(pairs);
    plan.pushedTokens = keepsAll ? pushedTokens : 0;
    plan.capacity = static_cast<int32_t>(call_.out.capacity);
    if (const FoundFault fault = step_.has(kMicroscaling) ? globalScaleFault(call_.in) : FoundFault{};
        fault.found())
      reportFault(step_, fault.kind, fault.a, fault.b);
    if (keepsAll) return;
    if (const FoundFault fault = overflow(demand, pairs); fault.found())
      reportFault(step_, fault.kind, fault.a, fault.b);
  }

  // All threads of all blocks fill the rows that no source does.
  __device__ __forceinline__ void fillUnused() const {
    if (isMasked()) return;
    if (!isRankMajor() && call_.plan.alignment > 1) zeroGaps(step_, call_, tables_);
    if (call_.out.ids == nullptr) return;
    const int64_t width = slotsPerRow();
    const int64_t used = isRankMajor() ? firstPairOf(step_.ranks()) : tables_.starts[experts()];
#pragma unroll 1
    for (int64_t index = used * width + blockIdx.x * kBlockThreads + threadIdx.x;
         index < call_.out.capacity * width; index += gridDim.x * kBlockThreads) {
      storeId(index, kUnrouted);
    }
  }

  // A slot of a pair that has come: what the plan keeps of it, and what the caller is told. `slotRow` is its
  // own row, and `row` the same or else, in rank-major layout, that of its pair.
  __device__ __forceinline__ void noteSlot(int source, int32_t pair, int slot, const RecordSlot& found,
                                           int32_t slotRow, int32_t row) const {
    const uint32_t entry = static_cast<uint32_t>(pair) * call_.plan.topk + slot;
    if (pair < call_.plan.maxRecvTokens) {
      if (!isWeightsOnly(step_, call_)) call_.plan.recvRows[entry] = slotRow;
      if ((call_.in.flags & EPCCL_WEIGHTED) != 0) call_.plan.recvWeights[entry] = found.weight;
    }
    if (row < 0) return;
    const bool isOurs = channel_.isOurs(found);
    describeSlot(elementOf(pair, slot, row), isOurs ? localExpertOf(found.target) : kUnrouted,
                 isOurs ? found.weight : 0.0F);
    if (!isRankMajor() || slot == 0) describeRow(row, source, found.token);
  }

  __device__ int64_t elementOf(int32_t pair, int slot, int32_t row) const {
    return isRankMajor() ? int64_t{pair} * call_.plan.topk + slot : row;
  }

 private:
  // One element of each slot array.
  __device__ __forceinline__ void describeSlot(int64_t index, int expert, float weight) const {
    if (call_.out.ids != nullptr) storeId(index, expert);
    if (call_.out.weights != nullptr) call_.out.weights[index] = weight;
  }

  __device__ __forceinline__ void describeRow(int32_t row, int source, int32_t token) const {
    if (call_.out.sourceRanks != nullptr) call_.out.sourceRanks[row] = source;
    if (call_.out.sourceTokens != nullptr) call_.out.sourceTokens[row] = token;
  }

  __device__ bool delivers() const { return call_.common.operation() == Operation::kDispatch; }
  __device__ int experts() const { return call_.plan.localExperts; }

  // One warp.
  __device__ __forceinline__ void findStarts() const {
#pragma unroll 1
    for (int expert = laneId(); expert < experts(); expert += kLanes) {
      tables_.starts[expert + 1] = extentOf(tables_.totals[expert]);
    }
    sizesToOffsets(tables_.starts.get(), experts());
  }

  __device__ void tellHost(int word, uint32_t value) const {
    if (call_.hostCounts != nullptr)
      storeRelaxed(call_.hostCounts + word, signalWord(call_.countsTicket, value));
  }

  __device__ __noinline__ static void zeroGaps(const StepContext step, const DispatchCall& call,
                                               const Tables& tables) {
    OutputLayout(DispatchChannel(step, call.plan, {}), call, tables).zeroGaps();
  }

  __device__ __forceinline__ void zeroGaps() const {
    const epcclDispatchOut_t& out = call_.out;
    const Worker worker = Worker::of(warpId(), kBlockWarps);
    const int64_t widest = call_.plan.alignment - 1;
    for (int64_t gap = worker.index; gap < experts() * widest; gap += worker.count) {
      const auto expert = static_cast<int>(gap / widest);
      const int64_t position = tables_.starts[expert] + tables_.totals[expert] + gap % widest;
      if (position >= min(tables_.starts[expert + 1], out.capacity)) continue;
      const auto row = static_cast<int32_t>(position);
      std::byte* data = static_cast<std::byte*>(out.rows) + row * call_.outRowBytes;
      for (int64_t offset = laneId() * kVectorBytes; offset < call_.outRowBytes;
           offset += kLanes * kVectorBytes) {
        storeOdd(data + offset, static_cast<uint32_t>(min<int64_t>(kVectorBytes, call_.outRowBytes - offset)),
                 make_uint4(0, 0, 0, 0));
      }
      const ScaleLayout scales = scaleLayoutOf(step_, call_);
      for (uint32_t column = laneId(); column < scales.perRow(); column += kLanes)
        storeScale(out.scales, scales.firstOf(row, expert) + column * scales.stride(), scales.elementBytes(),
                   0);
      if (laneId() != 0) continue;
      describeSlot(row, kUnrouted, 0.0F);
      describeRow(row, -1, -1);
      if (out.weightGrads != nullptr) out.weightGrads[row] = 0.0F;
    }
  }

  const StepContext& step_;
  const DispatchChannel& channel_;
  const DispatchCall& call_;
  const Tables& tables_;
};

}  // namespace epccl::gpu
