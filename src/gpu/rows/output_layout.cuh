// Dispatch at the destination: from the sources' counts to where every row goes. Each block works this out
// for itself, and block 0 tells the caller.
#pragma once

#include "gpu/device/vectors.cuh"
#include "gpu/step/header_exchange.cuh"

namespace epccl::gpu {

__device__ __forceinline__ int scaleBytesOf(const Block& block, const DispatchCall& call) {
  return block.isGeneral() ? call.scaleBytes : 4;
}

__device__ __forceinline__ bool isWeightsOnly(const Block& block, const DispatchCall& call) {
  return block.isGeneral() && (call.in.flags & kWeightsOnly) != 0;
}

// A team of block 0. `counts` is laid out as PlanView::sentCounts, and `linkCounts` as sentLinkCounts.
__device__ __forceinline__ void sendCounts(const Block& block, const DispatchCall& call,
                                           const Divisor& experts, const int32_t* counts,
                                           const int32_t* linkCounts, Team team = Team::lastWarps()) {
  const uint32_t places = block.ranks() * experts.value();
  sendHeaders(
      block, experts.value(),
      [&](int peer) {
        ReaderFields fields{static_cast<uint32_t>(counts[places + peer]), 0};
        if (block.isRemote(peer)) {
          fields.wide = linkCounts[block.link(peer).via];
          if (call.common.operation() == Operation::kDispatch)
            fields.items = linkCounts[peer] * call.common.tiling.tiles;
        }
        return fields;
      },
      team);
#pragma unroll 1
  for (uint32_t place = team.thread; place < places; place += team.threads) {
    const int peer = place / experts;
    block.post(peer, block.map().count(block.step(), block.boxAt(peer), place % experts), counts[place]);
  }
  if (team.thread == 0 && call.common.half == Half::kFirst) call.plan.state->splitStep = block.step();
}

struct LayoutTables {
  Divisor experts;                   // L
  SharedArray<int32_t> rankOffsets;  // [R + 1]
  SharedArray<int32_t> linkCounts;   // [R] across nodes: tokens for our group
  SharedArray<int32_t> earlier;      // [R, L] the expert's rows from lower ranks
  SharedArray<int32_t> totals;       // [L]
  SharedArray<int64_t> starts;       // [L + 1] expert-major, or sums of totals
};

class OutputLayout {
 public:
  __device__ OutputLayout(const Block& block, const DispatchCall& call, const LayoutTables& tables)
      : block_(block), call_(call), tables_(tables) {}

  __device__ bool isRankMajor() const { return call_.plan.layout == epcclRankMajor; }
  __device__ int32_t pairsFrom(int source) const { return firstPairOf(source + 1) - firstPairOf(source); }
  __device__ int32_t firstPairOf(int source) const { return tables_.rankOffsets[source]; }

  // The tokens that we see of `source`: through a relay, those of our whole group.
  __device__ int32_t tokensFrom(int source) const {
    return block_.isRemote(source) ? tables_.linkCounts[source] : pairsFrom(source);
  }

  // The output row of one of our slots, or -1 if there is no room for it.
  __device__ __forceinline__ int32_t rowOf(int source, int32_t pair, const RecordSlot& slot) const {
    const int expert = localExpertOf(slot.target);
    int64_t row = pair;
    if (!isRankMajor()) row = int64_t{tables_.earlier[source * experts() + expert]} + slot.expertIndex;
    if (call_.plan.layout == epcclExpertMajor) row += tables_.starts[expert];
    if (row >= call_.out.capacity) return -1;
    return static_cast<int32_t>(call_.plan.layout == epcclMasked ? row + expert * call_.out.capacity : row);
  }

  // Where the first scale of `row`, which belongs to `expert`, goes; in elements.
  __device__ __forceinline__ int64_t firstScaleOf(int32_t row, int expert) const {
    const int64_t pitch = call_.out.scalePitch;
    if (pitch == 0) return row * call_.scaleCount;
    return call_.plan.layout == epcclMasked ? row + expert * (call_.scaleCount * pitch - call_.out.capacity)
                                            : row;
  }
  __device__ int64_t scaleStride() const { return max<int64_t>(call_.out.scalePitch, 1); }

  // All readers wait for all headers and counts.
  __device__ __forceinline__ bool receive(Readers readers) const {
    const auto takeHeader = [&](int source, int field, uint32_t value) {
      if (field == kFieldCount) tables_.rankOffsets[source + 1] = static_cast<int32_t>(value);
      if (block_.spansNodes() && field == kFieldLow) tables_.linkCounts[source] = static_cast<int32_t>(value);
    };
    const auto addressOf = [&](uint32_t place) {
      const uint32_t source = place / tables_.experts;
      return wordFrom(block_, source, block_.map().count(block_.step(), source, place % tables_.experts));
    };
    const auto takeCount = [&](uint32_t place, uint32_t value) {
      tables_.earlier[place] = static_cast<int32_t>(value);
    };
    if (receiveHeaders(block_, readers, experts(), takeHeader))
      gather(block_, readers, block_.ranks() * experts(), addressOf, takeCount);
    if (!readers.mayGoOn(block_)) return false;

    if (readers.warp == readers.warps - 1) sizesToOffsets(tables_.rankOffsets.get(), block_.ranks());
#pragma unroll 1
    for (int expert = readers.thread(); expert < experts(); expert += readers.threads()) {
      int64_t total = 0;
#pragma unroll 1
      for (int source = 0; source < block_.ranks(); ++source) {
        int32_t& entry = tables_.earlier[source * experts() + expert];
        const int32_t count = entry;
        entry = saturate(total);
        total += count;
      }
      tables_.totals[expert] = saturate(total);
    }
    readers.sync();
    if (call_.plan.layout != epcclExpertMajor) return true;
    if (readers.warp == 0) findStarts();
    readers.sync();
    return true;
  }

  // One warp of block 0, after receive().
  __device__ __forceinline__ void publish() const {
    const epcclDispatchOut_t& out = call_.out;
    if (isWeightsOnly(block_, call_)) return;
    const bool delivers = call_.common.operation() == Operation::kDispatch;
    const bool masked = call_.plan.layout == epcclMasked;
    const int64_t room = delivers && !isRankMajor() ? out.capacity : INT32_MAX;
    if (isRankMajor()) findStarts();
    int32_t largest = 0;
#pragma unroll 1
    for (int expert = laneId(); expert <= experts(); expert += kLanes) {
      const int64_t start = masked ? 0 : min(tables_.starts[expert], room);
      if (out.expertOffsets != nullptr)
        out.expertOffsets[expert] = saturate(masked ? expert * out.capacity : start);
      if (expert == experts()) break;
      const int32_t total = tables_.totals[expert];
      largest = max(largest, total);
      if (out.expertCounts != nullptr) out.expertCounts[expert] = saturate(min<int64_t>(total, room - start));
      if (out.expertLoad != nullptr) out.expertLoad[expert] += total;
      tellHost(kCountsExperts + expert, total);
    }
#pragma unroll 1
    for (int source = laneId(); source <= block_.ranks(); source += kLanes) {
      if (out.rankOffsets != nullptr) out.rankOffsets[source] = firstPairOf(source);
      if (delivers) call_.plan.rankOffsets[source] = firstPairOf(source);
      if (delivers && block_.spansNodes() && source < block_.ranks())
        call_.plan.recvLinkCounts[source] = tables_.linkCounts[source];
    }
    largest = __reduce_max_sync(kAllLanes, largest);
    if (laneId() != 0) return;

    const int32_t pairs = firstPairOf(block_.ranks());
    const int64_t demand = isRankMajor() ? pairs : masked ? largest : tables_.starts[experts()];
    if (out.demand != nullptr) *out.demand = demand;
    tellHost(kCountsDemandLow, static_cast<uint32_t>(demand));
    tellHost(kCountsDemandHigh, static_cast<uint32_t>(demand >> 32));
    tellHost(kCountsTokens, pairs);
    if (!delivers) return;
    call_.plan.state->dispatchedCookie = call_.plan.cookie;
    call_.plan.state->keptTokens = saturate(min<int64_t>(pairs, out.capacity));
    if (demand > out.capacity && (call_.in.flags & EPCCL_DROP_OVERFLOW) == 0) {
      block_.report(FaultKind::kOverflow, demand, out.capacity);
    } else if (pairs > call_.plan.maxRecvTokens) {
      block_.report(FaultKind::kPlanOverflow, pairs, call_.plan.maxRecvTokens);
    }
  }

  // All threads of all blocks fill the rows that no source does.
  __device__ __forceinline__ void fillUnused() const {
    if (call_.plan.layout == epcclMasked) return;
    if (!isRankMajor() && call_.plan.alignment > 1) zeroGaps();
    if (call_.out.ids == nullptr) return;
    const int64_t width = isRankMajor() ? call_.plan.topk : 1;
    const int64_t used = isRankMajor() ? firstPairOf(block_.ranks()) : tables_.starts[experts()];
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
  __device__ static int32_t saturate(int64_t count) {
    return static_cast<int32_t>(min<int64_t>(count, INT32_MAX));
  }

  // One warp.
  __device__ __forceinline__ void findStarts() const {
    const uint32_t alignment = isRankMajor() ? 1 : call_.plan.alignment;
#pragma unroll 1
    for (int expert = laneId(); expert < experts(); expert += kLanes) {
      tables_.starts[expert + 1] = roundUp<uint32_t>(tables_.totals[expert], alignment);
    }
    sizesToOffsets(tables_.starts.get(), experts());
  }

  __device__ void storeId(int64_t index, int id) const {
    if (call_.in.idType == ncclInt64) {
      static_cast<int64_t*>(call_.out.ids)[index] = id;
    } else {
      static_cast<int32_t*>(call_.out.ids)[index] = id;
    }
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

  const Block& block_;
  const DispatchCall& call_;
  const LayoutTables& tables_;
};

}  // namespace epccl::gpu
