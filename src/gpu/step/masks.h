// Sets and reads a rank's masks in stream order.
#pragma once

#include "gpu/launch/device_comm.h"

namespace epccl::gpu {

// Copies the masks if `copy` is set, and else changes them.
struct MaskRequest {
  int32_t* copy;
  int32_t rank;
  bool masked;
};

void preloadMaskKernel();
void launchMaskKernel(const DeviceComm& comm, const MaskRequest& request, cudaStream_t stream);

}  // namespace epccl::gpu
