// The words that every rank sends to every rank, itself included, when it starts a call. No call ends
// before it has read them all, which is what makes it safe to reuse a bank four steps later.
#pragma once

#include <cstdint>

namespace epccl {

enum class Operation : uint32_t { kRoute, kDispatch, kCombine, kAllToAllv };

// To the protocol the calls that balance are all-to-alls, with one of these as their flags. They have their
// spare places in kFieldTopk, and their tensors' sizes and number in kFieldHidden and kFieldScaleCount.
enum class Balancing : uint32_t { kBalance = 1, kRebalance, kCopyToReplicas, kAddFromReplicas, kReroute };

// What an error calls a step: its operation, or for a call that balances a value beyond them all.
constexpr Operation namedOperation(uint32_t operation, uint32_t flags) {
  return static_cast<Operation>(operation +
                                (operation == static_cast<uint32_t>(Operation::kAllToAllv) ? flags : 0));
}

enum HeaderField : int {
  // Known on the host, and equal on all ranks.
  kFieldOperation,
  kFieldFlags,
  kFieldType,
  kFieldHidden,
  kFieldScaleCount,
  kFieldScaleFormat,  // bytes a scale | quantize << 8 | scaleFormat << 16
  kFieldExperts,      // experts | localExperts << 16
  kFieldTopk,
  kFieldLayout,  // layout | direct << 8
  kHostFields,
  // Known when the call runs, and equal on all ranks; 0 where the operation has none.
  kFieldRouting = kHostFields,  // the step at which the plan was routed
  kFieldPlacement,              // placementHash() of that routing
  kAgreedFields,
  // Different for each reader. Route, dispatch: tokens for the reader. Combine: its rows held in place, or
  // the tokens whose weights lead its ring (gpu/rows/token_weights.cuh).
  kFieldCount = kAgreedFields,
  // Combine: the reader's address of those rows, or 0 if they are staged. All-to-all: bytes for the reader.
  // Route and dispatch, to another node: tokens for the reader's whole group.
  // A call that pushes has what it Pushed in the low word, and a dispatch its PushedCounts in the high one.
  kFieldLow,
  kFieldHigh,
  kHeaderFields,
  // Not part of the header: tells a rank whose rows were read in place that the reader has finished. Between
  // ranks that push, with masking on: 1 if this one goes on to stage, and 0 if not. In a zero-copy call:
  // how far this rank has come.
  kFieldFinished = kHeaderFields,
  // Nor is this, which a rank writes for itself when masking is on: 1 if the peer takes part in the call.
  kFieldVerdict,
  kHeaderStride = 16
};

// What a rank has put into its peers' inboxes. Unless all say the same, they stage their rows after all.
// These lie below the alignment of rows that are read in place.
enum class Pushed : uint32_t { kNothing, kRows, kSums };
inline constexpr uint32_t kPushedMask = 3;

// In the low word of a call whose rank takes part in zero-copy. It has pushed nothing.
inline constexpr uint32_t kZeroCopy = kPushedMask + 1;

struct PushedCounts {
  uint16_t slots;   // for the reader
  uint16_t tokens;  // in all
};

}  // namespace epccl
