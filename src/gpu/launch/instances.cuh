// An algorithm's rows of kKernels as compiled code, and the grid that one of them starts with.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "gpu/device/block.cuh"
#include "gpu/launch/cuda_launch.cuh"
#include "gpu/launch/device_comm.h"
#include "gpu/launch/kernel_table.h"
#include "gpu/runtime/check.h"

namespace epccl::gpu {

struct Grid {
  int blocks;
  bool inPairs;

  // A block with nothing to move would only hold an SM, so there are at most `busyBlocks`.
  //
  // Blocks start in pairs. Single ones would leave odd SMs behind, on which a clustered GEMM cannot run. An
  // odd budget is kept, unless its rank could then take more pairs than its share of a GPU and leave another
  // without room. A pair shares its way to memory, which a very few blocks fill, so ranks that share a GPU
  // spread those.
  static Grid of(const DeviceComm& comm, const Launch& where, int64_t busyBlocks) {
    constexpr int kFewBlocks = 4;
    const auto blocks =
        static_cast<int>(std::clamp<int64_t>(roundUp<int64_t>(busyBlocks, 2), 1, where.blocks));
    const bool sharesGpu = where.sharedGpuSms != 0;
    const bool mayBeSingle = blocks % 2 != 0 || (sharesGpu && blocks <= kFewBlocks);
    const bool inPairs = comm.hasTma && (!mayBeSingle || (sharesGpu && 2 * blocks > where.sharedGpuSms));
    return {inPairs ? blocks / 2 * 2 : blocks, inPairs};
  }

  // Each row is cut into `parts`.
  static Grid of(const DeviceComm& comm, const Launch& where, const PlanView& plan, uint32_t parts) {
    return of(comm, where, int64_t{std::max(plan.maxTokens, plan.maxRecvTokens)} * parts);
  }
};

enum class Start : bool { kInOrder, kEarly };  // kEarly is for a kernel that begins with gridDependencyWait()
inline Start earlyOn(const DeviceComm& comm) { return comm.hasTma ? Start::kEarly : Start::kInOrder; }

// `Code::kernel<kTraits>()` gives the address of the algorithm's kernel with those traits.
template <Algorithm kAlgorithm, class Params, class Code>
class Instances {
 public:
  static void preload(uint32_t sharedBytes) {
    for (const Function function : functions()) {
      if (function != nullptr) check(loadKernel(function, sharedBytes), "loading a kernel");
    }
  }

  static void launch(KernelId kernel, const Params& params, uint32_t sharedBytes, Grid grid,
                     cudaStream_t stream, Start start = Start::kInOrder) {
    check(launchKernel(functions()[kernel], grid.blocks, kBlockThreads, sharedBytes, stream, params,
                       grid.inPairs, start == Start::kEarly),
          "launching a kernel");
  }

 private:
  using Function = void (*)(Params);
  using Functions = std::array<Function, std::size(kKernels)>;

  template <size_t kRow>
  static Function functionAt() {
    if constexpr (kKernels[kRow].algorithm == kAlgorithm) {
      return Code::template kernel<kKernels[kRow].traits>();
    } else {
      return nullptr;
    }
  }

  template <size_t... kRows>
  static Functions functionsAt(std::index_sequence<kRows...> /*rows*/) {
    return {functionAt<kRows>()...};
  }

  static Functions functions() { return functionsAt(std::make_index_sequence<std::size(kKernels)>()); }
};

}  // namespace epccl::gpu
