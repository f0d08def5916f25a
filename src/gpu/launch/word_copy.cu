#include "gpu/device/warp.cuh"
#include "gpu/launch/cuda_launch.cuh"
#include "gpu/launch/word_copy.h"
#include "gpu/runtime/check.h"

namespace epccl::gpu {
namespace {

struct WordCopies {
  const WordCopy* list;
  size_t count;
};

__global__ void wordCopyKernel(const WordCopies copies) {
  for (size_t index = laneId(); index < copies.count; index += kLanes)
    storeRelaxed(copies.list[index].to, loadRelaxed(copies.list[index].from));
}

}  // namespace

void preloadWordCopy() { check(loadKernel(wordCopyKernel, 0), "loading a kernel"); }

void launchWordCopy(std::span<const WordCopy> copies, cudaStream_t stream) {
  check(launchKernel(wordCopyKernel, 1, kLanes, 0, stream, WordCopies{copies.data(), copies.size()}),
        "launching a kernel");
}

}  // namespace epccl::gpu
