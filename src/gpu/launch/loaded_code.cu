#include "gpu/launch/cuda_launch.cuh"
#include "gpu/launch/loaded_code.h"
#include "gpu/runtime/check.h"

namespace epccl::gpu {
namespace {

// All kernels are compiled for the same architectures, so the driver chooses for them as it does for this.
__global__ void specimen(int /*unused*/) {}

}  // namespace

bool loadedCodeHasTma() {
  int architecture = 0;
  check(findArchitecture(specimen, architecture), "loading a kernel");
  return architecture >= 90;
}

}  // namespace epccl::gpu
