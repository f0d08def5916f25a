// Dispatch at the destination: from the sources' counts to where every row goes. Each block works this out
// for itself, and block 0 tells the caller.
#pragma once

#include "gpu/channel/dispatch_channel.cuh"
#include "gpu/device/vectors.cuh"
#include "protocol/output_layout.h"

namespace epccl::gpu {

__device__ __forceinline__ bool isWeightsOnly(const StepContext& step, const DispatchCall& call) {
  return step.has(kRowOptions) && (call.in.flags & kWeightsOnly) != 0;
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

  // All readers wait for all headers and counts.
  __device__ __forceinline__ bool receive(Readers readers) const {
    const auto takeHeader = [&](int source, int field, uint32_t value) {
      if (field == kFieldCount) tables_.rankOffsets[source + 1] = static_cast<int32_t>(value);
      channel_.takeField(source, field, value);
    };
    const auto addressOf = [&](uint32_t place) {
      const uint32_t source = place / tables_.experts;
      return wordFrom(step_, source, step_.map().count(step_.number(), source, place % tables_.experts));
    };
    const auto takeCount = [&](uint32_t place, uint32_t value) {
      tables_.earlier[place] = static_cast<int32_t>(value);
    };
    if (receiveHeaders<Channel>(channel_, readers, experts(), takeHeader))
      gather(channel_, readers, step_.ranks() * experts(), addressOf, takeCount);
    if (!readers.mayGoOn(step_)) return false;

    if (readers.isLast()) sizesToOffsets(tables_.rankOffsets.get(), step_.ranks());
#pragma unroll 1
    for (int expert = readers.thread(); expert < experts(); expert += readers.threads()) {
      int64_t total = 0;
#pragma unroll 1
      for (int source = 0; source < step_.ranks(); ++source) {
        int32_t& entry = tables_.earlier[source * experts() + expert];
        const int32_t count = entry;
        entry = saturate(total);
        total += count;
      }
      tables_.totals[expert] = saturate(total);
    }
    readers.sync();
    if (!isExpertMajor()) return true;
    if (readers.warp == 0) findStarts();
    readers.sync();
    return true;
  }

  // One warp of block 0, after receive().
  __device__ __forceinline__ void publish() const {
    const epcclDispatchOut_t& out = call_.out;
    if (isWeightsOnly(step_, call_)) return;
    const bool delivers = call_.common.operation() == Operation::kDispatch;
    const int64_t* starts = tables_.starts.get();
    if (isRankMajor()) findStarts();
    int32_t largest = 0;
#pragma unroll 1
    for (int expert = laneId(); expert <= experts(); expert += kLanes) {
      if (out.expertOffsets != nullptr) out.expertOffsets[expert] = expertOffset(expert, starts);
      if (expert == experts()) break;
      const int32_t total = tables_.totals[expert];
      largest = max(largest, total);
      if (out.expertCounts != nullptr) out.expertCounts[expert] = expertCount(expert, total, starts);
      if (out.expertLoad != nullptr) out.expertLoad[expert] += total;
      tellHost(kCountsExperts + expert, total);
    }
#pragma unroll 1
    for (int source = laneId(); source <= step_.ranks(); source += kLanes) {
      if (out.rankOffsets != nullptr) out.rankOffsets[source] = firstPairOf(source);
      if (delivers) call_.plan.rankOffsets[source] = firstPairOf(source);
      if (delivers) channel_.saveCounts(source);
    }
    largest = __reduce_max_sync(kAllLanes, largest);
    if (laneId() != 0) return;

    const int32_t pairs = firstPairOf(step_.ranks());
    const int64_t demand = OutputRules::demand(pairs, largest, starts);
    if (out.demand != nullptr) *out.demand = demand;
    tellHost(kCountsDemandLow, static_cast<uint32_t>(demand));
    tellHost(kCountsDemandHigh, static_cast<uint32_t>(demand >> 32));
    tellHost(kCountsTokens, pairs);
    if (!delivers) return;
    call_.plan.state->dispatchedCookie = call_.plan.cookie;
    call_.plan.state->keptTokens = keptTokens(pairs);
    if (const FoundFault fault = overflow(demand, pairs); fault.found())
      reportFault(step_, fault.kind, fault.a, fault.b);
  }

  // All threads of all blocks fill the rows that no source does.
  __device__ __forceinline__ void fillUnused() const {
    if (isMasked()) return;
    if (!isRankMajor() && call_.plan.alignment > 1) zeroGaps();
    if (call_.out.ids == nullptr) return;
    const int64_t width = slotsPerRow();
    const int64_t used = isRankMajor() ? firstPairOf(step_.ranks()) : tables_.starts[experts()];
    for (int64_t index = used * width + blockIdx.x * kBlockThreads + threadIdx.x;
         index < call_.out.capacity * width; index += gridDim.x * kBlockThreads) {
      storeId(index, kUnrouted);
    }
  }

  // One element of each slot array.
  __device__ __forceinline__ void describeSlot(int64_t index, int expert, float weight) const {
    if (call_.out.ids != nullptr) storeId(index, expert);
    if (call_.out.weights != nullptr) call_.out.weights[index] = weight;
  }

  __device__ __forceinline__ void describeRow(int32_t row, int source, int32_t token) const {
    if (call_.out.sourceRanks != nullptr) call_.out.sourceRanks[row] = source;
    if (call_.out.sourceTokens != nullptr) call_.out.sourceTokens[row] = token;
  }

 private:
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
      for (int64_t column = laneId(); column < call_.scaleCount; column += kLanes) {
        storeScale(out.scales, firstScaleOf(row, expert) + column * scaleStride(), call_.scaleBytes, 0);
      }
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
