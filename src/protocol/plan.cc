#include "protocol/plan.h"

namespace epccl {

size_t PlanView::layOut(int ranks, bool spansNodes, std::byte* memory) {
  size_t used = 0;
  const auto take = [&]<class T>(T*& array, size_t count) {
    array = memory == nullptr ? nullptr : reinterpret_cast<T*>(memory + used);
    used += roundUp<size_t>(count * sizeof(T), 128);
  };
  const size_t slots = topk;
  take(state, 1);
  take(routes, maxTokens * slots);
  take(sentCounts, static_cast<size_t>(ranks) * (localExperts + 1));
  take(rankOffsets, ranks + 1);
  take(recvRows, maxRecvTokens * slots);
  take(recvWeights, maxRecvTokens * slots);
  take(expertStarts, layout == epcclExpertMajor ? localExperts : 0);
  if (!spansNodes) {
    take(slotIndices, min<size_t>(maxTokens * slots, kMaxSmallBatchSlots));
    take(recvSlotCounts, ranks);
    take(recvSlotRows, min(maxRecvTokens * slots, static_cast<size_t>(ranks) * kMaxSmallBatchSlots));
    return used;
  }
  take(linkIndices, maxTokens * slots);
  take(sentLinkCounts, ranks);
  take(recvLinkIndices, maxRecvTokens);
  take(recvLinkCounts, ranks);
  return used;
}

}  // namespace epccl
