#pragma once

#include <cuda_runtime_api.h>

namespace epccl::gpu {

// Throws ncclUnhandledCudaError, naming `what`, unless the call succeeded.
void check(cudaError_t result, const char* what);

// The same for clean-up, which cannot throw: logs a warning.
void warnIfFailed(cudaError_t result, const char* what) noexcept;

}  // namespace epccl::gpu
