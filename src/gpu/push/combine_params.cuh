// What the roles of a pushed combine (combine.cu) share.
#pragma once

#include "gpu/one_shot/combine.cuh"
#include "gpu/push/agreement.cuh"
#include "gpu/push/entry.cuh"
#include "gpu/push/token_sum.cuh"

namespace epccl::gpu {

// What we hold of one source's tokens.
struct alignas(16) HeldTokens {
  int32_t firstPair;
  uint32_t pairs;
  uint32_t rows;  // slots in an expert layout, else pairs; only if PlanState::pushedTokens
};

// Both halves of a split call, and all blocks, choose alike.
struct PushChoice {
  Pushed pushed;
  uint32_t turns;
};

struct PushCombineParams {
  OneShotCombineParams staged;
  Agreement::Params agreement;
  HeaderWords::Params words;
  InboxCells cells;
  Divisor strips;
  Divisor rounds;        // of a row
  Divisor runs;          // of a row, with counters
  uint32_t likelySlots;  // that we hold, if all ranks have a batch like ours
  bool alsoStages;
  SharedArray<PushChoice> choice;
  SharedArray<HeldTokens> held;  // [R]
  SharedArray<TokenTerm> terms;  // [kBlockWarps, kLanes]
};

}  // namespace epccl::gpu
