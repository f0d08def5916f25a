// Stands in for src/gpu/launch/cuda_launch.cuh, which says what each function means.
#pragma once

#include "emulator/builtins.h"

namespace epccl::gpu {

template <class Params>
cudaError_t findArchitecture(void (* /*kernel*/)(Params), int& architecture) {
  architecture = 90;
  return cudaSuccess;
}

template <class Params>
cudaError_t loadKernel(void (*kernel)(Params), uint32_t sharedBytes) {
  return emulator::allowSharedBytes(reinterpret_cast<const void*>(kernel), sharedBytes);
}

template <class Params>
cudaError_t launchKernel(void (*kernel)(Params), int blocks, int threads, uint32_t sharedBytes,
                         cudaStream_t stream, const Params& params, bool inPairs = false,
                         bool /*early*/ = false) {
  if (inPairs && blocks % 2 != 0) return cudaErrorInvalidClusterSize;
  return emulator::launchGrid(reinterpret_cast<const void*>(kernel), {blocks, threads, sharedBytes}, stream,
                              [=] { kernel(params); });
}

}  // namespace epccl::gpu
