#include "gpu/runtime/check.h"

#include "base/error.h"
#include "base/log.h"

namespace epccl::gpu {

void check(cudaError_t result, const char* what) {
  if (result != cudaSuccess) fail(ncclUnhandledCudaError, "{} failed: {}", what, cudaGetErrorString(result));
}

void warnIfFailed(cudaError_t result, const char* what) noexcept {
  // A process that is exiting may unload CUDA before it destroys its communicators.
  if (result == cudaSuccess || result == cudaErrorCudartUnloading) return;
  logWarn("{} failed: {}", what, cudaGetErrorString(result));
}

}  // namespace epccl::gpu
