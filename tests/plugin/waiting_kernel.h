#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace epccl {

// The kernel waits a few seconds at most for the signal to rise, and leaves in `seen` what it read last.
cudaError_t launchWaitingKernel(const uint64_t* signal, uint64_t* seen, cudaStream_t stream);
// Of a kernel that nothing else uses, so that the first launch loads it.
cudaError_t launchUnusedKernel();

}  // namespace epccl
