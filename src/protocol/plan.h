// What a plan keeps in its memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "epccl.h"
#include "protocol/placement.h"
#include "protocol/topology.h"

namespace epccl {

// Where one slot of one of this rank's tokens goes. Unrouted: {kUnrouted, 0, 0, 0}.
struct alignas(16) SlotRoute {
  int32_t target;
  int32_t expertIndex;  // earlier slots of this rank, in (token, slot) order, with the same target
  int32_t pairIndex;    // earlier tokens of this rank that go to the same rank
  int32_t isLast;       // no later slot of this token goes to that rank, so this one stands for the pair
};

struct alignas(16) PlanState {
  uint64_t routedCookie;      // PlanView::cookie once routed: the memory starts with any content
  uint64_t dispatchedCookie;  // the same once a dispatch has used that routing
  uint32_t routingStep;
  uint32_t placement;  // hash
  int32_t tokens;
  uint32_t splitStep;  // of the call that epcclComplete finishes
  int32_t keptTokens;  // rank-major: received rows that the latest dispatch had room for
  // 1 + the largest batch of any rank, if the latest dispatch was routed, pushed by all, and dropped nothing
  // here. Else 0, and the arrays for pushed rows hold nothing.
  uint32_t pushedTokens;
  int32_t capacity;  // of the latest dispatch
  // Of the latest split combine with counters whose first half lacked some weights, and so left its sums to
  // the second.
  uint32_t unpushedStep;
};

inline constexpr int kMaxSmallBatchSlots = 2048;  // of a rank that pushes, or stages in one shot

struct PlanView {
  int32_t experts;
  int32_t topk;
  int32_t localExperts;
  int32_t alignment;
  epcclLayout_t layout;
  NetPath path;
  int32_t maxTokens;
  int32_t maxRecvTokens;
  uint64_t cookie;  // random, never 0

  PlanState* state;
  // As a source; written by routing.
  SlotRoute* routes;    // [maxTokens, K]
  int32_t* sentCounts;  // [R * L] slots for each place, then [R] tokens for each rank
  // As a destination; written by dispatch. Pairs are numbered by (source, pairIndex).
  int32_t* rankOffsets;   // [R + 1]
  int32_t* recvRows;      // [maxRecvTokens, K] each slot's output row; -1 if another rank's or dropped
  float* recvWeights;     // [maxRecvTokens, K]
  int32_t* expertStarts;  // [L] each expert's first row; only in expert-major layout

  // For pushed rows, on one node. A source's slots for one rank are numbered in order.
  int32_t* slotIndices;     // [maxTokens, K]
  int32_t* recvSlotCounts;  // [R]
  int32_t* recvSlotRows;    // each source's output rows in that order, from K times its first pair on

  // Only across nodes. A link's tokens are all those for the group behind it, numbered in order.
  int32_t* linkIndices;      // [maxTokens, K] the token's number, at its last slot for each link; else -1
  int32_t* sentLinkCounts;   // [R] tokens for the link to each rank; 0 for a rank that is nobody's `via`
  int32_t* recvLinkIndices;  // [maxRecvTokens] of each pair from another node
  int32_t* recvLinkCounts;   // [R] tokens that each source on another node sent to our group

  // Points the arrays into `memory`, which may be null, and returns the bytes that they take.
  size_t layOut(int ranks, bool spansNodes, std::byte* memory);
};

}  // namespace epccl
