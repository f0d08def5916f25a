// The kernel behind Allocator::copyWords().
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "engine/allocator.h"

namespace epccl::gpu {

void preloadWordCopy();
void launchWordCopy(std::span<const WordCopy> copies, cudaStream_t stream);  // `copies` is pinned

}  // namespace epccl::gpu
