// Every kernel that is compiled: an algorithm, with a set of traits.
//
// An SM's instruction cache is small, and a miss waits behind the rows in flight. So whatever few calls need
// is a trait, and a kernel without that trait holds none of its code.
#pragma once

#include <cstdint>

namespace epccl::gpu {

// A call needs some of these, and may run on any kernel that has them all. They are independent.
enum Trait : uint32_t {
  kNetwork = 1U << 0,       // ranks on other nodes, through the proxy and relay channels
  kMasking = 1U << 1,       // ranks may be left out
  kWide = 1U << 2,          // more ranks, or more slots a token, than a warp has lanes
  kUnaligned = 1U << 3,     // rows whose addresses or sizes are not multiples of 16
  kWithoutTma = 1U << 4,    // cp.async and plain stores, as on SM80
  kRareFormats = 1U << 5,   // FP8 with one scale a token, scales under 4 bytes, or over 32 of them a strip
  kRowOptions = 1U << 6,    // scaled rows, weight gradients, biases, weights without rows; rebalancing
  kRareWeights = 1U << 7,   // a combine with weights from the tokens' ranks, or on rank-major rows
  kMicroscaling = 1U << 8,  // a dispatch that quantises to MXFP8 or NVFP4, or that swizzles its scales
  kFp8Sums = 1U << 9,       // a combine that quantises
  kCounters = 1U << 10,     // a combine whose rows are still being written
};
using Traits = uint32_t;
inline constexpr Traits kAllTraits = 2 * kCounters - 1;
// What prefill across nodes may need. With the rest too, a pipelined dispatch took a sixth longer.
inline constexpr Traits kGeneral = kAllTraits & ~(kMicroscaling | kFp8Sums | kCounters);
inline constexpr Traits kAnyNode = kMasking | kWide | kWithoutTma;
inline constexpr Traits kAllFormats = kRareFormats | kMicroscaling;

// Each has a .cu file of its own.
enum class Algorithm : uint8_t {
  kPushDispatch,
  kPushCombine,
  kOneShotDispatch,
  kOneShotCombine,
  kZeroCopyDispatch,
  kZeroCopyCombine,
  kPipelinedDispatch,
  kPipelinedCombine,
  kPipelinedAllToAll,
  kBalance,
  kReplicaTransfer
};

struct Kernel {
  const char* name;
  Algorithm algorithm;
  Traits traits;
};

// A call takes the first that suits it. The last of each operation must suit every call.
inline constexpr Kernel kKernels[] = {
    {"push_dispatch", Algorithm::kPushDispatch, 0},
    {"push_dispatch_microscaled", Algorithm::kPushDispatch, kMicroscaling},
    {"push_dispatch_general", Algorithm::kPushDispatch, kAnyNode | kAllFormats},
    {"one_shot_dispatch", Algorithm::kOneShotDispatch, 0},
    {"one_shot_dispatch_microscaled", Algorithm::kOneShotDispatch, kMicroscaling},
    {"one_shot_dispatch_general", Algorithm::kOneShotDispatch, kAnyNode | kNetwork | kAllFormats},
    {"zero_copy_dispatch", Algorithm::kZeroCopyDispatch, kWide | kAllFormats},
    {"pipelined_dispatch", Algorithm::kPipelinedDispatch, 0},
    {"pipelined_dispatch_formats", Algorithm::kPipelinedDispatch, kRareFormats},
    {"pipelined_dispatch_microscaled", Algorithm::kPipelinedDispatch, kMicroscaling},
    {"pipelined_dispatch_options", Algorithm::kPipelinedDispatch, kRowOptions},
    {"pipelined_dispatch_without_tma", Algorithm::kPipelinedDispatch, kWithoutTma},
    {"pipelined_dispatch_general", Algorithm::kPipelinedDispatch, kGeneral},
    {"pipelined_dispatch_microscaled_general", Algorithm::kPipelinedDispatch, kAllTraits},

    {"push_combine", Algorithm::kPushCombine, kRareWeights},
    {"push_combine_general", Algorithm::kPushCombine, kAnyNode | kRareWeights},
    {"push_combine_counters", Algorithm::kPushCombine, kAnyNode | kRareWeights | kCounters},
    {"one_shot_combine", Algorithm::kOneShotCombine, 0},
    {"one_shot_combine_weights", Algorithm::kOneShotCombine, kRareWeights},
    {"one_shot_combine_general", Algorithm::kOneShotCombine, kAnyNode | kNetwork | kRareWeights},
    {"one_shot_combine_fp8", Algorithm::kOneShotCombine, kAnyNode | kNetwork | kRareWeights | kFp8Sums},
    {"zero_copy_combine", Algorithm::kZeroCopyCombine, kWide},
    {"pipelined_combine", Algorithm::kPipelinedCombine, 0},
    {"pipelined_combine_weights", Algorithm::kPipelinedCombine, kRareWeights},
    {"pipelined_combine_options", Algorithm::kPipelinedCombine, kRowOptions},
    {"pipelined_combine_without_tma", Algorithm::kPipelinedCombine, kWithoutTma},
    {"pipelined_combine_fp8", Algorithm::kPipelinedCombine, kRareWeights | kFp8Sums},
    {"pipelined_combine_serving", Algorithm::kPipelinedCombine, kMasking | kRareWeights | kCounters},
    {"pipelined_combine_general", Algorithm::kPipelinedCombine, kGeneral},
    {"pipelined_combine_serving_general", Algorithm::kPipelinedCombine, kAllTraits},

    {"pipelined_all_to_all", Algorithm::kPipelinedAllToAll, kUnaligned},
    {"pipelined_all_to_all_general", Algorithm::kPipelinedAllToAll, kAllTraits},

    {"balance", Algorithm::kBalance, kWithoutTma},
    {"balance_general", Algorithm::kBalance, kAllTraits},
    {"replica_transfer", Algorithm::kReplicaTransfer, kAllTraits},
};
using KernelId = uint32_t;  // a row of that table

}  // namespace epccl::gpu
