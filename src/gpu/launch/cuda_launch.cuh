// The CUDA runtime's calls that take a kernel.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace epccl::gpu {

// The architecture, such as 90, for which the code that this GPU runs was written.
template <class Params>
cudaError_t findArchitecture(void (*kernel)(Params), int& architecture) {
  cudaFuncAttributes attributes{};
  const cudaError_t result = cudaFuncGetAttributes(&attributes, kernel);
  architecture = attributes.ptxVersion;
  return result;
}

template <class Params>
cudaError_t loadKernel(void (*kernel)(Params), uint32_t sharedBytes) {
  return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                              static_cast<int>(sharedBytes));
}

// SM90 and later can start blocks `inPairs`, as clusters, and `early`, while the kernel before them ends
// (programmatic dependent launch).
template <class Params>
cudaError_t launchKernel(void (*kernel)(Params), int blocks, int threads, uint32_t sharedBytes,
                         cudaStream_t stream, const Params& params, bool inPairs = false,
                         bool early = false) {
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (inPairs) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {2, 1, 1};
  }
  if (early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), sharedBytes, stream, attributes, count};
  void* arguments[] = {const_cast<Params*>(&params)};
  return cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments);
}

}  // namespace epccl::gpu
